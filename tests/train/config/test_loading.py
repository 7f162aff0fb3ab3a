import codecs
from pathlib import Path

import pytest

from nybble.train.config import load_config
from nybble.train.errors import UserError

MINIMAL = "data:\n  train: corpus.txt\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def error_of(name, *overrides):
    with pytest.raises(UserError) as caught:
        load_config(name, overrides)
    return str(caught.value)


def test_the_run_is_named_after_its_config():
    assert load_config(write("configs/small.yaml", "base: quickstart")).run.dir == Path("runs/small")


def test_a_file_overrides_its_base_and_arguments_override_both():
    write("configs/parent.yaml", MINIMAL + "model: {width: 64, layers: 3, heads: 2}")
    child = write("configs/child.yaml", "model: {layers: 5, heads: 8}\nbase: parent.yaml")
    model = load_config(child, ["model.heads=16", "model.heads=1"]).model
    assert (model.width, model.layers, model.heads) == (64, 5, 1)


def test_dotted_keys_anchors_and_empty_sections():
    config = load_config(
        write("a.yaml", MINIMAL + "log: &often {every: 7}\ncheckpoint: {<<: *often}\nmesh:\nrun.seed: 3")
    )
    assert (config.log.every, config.checkpoint.every, config.run.seed) == (7, 7, 3)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
    ],
    ids=["bom", "utf-16-le", "utf-16-be", "crlf"],
)
def test_encodings_give_the_plain_file_s_config(encode):
    text = MINIMAL + "run:\n  dir: mes essais/été"
    assert load_config(write("saved.yaml", encode(text))) == load_config(write("plain.yaml", text))


@pytest.mark.parametrize("spelling", ["1000", "1_000", "1e3", "1000.0", "1E+3", "0x3e8", "'1000'"])
def test_numbers_in_any_usual_spelling(spelling):
    assert load_config(write("a.yaml", f"{MINIMAL}run:\n  steps: {spelling}")).run.steps == 1000
    assert load_config("quickstart", [f"run.steps={spelling}"]).run.steps == 1000


@pytest.mark.parametrize("text", ["*.txt", "2025", "1e3", "a: b", "run #1", "a=b", "no", "2025-01-01"])
def test_paths_in_overrides_stay_as_typed(text):
    config = load_config("quickstart", [f"run.dir={text}", f"data.train={text}"])
    assert config.run.dir == Path(text)
    assert config.data.train[0].path == (text,)


def test_overrides_take_lists_sections_and_null():
    config = load_config(
        "quickstart",
        [
            "data.train=[{path: a, weight: 3}, {path: b}]",
            "model={layers: 7}",
            "data.valid=null",
            "checkpoint.keep=null",
        ],
    )
    assert [source.weight for source in config.data.train] == [3, 1]
    assert (config.model.layers, config.model.width) == (7, load_config("quickstart").model.width)
    assert (config.data.valid, config.checkpoint.keep) == ((), None)


def test_a_mapping_is_replaced_whole_or_extended_by_entry():
    path = write("a.yaml", MINIMAL + "precision:\n  overrides: {blocks/0: bf16, '*/mlp': fp8}")

    def entries(*overrides):
        return list(load_config(path, overrides).precision.overrides.items())

    assert entries() == [("blocks/0", "bf16"), ("*/mlp", "fp8")]
    assert entries("precision.overrides.blocks/0=nvfp4") == [("*/mlp", "fp8"), ("blocks/0", "nvfp4")]
    assert entries("precision.overrides={blocks/-1: bf16}") == [("blocks/-1", "bf16")]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.widht=3", "unknown key model.widht; did you mean model.width?"),
        ("modle.width=3", "did you mean model.width?"),
        ("lr=3", "did you mean optimizer.lr?"),
        ("model.seq_len=3", "did you mean data.seq_len?"),
        ("optimizer.learning_rate=3", "did you mean optimizer.lr?"),
        ("mesh.zzz=3", "mesh has data, fsdp"),
        ("run.steps.count=3", "did you mean run.steps?"),
        ("precision.recipe=mxpf8", "did you mean mxfp8?"),
        ("precision.overrides.blocks/0=BF16", "did you mean bf16?"),
        ("model.remat=ful", "did you mean full?"),
        ("run.steps=0", "run.steps cannot be 0: must be greater than 0"),
        ("run.steps=1.5", "run.steps cannot be 1.5"),
        ("run.steps=", "run.steps cannot be None"),
        ("log.every=true", "log.every cannot be True"),
        ("optimizer.lr=.nan", "optimizer.lr cannot be nan"),
        ("model=3", "model is a section"),
        ("run.steps", "expected key=value"),
        ("run.steps=[1", "run.steps=[1: while parsing"),
        ("base=quickstart", "only in a file"),
        ("data.train=[{path: a, wieght: 2}]", "unknown key data.train.0.wieght"),
        ("data.microbatches=3", "section data: microbatches (3) must divide"),
    ],
)
def test_a_bad_override_is_named(override, expected):
    assert expected in error_of("quickstart", override)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("model:\n  width: 8\n  layer: 2", "a.yaml, line 3: unknown key model.layer; did you mean model.layers?"),
        (MINIMAL + "model:\n  width: wide", "a.yaml, line 4: model.width cannot be 'wide'"),
        (MINIMAL + "run:\n  dir: 2025", "put it in quotes"),
        ("model:\n  width: 8\n  width: 9", 'line 3: while constructing a mapping, found duplicate key "width"'),
        ("model:\n  width: 8\nmodel.width: 9", "line 3: duplicate key model.width"),
        ("model:\n\twidth: 8", "a.yaml, line 2"),
        ("- model", "expected sections"),
        ("", "data.train needs a value"),
        ("base: [a, b]", "base takes one file or preset"),
        ("base: quikstart", "did you mean quickstart?"),
        ("run: {dir: !!python/name:os.getcwd ''}", "could not determine a constructor"),
        ("run: {dir: été}".encode("latin-1"), "not UTF-8 or UTF-16"),
    ],
)
def test_a_bad_file_is_named(content, expected):
    assert expected in error_of(write("a.yaml", content))


def test_a_fault_in_a_base_names_the_base():
    write("parent.yaml", MINIMAL + "run: {steps: -1}")
    assert error_of(write("child.yaml", "base: parent.yaml")).startswith("parent.yaml, line 3: run.steps")


def test_every_bad_value_is_reported_at_once():
    assert len(error_of("quickstart", "run.steps=0", "model.dtype=half").splitlines()) == 2


def test_a_cycle_of_bases():
    write("b.yaml", "base: a.yaml")
    assert "cycle: a.yaml -> b.yaml -> a.yaml" in error_of(write("a.yaml", "base: b.yaml"))


def test_a_missing_config_lists_the_presets():
    assert "books_50m, books_hybrid, books_moe" in error_of("absent.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "100,000 values"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(20)),
            "values",
        ),
        ("data: {train: &loop [*loop]}", "nested more than 50 deep"),
        ("data: {train: " + "[" * 60 + "]" * 60 + "}", "line 1: nested more than 50 deep"),
        ("data: {train: " + "[" * 2000, "not valid YAML"),
        ("#" * 2**21, "larger than"),
        ("run: !!python/object/apply:print [executed]", "could not determine a constructor"),
    ],
    ids=["aliases", "merges", "cycle", "deep", "deeper", "long", "code"],
)
def test_a_hostile_file_gets_a_quick_error(tmp_path, text, message):
    (tmp_path / "hostile.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "hostile.yaml")
