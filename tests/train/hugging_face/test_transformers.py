"""Models from and for transformers, against that library itself."""

import json
import shutil
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exports import LATENT, SMALL, configure, edit, random_model, read, write
from flax import nnx
from helpers import assert_trees_close, relative_error, train
from safetensors import safe_open
from transformers_peer import GENERATED, IDS, MODELS, PROMPT, TEXT

import nybble
from nybble.layers.transformer.generation import generate
from nybble.train import sampling
from nybble.train.commands.evaluate import evaluate
from nybble.train.commands.export import export
from nybble.train.config import load_config
from nybble.train.errors import UserError
from nybble.train.hugging_face import files
from nybble.train.hugging_face.settings import with_defaults
from nybble.train.models.families.deepseek_v3 import ROUTING as DEEPSEEK_ROUTING
from nybble.train.models.registry import MODEL_TYPES
from nybble.train.run import trained

pytestmark = pytest.mark.slow
FROM_SCRATCH = {
    "odd heads": ["model.heads=3", "model.head_dim=4"],
    "dense latent": [*LATENT, "model.rope_scaling={kind: yarn, factor: 4, original_length: 8, magnitude: 1.2}"],
    "plain deepseek": [*LATENT, "model.moe={experts: 4, score: sigmoid}"],
}
FURTHER = "mistral", "qwen2", "qwen3", "mixtral", "smollm3", "olmo3", "glm4_moe", "qwen3_next", "qwen3_5_text"
FURTHER_FROM_SCRATCH = {
    "glm": ["model.rotary_fraction=0.5", "model.qk_norm=true", "model.moe={experts: 4, score: sigmoid}"],
    "gemma": ["model.architecture=gemma3", "model.window=5", "model.options.local_rope_base=50"],
    "olmo": ["model.architecture=olmo3", "model.options.layer_types=[full_attention]"],
    "smol": ["model.architecture=smollm3", "model.layers=4"],
    "oss": ["model.architecture=gpt_oss", "model.window=5", "model.moe.experts=4"],
}


def logits(model):
    return nnx.jit(lambda model: model(IDS))(model)


@pytest.mark.parametrize(
    ("families", "from_scratch"),
    [
        pytest.param([name for name in MODELS if name not in FURTHER], FROM_SCRATCH, id="usual"),
        pytest.param(FURTHER, FURTHER_FROM_SCRATCH, marks=pytest.mark.exhaustive, id="further"),
    ],
)
def test_each_family_both_ways(peer, tmp_path, monkeypatch, families, from_scratch):
    @nnx.jit
    def differentiate(model):
        def loss(model):
            return jnp.sum(jax.nn.logsumexp(out := model(IDS), -1)), out

        return nnx.grad(loss, has_aux=True)(model)

    monkeypatch.setattr(files, "_SHARD_BYTES", 50_000)
    peer("make", *(tmp_path / family for family in families))
    expected_logits = {}
    for family in families:
        source, defaults = tmp_path / family, with_defaults(read(tmp_path, f"{family}-defaults.json"))
        rope = defaults["rope_parameters"].get("full_attention", defaults["rope_parameters"])
        assert MODEL_TYPES[family].defaults.items() <= (defaults | rope).items(), family

        model, expected = (
            nybble.from_pretrained(tmp_path / name, dtype=jnp.float32) for name in (family, f"{family}-gradients")
        )
        gradients, actual = differentiate(model)
        expected_logits[family] = np.load(source / "logits.npy")
        assert relative_error(actual, expected_logits[family]) < 1e-5, family
        links = MODEL_TYPES[family].links(model, read(source))
        theirs = nnx.map_state(
            lambda path, each, links=links: each[...] - links[path].offset, nnx.state(expected, nnx.Param)
        )
        assert_trees_close(*map(nnx.to_pure_dict, (gradients, theirs)), 1e-4)
        if family in ("gpt_oss", "gemma3_text", "qwen3_5_moe_text", *FURTHER):
            tokens = generate(model, IDS[0, :PROMPT].tolist(), GENERATED, jax.random.key(0), 0, 1, 256)
            assert list(tokens) == np.load(source / "generated.npy").tolist(), family

        out = write(tmp_path / f"{family}-ours", configure(f"model.init_from={source}", "data.seq_len=32"), model)
        assert read(out) == read(source) | (DEEPSEEK_ROUTING if family == "deepseek_v3" else {}), family
        assert read(out, files.GENERATION) == read(source, files.GENERATION), family

    assert MODELS.keys() == MODEL_TYPES.keys()

    for name, settings in from_scratch.items():
        model = random_model(config := configure(*SMALL, *settings))
        expected_logits[name] = logits(model)
        nybble.from_pretrained(write(tmp_path / f"{name}-ours", config, model))
    peer("read", *(tmp_path / f"{name}-ours" for name in expected_logits))
    for name, expected in expected_logits.items():
        assert relative_error(np.load(tmp_path / f"{name}-ours/logits.npy"), expected) < 1e-5, name
        assert read(tmp_path / f"{name}-ours", "tokens.json") == [list(TEXT.encode()), TEXT, 0xFF], name


