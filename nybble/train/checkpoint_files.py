"""An Orbax item that keeps named files in a checkpoint as they are, such as the tokenizer."""

import dataclasses
from collections.abc import Mapping

import orbax.checkpoint as ocp
from etils import epath

from nybble.train import processes


class FilesHandler(ocp.AsyncCheckpointHandler):
    """Writes the files in the background, from process 0. They are read back without Orbax."""

    async def async_save(self, directory: epath.Path, args: "FilesSave") -> list[ocp.Future]:
        async def write() -> None:
            for name, content in args.files.items() if processes.is_leader() else ():
                (directory / name).parent.mkdir(exist_ok=True)
                (directory / name).write_bytes(content)

        return [ocp.future.CommitFutureAwaitingContractedSignals(write())]

    def save(self, directory: epath.Path, args: "FilesSave") -> None:
        raise NotImplementedError

    def restore(self, directory: epath.Path) -> None:
        raise NotImplementedError


@ocp.args.register_with_handler(FilesHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class FilesSave(ocp.args.CheckpointArgs):
    files: Mapping[str, bytes]
