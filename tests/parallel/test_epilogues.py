"""Training steps whose GEMMs apply RoPE and add the residual stream have the gradients of those that leave it to XLA.

The interpreter cannot run on a mesh, so pure JAX stands in for the kernels, which have tests of their own.
"""

import jax
import jax.numpy as jnp
import meshes
import pytest
from helpers import assert_trees_close, with_random_adapters

from nybble.layers import transformer
from nybble.layers.linear import epilogues as choices
from nybble.pallas_kernels import norm, rotary
from nybble.pallas_kernels.gemm import reference
from nybble.parallel.matmul import epilogues

MODEL = "model.width=128 model.head_dim=64 model.ffn=256 model.dtype=bfloat16 data.seq_len=256 data.batch_size=4"
MODEL += " precision.recipe=mxfp8 precision.backend=reference_folded"
GPT_OSS = "model.layers=1 model.architecture=gpt_oss model.window=16 model.moe.experts=2 model.width=192 model.ffn=64"


def split(heads, projected, tables):
    groups = projected.reshape(-1, tables[0].shape[1], projected.shape[1] // heads.size, heads.size)
    rotated = jnp.concatenate(rotary.rotate(jnp.split(groups, 2, -1), *([each[:, :, None]] for each in tables)), -1)
    rotated, plain = (each.reshape(len(projected), -1, heads.group + 2, heads.size) for each in (rotated, groups))
    return [each.reshape(len(each), -1) for each in (rotated[:, :, :-2], rotated[:, :, -2], plain[:, :, -1])]


def join(heads, cotangents, projected, tables, gains, means):
    batch, seq, groups, _ = cotangents[1].shape
    like = jnp.zeros((batch * seq, groups * (heads.group + 2) * heads.size))
    pull_back = jax.vjp(lambda x: split(heads, x, tables), like)[1]
    (joined,) = pull_back([each.reshape(batch * seq, -1).astype(jnp.float32) for each in cotangents])
    return joined.reshape(batch, seq, -1).astype(cotangents[0].dtype), None


def rounded(function):
    """XLA may otherwise skip a rounding to bfloat16, which would move the codes of all later matmuls."""
    return lambda *arguments, **keywords: jax.lax.optimization_barrier(function(*arguments, **keywords))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "layout", "expected"),
    [
        ("model.layers=1 lora.rank=8", "mesh.fsdp=2 model.scan=true model.remat=matmuls", {"rope", "residual"}),
        ("model.layers=1", "mesh.tensor=2", {"rope"}),
        (f"{GPT_OSS} lora.rank=8", "mesh.fsdp=2", {"rope", "residual"}),
        (GPT_OSS, "mesh.tensor=2", {"rope"}),
        ("model.layers=2", meshes.mesh(pipeline=2, context=2), {"rope", "residual"}),
    ],
    ids=["adapters", "tensor", "biases and adapters", "biases and tensor", "pipeline"],
)
def test_a_training_step_on_a_mesh(monkeypatch, model, layout, expected):
    def with_residual(a, b, residual):
        found.add("residual")
        total = reference.gemm(a, b, residual.dtype) + residual
        return total, norm.row_squares(total)

    def with_rope(a, b, heads, tables, dtype):
        found.add("rope")
        return [each.astype(dtype) for each in split(heads, reference.gemm(a, b, dtype), tables)]

    def gradients(is_extended):
        monkeypatch.setattr(choices, "_runs_our_kernels", lambda _: is_extended)
        # Programs are kept by their keys.
        program, state, batch = meshes.on_mesh(f"{MODEL} {model}", f"{layout} run.steps={70 + is_extended}")
        return jax.device_get(program.gradients(with_random_adapters(state), batch))

    found = set()
    for module, name in (reference, "gemm"), (transformer, "add_projection"):
        monkeypatch.setattr(module, name, rounded(getattr(module, name)))
    monkeypatch.setattr(epilogues, "gemm_with_residual", with_residual)
    monkeypatch.setattr(epilogues, "gemm_with_rope", with_rope)
    monkeypatch.setattr(rotary, "_join", join)
    unfused = gradients(False)
    assert not found
    fused = gradients(True)
    assert found == expected
    assert_trees_close(fused, unfused, 1e-5)
