import errno
import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from nybble.train.data import cache
from nybble.train.errors import UserError

CHUNKS = [cache.Chunk(np.array([1, 2]), 0), cache.Chunk(np.array([258, 0]), 1)]


@pytest.fixture
def folder(tmp_path):
    return cache.entry_folder(tmp_path, "key")


def test_layout_of_format_1(folder):
    cache.ensure_entry(folder, 300, lambda: CHUNKS)
    data = bytes([1, 0, 2, 0, 2, 1, 0, 0])
    assert (folder / "tokens.bin").read_bytes() == data
    assert json.loads((folder / "manifest.json").read_text()) == {
        "format": 1,
        "dtype": "<u2",
        "documents": 1,
        "tokens": 4,
        "sha256": hashlib.sha256(data).hexdigest(),
    }


@pytest.mark.parametrize(("vocab_size", "size"), [(256, 1), (257, 2), (65536, 2), (65537, 4)])
def test_narrowest_type_holds_the_last_id(folder, vocab_size, size):
    cache.ensure_entry(folder, vocab_size, lambda: [cache.Chunk(np.array([vocab_size - 1]), 1)])
    tokens = cache.open_entry(folder).tokens
    assert (tokens.tolist(), tokens.itemsize) == ([vocab_size - 1], size)


def test_one_of_several_writers_does_the_work(folder):
    def slow_chunks():
        time.sleep(0.1)
        return CHUNKS

    with ThreadPoolExecutor(3) as pool:
        reused = pool.map(lambda _: cache.ensure_entry(folder, 300, slow_chunks), range(3))
    assert sorted(reused) == [False, True, True]


def test_full_disk_leaves_no_entry(folder):
    def failing_chunks():
        yield CHUNKS[0]
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match="cannot write the token cache: No space left"):
        cache.ensure_entry(folder, 300, failing_chunks)
    assert not [path for path in folder.parent.iterdir() if path.is_dir()]


def test_remains_of_a_killed_writer_are_replaced(folder):
    folder.with_suffix(".partial").mkdir()
    (folder.with_suffix(".partial") / "tokens.bin").write_bytes(bytes(99))
    assert not cache.ensure_entry(folder, 300, lambda: CHUNKS)
    assert cache.open_entry(folder).tokens.tolist() == [1, 2, 258, 0]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tokens.bin", lambda data: data[:-2], "holds 3 tokens of 4"),
        ("tokens.bin", lambda data: b"", "empty"),
        ("tokens.bin", lambda data: bytes(len(data)), "does not match the SHA-256"),
        ("manifest.json", lambda data: data[:-2], "manifest.json is damaged"),
        ("manifest.json", lambda data: data.replace(b"<u2", b"O"), "manifest.json is damaged"),
        ("manifest.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "it has format 2"),
    ],
)
def test_damaged_entry_is_named(folder, name, damage, message):
    cache.ensure_entry(folder, 300, lambda: CHUNKS)
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(UserError, match=f"{folder.name}: .*{message}.*delete this folder"):
        cache.open_entry(folder)


@pytest.mark.parametrize("name", ["tokens.bin", "ends.bin", "answers.bin"])
def test_a_large_entry_is_read_again_only_once_a_file_is_touched(folder, monkeypatch, caplog, name):
    monkeypatch.setattr(cache, "ALWAYS_VERIFIED_TOKENS", 1)
    cache.ensure_entry(folder, 300, lambda: [cache.Chunk(np.array([1, 2]), 1, np.array([2]), np.array([False, True]))])
    cache.open_entry(folder)
    assert "verifying" not in caplog.text
    time.sleep(0.02)  # A file system's clock ticks every few milliseconds.
    (folder / name).write_bytes(content := (folder / name).read_bytes())
    cache.open_entry(folder), cache.open_entry(folder)
    assert caplog.text.count("verifying") == 1
    time.sleep(0.02)
    (folder / name).write_bytes(bytes(len(content)))
    with pytest.raises(UserError, match="does not match the SHA-256"):
        cache.open_entry(folder)


@pytest.mark.parametrize(("variable", "expected"), [("/xdg", "/xdg"), ("", "/home/ada/.cache")])
def test_default_place(monkeypatch, variable, expected):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("XDG_CACHE_HOME", variable)
    assert cache.entry_folder(None, "key").parent == Path(expected, "nybble", "tokens")
