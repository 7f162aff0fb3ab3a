"""Files and folders on object storage, reached through fsspec, or through TensorStore where that serves better."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import re
from collections.abc import Buffer, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nybble.train.errors import UserError

if TYPE_CHECKING:
    import fsspec
    import tensorstore as ts

_BACKENDS = {"gs": "gcsfs", "s3": "s3fs"}
"""Each scheme's library. The extra that installs it is named after the scheme."""
_AWS_ENDPOINT = re.compile(r"https://s3(\.(?!us-gov)[\w-]+)?\.amazonaws\.com")
_ACCESS_FAILURE = re.compile(
    r"^(PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED):"
    r"|\[curl_code=|\[http_response_code='(?!404|416)"
)


def is_url(text: str) -> bool:
    return "://" in text


@dataclasses.dataclass(frozen=True)
class Remote:
    """An object in a bucket, or the prefix that a folder of them shares. Any failure to reach it is a UserError."""

    scheme: str
    path: str
    """The bucket, and the key within it."""

    @classmethod
    def parse(cls, url: str) -> Self:
        """Raises ValueError for a URL that names no bucket. Nothing is contacted."""
        scheme, _, path = url.partition("://")
        if scheme not in _BACKENDS:
            raise ValueError(f"only {' and '.join(f'{known}://' for known in _BACKENDS)} URLs are supported")
        if not path.partition("/")[0]:
            raise ValueError(f"{scheme}:// must be followed by the name of a bucket")
        return cls(scheme, path.rstrip("/"))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, path=self.path.rpartition("/")[0])

    def kvstore(self) -> "ts.KvStore":
        """This folder, for TensorStore, which has clients of its own."""
        prefix = f"{self.path}/".partition("/")[2]
        with reporting_failures(self):
            return _open_bucket(json.dumps(self.bucket_spec())) / prefix

    def bucket_spec(self) -> dict[str, object]:
        """Points TensorStore at this bucket on the server that fsspec uses, in whatever way that was configured."""
        bucket = self.path.partition("/")[0]
        if self.scheme == "gs":
            return {"driver": "gcs", "bucket": bucket}
        spec: dict[str, object] = {"driver": "s3", "bucket": bucket}
        with self._filesystem() as filesystem:
            client = filesystem.s3.meta
        # For AWS itself, TensorStore asks for the bucket's region, which need not be the configured one.
        if not _AWS_ENDPOINT.fullmatch(client.endpoint_url):
            spec |= {"endpoint": client.endpoint_url.rstrip("/"), "aws_region": client.region_name}
        if "AWS_ACCESS_KEY_ID" in os.environ:  # Its default search finds these too, but logs errors on the way.
            spec["aws_credentials"] = {"type": "environment"}
        return spec

    def is_file(self) -> bool:
        with self._filesystem() as filesystem:
            try:  # fsspec's own isfile answers no when access is denied.
                return filesystem.info(self.path)["type"] == "file"
            except FileNotFoundError:
                return False

    def names(self) -> list[str]:
        """What lies directly in this folder now, files and folders alike."""
        with self._filesystem() as filesystem:
            filesystem.invalidate_cache()
            try:
                paths = filesystem.ls(self.path, detail=False)
            except FileNotFoundError:
                return []
        return sorted(self._relative(paths))

    def files(self) -> list[str]:
        """Every object below this folder now, by its relative path."""
        with self._filesystem() as filesystem:
            filesystem.invalidate_cache()
            paths = filesystem.find(self.path)
        # Web consoles mark a folder with an empty object whose key ends in a slash.
        return sorted(self._relative([path for path in paths if not path.endswith("/")]))

    def matches(self) -> list[Self]:
        """The objects that this glob matches, by name."""
        with self._filesystem() as filesystem:
            filesystem.invalidate_cache()
            found = filesystem.glob(self.path, detail=True)
        paths = (path.lstrip("/") for path, info in found.items() if info["type"] == "file" and not path.endswith("/"))
        return [dataclasses.replace(self, path=path) for path in sorted(paths)]

    def size(self) -> int:
        with self._filesystem() as filesystem:
            return filesystem.size(self.path)

    def version(self) -> list[Any]:
        """Changes when the object is replaced. After a listing, this needs no request of its own."""
        with self._filesystem() as filesystem:
            info = filesystem.info(self.path)
        return [info["size"], info.get("generation"), info.get("ETag")]

    @contextlib.contextmanager
    def open(self) -> Iterator["io.BufferedReader[Any]"]:
        """Streams the object's bytes."""
        with self._filesystem() as filesystem:
            file = filesystem.open(self.path, "rb")
        with file, io.BufferedReader(_Reader(file, self)) as reader:
            yield reader
        filesystem.invalidate_cache(self.path)  # So that `version` notices a change made meanwhile.

    def read_bytes(self) -> bytes:
        with self._filesystem() as filesystem:
            return filesystem.cat_file(self.path)

    def write_bytes(self, content: bytes) -> None:
        with self._filesystem() as filesystem:
            filesystem.pipe_file(self.path, content)

    def download(self, folder: Path, names: list[str]) -> None:
        """Copy these files of this folder into a local one, many at a time."""
        if names:
            with self._filesystem() as filesystem:
                filesystem.get(self._paths(names), [str(folder / name) for name in names])

    def copy_to(self, other: Self) -> None:
        """Copy every object below this folder, within the store."""
        names = self.files()
        with self._filesystem() as filesystem:
            filesystem.copy(self._paths(names), other._paths(names))

    def delete(self, names: list[str]) -> None:
        """Delete these files of this folder."""
        # fsspec's `rm` would read the names as globs, and s3fs drops the errors of a bulk delete.
        folder = self.kvstore()
        with reporting_failures(self):
            for deletion in [folder.write(name, None) for name in names]:
                deletion.result()

    def _paths(self, names: list[str]) -> list[str]:
        return [(self / name).path for name in names]

    def _relative(self, paths: list[str]) -> list[str]:
        prefix, keys = f"{self.path}/", (path.strip("/") for path in paths)
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    @contextlib.contextmanager
    def _filesystem(self) -> Iterator["fsspec.AbstractFileSystem"]:
        import fsspec

        try:
            filesystem_class = fsspec.get_filesystem_class(self.scheme)
        except ImportError as error:
            library = _BACKENDS[self.scheme]
            raise UserError(f"{self}: needs {library}; install it, or nybble's `{self.scheme}` extra") from error
        with reporting_failures(self):
            yield filesystem_class()


