import contextlib
import json

import jax.numpy as jnp
import pytest

from nybble.train.checkpoints import Checkpoints
from nybble.train.config import load_config
from nybble.train.errors import UserError
from nybble.train.run.run_folder import RunFolder
from nybble.train.run.run_storage import open_folder
from nybble.train.storage.remote import Remote


def test_the_saved_config_loads_as_the_same_config(tmp_path):
    overrides = ["precision.overrides={z: bf16, a: fp8}", "data.train=[{path: é, weight: 2}]", "optimizer.lr=1e-7"]
    config = load_config("quickstart", overrides)
    with RunFolder(tmp_path) as folder:
        folder.record_start(config, 0, {})
    loaded = load_config(tmp_path / "config.yaml")
    assert loaded == config
    assert list(loaded.precision.overrides) == ["z", "a"]


def test_every_start_is_recorded(tmp_path):
    for step, backend in ((0, "native"), (10, "reference")):
        with RunFolder(tmp_path) as folder:
            folder.record_start(load_config("quickstart"), step, {"backends": backend})
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["format"] == 1
    assert [(start["step"], start["backends"]) for start in record["starts"]] == [(0, "native"), (10, "reference")]
    assert record["starts"][0]["versions"]["jax"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path), pytest.raises(UserError, match="another run"), RunFolder(tmp_path):
        pass


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.yaml", "mine: 1", "would write over its config.yaml"),
        ("run.json", "[]", "not the record of a nybble run"),
        ("run.json", '{"format": 99}', "run format 99"),
    ],
)
def test_a_foreign_folder_is_left_alone(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    (tmp_path / "checkpoints/100/record").mkdir(parents=True)
    (tmp_path / "checkpoints/100/record/metadata").write_text('{"format": 1}')
    with pytest.raises(UserError, match=expected), RunFolder(tmp_path):
        pass
    assert (tmp_path / name).read_text() == content
    assert {path.name for path in tmp_path.iterdir()} == {name, "checkpoints"}


@pytest.mark.parametrize("remote", [False, True], ids=["disk", "bucket"])
@pytest.mark.parametrize(
    "content", [None, b"", b'{"format": 1, "sta', b"\xff\0", b'{"format": 1, "starts": [{}]}', b'{"format": 3}']
)
@pytest.mark.parametrize("name", ["run.json", "config.yaml", ".lock"])
def test_no_lost_side_file_stops_a_start_beside_a_checkpoint(tmp_path, name, content, remote):
    run, config = Remote("gs", "b/run") if remote else tmp_path, load_config("quickstart")
    with open_folder(run) as folder, contextlib.closing(Checkpoints(run / "checkpoints", None)) as checkpoints:
        folder.record_start(config, 0, {})
        folder.metrics.write_text("rows")
        checkpoints.save(5, {"w": jnp.zeros(2)}, {})
    saved_config = (run / "config.yaml").read_bytes()
    if content is None:
        run.delete([name]) if remote else (run / name).unlink()
    else:
        (run / name).write_bytes(content)

    with open_folder(run) as folder:
        folder.record_start(config, 5, {})
    steps = [start["step"] for start in json.loads((run / "run.json").read_bytes())["starts"]]
    assert steps == ([5] if name == "run.json" else [0, 5])
    assert ((run / "config.yaml").read_bytes(), (run / "metrics.jsonl").read_bytes()) == (saved_config, b"rows")
    if name == "run.json":
        assert (run / "backup-1/config.yaml").read_bytes() == saved_config


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(UserError, match="cannot use"), RunFolder(tmp_path / "run"):
        pass


def test_attempts_are_set_aside_in_turn(tmp_path):
    with RunFolder(tmp_path) as folder:
        assert folder.set_aside_attempt() is None
        for text in ("first", "second"):
            folder.metrics.write_text(text)
            folder.set_aside_attempt()
    assert [path.read_text() for path in sorted(tmp_path.glob("**/metrics.jsonl"))] == ["first", "second"]
