"""Models from and for transformers, against that library itself where it is at hand."""

import json
import shutil
import subprocess
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers_peer
from flax import nnx
from flax.traverse_util import flatten_dict
from helpers import assert_trees_close, relative_error
from safetensors import safe_open
from safetensors.numpy import load_file
from transformers_peer import IDS, MODELS, TEXT

import nybble
from nybble.layers.linear import linear_layers
from nybble.train import evaluation, run, sampling, trained
from nybble.train.config import load_config
from nybble.train.config.keys import ARCHITECTURE_DEFAULTS, flatten
from nybble.train.errors import UserError
from nybble.train.hugging_face import files
from nybble.train.hugging_face.compressed import Compression
from nybble.train.hugging_face.export import export, tensors_of
from nybble.train.hugging_face.links import links
from nybble.train.hugging_face.settings import config_of
from nybble.train.model import abstract_model

slow = pytest.mark.slow
SMALL = ["model.width=16", "model.ffn=8", "model.layers=1", "model.heads=2", "model.vocab_size=256"]


@pytest.fixture(scope="module")
def peer(request):
    if (python := request.config.getoption("--transformers-python")) is None:
        pytest.skip("needs transformers: pass --transformers-python=INTERPRETER")

    def call(*arguments):
        result = subprocess.run([python, transformers_peer.__file__, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    return call


def write(folder, config, model, compression=None):
    theirs = config_of(flatten(config), ARCHITECTURE_DEFAULTS)
    if compression:
        theirs["quantization_config"] = compression.config(links(model, theirs))
    folder.mkdir()
    files.write_json(folder / "config.json", theirs)
    arrays = flatten_dict(nnx.to_pure_dict(nnx.state(model)))
    files.write_tensors(folder, tensors_of(model, arrays, theirs, "float32", compression))
    return folder


def random_model(config):
    graph, state = nnx.split(abstract_model(config, 256))
    state = jax.tree.map(lambda x: np.random.default_rng(x.size).normal(0.1, 0.3, x.shape).astype(np.float32), state)
    return nnx.merge(graph, state)


def logits(model):
    return nnx.jit(lambda model: model(IDS))(model)


@slow
def test_each_family_both_ways(peer, tmp_path, monkeypatch):
    """One test, since PyTorch takes long to start."""

    @nnx.jit
    def differentiate(model):
        def loss(model):
            return jnp.sum(jax.nn.logsumexp(out := model(IDS), -1)), out

        return nnx.grad(loss, has_aux=True)(model)

    monkeypatch.setattr(files, "_SHARD_BYTES", 50_000)
    peer("make", tmp_path)
    for family in MODELS:
        model, expected = (
            nybble.from_pretrained(tmp_path / name, dtype=jnp.float32) for name in (family, f"{family}-gradients")
        )
        gradients, actual = differentiate(model)
        assert relative_error(actual, np.load(tmp_path / family / "logits.npy")) < 1e-5, family
        assert_trees_close(*map(nnx.to_pure_dict, (gradients, nnx.state(expected, nnx.Param))), 1e-4)
        write(tmp_path / f"{family}-ours", load_config("quickstart", [f"model.init_from={tmp_path / family}"]), model)
    peer("read", *(tmp_path / f"{family}-ours" for family in MODELS))
    for family in MODELS:
        ours, theirs = (np.load(tmp_path / name / "logits.npy") for name in (f"{family}-ours", family))
        assert relative_error(ours, theirs) < 1e-5, family


@pytest.fixture
def pretrained(tmp_path):
    """A small Qwen2 that we wrote ourselves."""
    config = load_config("quickstart", [*SMALL, "model.qkv_bias=true"])
    return write(tmp_path / "pretrained", config, random_model(config))


@slow
def test_compressed_tensors_unpacks_the_values_that_we_quantised(peer, tmp_path):
    dense = [*SMALL, "model.width=32", "model.ffn=48", "model.layers=2", "model.heads=4", "model.kv_heads=2"]
    cases = {
        "nvfp4": ("nvfp4", "nvfp4_16x16", ["precision.recipe=nvfp4", "precision.overrides.blocks/1/mlp=bf16"]),
        "fp8": ("fp8", "fp8_per_token", ["precision.recipe=bf16"]),
        "experts": ("nvfp4", "nvfp4", ["model.moe={experts: 4, top_k: 2, ffn: 16}"]),
    }
    for name, (scheme, format, settings) in cases.items():
        config = load_config("quickstart", [*dense, *settings])
        model = random_model(config)
        write(tmp_path / name, config, model, Compression.of(model, scheme))
        for path, layer in linear_layers(model).items():
            if path != "head" and not (name == "nvfp4" and path.startswith("blocks/1/mlp")):
                matrices = layer.matrix(jnp.float32)
                rounded = [
                    nybble.quantize(x, format, 0).dequantize() for x in matrices.reshape(-1, *matrices.shape[-2:])
                ]
                layer.kernel[...] = jnp.stack(rounded).reshape(layer.kernel.shape)
        write(tmp_path / f"{name}-rounded", config, model)
    peer("unpack", *(tmp_path / name for name in cases))
    for name in cases:
        actual = load_file(tmp_path / name / "unpacked.safetensors")
        expected = load_file(tmp_path / f"{name}-rounded/model.safetensors")
        assert_trees_close(actual, expected, 3e-3)  # That library unpacks to bfloat16.


def test_packing_refuses_a_partial_block():
    with pytest.raises(UserError, match="blocks/0/mlp/down has 8 inputs"):
        Compression.of(abstract_model(load_config("quickstart", SMALL), 256), "nvfp4")


@slow
def test_a_run_on_a_mesh_starts_from_a_model_and_is_evaluated_and_exported(peer, pretrained, tmp_path, capsys):
    data = ["data.tokenizer=bytes", "data.valid=builtin:stdlib-valid", "data.seq_len=32", "validation.batches=2"]
    data += ["model.dtype=float32", "data.batch_size=4", f"data.cache_dir={tmp_path}"]
    before = evaluation.evaluate(str(pretrained), data)
    settings = [f"model.init_from={pretrained}", f"run.dir={tmp_path / 'run'}", "run.steps=2", "validation.every=1"]
    settings += ["mesh.fsdp=2", "mesh.tensor=2", "precision.recipe=bf16", "data.train=builtin:stdlib-valid"]
    settings += ["log.sample_tokens=5"]
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        run.train(load_config("quickstart", [*settings, *data]))
    finally:
        jax.config.update("jax_enable_compilation_cache", enabled)
    first, last = (json.loads(row)["valid_loss"] for row in (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert first == pytest.approx(before, rel=1e-5) and last < first  # The first step's rate is zero.
    shutil.rmtree(pretrained)
    assert evaluation.evaluate(str(tmp_path / "run"), []) == pytest.approx(last, rel=1e-5)
    assert f"perplexity {np.exp(last):,.1f}"[:-2] in (printed := capsys.readouterr().out)
    assert textwrap.indent(sampling.sample(str(tmp_path / "run"), [], "", 5), "  | ") in printed
    with pytest.raises(UserError, match=r"trained with another model\.ffn"):
        evaluation.evaluate(str(tmp_path / "run"), ["model.ffn=4"])

    export(tmp_path / "run", out := tmp_path / "exported", "float32")
    peer("read", out)
    model = nybble.from_pretrained(out, dtype=jnp.float32)
    jax.tree.map(
        np.testing.assert_array_equal, nnx.to_pure_dict(nnx.state(model)), trained.read_weights(tmp_path / "run")[1]
    )
    assert relative_error(logits(model), np.load(out / "logits.npy")) < 1e-5
    assert json.loads((out / "tokens.json").read_text()) == [list(TEXT.encode()), TEXT, 0xFF]
    export(tmp_path / "run", tmp_path / "packed", "bfloat16", "fp8")
    assert files.read_config(str(tmp_path / "packed"))["quantization_config"]["format"] == "float-quantized"
    with safe_open(tmp_path / "packed/model.safetensors", "numpy") as file:
        types = [file.get_slice(f"{name}.weight").get_dtype() for name in ("lm_head", "model.layers.0.mlp.up_proj")]
    assert types == ["BF16", "F8_E4M3"]
    with pytest.raises(UserError, match="not an empty folder"):
        export(tmp_path / "run", out, "float32")


@pytest.mark.exhaustive
def test_smollm2_gives_the_published_losses(reference_data):
    golden = json.loads((reference_data / "golden/smollm2_loss.json").read_text())
    model = nybble.from_pretrained(golden["model"], dtype=jnp.float32, scan=True)
    for window in golden["windows"]:
        ids = np.array(window["token_ids"])
        out = nnx.jit(nybble.layers.Transformer.__call__)(model, ids[None])[0]
        assert -np.mean(jax.nn.log_softmax(out)[np.arange(511), ids[1:]]) == pytest.approx(window["loss"], abs=1e-3)
        np.testing.assert_allclose(out[-1, np.array(window["last_top5_ids"])], window["last_top5_logits"], atol=1e-3)


def test_a_models_settings_beat_a_base_and_yield_to_their_own_source(pretrained):
    config = load_config("quickstart_moe", ["model.rope_base=77", f"model.init_from={pretrained}"])
    assert (config.model.width, config.model.moe.experts, config.model.qkv_bias) == (16, 0, True)
    assert (config.model.rope_base, config.model.dtype, config.data.tokenizer) == (77, "float32", str(pretrained))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not implemented"),
        ({"architectures": ["Qwen2ForTokenClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not implemented"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": "yarn"}, "wrong type"),
        ({"hidden_size": "wide"}, "width"),
        ({"num_hidden_layers": 2}, "lacks 12 of this model's tensors"),
        ({"model_type": "llama", "architectures": None}, "no place for 3 tensors .* such as .*k_proj.bias"),
        ({"intermediate_size": 9}, r"is \[(8, 16|16, 8)\], and this model needs"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(pretrained, changes, message):
    files.write_json(pretrained / "config.json", files.read_config(str(pretrained)) | changes)
    with pytest.raises((UserError, ValueError), match=message):
        nybble.from_pretrained(pretrained)


def test_only_whole_safetensors_in_the_models_own_folder_are_read(pretrained):
    weights, index = pretrained / "model.safetensors", pretrained / "model.safetensors.index.json"
    files.write_json(index, {"weight_map": {"lm_head.weight": "../model.safetensors"}})
    with pytest.raises(UserError, match="in its own folder"):
        nybble.from_pretrained(pretrained)
    index.unlink()
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"cannot read .*model\.safetensors"):
        nybble.from_pretrained(pretrained)
    weights.rename(pretrained / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors only"):
        nybble.from_pretrained(pretrained)


@pytest.mark.parametrize(
    "setting",
    ["model.sinks=true", "model.architecture=ngpt", "model.soft_cap=5", "model.moe={experts: 4, shared_experts: 1}"],
)
def test_what_transformers_cannot_express_is_not_exported(setting):
    with pytest.raises(UserError, match=f"lacks {setting.partition('=')[0]}"):
        config_of(flatten(load_config("quickstart", [*SMALL, setting])), ARCHITECTURE_DEFAULTS)