@functools.cache
def _open_bucket(spec: str) -> "ts.KvStore":
    """A process opens each bucket once, since every client looks for credentials anew."""
    import tensorstore as ts

    # The limits are well above what a save has in flight, so that the renewal of a lock never queues behind it.
    context = ts.Context({f"{driver}_request_concurrency": {"limit": 256} for driver in ("gcs", "s3")})
    return ts.KvStore.open(json.loads(spec), context=context).result()


class _Reader(io.RawIOBase):
    """Reports a failed request as such, where a decompressor above it would blame the file's content."""

    def __init__(self, file: io.BufferedIOBase, remote: Remote) -> None:
        self._file, self._remote = file, remote

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Buffer) -> int:
        with reporting_failures(self._remote):
            return self._file.readinto(buffer)


@contextlib.contextmanager
def reporting_failures(remote: Remote) -> Iterator[None]:
    """Turns a client's error into a UserError that names the object."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The clients' network and credential errors have no common base.
        raise UserError(f"{remote}: object storage failed with {type(error).__name__}: {_message(error)}") from error


def is_access_failure(error: Exception) -> bool:
    """Whether TensorStore failed to reach a file or was denied it, which says nothing about the file's content."""
    return bool(_ACCESS_FAILURE.search(str(error)))


def first_cause(error: Exception) -> str:
    """The message of the error that began a chain."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return _message(error) or type(error).__name__


def _message(error: Exception) -> str:
    """Leaves out the places in its own source, and the specification, that TensorStore appends."""
    return re.sub(r" \[(source locations|tensorstore_spec)=.*", "", str(error), flags=re.DOTALL)
