"""Which fusions a block chooses on Hopper. These tests only trace it."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import both_passes, normal

from nybble.layers import Block, Transformer
from nybble.pallas_kernels.linear.dense import LinearPasses, Role
from nybble.pallas_kernels.linear.grouped import kernel as grouped_kernel

pytestmark = pytest.mark.usefixtures("traced_for_hopper")


@pytest.mark.parametrize(("recipe", "remat"), [("bf16", "none"), ("fp8", "matmuls")])
def test_the_activation_is_a_second_output_of_its_gemm_unless_remat_would_keep_that(recipe, remat):
    options = {"vocab_size": 8, "width": 128, "layers": 1, "heads": 1, "ffn": 192, "attention_backend": "reference"}
    graph, state = nnx.split(
        nnx.eval_shape(lambda: Transformer(**options, recipe=recipe, remat=remat, rngs=nnx.Rngs(0)))
    )
    traced = jax.make_jaxpr(lambda state: nnx.merge(graph, state)(np.zeros((2, 128), int)))(state)
    assert ("nybble_gemm_swiglu" in str(traced)) == (remat == "none")


def test_the_output_gate_and_the_experts_activation_are_differentiated_in_epilogues():
    options = {"output_gate": True, "moe": {"experts": 2, "top_k": 1}, "attention_backend": "reference"}
    graph, state = nnx.split(nnx.eval_shape(lambda: Block(128, 1, 128, recipe="fp8", **options, rngs=nnx.Rngs(0))))
    x = jax.ShapeDtypeStruct((1, 128, 128), jnp.bfloat16)
    with mock.patch.object(grouped_kernel, "with_chain_rule", wraps=grouped_kernel.with_chain_rule) as of_experts:
        traced = str(both_passes(lambda state, x: nnx.merge(graph, state)(x)).trace(x, state, x).jaxpr)
    assert of_experts.called and "nybble_quantize_activated" in traced and "nybble_gemm_glu_backward" in traced


@pytest.mark.exhaustive
def test_a_wide_block_quantises_the_inputs_that_it_keeps_anyway_once_for_each_pass(monkeypatch):
    def record(passes, x, role, seeds, wanted, quantize=LinearPasses.quantize):
        if role is Role.INPUT:
            found.add((x.shape[1], wanted))
        return quantize(passes, x, role, seeds, wanted)

    def block(x):
        return Block(4096, 33, 8192, head_dim=128, recipe="mxfp8", rngs=nnx.Rngs(0))(x)

    found = set()
    monkeypatch.setattr(LinearPasses, "quantize", record)
    jax.eval_shape(lambda x: jax.vjp(block, x)[0], jax.ShapeDtypeStruct((1, 128, 4096), jnp.bfloat16))
    assert {size for size, wanted in found if wanted == (False, True)} == {4096, 33 * 128}
    assert {size for size, wanted in found if wanted == (True, True)} == {8192}


def test_a_users_own_projection_in_a_block_is_given_an_array():
    block, x = Block(128, 1, 128, rngs=nnx.Rngs(0)), normal(1, 128, 128, dtype=jnp.bfloat16)
    block.attention.qkv = lambda x, key: jnp.tile(x, 3)
    assert jax.eval_shape(lambda x: block(x), x).shape == x.shape
