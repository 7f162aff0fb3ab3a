"""The update quantises the next step's weights, and wgrad's kernel sums the squares for the norm."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from helpers import assert_trees_close, normal
from meshes import DENSE, MIXED, mesh, on_mesh, program

from nybble.pallas_kernels.accumulation import accumulable
from nybble.pallas_kernels.linear import dense
from nybble.parallel.loops.sources import Source, at_source
from nybble.train.step import operands

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
MODEL = "model.width=128 model.ffn=256 model.heads=4 model.kv_heads=2 model.head_dim=64 model.dtype=bfloat16"
MODEL += " model.layers=1 data.batch_size=4 precision.recipe=mxfp8 precision.backend=reference_folded"
UNFUSED = "optimizer.keep_quantized=false"


def quantized(*overrides):
    return {path[-2] for path in program(MODEL, *overrides)._optimizer.quantized}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", "qkv out up down"),
        ("mesh.fsdp=2", ""),
        ("model.remat=full", ""),
        ('model.ffn=144 precision.overrides={"blocks/*/attention/out":nvfp4}', "qkv"),
    ],
)
def test_which_kernels_the_update_quantises(overrides, expected):
    assert quantized(overrides) == set(expected.split())


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param("", "", marks=slow),
        pytest.param("", mesh(data=2, tensor=2), marks=exhaustive),
        pytest.param("model.moe.experts=4 model.ffn=128", mesh(data=2, expert=2), marks=exhaustive),
        pytest.param("model.layers=2 optimizer.name=muon", mesh(microbatches=2), marks=exhaustive),
        pytest.param("sparsity.target=0.5 sparsity.block=32 sparsity.end=2", "", marks=exhaustive),
    ],
    ids=["plain", "tensor", "experts", "muon", "sparse"],
)
def test_a_run_equals_the_unfused_one_and_itself_when_resumed(model, layout):
    def run(*keys, resumes=False):
        built, state, batch = on_mesh(f"{MODEL} {model}", " ".join([layout, *keys]))
        assert bool(built._optimizer.quantized) == (not keys)
        skipped = batch._replace(inputs=batch.inputs + 1000)
        history = []
        for each in (batch, skipped, batch, batch):
            if resumes:
                state = jax.device_put(jax.device_get(state), jax.tree.map(lambda x: x.sharding, state))
            state, metrics = built.train_step(state, each)
            history.append([metrics[name] for name in ("loss", "grad_norm", "skipped")])
        assert state.step == 4 and [bool(each[2]) for each in history] == [False, True, False, False]
        return jax.device_get((state, history))

    fused, unfused = run(), run(UNFUSED)
    jax.tree.map(np.testing.assert_array_equal, run(resumes=True), fused)
    np.testing.assert_allclose(np.float32(fused[1]), np.float32(unfused[1]), 1e-5)
    assert_trees_close(fused[0].parameters, unfused[0].parameters, 1e-5)


@exhaustive
def test_the_norm_counts_each_device_s_squares_once_and_reads_only_the_other_gradients(monkeypatch):
    def marked(compute, add, *arguments, **_):
        def with_squares(*arguments):
            return (x := compute(*arguments)), 9 * jnp.sum(x * x, 0)

        return accumulable(compute, add, *arguments, with_squares=with_squares)

    monkeypatch.setattr(dense, "accumulable", marked)
    built, state, batch = on_mesh(f"{DENSE} model.scan=true optimizer.clip_norm=null", mesh(tensor=2))
    state, metrics = built.train_step(state, batch)
    means = flatten_dict(jax.device_get(state.optimizer[0].mu))
    weighted = [10 * mean * (3 if path[-1] == "kernel" else 1) for path, mean in means.items()]
    assert float(metrics["grad_norm"]) == pytest.approx(float(optax.tree.norm(weighted)), rel=1e-5)


@pytest.mark.gpu
def test_the_kernels_train_as_the_separate_passes_do(hopper):
    def run(*keys):
        model = f"{MODEL} {MIXED} model.layers=2 model.width=512 data.seq_len=256 precision.backend=hopper"
        built, state, batch = on_mesh(model, *keys)
        history = [optax.tree.norm(jax.device_get(built.gradients(state, batch)[1]))] if not keys else []
        for _ in range(3):
            state, metrics = built.train_step(state, batch)
            history += [metrics["grad_norm"], metrics["loss"]]
        return np.float32(history)

    plain_norm, *fused = run()
    assert fused[0] == pytest.approx(plain_norm, rel=1e-3)
    np.testing.assert_allclose(fused, run(UNFUSED), 1e-2)


def test_operands_are_given_only_for_the_same_arrays_and_die_with_them():
    class Owner:
        pass

    owner, parameters = Owner(), {"a": jnp.ones(1), "b": jnp.ones(1)}
    for asker, given, expected in [(owner, {}, {(): 1}), (Owner(), {}, None), (owner, {"b": jnp.ones(1)}, None)]:
        operands.keep({(): 1}, owner, parameters)
        assert operands.take(asker, parameters | given) == expected and operands.take(owner, parameters) is None
    operands.keep({(): 1}, owner, parameters)
    key = id(parameters.pop("a"))
    assert key not in operands._KEPT


def test_a_gradient_keeps_its_kernel_s_dtype_and_squares_unless_anything_changes_it():
    def marked(x):
        def with_squares(x):
            return x.astype(jnp.bfloat16), jnp.sum(jnp.float32(x.astype(jnp.bfloat16)) ** 2)

        return accumulable(lambda x: x.astype(jnp.bfloat16), None, x, with_squares=with_squares)

    def function(x):
        stack = jax.lax.scan(lambda _, each: (None, jax.jit(marked)(each)), None, x, reverse=True)[1]
        one = marked(x[0])
        gradients = {"plain": jax.checkpoint(marked)(x[1]).reshape(3, 2), "layers": list(jnp.unstack(stack))}
        gradients |= {"tied": one + marked(x[1]), "cut": one[:3], "rounded": one.astype(jnp.float16)}
        return jax.tree.map(jnp.float32, gradients | {"mixed": list(jnp.unstack(stack.reshape(3, 4)))}), x

    sources, _ = at_source(function, x := normal(2, 6))
    for name, expected in function(x)[0].items():
        found = jax.tree.leaves(sources[name], lambda node: isinstance(node, Source))
        for wide, (values, squares) in zip(jax.tree.leaves(expected), found, strict=True):
            np.testing.assert_array_equal(np.float32(values), wide)
            assert (values.dtype == jnp.bfloat16) == (name in ("plain", "layers", "mixed"))
            assert (
                float(squares.sum()) == pytest.approx(float(np.sum(wide**2)))
                if name in ("plain", "layers")
                else squares is None
            )