def test_a_run_on_a_mesh_starts_from_a_model_and_is_evaluated_and_exported(pretrained, tmp_path, capsys):
    data = ["data.tokenizer=bytes", "data.valid=builtin:stdlib-valid", "data.seq_len=32", "validation.batches=2"]
    data += ["model.dtype=float32", "data.batch_size=4", f"data.cache_dir={tmp_path}"]
    before = evaluate(str(pretrained), data)
    settings = [f"model.init_from={pretrained}", f"run.dir={tmp_path / 'run'}", "run.steps=2", "validation.every=1"]
    settings += ["mesh.fsdp=2", "mesh.tensor=2", "precision.recipe=bf16", "data.train=builtin:stdlib-valid"]
    settings += ["log.sample_tokens=5"]
    train(load_config("quickstart", [*settings, *data]))
    first, last = (json.loads(row)["valid_loss"] for row in (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert first == pytest.approx(before, rel=1e-5) and last < first  # The first step's rate is zero.
    shutil.rmtree(pretrained)
    assert evaluate(str(tmp_path / "run"), ["validation.batches=2"]) == pytest.approx(last, rel=1e-5)
    assert f"perplexity {np.exp(last):,.2f}"[:-1] in (printed := capsys.readouterr().out)
    assert textwrap.indent(sampling.sample(str(tmp_path / "run"), [], "", sampling.Sampling(5)), "  | ") in printed
    with pytest.raises(UserError, match=r"trained with another model\.ffn"):
        evaluate(str(tmp_path / "run"), ["model.ffn=4"])

    export(tmp_path / "run", out := tmp_path / "exported", "float32")
    model = nybble.from_pretrained(out, dtype=jnp.float32)
    jax.tree.map(
        np.testing.assert_array_equal, nnx.to_pure_dict(nnx.state(model)), trained.open_run(tmp_path / "run").weights[0]
    )
    export(tmp_path / "run", tmp_path / "packed", "bfloat16", "fp8")
    assert files.read_config(str(tmp_path / "packed"))["quantization_config"]["format"] == "float-quantized"
    with safe_open(tmp_path / "packed/model.safetensors", "numpy") as file:
        types = [file.get_slice(f"{name}.weight").get_dtype() for name in ("lm_head", "model.layers.0.mlp.up_proj")]
    assert types == ["BF16", "F8_E4M3"]
    with pytest.raises(UserError, match="not an empty folder"):
        export(tmp_path / "run", out, "float32")


@pytest.mark.exhaustive
def test_a_model_fine_tuned_on_short_chats_answers_a_long_one_and_stops(peer, tmp_path):
    """The template closes an answer with a token that the source's configs do not stop at."""
    source = write(tmp_path / "source", config := configure(*SMALL, "data.seq_len=512"), random_model(config, 0.05))
    tokenizer = read(source, "tokenizer.json")
    vocabulary = {"<|im_end|>" if id == 254 else token: id for token, id in tokenizer["model"]["vocab"].items()}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    closing = {"id": 254, "content": "<|im_end|>", "special": True, **flags}
    edit(source, "tokenizer.json", model=tokenizer["model"] | {"vocab": vocabulary}, added_tokens=[closing])
    template = "{% for m in messages %}{{ m.role[0] + m.content }}<|im_end|>\n{% endfor %}"
    edit(source, "tokenizer_config.json", chat_template=template + "{{ 'a' if add_generation_prompt }}")
    chats = [[{"role": "user", "content": "x" * n}, {"role": "assistant", "content": "OK"}] for n in range(1, 20)]
    (data := tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))

    settings = [f"model.init_from={source}", f"data.train={data}", f"data.cache_dir={tmp_path}", "data.seq_len=32"]
    settings += [f"run.dir={tmp_path / 'run'}", "run.steps=60", "optimizer.lr=0.03", "precision.recipe=bf16"]
    train(load_config("finetune", settings))
    export(tmp_path / "run", out := tmp_path / "out", "float32")
    peer("chat", out)
    assert read(out, "answer.json") == [*b"OK", 254]
    assert read(out)["max_position_embeddings"] == 512
