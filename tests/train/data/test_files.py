import pytest

from nybble.train.data.config import Source
from nybble.train.data.reading.files import find_files
from nybble.train.errors import UserError


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["b.jsonl.gz", "a.TXT", "deep/c.parquet", "README.md", ".hidden.txt", ".git/d.txt"]
    for name in [*(f"set/{name}" for name in names), "café [1]/e.txt", "notes/f.md"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "dangling.txt").symlink_to("gone")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("set", ["set/a.TXT", "set/b.jsonl.gz", "set/deep/c.parquet"]),
        ("**/*.md", ["notes/f.md", "set/README.md"]),
        ("café [1]", ["café [1]/e.txt"]),
        ("café [1]/e.txt", ["café [1]/e.txt"]),
        (["set/deep", "set"], ["set/deep/c.parquet", "set/a.TXT", "set/b.jsonl.gz"]),
    ],
)
def test_files_are_found_once_and_in_order(path, expected):
    assert [str(file) for file in find_files(Source(path=path))] == expected


def test_a_folder_takes_shards_by_any_usual_name_and_names_what_it_skips(tmp_path, caplog):
    names = ["a.jl", "a.jsonl-00000-of-00010", "a.jsonl.gz-00001-of-00010", "a.jsonl.txt", "a.jsonlines.zst"]
    for name in [*names, "a.jsonl.bak", "sizes.csv"]:
        (tmp_path / "notes" / name).touch()
    assert [file.name for file in find_files(Source(path="notes"))] == names
    assert "skipping notes/a.jsonl.bak, notes/f.md, notes/sizes.csv" in caplog.text


def test_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert find_files(Source(path="~/notes/*")) == [tmp_path / "notes/f.md"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing.txt", "missing.txt: no such file or folder"),
        (["set", "set/*.xz"], r"set/\*.xz: matches no file"),
        ("notes", "holds no file ending in .txt"),
        ("dang*", "dangling.txt: not a regular file"),
        ("ftp://server/data", "only gs:// and s3:// URLs"),
        ("builtin:stdlib", "choose builtin:stdlib-train"),
    ],
)
def test_bad_paths_are_named(path, message):
    with pytest.raises(UserError, match=message):
        find_files(Source(path=path))


def test_standard_library_splits_are_disjoint_and_small():
    train, valid = (find_files(Source(path=f"builtin:stdlib-{split}")) for split in ("train", "valid"))
    assert not set(train) & set(valid)
    assert 2e6 < sum(path.stat().st_size for path in train) < 8e6
    assert 5e4 < sum(path.stat().st_size for path in valid) < 5e5
