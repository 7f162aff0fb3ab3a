"""Object storage for the tests: a quick stand-in in memory, and an S3 server on 127.0.0.1 for the real clients."""

import contextlib
import hashlib
import io
import logging
import os
import threading
from collections.abc import MutableMapping

import fsspec
import tensorstore as ts

from nybble.train.storage.remote import Remote

_real_kvstore = Remote.kvstore


class Objects(MutableMapping):
    """Contents by bucket and key, kept where both fsspec's stand-in and TensorStore find them."""

    def __init__(self):
        self.kvstore = ts.KvStore.open("memory://").result()

    def __getitem__(self, key):
        return self.kvstore[key]

    def __setitem__(self, key, content):
        self.kvstore[key] = content

    def __delitem__(self, key):
        del self.kvstore[key]

    def __iter__(self):
        return iter(sorted(key.decode() for key in self.kvstore.list().result()))

    def __len__(self):
        return len(self.kvstore.list().result())

    def __ior__(self, others):
        self.update(others)
        return self


class Bucket(fsspec.AbstractFileSystem):
    """Stands in for gcsfs and s3fs. Like a bucket, it has keys and no folders."""

    protocol = ("gs", "s3")
    cachable = False
    objects = None

    def ls(self, path, detail=True, **_):
        entries = {}
        for key in self.objects:
            name = "/".join(key.split("/")[: path.count("/") + 2])
            if name == key and (key == path or key.startswith(f"{path}/")):
                content = self.objects.get(key, b"")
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

    def cp_file(self, path1, path2, **_):
        self.pipe_file(path2, self.cat_file(path1))


def install():
    """Puts an empty stand-in behind gs:// and s3://, for fsspec and for TensorStore, and returns its objects."""
    Bucket.objects = Objects()
    for scheme in Bucket.protocol:
        fsspec.register_implementation(scheme, Bucket, clobber=True)
    Remote.kvstore = _kvstore
    return Bucket.objects


def _kvstore(remote):
    if fsspec.get_filesystem_class(remote.scheme) is Bucket:
        return Bucket.objects.kvstore / f"{remote.path}/"
    assert remote.bucket_spec()["endpoint"].startswith("http://127.0.0.1:")
    return _real_kvstore(remote)


class S3Server:
    """moto's S3. A test can watch its `requests`, and answer or hold up some of them with `intercept`."""

    def __init__(self):
        from moto.server import create_backend_app

        self._moto, self._one_at_a_time = create_backend_app("s3"), threading.Lock()
        self.requests = []
        self.intercept = None

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        request = Request(environ)
        self.requests.append((request.method, request.path))
        if self.intercept and (answer := self.intercept(request)):
            request.get_data()
            return Response(answer[1], answer[0], content_type="application/xml")(environ, start_response)
        with self._one_at_a_time:  # moto's state is not safe from threads.
            return list(self._moto(environ, start_response))

    @contextlib.contextmanager
    def serving(self):
        """Gives the variables that send a process's clients here, and keep them from looking anywhere else."""
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        with make_server("127.0.0.1", 0, self, threaded=True) as server:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield {
                    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
                    "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.port}",
                    "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
                    "AWS_DEFAULT_REGION": "us-east-1",
                    "AWS_ACCESS_KEY_ID": "testing",
                    "AWS_SECRET_ACCESS_KEY": "testing",
                    "AWS_EC2_METADATA_DISABLED": "true",
                    "AWS_CONFIG_FILE": os.devnull,
                    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                }
            finally:
                server.shutdown()
