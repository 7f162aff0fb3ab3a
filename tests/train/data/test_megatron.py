import itertools
import struct

import numpy as np
import pytest

from nybble.train.data import load, prepare
from nybble.train.data.reading import megatron
from nybble.train.errors import UserError

# Each document is a list of sequences, as when Megatron splits sentences.
DOCUMENTS = [[[1, 2], [3]], [], [[4, 5, 6, 7]], [[8, 9]]]


def write(prefix, documents=DOCUMENTS, dtype="<u2"):
    sequences = [np.array(each, dtype) for document in documents for each in document]
    firsts = [0, *itertools.accumulate(map(len, documents))]
    offsets = [0, *itertools.accumulate(each.nbytes for each in sequences)][:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(sequences), len(firsts))
    arrays = struct.pack(f"<{len(sequences)}i{len(offsets) + len(firsts)}q", *map(len, sequences), *offsets, *firsts)
    prefix.with_name(f"{prefix.name}.idx").write_bytes(header + arrays)
    prefix.with_name(f"{prefix.name}.bin").write_bytes(b"".join(each.tobytes() for each in sequences))


@pytest.mark.parametrize("name", ["set.v1", "set.v1.bin", "set.v1.idx", "set*", ""])
def test_every_name_gives_the_documents_of_the_index(tmp_path, make_config, name):
    write(tmp_path / "set.v1")
    (batch,) = load(make_config(train="builtin:random", valid=tmp_path / name), seed=0).valid_batches()
    assert batch.inputs[0].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert batch.targets[0].tolist() == [2, 3, -1, 5, 6, 7, -1, 9]
    assert batch.positions[0].tolist() == [0, 1, 2, 0, 1, 2, 3, 0]
    assert not list(tmp_path.glob("cache/*/tokens.bin"))


def test_rows_run_across_files_of_different_types(tmp_path, make_config, monkeypatch):
    monkeypatch.setattr(megatron, "_CHUNK_TOKENS", 3)
    write(tmp_path / "a"), write(tmp_path / "b", [[[10, 11, 12]], [[13]]], "<i4")
    config = make_config(train="builtin:random", valid=tmp_path / "*.bin", seq_len=6)
    (batch,) = load(config, seed=0).valid_batches()
    assert batch.inputs[1].tolist() == [7, 8, 9, 10, 11, 12]
    assert batch.segment_ids[1].tolist() == [1, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("token", [256, -1])
def test_an_id_beyond_the_vocabulary(tmp_path, make_config, token):
    write(tmp_path / "a", [[[1, 2, token]]], "<i4")
    with pytest.raises(UserError, match=f"a.bin, token 3: the id {token} is not among the tokenizer's 256"):
        prepare(make_config(train=tmp_path / "a"))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.bin", lambda data: data[:-2], "holds 16 bytes, where a.idx describes 18"),
        ("a.bin", lambda data: bytes(len(data)), "holds only zeros"),
        ("a.idx", lambda data: data[:-1], "truncated"),
        ("a.idx", lambda data: data[:12], "truncated"),
        ("a.idx", lambda data: b"TNTIDX" + data[6:], "not an index"),
        ("a.idx", lambda data: data[:34] + b"\x01" + data[35:], "damaged"),
    ],
)
def test_damage_after_a_first_start_is_noticed(tmp_path, make_config, name, damage, message):
    write(tmp_path / "a")
    prepare(config := make_config(train=tmp_path / "a"))
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        prepare(config)


def test_tokens_without_their_index(tmp_path, make_config):
    (tmp_path / "a.bin").write_bytes(b"ab")
    with pytest.raises(UserError, match=r"needs both its \.bin and its \.idx"):
        prepare(make_config(train=tmp_path / "a.bin"))


def test_a_row_of_documents_with_one_token_is_passed_over(tmp_path, make_config):
    write(tmp_path / "a", [[[1, 2]], [[3]], [[4]], [[5]], [[6, 7]]])
    data = load(make_config(train=tmp_path / "a", valid=tmp_path / "a", seq_len=2, batch_size=1), seed=0)
    assert [batch.targets.tolist() for batch in data.valid_batches()] == [[[2, -1]], [[-1, 7]]]
