import pytest

from nybble.train.config import load_config
from nybble.train.config.sources import PRESETS
from nybble.train.errors import UserError
from nybble.train.step import Program


@pytest.mark.parametrize("name", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_loads(name):
    assert load_config(name, ["data.train=a.txt", "data.valid=b.txt"]).run.dir.name == name


@pytest.mark.parametrize(
    ("name", "vocab_size", "parameters"),
    [("books_50m", 49152, 52_437_504), ("bench_dense", 32768, 2_013_335_552), ("bench_moe", 32768, 2_626_701_312)],
)
def test_the_measured_models_keep_their_size(name, vocab_size, parameters):
    config = load_config(name, ["data.train=a.txt", "data.valid=b.txt", "data.batch_size=16"])
    assert Program(config, vocab_size).parameter_count == parameters


def test_books_asks_for_its_corpus():
    with pytest.raises(UserError, match=r"(?s)add data\.train=.*add data\.valid="):
        load_config("books_50m")
    with pytest.raises(UserError, match=r"data\.valid needs a value"):
        load_config("books_50m", ["data.train=a.txt"])
