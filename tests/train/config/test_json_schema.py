import jsonschema
import pytest
from ruamel.yaml import YAML

from nybble.train.config import load_config
from nybble.train.config.json_schema import json_schema
from nybble.train.config.sources import PRESETS
from nybble.train.errors import UserError


@pytest.fixture(scope="module")
def faults():
    jsonschema.Draft202012Validator.check_schema(schema := json_schema())
    validator = jsonschema.Draft202012Validator(schema)
    return lambda tree: [error.message for error in validator.iter_errors(tree)]


def test_presets_and_saved_configs_are_valid(faults):
    for path in PRESETS.glob("*.yaml"):
        assert faults(YAML(typ="safe", pure=True).load(path)) == [], path
    assert faults(load_config("quickstart_moe").model_dump(mode="json")) == []


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("data: {train: [a.txt, b.txt], valid: null}", True),
        ("data: {train: [{path: a.txt, weight: 2}, {path: [b.txt]}]}", True),
        ("precision: {recipes: {mine: {base: mxfp8, fprop: {x: mxfp4, w: {format: nvfp4}}}}}", True),
        ("model.moe.experts: 4\nlog:", True),
        ("log: {profile_steps: [3, 5]}", True),
        ("model: {widht: 8}", False),
        ("modle.width: 8", False),
        ("optimizer: {schedule: linear}", False),
        ("run: {steps: 0}", False),
        ("log: {profile_steps: [3]}", False),
    ],
)
def test_an_editor_agrees_with_the_loader(faults, tmp_path, text, is_valid):
    (path := tmp_path / "config.yaml").write_text(f"base: quickstart\n{text}")
    assert (faults(YAML(typ="safe", pure=True).load(path)) == []) == is_valid
    if is_valid:
        load_config(path)
    else:
        with pytest.raises(UserError):
            load_config(path)
