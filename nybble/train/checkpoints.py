"""Asynchronous checkpoints: the state's arrays, and a description by which a resumed run is checked."""

import contextlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax.traverse_util import unflatten_dict

from nybble.train.errors import UserError
from nybble.train.storage import Remote

FORMAT = 1


class Checkpoints:
    """The checkpoints in one folder, each named by its step. Every process of a job must see it, and make each call.

    Orbax writes under a temporary name, renames once all is on disk, and only then deletes an older checkpoint.
    """

    def __init__(self, folder: Path, keep: int | None, read_only: bool = False) -> None:
        self._location: Path | Remote = folder
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(keep),
            cleanup_tmp_directories=True,
        )
        if read_only:  # Cleaning up would delete what a live run is saving.
            options = ocp.CheckpointManagerOptions(read_only=True, create=False, save_interval_steps=0)
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def latest_step(self) -> int | None:
        """The step of the newest whole checkpoint."""
        return self._manager.latest_step()

    def save(self, step: int, state: Any, description: dict[str, Any]) -> None:
        """Copy the state off the devices, after which it may be donated, and write it in the background."""
        record = {"format": FORMAT, "description": description, "arrays": _signature(state)}
        items = ocp.args.Composite(state=ocp.args.PyTreeSave(state), record=ocp.args.JsonSave(record))
        self._manager.save(step, args=items, force=True)

    def description(self, step: int) -> dict[str, Any]:
        """What was saved beside the state."""
        return self._record(step)["description"]

    def restore(self, step: int, abstract_state: Any) -> Any:
        """The state, sharded as `abstract_state` says, whatever mesh saved it."""
        # Orbax would cast an array of another type without a word.
        saved, wanted = self._record(step)["arrays"], _signature(abstract_state)
        if differing := [name for name in saved | wanted if saved.get(name) != wanted.get(name)]:
            name = differing[0]
            raise UserError(
                f"{self._location / str(step)} does not fit this model in {len(differing)} of its arrays, such as "
                f"{name}: {saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
            )
        how = ocp.args.PyTreeRestore(abstract_state, ocp.checkpoint_utils.construct_restore_args(abstract_state))
        return self._read(step, "state", how, abstract_state)

    def weights(self, step: int) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """The parameters and the buffers as NumPy arrays, without the optimizer's state."""
        paths = (name.split("/") for name in self._record(step)["arrays"] if name.startswith(("parameters", "buffers")))
        wanted = unflatten_dict({tuple(int(key) if key.isdigit() else key for key in path): 0 for path in paths})
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted)
        state = self._read(step, "state", ocp.args.PyTreeRestore(wanted, as_numpy, partial_restore=True))
        return state["parameters"], state.get("buffers", {})

    def check(self) -> None:
        """Raise if a save has failed in the background, without waiting for one that is still going."""
        self._manager.check_for_errors()

    def finish(self) -> None:
        """Wait until every process's part of the last save is in place."""
        self._manager.wait_until_finished()

    def close(self) -> None:
        """Wait until this process's part of the last save is in place."""
        self._manager.close()

    def _record(self, step: int) -> dict[str, Any]:
        record = self._read(step, "record", ocp.args.JsonRestore())
        if record.get("format") != FORMAT:
            raise UserError(
                f"{self._location / str(step)} has checkpoint format {json.dumps(record.get('format'))}, "
                f"and this version of nybble reads format {FORMAT}"
            )
        return record

    def _read(self, step: int, item: str, how: ocp.args.CheckpointArgs, abstract_state: Any = None) -> Any:
        try:
            with self._at_hand(step, item, abstract_state):
                return self._manager.restore(step, args=ocp.args.Composite(**{item: how}))[item]
        except (jax.errors.JaxRuntimeError, UserError):
            raise  # The fault of the device or the network, and not of the checkpoint.
        except Exception as error:  # Orbax and TensorStore report damage with many types, plain Exception among them.
            raise UserError(
                f"cannot read {self._location / str(step)}: {error}\n"
                "If it is damaged, move it out of that folder to resume from the checkpoint before it."
            ) from error

    def _at_hand(self, step: int, item: str, abstract_state: Any) -> contextlib.AbstractContextManager[None]:
        """Has what this process will read of an item in the manager's folder, for the length of a block."""
        return contextlib.nullcontext()


def _signature(state: Any) -> dict[str, str]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): f"{array.dtype}{list(array.shape)}"
        for path, array in jax.tree.leaves_with_path(state)
    }
