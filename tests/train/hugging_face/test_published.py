"""Checkpoints as their makers publish them: multimodal, under another name, or in MXFP4 or blockwise FP8."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from exports import DEEPSEEK, SMALL, WIDE, configure, edit, read, write
from flax import nnx
from helpers import relative_error
from safetensors.numpy import load_file, save_file
from transformers_peer import IDS

import nybble
from nybble.layers.attention.rope import Rope
from nybble.train.commands.export import export
from nybble.train.errors import UserError
from nybble.train.hugging_face.files import Tensors
from nybble.train.hugging_face.model_config import config_of
from nybble.train.hugging_face.settings import settings_of
from nybble.train.models.families.gpt_oss import GptOss
from nybble.train.models.links import Link

exhaustive = pytest.mark.exhaustive
GEMMA = "model.architecture=gemma3", "model.window=4", "model.tie_embeddings=true"
GPT_OSS = *WIDE, "model.architecture=gpt_oss", "model.window=4", "model.moe.experts=2"


def arrays(folder):
    return nnx.to_pure_dict(nnx.state(nybble.from_pretrained(folder, dtype=jnp.float32)))


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def logits(folder):
    return nnx.jit(lambda model: model(IDS))(nybble.from_pretrained(folder, dtype=jnp.float32, recipe="bf16"))


@pytest.mark.parametrize("nested", ["language_model.model.", pytest.param("model.language_model.", marks=exhaustive)])
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, nested):
    folder = write(tmp_path / "model", configure(*SMALL, *GEMMA))
    expected, text, tensors = arrays(folder), read(folder), load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", nested): tensor for name, tensor in tensors.items()}
    save_file(tensors | {"vision_tower.weight": np.ones(3, np.float32)}, folder / "model.safetensors")
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "eos_token_id": [255, 7]}
    edit(folder, without=text, **outer, text_config=text | {"architectures": None})
    with pytest.warns(UserWarning, match=r"vision_tower\.\* are left out"):
        assert_same(arrays(folder), expected)
        export(folder, tmp_path / "out", overrides=["data.tokenizer=bytes"])
    assert read(tmp_path / "out") == text | {"eos_token_id": [255, 7]}
    assert_same(arrays(tmp_path / "out"), expected)


def test_kimi_k2_is_a_deepseek_whose_yarn_is_a_step(tmp_path):
    folder = write(tmp_path / "model", configure(*SMALL, *DEEPSEEK))
    rope = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "beta_fast": 1, "beta_slow": 1}
    edit(folder, model_type="kimi_k2", auto_map={"AutoConfig": "configuration.Config"}, rope_scaling=rope)
    scaled = nybble.from_pretrained(folder).blocks[0].attention.rope
    np.testing.assert_allclose(Rope(1e4).frequencies(8) / scaled.frequencies(8), [1] * 6 + [32] * 2)
    export(folder, tmp_path / "out", overrides=["data.tokenizer=bytes"])
    assert read(tmp_path / "out")["model_type"] == "deepseek_v3" and "auto_map" not in read(tmp_path / "out")


def test_blockwise_fp8_with_short_blocks_at_the_edges(tmp_path):
    plain, packed = (write(tmp_path / name, configure(*SMALL, *DEEPSEEK)) for name in ("plain", "packed"))
    tensors, random, stored = load_file(plain / "model.safetensors"), np.random.default_rng(0), {}
    for name in (name for name in tensors if "proj" in name):
        codes = (100 * tensors[name]).astype(ml_dtypes.float8_e4m3fn)
        rows, columns = codes.shape
        scales = random.uniform(0.001, 0.1, (-(-rows // 12), -(-columns // 10))).astype(np.float32)
        tensors[name] = codes.astype(np.float32) * np.kron(scales, np.ones((12, 10), np.float32))[:rows, :columns]
        stored |= {name: codes, f"{name}_scale_inv": scales}
    save_file(tensors, plain / "model.safetensors")
    save_file(tensors | stored, packed / "model.safetensors")
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [12, 10]}
    edit(packed, quantization_config=settings)
    assert_same(arrays(packed), arrays(plain))

    for change, message in ({"weight_block_size": [4, 4]}, "do not fit"), ({"activation_scheme": "static"}, "static"):
        edit(packed, quantization_config=settings | change)
        with pytest.raises(UserError, match=message):
            arrays(packed)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt_oss")
    return write(folder / "plain", configure(*GPT_OSS)), write(
        folder / "packed", configure(*GPT_OSS), scheme="mxfp4_w4a16"
    )


def test_gpt_osss_mxfp4_both_ways(mxfp4):
    plain, packed = mxfp4
    files, name = Tensors(str(packed)), "model.layers.0.mlp.experts.gate_up_proj"
    codes, scales = files.read(f"{name}_blocks"), files.read(f"{name}_scales")
    assert (codes.shape, scales.shape) == ((2, 128, 1, 16), (2, 128, 1))
    table = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    values = table[np.stack([codes & 15, codes >> 4], -1)].reshape(2, 128, 32) * 2.0 ** (scales.astype(int) - 127)
    assert relative_error(values.mT, Tensors(str(plain)).read(name)) < 0.15

    layer = nybble.from_pretrained(packed).blocks[0].mlp.up
    np.testing.assert_array_equal(layer.kernel[...], np.stack([values.mT[..., ::2], values.mT[..., 1::2]], 2))
    assert layer.recipe.name == "mxfp4_w4a16"
    with pytest.raises(UserError, match="use --quantize mxfp4_w4a16"):
        write(plain.parent / "other", configure(*GPT_OSS), scheme="nvfp4")


@exhaustive
def test_transformers_agrees_on_mxfp4_and_on_a_multimodal_gemma(mxfp4, peer, tmp_path):
    peer("read", mxfp4[1])
    assert relative_error(logits(mxfp4[1]), np.load(mxfp4[1] / "logits.npy")) < 1e-5
    peer("see", tmp_path)
    with pytest.warns(UserWarning, match="left out"):
        assert relative_error(logits(tmp_path), np.load(tmp_path / "logits.npy")) < 1e-5


@exhaustive
def test_a_links_other_form_is_read_if_the_files_have_that(mxfp4, monkeypatch):
    expected, links = arrays(mxfp4[0]), GptOss.links

    def second_choices(*arguments):
        return {
            path: dataclasses.replace(Link(("absent",)), otherwise=link) for path, link in links(*arguments).items()
        }

    monkeypatch.setattr(GptOss, "links", second_choices)
    assert_same(arrays(mxfp4[0]), expected)


@exhaustive
def test_smoothing_keeps_what_a_norm_of_one_plus_w_gives_its_reader(tmp_path):
    config = configure(*WIDE, *GEMMA)
    plain = arrays(write(tmp_path / "plain", config))["blocks"][0]
    folder = write(tmp_path / "packed", config, dtype="bfloat16", scheme="nvfp4_w4a4", method="gptq")
    packed = arrays(folder)["blocks"][0]
    products = [
        each["attention_norm"]["scale"][:, None] * each["attention"]["qkv"]["kernel"] for each in (packed, plain)
    ]
    assert relative_error(packed["attention_norm"]["scale"], plain["attention_norm"]["scale"]) > 0.1
    np.testing.assert_allclose(*(np.linalg.norm(each, axis=1) for each in products), rtol=0.1)


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
BY_KIND = {"full_attention": YARN | {"rope_theta": 7.0}, "sliding_attention": {"rope_type": "default", "rope_theta": 9}}


@pytest.mark.parametrize(
    "source",
    [
        {"model_type": "gemma3_text", "rope_scaling": YARN, "rope_local_base_freq": 9, "sliding_window_pattern": 3},
        {"model_type": "gemma3_text", "rope_parameters": BY_KIND},
        {"model_type": "olmo3", "rope_scaling": YARN, "rope_theta": 500000},
        {"model_type": "olmo3", "rope_parameters": BY_KIND},
        {"model_type": "gpt_oss", "experts_per_token": 4},
        {"model_type": "smollm3", "sliding_window": 9},
        {
            "model_type": "glm4_moe",
            "head_dim": 128,
            "rope_parameters": {"rope_theta": 9, "partial_rotary_factor": 0.25},
        },
    ],
)
def test_a_config_keeps_its_keys_and_takes_changes_to_rope(tmp_path, source):
    (tmp_path / "config.json").write_text(json.dumps(source))
    config = configure(f"model.init_from={tmp_path}")
    theirs = config_of(config, config.model.vocab_size, source)
    assert theirs == source | {"architectures": theirs["architectures"]}

    changes = {"model.rope_base": 77, "model.rope_scaling.kind": "none", "model.rope_scaling.factor": 1}
    has_two = "local_rope_base" in config.model.options
    settings = [f"{key}={value}" for key, value in changes.items()] + ["model.options.local_rope_base=55"] * has_two
    changed = configure(f"model.init_from={tmp_path}", "model.rope_scaling.magnitude=1", *settings)
    back = settings_of(config_of(changed, config.model.vocab_size, source))
    assert back["model.rope_base"] == 77 and "model.rope_scaling.kind" not in back
    assert back["model.options"].get("local_rope_base") == (55 if has_two else None)
    assert back.get("model.rotary_fraction", 1) == config.model.rotary_fraction


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"model_type": "olmo3", "rope_theta": 1e4}, "has no one meaning"),
        ({"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": YARN}}, "rope_type = 'yarn'"),
        ({"model_type": "gemma3_text", "rope_parameters": YARN}, "rope_type = 'yarn'"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gpt_oss", "attention_bias": False}, "attention_bias"),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"]}, "1 entries for 36 layers"),
        ({"model_type": "smollm3", "layer_types": ["sliding_attention"] * 36}, "needs use_sliding_window"),
    ],
)
def test_what_a_family_does_not_implement_is_refused(source, message):
    with pytest.raises(UserError, match=message):
        settings_of(source)
