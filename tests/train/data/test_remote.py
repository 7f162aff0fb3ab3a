import gzip
import io
import lzma

import buckets
import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from nybble.train.data import cache, encoding, load, prepare
from nybble.train.data.config import Source
from nybble.train.data.reading.files import find_files
from nybble.train.errors import UserError


@pytest.fixture(autouse=True)
def corpus(bucket):
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["c"]}), table)
    bucket |= {
        "b/set/a.txt": b"a",
        "b/set/b.jsonl.gz": gzip.compress(b'{"text": "b"}\n'),
        "b/set/deep/c.parquet": table.getvalue(),
        "b/set/deep.txt.xz": lzma.compress(b"d"),
        "b/set/README.md": b"notes",
        "b/set/.trash/e.txt": b"e",
        "b/notes/f.md": b"f",
    }


def tokens(config):
    (source,) = prepare(config)
    return bytes(cache.open_entry(source.folder).tokens), source.reused


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("gs://b/set/", ["a.txt", "b.jsonl.gz", "c.parquet", "deep.txt.xz"]),
        ("s3://b/**/*.md", ["f.md", "README.md"]),
        ("gs://b/set/**/*.txt", ["a.txt"]),
        ("gs://b/set/.trash/*", ["e.txt"]),
        (["gs://b/set/deep.txt.xz", "gs://b/set/d*"], ["deep.txt.xz"]),
    ],
)
def test_objects_are_found_once_and_in_order(path, expected):
    assert [file.name for file in find_files(Source(path=path))] == expected


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gs://b/se", "gs://b/se: no such object or folder"),
        ("s3://b/set/*.zst", "matches no object"),
        ("gs://b/notes", r"holds no file ending in .* gs://b/notes/\*\*/\*.md"),
        ("gs://", "name of a bucket"),
    ],
)
def test_bad_urls_are_named(path, message):
    with pytest.raises(UserError, match=message):
        find_files(Source(path=path))


def test_a_corpus_moved_to_a_bucket_is_the_same_data(bucket, make_config, tmp_path):
    for key, content in bucket.items():
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(content)
    local, remote = (load(make_config(train=path), seed=0) for path in (tmp_path / "b/set", "gs://b/set"))
    assert remote.fingerprint == local.fingerprint
    assert tokens(make_config(train="gs://b/set")) == (b"a\xffb\xffc\xffd\xff", True)


def test_a_replaced_object_is_tokenised_again(bucket, make_config):
    config = make_config(train="s3://b/set/a.txt")
    assert tokens(config) == (b"a\xff", False)
    bucket["b/set/a.txt"] = b"z"
    assert tokens(config) == (b"z\xff", False)


def test_an_object_replaced_while_read_is_refused(bucket, make_config, monkeypatch):
    encode = encoding._encode_text
    monkeypatch.setattr(encoding, "_encode_text", lambda *args: bucket.update({"b/set/a.txt": b"z"}) or encode(*args))
    with pytest.raises(UserError, match="changed while it was being read"):
        prepare(make_config(train="gs://b/set/a.txt"))


@pytest.mark.parametrize("name", ["b.jsonl.gz", "deep/c.parquet"])
def test_a_lost_connection_is_not_blamed_on_the_file(make_config, monkeypatch, name):
    class Breaking(io.BytesIO):
        def readinto(self, buffer):
            raise ConnectionResetError("by peer")

    monkeypatch.setattr(buckets.Bucket, "_open", lambda self, path, **_: Breaking(self.cat_file(path)))
    with pytest.raises(UserError, match=f"^gs://b/set/{name}: object storage failed with ConnectionResetError"):
        prepare(make_config(train=f"gs://b/set/{name}"))


def test_a_missing_library_is_named(monkeypatch):
    def missing(scheme):
        raise ImportError(scheme)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(UserError, match="needs s3fs; install it, or nybble's `s3` extra"):
        find_files(Source(path="s3://b/set"))
