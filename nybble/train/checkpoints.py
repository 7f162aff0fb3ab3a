"""Asynchronous checkpoints: the state's arrays, and a record by which they and a resumed run are checked."""

import contextlib
import hashlib
import itertools
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from nybble.train import processes, staging
from nybble.train.checkpoint_files import FilesSave
from nybble.train.checksums import checksums
from nybble.train.errors import UserError
from nybble.train.files import sync
from nybble.train.migrations import upgrade_description
from nybble.train.storage import Remote

FORMAT = 2
SET_ASIDE = "set-aside"
STEP = re.compile(r"0|[1-9][0-9]*")
_ROUTER_BIAS = re.compile(r"buffers/.*mlp/bias")
_UNFINISHED = ocp.utils.TMP_DIR_SUFFIX
_NOT_THE_FILES_FAULT = jax.errors.JaxRuntimeError, MemoryError, UserError

_log = logging.getLogger(__name__)


class Damaged(UserError):
    """A checkpoint cannot be read, or is not as it was written."""


class Checkpoints:
    """The checkpoints in one folder, each named by its step. Every process of a job must see it, and make each call.

    Orbax writes under a temporary name, and renames once all is on disk. One thread of ours awaits that, and then
    deletes the oldest of the checkpoints that it finds whole. Orbax's CheckpointManager will not do: it keeps quiet
    about a failure until the next save, and if asked sooner, may take the save for sound and delete the one before.
    """

    def __init__(self, folder: Path, keep: int | None, read_only: bool = False) -> None:
        self._folder, self._keep = folder, keep
        self._location: Path | Remote = folder
        self._writer = self._make_writer()
        self._background = ThreadPoolExecutor(1, thread_name_prefix="checkpoints")
        self._pending: Future[None] | None = None
        self._has_saved = False
        if not read_only:  # Cleaning up would delete what a live run is saving.
            with processes.leader_first(), self._saving():
                if processes.is_leader():
                    self._delete_unfinished()

    def steps(self) -> list[int]:
        """Of the whole checkpoints, oldest first."""
        if not self._folder.exists():
            return []
        # A glob would take a folder that it cannot read for an empty one.
        return sorted(int(path.name) for path in self._folder.iterdir() if STEP.fullmatch(path.name) and path.is_dir())

    def prepare(self, state: Any) -> None:
        """Do now what a first save would wait for, since that one may be a preempted job's, with seconds to live."""
        arrays = jax.tree.leaves(state)
        mesh = arrays[0].sharding.mesh
        if mesh.local_devices[0].platform != "cpu":
            staging.reserve(mesh.local_devices, sum(array.nbytes for array in arrays) // mesh.size)
            checksums(arrays)  # Which compiles them.

    def save(self, step: int, state: Any, description: dict[str, Any], files: Mapping[str, bytes] = {}) -> None:
        """Copy the state off the devices, after which it may be donated, and write it in the background."""
        self._wait()
        record = {"format": FORMAT, "description": description, "arrays": _signature(state)}
        record["checksums"] = _checksums(state)
        record["files"] = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        record["sha256"] = _digest(record)
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(staging.detached(state)), record=ocp.args.JsonSave(record), files=FilesSave(files)
        )
        with self._saving():
            self._writer.save(self._folder.resolve() / str(step), args=items)
        self._pending = self._background.submit(self._complete, step)

    def recover[T](self, read: Callable[[int], T], up_to: float = float("inf")) -> T | None:
        """What `read` gives for the newest step in which it meets no damage. None if there is no checkpoint.

        The checkpoints after that one are moved out of the run's way. If all are damaged, they stay.
        """
        steps = processes.gather(self.steps())[0]
        candidates = [step for step in reversed(steps) if step <= up_to]
        for step in candidates:
            try:
                result = read(step)
            except Damaged as error:
                _log.warning("%s", error)
            else:
                self._set_aside([later for later in steps if later > step])
                return result
        if candidates:
            raise UserError(f"no checkpoint in {self._location} is sound; move them away to start the run over")
        return None

    def description(self, step: int) -> dict[str, Any]:
        """What was saved beside the state."""
        return self._record(step)["description"]

    def files(self, step: int) -> dict[str, bytes]:
        """The files that were saved with the state, by name."""
        digests = self._record(step)["files"]
        with self._reading(step, "files") as folder:
            files = {name: (folder / name).read_bytes() for name in digests}
            for name, content in files.items():
                if hashlib.sha256(content).hexdigest() != digests[name]:
                    raise ValueError(f"its {name} fails its checksum")
        return files

    def restore(self, step: int, abstract_state: Any) -> Any:
        """The state, sharded as `abstract_state` says, whatever mesh saved it.

        The MoE routers' biases start at zero if the checkpoint has none, so that a run can turn them on.
        """
        # Orbax would cast an array of another type without a word.
        saved, wanted = self._record(step)["arrays"], _signature(abstract_state)
        if new_biases := {name for name in wanted if name not in saved and _ROUTER_BIAS.fullmatch(name)}:
            buffers = flatten_dict(abstract_state.buffers)
            old = {
                path: like for path, like in buffers.items() if "/".join(map(str, ("buffers", *path))) not in new_biases
            }
            state = self.restore(step, abstract_state._replace(buffers=unflatten_dict(old)))
            zeros = {
                path: jnp.zeros_like(like, device=like.sharding) for path, like in buffers.items() if path not in old
            }
            return state._replace(buffers=unflatten_dict(flatten_dict(state.buffers) | zeros))
        if differing := [name for name in saved | wanted if saved.get(name) != wanted.get(name)]:
            name = differing[0]
            raise UserError(
                f"{self._location / str(step)} does not fit this model in {len(differing)} of its arrays, such as "
                f"{name}: {saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
            )
        how = ocp.args.PyTreeRestore(abstract_state, ocp.checkpoint_utils.construct_restore_args(abstract_state))
        return self._arrays(step, how, abstract_state)

    def weights(self, step: int) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """The parameters and the buffers as NumPy arrays, without the optimizer's state."""
        paths = (name.split("/") for name in self._record(step)["arrays"] if name.startswith(("parameters", "buffers")))
        wanted = unflatten_dict({tuple(int(key) if key.isdigit() else key for key in path): 0 for path in paths})
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted)
        state = self._arrays(step, ocp.args.PyTreeRestore(wanted, as_numpy, partial_restore=True))
        return state["parameters"], state.get("buffers", {})

    def check(self) -> None:
        """Raise if a save has failed in the background, without waiting for one that is still going."""
        if self._pending is not None and self._pending.done():
            self._wait()

    def finish(self) -> None:
        """Wait until every process's part of the last save is in place."""
        self._wait()
        processes.wait_for_all()
        self._prune()  # In a bucket, the last save may have become whole only now.

    def close(self) -> None:
        """Wait until this process's part of the last save is in place."""
        with self._background:
            self._wait()
        with self._saving():
            self._writer.close()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _complete(self, step: int) -> None:
        with self._saving():
            self._writer.wait_until_finished()
            self._publish(step)
        self._has_saved = True
        self._prune()

    def _prune(self) -> None:
        if self._has_saved and self._keep is not None and processes.is_leader():
            with self._saving():
                for step in self.steps()[: -self._keep]:
                    self._delete(step)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except _NOT_THE_FILES_FAULT:
            raise
        except Exception as error:  # Orbax and TensorStore fail with many types, plain Exception among them.
            raise UserError(
                f"cannot save a checkpoint in {self._location}: {_gist(error)}\n"
                "The earlier ones are intact, and the same command resumes from the newest."
            ) from error

    def _record(self, step: int) -> dict[str, Any]:
        with self._reading(step, "record") as folder:
            record = json.loads((folder / "metadata").read_bytes())
            # Every format seals its record in this way, so that damage cannot pass for a later format.
            if record.pop("sha256", None) != _digest(record):
                raise ValueError("its record fails its checksum")
        if record["format"] > FORMAT:
            raise UserError(
                f"{self._location / str(step)} has checkpoint format {json.dumps(record['format'])}, "
                f"and this version of nybble reads formats up to {FORMAT}"
            )
        if record["format"] < FORMAT:
            record |= {"description": upgrade_description(record["description"], record["format"]), "files": {}}
        return record

    def _arrays(self, step: int, how: ocp.args.PyTreeRestore, abstract_state: Any = None) -> Any:
        expected = self._record(step)["checksums"]
        # A checkpointer would end with a barrier, at which the others would await a process that has met damage.
        with self._reading(step, "state", abstract_state) as folder:
            state = ocp.PyTreeCheckpointHandler().restore(epath.Path(folder.resolve()), args=how)
        if wrong := [name for name, actual in _checksums(state).items() if actual != expected[name]]:
            raise self._damaged(step, f"{len(wrong)} of its arrays fail their checksums, such as {wrong[0]}")
        return state

    @contextlib.contextmanager
    def _reading(self, step: int, item: str, abstract_state: Any = None) -> Iterator[Path]:
        """Gives the item's folder. If the block fails in any process, all of them raise Damaged."""
        fault = None
        with self._at_hand(step, item, abstract_state) as folder:
            try:
                yield folder
            except _NOT_THE_FILES_FAULT:
                raise
            except Exception as error:
                fault = _gist(error)
        if fault := next(filter(None, processes.gather(fault)), None):
            raise self._damaged(step, fault)

    def _damaged(self, step: int, fault: str) -> Damaged:
        return Damaged(f"{self._location / str(step)} is damaged: {fault}")

    def _set_aside(self, steps: list[int]) -> None:
        if not steps:
            return
        with processes.leader_first():
            for step in steps if processes.is_leader() else ():
                names = (f"{SET_ASIDE}/{step}" + f"-{count}" * (count > 1) for count in itertools.count(1))
                self._move(step, name := next(itertools.filterfalse(self._exists, names)))
                _log.warning("Checkpoint %d is kept as %s", step, self._location / name)

    def _make_writer(self) -> ocp.AsyncCheckpointer:
        return ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def _publish(self, step: int) -> None:
        """Make what Orbax has written outlast this machine, before an older checkpoint goes. It syncs only arrays."""
        if processes.is_leader():
            written = self._folder / str(step)
            sync([*written.rglob("*"), written, self._folder])

    def _delete(self, step: int) -> None:
        """Whatever an interruption leaves is an unfinished checkpoint."""
        shutil.rmtree((self._folder / str(step)).rename(self._folder / f"{step}{_UNFINISHED}"))

    def _delete_unfinished(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for folder in self._folder.glob(f"*{_UNFINISHED}/"):
            shutil.rmtree(folder)

    def _at_hand(self, step: int, item: str, abstract_state: Any) -> contextlib.AbstractContextManager[Path]:
        """A folder with what this process will read of an item, for the length of a block."""
        return contextlib.nullcontext(self._folder / str(step) / item)

    def _exists(self, name: str) -> bool:
        return (self._folder / name).exists()

    def _move(self, step: int, name: str) -> None:
        (self._folder / SET_ASIDE).mkdir(exist_ok=True)
        (self._folder / str(step)).rename(self._folder / name)


def _by_name(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): array for path, array in leaves}


def _signature(state: Any) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in _by_name(state).items()}


def _checksums(state: Any) -> dict[str, str]:
    return dict(zip(_by_name(state), checksums(jax.tree.leaves(state)), strict=True))


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _gist(error: Exception) -> str:
    """The first cause, less the places in its own source that TensorStore appends."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return str(error).partition(" [source locations=")[0].partition(" [tensorstore_spec=")[0] or type(error).__name__
