import bz2
import gzip
import json
import lzma
import random
import sys

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from nybble.train.data import readers
from nybble.train.errors import UserError

TEXTS = ["Café\u2028au lait\r\n", "二つ目 🙂", "third"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
COMPRESSORS = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": zstandard.compress,
}


@pytest.fixture
def read(tmp_path):
    def reject(fault):
        raise fault

    def read(name, content, text_field="text"):
        path = tmp_path / name
        path.write_bytes(content)
        with path.open("rb") as file:
            return list(readers.read_records(file, path, text_field, reject))

    return read


def documents(texts):
    return [readers.Piece(text, ends_document=True) for text in texts]


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_and_line_endings(read, encoding, newline):
    def saved(text):
        return ("\ufeff" + text.replace("\n", newline)).encode(encoding)

    assert read("a.jsonl", saved(LINES)) == documents(TEXTS)
    for ending in ("", "\n", "\n\n"):
        assert read("a.txt", saved("Café\n\n🙂" + ending)) == documents(["Café\n\n🙂"])


def test_blank_lines_and_documents_are_passed_over(read):
    content = "\n  \n" + LINES + '{"text": " "}\n\n\ufeff' + LINES.rstrip()
    assert read("a.JSONL", content.encode()) == documents(TEXTS * 2)
    assert read("a.txt", b" \n") == []


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_archives(read, suffix):
    archive = COMPRESSORS[suffix](LINES.encode())
    assert read(f"a.jsonl.{suffix}", archive + archive) == documents(TEXTS * 2)
    assert read("misnamed.jsonl", archive) == documents(TEXTS)
    assert read(f"a.txt.{suffix}", COMPRESSORS[suffix]("Café".encode("utf-16"))) == documents(["Café"])


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_truncation_of_an_archive_is_noticed(read, suffix):
    archive = COMPRESSORS[suffix](LINES.encode())
    for length in range(10, len(archive)):
        with pytest.raises(UserError, match=f"a.jsonl.{suffix}: the archive is truncated"):
            read(f"a.jsonl.{suffix}", archive[:length])


def test_zstd_frames_longer_than_a_read(read):
    text = random.Random(0).randbytes(50_000).hex()
    frame = zstandard.compress(text.encode())
    skippable = b"\x50\x2a\x4d\x18\x01\0\0\0?"
    assert "".join(piece.text for piece in read("a.txt.zst", (skippable + frame) * 2)) == text * 2
    with pytest.raises(UserError, match="truncated or damaged"):
        read("a.txt.zst", frame + b"stray bytes")


def test_parquet_names_its_missing_library(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="needs pyarrow"):
        read("a.parquet", b"")


@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.large_string()])
def test_parquet(read, kind):
    content = parquet(id=[1, 2, 3], body=pyarrow.array(TEXTS, kind))
    assert read("a.parquet", content, "body") == documents(TEXTS)


@pytest.mark.parametrize("text", ["one  two\n three " * 20, "無" * 100, "x" * 16, "word" + " " * 60])
def test_long_text_comes_in_bounded_pieces(read, monkeypatch, text):
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", 16)
    pieces = read("a.txt", text.encode())
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.ends_document for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert max(len(piece.text) for piece in pieces) <= 48


def test_long_text_is_cut_before_a_word(read, monkeypatch):
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", 16)
    _, *later = read("a.txt", b"one two.\n\n  six " * 20)
    assert later
    assert all(piece.text.startswith((" two", " one")) for piece in later)


BAD_FILES = [
    ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3, column 10: Unterminated string"),
    ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', r"line 2: no field 'text' \(found 'body'\); data.text_field"),
    ("a.jsonl", b'{"text": null}', "line 1: 'text' must be a string, but is null"),
    ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* half of a Unicode character"),
    ("a.jsonl", b'"text"', "line 1: found a value of type str"),
    ("a.json", b'[\n{"text": "a"}]', "line 1: found a JSON array"),
    ("a.jsonl", b'{"a":' * 100_000, "line 1: the JSON is nested too deeply"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: byte 0xe9 is not valid"),
    ("a.txt", b"line\n" * 40_000 + b"caf\xe9", "line 40001: byte 0xe9 is not valid"),
    ("a.txt", "text".encode("utf-16-le"), "line 1: .* UTF-16 with no byte-order mark"),
    ("a.txt", "text".encode("utf-16")[:-1], "not valid utf-16"),
    ("a.csv", b"id,text\n1,a\n", "tables are not read"),
    ("a.parquet", parquet(text=TEXTS)[:-9], "a.parquet: truncated, damaged or not Parquet"),
    ("a.parquet", parquet(body=TEXTS), r"no field 'text' \(found 'body'\)"),
    ("a.parquet", parquet(text=["a", "b", None]), "row 3: 'text' must be a string, but is null"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[case[-1] for case in BAD_FILES])
def test_bad_files_are_named_with_place_and_cause(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_overlong_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(readers, "MAX_LINE_CHARACTERS", 20)
    with pytest.raises(UserError, match="line 1: a line must be shorter than 20"):
        read("a.jsonl", LINES.encode())
