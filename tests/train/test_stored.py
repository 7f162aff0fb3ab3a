"""Every version opens what tests/stored holds. A new format adds a folder there, and the earlier ones never change.

Each run is as a kill left it, with a checkpoint of step 2 and the metrics of all four steps.
"""

import json
import shutil
from pathlib import Path

import jax
import pytest
from helpers import train
from jobs import rows_of

from nybble.train import checkpoints
from nybble.train.config import load_config
from nybble.train.data import cache
from nybble.train.run import run_folder

STORED = sorted((Path(__file__).parents[1] / "stored").iterdir())


def test_the_present_formats_are_stored():
    assert STORED[-1].name == f"format_{max(checkpoints.FORMAT, run_folder.FORMAT, cache.FORMAT)}"


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_token_cache_opens(folder):
    texts = [json.loads(line)["text"] for line in (folder / "corpus.jsonl").read_text().splitlines()]
    entry = cache.open_entry(folder / "tokens")
    assert entry.tokens.tobytes() == b"".join(text.encode() + b"\xff" for text in texts)
    assert entry.manifest.documents == len(texts)


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_run_goes_on_as_it_did_then(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    monkeypatch.setattr("nybble.train.loop.training.use_compile_cache", lambda _: None)
    train(load_config("run/config.yaml", ["mesh.fsdp=1"]))
    assert "Resuming run from step 2" in capsys.readouterr().out
    for then, now in zip(rows_of(folder / "run"), rows_of(Path("run")), strict=True):
        assert jax.tree.leaves({name: now[name] for name in then}) == pytest.approx(jax.tree.leaves(then), rel=1e-5)
