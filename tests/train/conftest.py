import itertools
import os

import buckets
import fsspec
import pytest

from nybble.train.storage.remote import Remote

_bucket_numbers = itertools.count()


@pytest.fixture(autouse=True)
def bucket():
    """The objects behind gs:// and s3://, by bucket and key. Every test has it, so none can reach a real service."""
    return buckets.install()


@pytest.fixture(scope="session")
def _s3_server():
    server = buckets.S3Server()
    with server.serving() as variables:
        yield server, variables


@pytest.fixture
def s3(_s3_server, bucket, monkeypatch):
    """An S3 server, which the real clients use for s3:// here and in child processes. `s3.root` is a new bucket."""
    import s3fs

    server, variables = _s3_server
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3")) or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": variables["AWS_ENDPOINT_URL"]})
    fsspec.register_implementation("s3", s3fs.S3FileSystem, clobber=True)
    server.root, server.intercept = Remote("s3", f"bucket-{next(_bucket_numbers)}"), None
    fsspec.filesystem("s3").mkdir(server.root.path)
    server.requests.clear()
    return server
