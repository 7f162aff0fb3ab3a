"""A stand-in for gs:// and s3:// that keeps its objects in a mapping. Like a bucket, it has keys and no folders.

Run as a script, it is the nybble command, with the mapping that `serve` shares at the socket in the first argument.
"""

import contextlib
import hashlib
import io
import sys
import threading
from multiprocessing.managers import BaseManager, DictProxy

import fsspec


class Bucket(fsspec.AbstractFileSystem):
    protocol = ("gs", "s3")
    cachable = False
    objects = None

    def ls(self, path, detail=True, **_):
        objects = self.objects.copy()
        entries = {}
        for key, content in objects.items():
            name = "/".join(key.split("/")[: path.count("/") + 2])
            if name == key and (key == path or key.startswith(f"{path}/")):
                entries[key] = {"type": "file", "size": len(content), "ETag": hashlib.md5(content).hexdigest()}
            elif key.startswith(f"{path}/"):
                entries[name] = {"type": "directory", "size": 0}
        if not entries:
            raise FileNotFoundError(path)
        return [{"name": name} | entry for name, entry in entries.items()] if detail else list(entries)

    def _open(self, path, mode="rb", **_):
        return io.BytesIO(self.cat_file(path))

    def cat_file(self, path, **_):
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path]

    def pipe_file(self, path, value, **_):
        self.objects[path] = value

    def put_file(self, lpath, rpath, **_):
        with fsspec.open(lpath) as file:
            self.pipe_file(rpath, file.read())

    def cp_file(self, path1, path2, **_):
        self.pipe_file(path2, self.cat_file(path1))

    def rm_file(self, path):
        del self.objects[path]


def install(objects):
    Bucket.objects = objects
    for scheme in Bucket.protocol:
        fsspec.register_implementation(scheme, Bucket, clobber=True)


class _Manager(BaseManager):
    pass


_Manager.register("objects", lambda: Bucket.objects, DictProxy)


@contextlib.contextmanager
def serve(socket):
    """Shares this process's objects with others, at a Unix socket."""
    server = _Manager(str(socket), b"buckets").get_server()

    def accept():
        with contextlib.suppress(OSError):  # The listener was closed.
            while True:
                threading.Thread(target=server.handle_request, args=[server.listener.accept()], daemon=True).start()

    server.stop_event = threading.Event()
    threading.Thread(target=accept, daemon=True).start()
    with server.listener:
        yield


if __name__ == "__main__":
    from nybble.train.cli import main

    manager = _Manager(sys.argv.pop(1), b"buckets")
    manager.connect()
    install(manager.objects())
    main()
