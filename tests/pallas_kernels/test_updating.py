import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import hostile, normal

from nybble.framework.padding import pad_to_multiple
from nybble.framework.recipes import get_recipe
from nybble.pallas_kernels.linear.dense import Quantization, Role
from nybble.pallas_kernels.operand import Storage
from nybble.pallas_kernels.quantize import updating
from nybble.pallas_kernels.seeds import Seeds
from nybble.train.optimizers import rules

ADAM, PASSES = rules.Adam(0.9, 0.95, 1e-8), Quantization(get_recipe("mxfp8"), "reference_folded")
STORAGES = tuple(Storage(each, fold=True, shared_scales=True) for each in PASSES.quantizers(Role.WEIGHT))


def scalars(is_finite=True):
    numbers = jnp.float32(1e-3), jnp.float32(0.1), jnp.float32(0.5), jnp.bool_(is_finite), jnp.uint32(7)
    return rules.Scalars(*numbers, (jnp.float32(1.5), jnp.float32(2.5)))


def update(gradient, *before, is_finite=True):
    return updating.update_and_quantize(ADAM, scalars(is_finite), gradient, list(before), jnp.bfloat16, STORAGES)


@pytest.mark.parametrize(
    ("shape", "moments", "is_finite"),
    [
        pytest.param((1, 512, 128), jnp.bfloat16, True, marks=pytest.mark.slow),
        pytest.param((2, 128, 512), jnp.float32, True, marks=pytest.mark.exhaustive),
        pytest.param((1, 128, 128), jnp.bfloat16, False, marks=pytest.mark.exhaustive),
        pytest.param((3, 1280, 2048), jnp.float32, True, marks=pytest.mark.gpu),
        pytest.param((1, 64, 192), jnp.float32, True, marks=pytest.mark.exhaustive),
        pytest.param((2, 2880, 2880), jnp.float32, True, marks=pytest.mark.gpu),
        pytest.param((2, 448, 832), jnp.bfloat16, True, marks=pytest.mark.gpu),
    ],
    ids=["tall", "stack", "skipped", "large", "half tiles", "large half tiles", "a square of half a tile"],
)
def test_the_kernel_gives_the_rule_s_results_and_the_quantiser_s_bits(hopper, shape, moments, is_finite):
    weight = jnp.nan_to_num(hostile(shape[0] * shape[1], shape[2])).reshape(shape)
    gradient = normal(*shape, seed=1, dtype=jnp.bfloat16) * (1 if is_finite else jnp.nan)
    before = [weight, normal(*shape, seed=2).astype(moments), jnp.abs(normal(*shape, seed=3)).astype(moments)]
    expected = jax.jit(ADAM)(scalars(is_finite), gradient, before, rules.flat_indices(shape))
    after, operands = jax.jit(update, static_argnames="is_finite")(gradient, *before, is_finite=is_finite)
    for actual, wanted in zip(after, expected if is_finite else before, strict=True):
        # A last bit of float32 can tip a stochastic rounding.
        is_off = ~np.isclose(np.float32(actual), np.float32(wanted), 1e-6 * is_finite, 1e-7 * is_finite)
        assert actual.dtype == wanted.dtype and is_off.mean() <= 1e-3 * (actual.dtype == jnp.bfloat16) * is_finite
    quantize = jax.jit(
        jax.vmap(lambda w: PASSES.quantize(pad_to_multiple(w, 128, 128), Role.WEIGHT, Seeds(), (True, True)))
    )
    for actual, wanted in zip(*map(jax.tree.leaves, (operands, quantize(after[0].astype(jnp.bfloat16)))), strict=True):
        np.testing.assert_array_equal(np.float32(actual), np.float32(wanted))


@pytest.mark.compile
def test_the_kernel_updates_in_place_with_whole_vectors(compile_for):
    hlo, ptx = compile_for(jax.jit(update, donate_argnums=(1, 2, 3)), [(2, 1024, 4096)] * 4, jnp.float32)
    assert "f32[2,1024,4096]{2,1,0} copy(" not in hlo and ptx.count("ld.v4.b32") + ptx.count("ld.global.v4.b32") >= 8
