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

from nybble.train.data import DataConfig
from nybble.train.data.reading import json_files, readers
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

    def read(name, content, **keys):
        path = tmp_path / name
        path.write_bytes(content)
        with path.open("rb") as file:
            return list(readers.read_records(file, path, DataConfig(train=path, **keys), reject))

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

    assert read("a.jsonl", saved(LINES), encoding=encoding) == documents(TEXTS)
    for ending in ("", "\n", "\n\n"):
        assert read("a.txt", saved("Café\n\n🙂" + ending), encoding=encoding) == documents(["Café\n\n🙂"])


def test_blank_lines_and_documents_are_passed_over(read):
    content = "\n  \n" + LINES + '{"text": " "}\n\n\ufeff' + LINES.rstrip()
    assert read("a.JSONL", content.encode()) == documents(TEXTS * 2)
    assert read("a.txt", b" \n") == []


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_archives(read, suffix):
    archive = COMPRESSORS[suffix](LINES.encode())
    assert read(f"a.jsonl.{suffix}", archive + archive) == documents(TEXTS * 2)
    assert read("misnamed.jsonl", archive) == documents(TEXTS)
    assert read(f"a.txt.{suffix}", COMPRESSORS[suffix]("Café".encode("utf-16")), encoding="utf-16") == documents(
        ["Café"]
    )


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_truncation_of_an_archive_is_noticed(read, suffix):
    archive = COMPRESSORS[suffix](LINES.encode())
    for length in range(10, len(archive)):
        with pytest.raises(UserError, match=f"a.jsonl.{suffix}: the archive is truncated"):
            read(f"a.jsonl.{suffix}", archive[:length])


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_later_streams_are_read_past_padding_and_their_damage_is_noticed(read, suffix):
    archive, name = COMPRESSORS[suffix](LINES.encode()), f"a.jsonl.{suffix}"
    assert read(name, archive + bytes(4) + archive + bytes(20_000) + archive + bytes(8)) == documents(TEXTS * 3)
    for position in (0, 3, len(archive) // 2) if suffix != "zst" else (0, 3):  # This zstd frame has no checksum.
        damaged = bytearray(archive)
        damaged[position] ^= 0x44
        with pytest.raises(UserError):
            read(name, archive + damaged + archive)


@pytest.mark.parametrize("name", ["a.jsonlines", "a.jl", "a.jsonl.txt", "a.jsonl-00000-of-00010", "part-0", "a.txt"])
def test_json_lines_under_other_names(read, name):
    assert read(name, LINES.encode()) == documents(TEXTS)


def test_other_json_in_a_text_file_is_text(read):
    assert read("a.txt", b'{"a": 1}\nprose') == documents(['{"a": 1}\nprose'])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("characters", [3, 7, 1000])
def test_a_json_array_is_read_in_parts(read, monkeypatch, indent, characters):
    monkeypatch.setattr(json_files, "_READ_CHARACTERS", characters)
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", 2)
    content = json.dumps([{"id": -1.5e9, "ok": True, "text": text} for text in TEXTS], indent=indent).encode()
    assert read("a.json", content) == documents(TEXTS)
    for length in range(1, len(content), 5):
        with pytest.raises(UserError, match=r"a\.json, line"):
            read("a.json", content[:length])


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_long_line_is_not_held_as_one_string(read, monkeypatch, ensure_ascii):
    monkeypatch.setattr(json_files, "_READ_CHARACTERS", readers.PIECE_CHARACTERS)
    monkeypatch.setattr(json_files, "_LONG_STRING_BYTES", 1000)
    text = "".join(random.Random(0).choices('ab 🙂é"\\\n', k=200_000))
    line = json.dumps({"id": '\\"', "text": text}, ensure_ascii=ensure_ascii).encode()
    pieces = read("a.jsonl", line + b"\n" + LINES.encode())
    assert pieces[-3:] == documents(TEXTS)
    assert "".join(piece.text for piece in pieces[:-3]) == text
    assert max(len(piece.text) for piece in pieces) < 100_000
    with pytest.raises(UserError, match="line 1: 'completion' must be a string, but is longer than"):
        read("a.jsonl", json.dumps({"prompt": "", "completion": text}).encode())


def test_csv_keeps_what_its_cells_hold(read):
    content = '\ufeffid,text\r\n1,"Café\u2028au lait\r\n"\r\n\r\n2,二つ目 🙂\r\n,\r\n3,third'
    assert read("a.csv", content.encode()) == read("a.tsv", content.replace(",", "\t").encode()) == documents(TEXTS)


@pytest.mark.parametrize("content", ["ID;Text\n1;a, b", "id\ttext\n1\ta, b", '\nid, text\n1, "a, b"\nid, text'])
def test_the_header_shows_how_cells_are_separated(read, content):
    assert read("a.csv", content.encode()) == documents(["a, b"])


def test_an_arrow_stream_cut_between_batches(read):
    table, sink = pyarrow.table({"text": TEXTS}), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
        cut = sink.tell()
        writer.write(table)
    content = sink.getvalue().to_pybytes()
    assert read("a.arrow", content) == documents(TEXTS * 2)
    with pytest.raises(UserError, match="no end marker"):
        read("a.arrow", content[:cut])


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
    assert read("a.parquet", content, text_field="body") == documents(TEXTS)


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
    ("a.json", b'[\n{"text": "a"},\n3]', "line 3: found a value of type int"),
    ("a.jsonl", b'{"a":' * 100_000, "line 1: the JSON is nested too deeply"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: byte 0xe9 is not valid"),
    ("a.txt", b"line\n" * 40_000 + b"caf\xe9", "line 40001: byte 0xe9 is not valid"),
    ("a.txt", "text".encode("utf-16-le"), "line 1: holds a zero byte.* data.encoding"),
    ("a.txt", "text".encode("utf-16"), "utf-16; .* data.encoding"),
    ("a.csv", b"1,a\n2,b\n", "line 1: no field 'text' .* the first row must name the columns"),
    ("a.csv", b"id,text\n1,a, b\n", "line 2: has 3 cells, where the header has 2"),
    ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: not valid CSV"),
    ("a.csv", b"text,text\na,b\n", "two columns have the same name"),
    ("a.arrow", b"text", "truncated, damaged or not Arrow"),
    ("a.parquet", parquet(text=TEXTS)[:-9], "a.parquet: truncated, damaged or not Parquet"),
    ("a.parquet", parquet(body=TEXTS), r"no field 'text' \(found 'body'\)"),
    ("a.parquet", parquet(text=["a", "b", None]), "row 3: 'text' must be a string, but is null"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[case[-1] for case in BAD_FILES])
def test_bad_files_are_named_with_place_and_cause(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_overlong_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_LINE_BYTES", 200_000)
    monkeypatch.setattr(json_files, "_READ_CHARACTERS", readers.PIECE_CHARACTERS)
    with pytest.raises(UserError, match="line 1: a line may have at most 200,000 bytes"):
        read("a.jsonl", json.dumps({"text": "a" * 200_000}).encode())
