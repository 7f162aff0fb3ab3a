"""The kernel that splits attention's projection, against QK-norm and RoPE written out in float32."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, both_passes, normal

from nybble.layers import Attention, RMSNorm
from nybble.layers.attention.rope import Rope
from nybble.pallas_kernels import rotary
from nybble.pallas_kernels.gemm.rope import gemm_with_rope
from nybble.pallas_kernels.operand import Operand
from nybble.parallel.axis import NO_AXIS, Axis

gpu, slow = pytest.mark.gpu, pytest.mark.slow


def unfused(heads, projected, tables, gains):
    cos, sin = tables
    groups = projected.astype(jnp.float32).reshape(*projected.shape[:2], -1, sum(heads.counts), heads.size)
    gates, *qkv = (
        jax.lax.collapse(each, 2, 4)
        for each in jnp.split(groups, groups.shape[3] - np.array([heads.group + 2, 2, 1]), 3)
    )
    for index, x in enumerate(qkv[:2]):
        if gains:
            squares = jnp.mean(x**2, (-2, -1) if heads.mean_over_devices else -1, keepdims=True)
            x = x / jnp.sqrt(squares + heads.epsilon) * gains[index].reshape(-1, heads.size)
        real, imaginary, rest = jnp.split(x, [heads.pairs, 2 * heads.pairs], 3)
        turned = (real + 1j * imaginary) * (cos + 1j * sin)[:, :, None]
        qkv[index] = jnp.concatenate([turned.real, turned.imag, rest], 3)
    return [*qkv, gates] if heads.has_gates else qkv


@pytest.mark.parametrize(
    ("shape", "heads", "has_norm", "dtype"),
    [
        pytest.param((4, 8, 2), rotary.Heads(1, 48, 16, 1e-4), True, "bfloat16", marks=slow),
        pytest.param((2, 16, 1), rotary.Heads(1, 128, 64), False, "bfloat16", marks=pytest.mark.exhaustive),
        pytest.param(
            (2, 16, 2),
            rotary.Heads(2, 32, 16, 1e-4, NO_AXIS.mean, True),
            True,
            "bfloat16",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param((2, 512, 3), rotary.Heads(5, 128, 64, 1e-4, NO_AXIS.mean), True, "bfloat16", marks=gpu),
        pytest.param((2, 512, 4), rotary.Heads(1, 64, 32, 1e-4, NO_AXIS.mean), True, "bfloat16", marks=gpu),
        pytest.param((3, 1024, 8), rotary.Heads(2, 128, 64, 1e-4), True, "bfloat16", marks=gpu),
        pytest.param((4, 1000, 2), rotary.Heads(7, 64, 32), False, "float16", marks=gpu),
        pytest.param((2, 512, 3), rotary.Heads(4, 256, 32, 1e-4), True, "bfloat16", marks=gpu),
        pytest.param((2, 512, 2), rotary.Heads(8, 256, 32, 1e-4, has_gates=True), True, "bfloat16", marks=gpu),
        pytest.param((2, 512, 5), rotary.Heads(1, 80, 40, 1e-4), True, "bfloat16", marks=gpu),
    ],
    ids=lambda case: str(dataclasses.astuple(case.on_device) if isinstance(case, rotary.Heads) else case),
)
def test_both_passes(hopper, shape, heads, has_norm, dtype):
    """`shape` is [batch, seq, key-value heads]. Tokens differ in size by 2^12, and one of them is zero."""
    batch, seq, groups = shape
    sizes = (2.0 ** (np.arange(seq) % 13 - 6)) * (np.arange(seq) != 3)
    projected = (normal(batch, seq, groups * sum(heads.counts) * heads.size) * sizes[:, None]).astype(dtype)
    tables = Rope(100).tables(np.arange(seq) * np.arange(1, 2 if has_norm else batch + 1)[:, None], heads.pairs)
    counts = (groups * heads.group, groups) if heads.mean_over_devices else (1, 1)
    gains = tuple(normal(count * heads.size, seed=seed) for seed, count in enumerate(counts, 3)) if has_norm else None
    cotangent = normal(batch, seq, groups * sum(heads.counts), heads.size, seed=2).astype(dtype)

    def run(split):
        return both_passes(lambda x, gains: jnp.concatenate(split(heads, x, tables, gains), 2))(
            cotangent, projected, gains
        )

    assert heads.suits(projected)
    actual, expected = run(rotary.split_heads), run(unfused)
    assert_trees_close(actual, expected, 3e-3)
    assert_trees_close(actual[2], expected[2], 1e-5)
    np.testing.assert_allclose(np.float32(actual[0]), expected[0], rtol=5e-3, atol=1e-4)


def test_a_layer_gives_the_kernel_its_norms_and_positions(hopper):
    options = {"qk_norm": True, "output_gate": True, "norm_epsilon": 0.5, "rope_base": 30}
    layer = Attention(8, 2, kv_heads=1, head_dim=16, **options, rngs=nnx.Rngs(0))
    layer.q_norm.scale[...], layer.k_norm.scale[...] = normal(2, 16)
    layer.qkv, x, positions = lambda x, key: x, normal(2, 16, 96, dtype="bfloat16"), np.arange(32).reshape(2, 16) % 11
    expected = jax.jit(lambda: layer._split(x, positions))()
    assert_trees_close(jax.jit(lambda: layer._project(x, positions, None))(), expected, 6e-3)


@pytest.mark.parametrize(
    ("shape", "heads", "dtype"),
    [
        pytest.param((2, 64, 2), rotary.Heads(1, 64, 32), "bfloat16", marks=slow),
        pytest.param((2, 2112, 4), rotary.Heads(7, 128, 32), "float16", marks=gpu),
    ],
    ids=str,
)
def test_rope_in_the_gemms_epilogue(hopper, shape, heads, dtype):
    batch, seq, groups = shape
    x, w = normal(batch * seq, 128, dtype=dtype), normal(groups * (heads.group + 2) * heads.size, 128, dtype=dtype)
    tables = Rope(100).tables(np.arange(seq) * np.arange(1, batch + 1)[:, None], heads.pairs)
    actual = jax.jit(
        lambda: gemm_with_rope(Operand(x, tensor_scale=jnp.float32(3)), Operand(w), heads, tables, dtype)
    )()
    expected = unfused(heads, 3 * (np.float32(x) @ np.float32(w).T).reshape(batch, seq, -1), tables, None)
    assert_trees_close(actual, [each.reshape(batch * seq, -1) for each in expected], 3e-3)


class OwnNorm(RMSNorm):
    pass


@pytest.mark.parametrize(
    ("changes", "is_fused"),
    [
        ({}, True),
        ({"q_norm": OwnNorm(64)}, False),
        ({"k_norm": None}, False),
        ({"k_norm": RMSNorm(64, epsilon=1.0)}, False),
        ({"attention_backend": "reference"}, False),
    ],
)
def test_the_kernel_bypasses_nothing_that_a_user_changed(changes, is_fused):
    layer = Attention(8, 1, head_dim=64, qk_norm=True, rngs=nnx.Rngs(0))
    for name, value in changes.items():
        setattr(layer, name, value)
    assert (layer._for_kernels(jnp.arange(32)[None], 1, 32) is not None) == is_fused


@pytest.mark.exhaustive
def test_a_norm_over_all_heads_spans_the_devices_of_tensor_parallelism(hopper):
    """The interpreter cannot run on a mesh, so `vmap` stands in for two devices, each with one key-value head."""
    tables, whole = Rope(100).tables(np.arange(32)[None], 16), rotary.Heads(1, 32, 16, 1e-4, NO_AXIS.mean)
    own = dataclasses.replace(whole, mean_over_devices=Axis((("tensor", 2),)).mean)

    def split(x, gains):
        on_device = jax.vmap(lambda x, gains: rotary.split_heads(own, x, tables, gains), (2, 0), 2, "tensor")
        return jnp.concatenate(on_device(x.reshape(1, 32, 2, 96), tuple(gains.reshape(2, 2, 32))), 2)[:, :, :, 0]

    x = (normal(1, 32, 192) * np.repeat([1, 5], 96)).astype("bfloat16")
    arguments = normal(1, 32, 6, 32, seed=1, dtype="bfloat16"), x, normal(2, 64, seed=2)
    expected = both_passes(lambda x, gains: jnp.concatenate(unfused(whole, x, tables, tuple(gains)), 2))(*arguments)
    assert_trees_close(both_passes(split)(*arguments), expected, 4e-3)
