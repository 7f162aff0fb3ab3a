"""Runs and caches that version 0.1 left. Every hash here is one that it computed."""

import json
import lzma

import numpy as np
import pytest

from nybble.train.data import cache, load, prepare
from nybble.train.data.reading import corpus

TEXT = b'{"text": "tide"}\n'


def chat(**fields):
    turns = [("user", "Q", {}), ("assistant", "A", fields), ("user", "R", {}), ("assistant", "B", {})]
    return json.dumps({"messages": [{"role": role, "content": text, **more} for role, text, more in turns]}).encode()


# Each file, and whether its batches were right.
FILES = {
    "text.jsonl": (TEXT, True),
    "chat.jsonl": (chat(), True),
    "weight.jsonl": (chat(weight=0), False),
    "long.jsonl": (json.dumps({"prompt": "Q", "completion": "A" * 200}).encode(), False),
    "padded.jsonl.xz": (lzma.compress(TEXT) + bytes(4) + lzma.compress(TEXT), False),
    "text.jsonlines": (TEXT, False),
}
SAVED = {
    "text.jsonl": (5, "25c917795f930ad7cf9ff18c8daa6a1bc4634ea1db74556817f74a098ea95b82"),
    "chat.jsonl": (126, "544d1c6b16bb94bd438a36b5de67addd6b2cf5d3f86a5dce5f43b674ee2dfd36"),
    "weight.jsonl": (126, "544d1c6b16bb94bd438a36b5de67addd6b2cf5d3f86a5dce5f43b674ee2dfd36"),
    "long.jsonl": (202, "34b0b4afcd0c333e309c0f6b1f65ee1e15e5077ea077c6fc39accd8569ec6281"),
    "padded.jsonl.xz": (5, "25c917795f930ad7cf9ff18c8daa6a1bc4634ea1db74556817f74a098ea95b82"),
    "text.jsonlines": (17, "e6695e47100179e7bf6b8cb98d12b155ec4f307f14fa60a2628f672b90cb052a"),
}


@pytest.fixture
def resume(tmp_path, make_config):
    def resume(name, content):
        (tmp_path / name).write_bytes(content)
        data = load(make_config(train=tmp_path / name, seq_len=160, start_token=False, max_lost_answers=1), seed=0)
        tokens, sha256 = SAVED[name]
        saved = {"seed": 0, "seq_len": 160, "batch_size": 4, "mask_documents": True, "tokenizer": "bytes"}
        saved |= {"train": [{"weight": 1.0, "tokens": tokens, "sha256": sha256}], "end_token": 255}
        corrected, lines = data.corrected(saved)
        return corrected == data.fingerprint, lines

    return resume


@pytest.mark.parametrize("name", FILES)
def test_a_run_goes_on_and_says_so_only_where_its_batches_were_wrong(resume, name):
    content, was_right = FILES[name]
    resumes, lines = resume(name, content)
    assert resumes
    assert [name in line and "corrected" in line for line in lines] == [True] * (not was_right)


@pytest.mark.parametrize("name", ["text.jsonl", "weight.jsonl", "long.jsonl", "text.jsonlines"])
def test_data_that_the_user_changed_still_differs(resume, name):
    assert resume(name, FILES[name][0].replace(b"Q", b"X").replace(b"tide", b"time")) == (False, [])


@pytest.mark.parametrize(
    ("name", "reused"), [("text.jsonl", True), ("text.jsonlines", False), ("padded.jsonl.xz", False)]
)
def test_a_cache_entry_is_reused_unless_it_may_be_wrong(tmp_path, make_config, name, reused):
    (path := tmp_path / name).write_bytes(FILES[name][0])
    config = make_config(train=path)
    folder = cache.entry_folder(config.cache_dir, ["bytes", 255, None, "text", False, [corpus.stamp(path)]])
    cache.ensure_entry(folder, 256, lambda: [cache.Chunk(np.array([1, 255]), 1)])
    assert (prepare(config)[0].folder == folder) == reused
