"""`eval`, `sample` and `export` go by what a checkpoint kept, whatever has become of the files beside it."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from helpers import train

from nybble.train import sampling
from nybble.train.commands.evaluate import evaluate
from nybble.train.config import load_config
from nybble.train.errors import UserError
from nybble.train.run.trained import open_run

WORDS = ["<s>", "</s>", "<end>", "user", "assistant", "tide", "is", "high"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)
DATA = "data={train: text.jsonl, valid: text.jsonl, seq_len: 8, batch_size: 2, cache_dir: tokens}"
SETTINGS = [DATA, "run={dir: run, steps: 1}", "precision.recipe=bf16", "validation.batches=1", "mesh.data=1"]


def write_model(folder, seed):
    """A Llama of one layer, whose tokenizer adds a start token."""
    folder.mkdir()
    shapes = {"embed_tokens": (len(WORDS), 8), "norm": (8,)}
    shapes |= {f"layers.0.{name}_layernorm": (8,) for name in ("input", "post_attention")}
    projections = [*(f"self_attn.{x}" for x in "qkvo"), *(f"mlp.{x}" for x in ("gate", "up", "down"))]
    shapes |= {f"layers.0.{name}_proj": (8, 8) for name in projections}
    random = np.random.default_rng(seed)
    tensors = {f"model.{name}.weight": random.normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": WORDS[n], "special": True, **flags} for n in range(3)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "is"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"temperature": 0.55}')
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def fine_tune(*overrides):
    with mock.patch("nybble.train.loop.training.use_compile_cache", return_value=None):
        train(load_config("finetune", ["model.init_from=./base", *SETTINGS, *overrides]))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        write_model(Path("base"), seed=0)
        Path("text.jsonl").write_text('{"text": "tide is high"}\n' * 20)
        fine_tune()
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))


@pytest.mark.slow
def test_eval_reads_the_whole_text_and_needs_nothing_but_the_checkpoint(capsys):
    loss = evaluate("run", [])
    assert "over 80 tokens" in capsys.readouterr().out  # Three words and the end token follow each start token.
    shutil.rmtree("base")
    Path("run/run.json").write_text('{"form')
    Path("run/config.yaml").write_text(re.sub("rope_base: .*", "rope_base: 5.0", Path("run/config.yaml").read_text()))
    assert evaluate("run", []) == loss
    assert json.loads(open_run(Path("run")).source_files["generation_config.json"]) == {"temperature": 0.55}


def test_another_tokenizer_is_refused():
    shutil.copytree("base", "other")
    Path("other/tokenizer.json").write_text(Path("base/tokenizer.json").read_text().replace("tide", "ebb"))
    with pytest.raises(UserError, match="other is not the tokenizer that run was trained with"):
        evaluate("run", ["data.tokenizer=other"])


def test_sampling_sends_one_start_token_and_a_chat_stops_at_the_end_of_its_turn(monkeypatch):
    prompts = []

    def generate(model, ids, *_):
        prompts.append(" ".join(WORDS[each] for each in ids))
        return map(WORDS.index, ["high", "<end>", "is", "</s>", "tide"])

    monkeypatch.setattr(sampling, "generate", generate)
    Path("base/tokenizer.json").write_text("edited after training")
    how = sampling.Sampling(tokens=5)
    assert sampling.sample("run", [], "tide is", how).startswith("tide is high")
    sampling.sample("run", [], "", how)
    assert sampling.chat("run", [], "tide is", None, how) == "high"
    assert prompts == ["<s> tide is", "<s>", "<s> user tide is <end> assistant"]


def test_a_run_resumes_from_its_model_under_a_new_name_and_not_from_other_weights():
    write_model(Path("other"), seed=1)
    with pytest.raises(UserError, match=r'init_from was "./base" and is now "./other", which has other weights'):
        fine_tune("run.steps=2", "model.init_from=./other")
    Path("base").rename("moved")
    fine_tune("run.steps=2", "model.init_from=./moved")
    assert open_run(Path("run")).step == 2
