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
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from nybble.train import processes
from nybble.train.checkpoints import Checkpoints
from nybble.train.errors import UserError
from nybble.train.files import files_below
from nybble.train.storage import Remote

_RECEIPTS = "receipts"
_CHUNK = re.compile(r"state/.+/\d+(\.\d+)*")


class RemoteCheckpoints(Checkpoints):
    """The checkpoints under one prefix of a bucket."""

    def __init__(self, remote: Remote, keep: int | None) -> None:
        self._remote, self._keep = remote, keep
        with processes.leader_first():
            if processes.is_leader():
                self._delete_unfinished()
        self._staging = Path(tempfile.mkdtemp(prefix="nybble-checkpoints-"))
        self._location, self._manager = remote, _staging_manager(self._staging)
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="upload")
        self._upload: Future[None] | None = None

    def steps(self) -> list[int]:
        return list(filter(self._is_whole, self._steps()))

    def save(self, step: int, state: Any, description: dict[str, Any]) -> None:
        self._wait()
        super().save(step, state, description)
        self._upload = self._uploader.submit(self._send, step)

    def check(self) -> None:
        if self._upload is not None and self._upload.done():
            self._wait()

    def finish(self) -> None:
        self._wait()
        processes.wait_for_all()
        self._prune()

    def close(self) -> None:
        try:
            self._wait()
        finally:
            self._uploader.shutdown()
            shutil.rmtree(self._staging)
        super().close()

    def _wait(self) -> None:
        upload, self._upload = self._upload, None
        if upload is not None:
            upload.result()

    def _send(self, step: int) -> None:
        super().finish()
        local, remote = self._staging / str(step), self._remote / str(step)
        receipt = f"{_RECEIPTS}/{jax.process_index()}-of-{jax.process_count()}"
        (remote / f"{receipt}.started").write_bytes(b"")
        # Every process has the same metadata.
        remote.upload(local, [name for name in files_below(local) if processes.is_leader() or _CHUNK.fullmatch(name)])
        (remote / f"{receipt}.done").write_bytes(b"")
        shutil.rmtree(local)
        self._prune()

    @contextlib.contextmanager
    def _at_hand(self, step: int, item: str, abstract_state: Any) -> Iterator[Path]:
        local, remote = self._staging / str(step), self._remote / str(step)
        names = [f"{item}/{name}" for name in (remote / item).files()]
        local.mkdir()
        try:
            remote.download(local, [name for name in names if not _CHUNK.fullmatch(name)])
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # The reader names the damage.
                remote.download(local, sorted(set(_needed_chunks(local, abstract_state)).intersection(names)))
            yield local / item
        finally:
            shutil.rmtree(local)

    def _exists(self, name: str) -> bool:
        return bool((self._remote / name).names())

    def _move(self, step: int, name: str) -> None:
        (self._remote / str(step)).copy_to(self._remote / name)
        self._delete(step)

    def _steps(self) -> list[int]:
        return sorted(int(name) for name in self._remote.names() if name.isdecimal())

    def _is_whole(self, step: int) -> bool:
        done = [name for name in (self._remote / str(step) / _RECEIPTS).names() if name.endswith(".done")]
        return bool(done) and set(done) == {f"{index}-of-{len(done)}.done" for index in range(len(done))}

    def _delete_unfinished(self) -> None:
        """Their chunks and receipts would be taken for those of the next save of that step."""
        for step in itertools.filterfalse(self._is_whole, self._steps()):
            if not (self._remote / str(step) / _RECEIPTS).names():
                raise UserError(f"{self._remote / str(step)} was not uploaded by nybble; move it out of that folder")
            self._delete(step)

    def _prune(self) -> None:
        if self._keep is not None and processes.is_leader():
            for step in self.steps()[: -self._keep]:
                self._delete(step)

    def _delete(self, step: int) -> None:
        """In this order, whatever an interruption leaves is an unfinished upload."""
        remote = self._remote / str(step)
        names = remote.files()
        remote.delete([name for name in names if name.endswith(".done")])
        remote.delete([name for name in names if not name.startswith(_RECEIPTS)])
        remote.delete([name for name in names if name.endswith(".started")])


def _staging_manager(folder: Path) -> ocp.CheckpointManager:
    # With no primary host, each process makes and finishes a folder of its own.
    alone = ocp.options.MultiprocessingOptions(primary_host=None)
    arrays = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, ocp.type_handlers.ArrayHandler(primary_host=None))
    )
    handlers = {
        "state": ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, multiprocessing_options=alone, type_handler_registry=arrays
        ),
        "record": ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    }
    options = ocp.CheckpointManagerOptions(
        multiprocessing_options=alone, async_options=ocp.AsyncOptions(create_directories_asynchronously=False)
    )
    return ocp.CheckpointManager(folder, options=options, item_handlers=handlers)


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
