"""Checkpoints on object storage, for processes that need share no disk.

Orbax writes each array as Zarr, a file to a chunk, and each process writes only its own chunks. So every process saves
into a temporary folder and uploads what it finds there, and together the uploads make an ordinary Orbax checkpoint.
A bucket cannot rename a folder, so each process leaves receipts: `2-of-8.started` before its files and `2-of-8.done`
after them. A checkpoint counts once every process's `done` is there.
"""

import contextlib
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from nybble.train import processes
from nybble.train.checkpoint_files import FilesHandler
from nybble.train.checkpoints import STEP, Checkpoints
from nybble.train.errors import UserError
from nybble.train.files import files_below
from nybble.train.storage import Remote

_RECEIPTS = "receipts"
_CHUNK = re.compile(r"state/.+/\d+(\.\d+)*")


class RemoteCheckpoints(Checkpoints):
    """The checkpoints under one prefix of a bucket."""

    def __init__(self, remote: Remote, keep: int | None, read_only: bool = False) -> None:
        self._remote, self._staging = remote, tempfile.TemporaryDirectory(prefix="nybble-checkpoints-")
        super().__init__(Path(self._staging.name), keep, read_only)
        self._location = remote

    def steps(self) -> list[int]:
        return list(filter(self._is_whole, self._steps()))

    def close(self) -> None:
        with self._staging:
            super().close()

    def _make_writer(self) -> ocp.AsyncCheckpointer:
        # With no primary host, each process makes and finishes a folder of its own.
        alone = ocp.options.MultiprocessingOptions(primary_host=None)
        at_once = ocp.AsyncOptions(create_directories_asynchronously=False)
        arrays = ocp.type_handlers.create_type_handler_registry(
            (jax.Array, ocp.type_handlers.ArrayHandler(primary_host=None))
        )
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(multiprocessing_options=alone, async_options=at_once),
            state=ocp.PyTreeCheckpointHandler(
                use_ocdbt=False, multiprocessing_options=alone, type_handler_registry=arrays
            ),
            files=FilesHandler(),
            record=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
        )
        return ocp.AsyncCheckpointer(handler, multiprocessing_options=alone, async_options=at_once)

    def _publish(self, step: int) -> None:
        local, remote = self._folder / str(step), self._remote / str(step)
        receipt = f"{_RECEIPTS}/{jax.process_index()}-of-{jax.process_count()}"
        (remote / f"{receipt}.started").write_bytes(b"")
        # Every process has the same metadata.
        remote.upload(local, [name for name in files_below(local) if processes.is_leader() or _CHUNK.fullmatch(name)])
        (remote / f"{receipt}.done").write_bytes(b"")
        shutil.rmtree(local)

    @contextlib.contextmanager
    def _at_hand(self, step: int, item: str, abstract_state: Any) -> Iterator[Path]:
        local, remote = self._folder / str(step), self._remote / str(step)
        names = [f"{item}/{name}" for name in (remote / item).files()]
        local.mkdir()
        try:
            remote.download(local, [name for name in names if not _CHUNK.fullmatch(name)])
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # The reader names the damage.
                needed = names if abstract_state is None else set(_needed_chunks(local, abstract_state))
                remote.download(local, [name for name in names if name in needed and _CHUNK.fullmatch(name)])
            yield local / item
        finally:
            shutil.rmtree(local)

    def _exists(self, name: str) -> bool:
        return bool((self._remote / name).names())

    def _move(self, step: int, name: str) -> None:
        (self._remote / str(step)).copy_to(self._remote / name)
        self._delete(step)

    def _steps(self) -> list[int]:
        return sorted(int(name) for name in self._remote.names() if STEP.fullmatch(name))

    def _is_whole(self, step: int) -> bool:
        done = [name for name in (self._remote / str(step) / _RECEIPTS).names() if name.endswith(".done")]
        return bool(done) and set(done) == {f"{index}-of-{len(done)}.done" for index in range(len(done))}

    def _delete_unfinished(self) -> None:
        """Their chunks and receipts would be taken for those of the next save of that step."""
        for step in itertools.filterfalse(self._is_whole, self._steps()):
            if not (self._remote / str(step) / _RECEIPTS).names():
                raise UserError(f"{self._remote / str(step)} was not uploaded by nybble; move it out of that folder")
            self._delete(step)

    def _delete(self, step: int) -> None:
        """In this order, whatever an interruption leaves is an unfinished upload."""
        remote = self._remote / str(step)
        names = remote.files()
        remote.delete([name for name in names if name.endswith(".done")])
        remote.delete([name for name in names if not name.startswith(_RECEIPTS)])
        remote.delete([name for name in names if name.endswith(".started")])


def _needed_chunks(checkpoint: Path, abstract_state: Any) -> Iterator[str]:
    """The files that overlap the shards of this process's devices."""
    for path, leaf in jax.tree.leaves_with_path(abstract_state):
        array = f"state/{jax.tree_util.keystr(path, simple=True, separator='.')}"
        chunk_shape = json.loads((checkpoint / array / ".zarray").read_bytes())["chunks"]
        for shard in set(leaf.sharding.addressable_devices_indices_map(leaf.shape).values()):
            spans = [range(size)[part] for size, part in zip(leaf.shape, shard, strict=True)]
            grid = [range(span.start // n, -(-span.stop // n)) for span, n in zip(spans, chunk_shape, strict=True)]
            for position in itertools.product(*grid):
                yield f"{array}/{'.'.join(map(str, position)) or 0}"
