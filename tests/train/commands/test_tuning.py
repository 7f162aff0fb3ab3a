"""`nybble tune`, and the table that it writes."""

import json

import pytest

from nybble.pallas_kernels import devices
from nybble.pallas_kernels.gemm import table
from nybble.pallas_kernels.gemm.table import Problem
from nybble.train.commands.bench import tuning
from nybble.train.config import load_config
from nybble.train.errors import UserError

SIZES = ["width=256", "layers=1", "heads=2", "kv_heads=2", "ffn=384", "vocab_size=256"]
SMALL = [*(f"model.{size}" for size in SIZES), "data.seq_len=256", "mesh.data=1"]
PROBLEM = Problem(512, 256, 768, 8, 384)


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(devices, "current", lambda: devices.Device("H100", (9, 0), cores=132, is_imaginary=True))


@pytest.mark.slow
@pytest.mark.usefixtures("h100")
def test_each_shape_of_a_step_gets_its_fastest_tiles_and_other_entries_stay(tmp_path, monkeypatch):
    (out := tmp_path / "tiles.json").write_text('{"other": {"problem": {"band": 4}}}')
    monkeypatch.setattr(tuning, "contenders", lambda problem: ([{}, {"band": 16}], [problem.depth, 256]))
    monkeypatch.setattr(tuning, "interleave", lambda times, bursts: times)
    tuning.tune(load_config("bench_dense", SMALL), out)
    found = json.loads(out.read_text())
    assert found["other"] == {"problem": {"band": 4}}
    assert len(found["H100"]) == 8 and found["H100"][PROBLEM.name] == {}
    monkeypatch.setenv(table.VARIABLE, str(out))
    assert [table.tiles_for(each, False).band for each in (PROBLEM, Problem(512, 768, 256, 8, 384))] == [8, 16]


@pytest.mark.gpu
def test_every_choice_of_tiles_gives_the_same_product():
    settings, runs = tuning.contenders(Problem(4096, 1280, 5120, 8, 384))
    assert len(settings) == 6 and tuning.fastest(PROBLEM, settings, runs) in settings


@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1", "is no tile table"),
        ('{"H100": 3}', "is no tile table"),
        ('{"H100": {"any": {"band": 0}}}', "has band = 0"),
        ('{"H100": {"any": {"stages": 2}}}', "has stages = 2"),
        ('{"H100": {"128 x 128 x 128, 16 bits": {"cluster": 2}}}', "do not divide the rows"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, monkeypatch, text, message):
    (path := tmp_path / "tiles.json").write_text(text)
    monkeypatch.setenv(table.VARIABLE, str(path))
    with pytest.raises(ValueError, match=message):
        table.tiles_for(Problem(128, 128, 128, 16, None), False)


def test_it_needs_a_hopper(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "current", lambda: devices.Device("cpu"))
    with pytest.raises(UserError, match="needs a Hopper GPU"):
        tuning.tune(load_config("bench_dense", SMALL), tmp_path / "tiles.json")
