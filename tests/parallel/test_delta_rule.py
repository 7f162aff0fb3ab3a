import jax
import jax.numpy as jnp
import numpy as np
import pytest
from delta_rule_cases import both_passes, inputs, packed, with_garbage_in_padding, with_one_key, with_strong_decay
from helpers import assert_trees_close, assert_trees_close_and_unscaled, relative_error

import nybble


def by_definition(q, k, v, g, beta, state, ids):
    out, state = np.zeros(v.shape), np.float64(state)
    for row, head in np.ndindex(state.shape[:2]):
        s, shared, document = state[row, head], head * k.shape[2] // v.shape[2], None
        for token in np.flatnonzero(ids[row] >= 0):
            s *= np.exp(g[row, token, head]) * (document in (None, ids[row, token]))
            key, document = k[row, token, shared], ids[row, token]
            s += beta[row, token, head] * np.outer(key, v[row, token, head] - key @ s)
            out[row, token, head] = q[row, token, shared] @ s / np.sqrt(len(key))
    return out, state


@pytest.mark.parametrize("change", [with_garbage_in_padding, with_strong_decay, with_one_key])
def test_both_backends_follow_the_definition_in_both_passes(change):
    arrays, ids = change(*inputs(150)), packed(150)
    expected = both_passes("reference", arrays, ids)
    assert_trees_close(expected[:2], by_definition(*arrays, ids), 1e-6)
    assert_trees_close(both_passes("chunked", arrays, ids), expected, 1e-5)


def test_a_document_learns_nothing_of_the_one_before():
    arrays, ids = inputs(150), packed(150)
    others = [x.copy() for x in arrays]
    others[2][0, :6] *= 1e6
    np.testing.assert_array_equal(*(both_passes("chunked", tuple(x), ids)[0][0, 6:] for x in (arrays, others)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [1, 2, 17, 64, 65])
def test_any_length(length):
    arrays = inputs(length, key_heads=3, heads=3)
    assert_trees_close(both_passes("chunked", arrays), both_passes("reference", arrays), 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 8e-3), (jnp.float16, 1e-3)])
def test_16_bits(dtype, tolerance):
    arrays = inputs(300, sizes=(32, 32), dtype=dtype)
    actual, expected = both_passes("chunked", arrays), both_passes("reference", [np.float32(x) for x in arrays])
    assert [x.dtype for x in actual] == [dtype, jnp.float32, *(x.dtype for x in arrays)]
    assert_trees_close_and_unscaled([np.float32(x) for x in actual], list(expected), tolerance)


def test_the_backward_pass_keeps_only_the_inputs():
    arrays = inputs(1024)[:5]
    saved = jax.eval_shape(lambda *arrays: jax.vjp(nybble.gated_delta_rule, *arrays)[1], *arrays)
    assert sum(x.size for x in jax.tree.leaves(saved)) <= 1.01 * sum(x.size for x in arrays)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
@pytest.mark.parametrize(("spec", "key_heads"), [(("x", None, "y"), 2), ((None, "x", "y"), 1)])
def test_sharded_arrays(kind, spec, key_heads):
    arrays, ids = inputs(72, key_heads=key_heads), packed(72)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    sharded = [*arrays[:2], *jax.device_put(arrays[2:5], jax.NamedSharding(mesh, jax.P(*spec))), arrays[5]]
    with jax.set_mesh(mesh):
        actual = both_passes("chunked", sharded, ids)
    assert_trees_close(actual, both_passes("reference", arrays, ids), 1e-5)
    assert key_heads == 1 or actual[0].addressable_shards[0].data.shape == (1, 72, 2, 6)


@pytest.mark.exhaustive
def test_the_scale_and_vmap():
    arrays = inputs(9)[:5]
    actual = jax.vmap(lambda *row: nybble.gated_delta_rule(*(x[None] for x in row), scale=1)[0])(*arrays)
    assert relative_error(actual, 8**0.5 * nybble.gated_delta_rule(*arrays, backend="reference")) < 1e-6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": np.zeros((2, 4, 4, 8), np.float32)}, "q and k must have one shape"),
        ({"v": np.zeros((2, 4, 3, 6), np.float32)}, "key heads must divide"),
        ({"v": np.zeros((2, 5, 4, 6), np.float32)}, "of the same tokens"),
        ({"v": np.zeros((2, 4, 4, 6), np.float16)}, "takes one of bfloat16"),
        ({"g": np.zeros((2, 4, 2))}, r"g must be \[batch, seq, value heads\]"),
        ({"segment_ids": np.zeros((2, 4))}, "must be integers"),
        ({"initial_state": np.zeros((2, 4, 6, 8))}, "initial_state must be"),
        ({"backend": "triton"}, "The choices are auto, hopper, chunked, reference"),
        ({"backend": "hopper"}, "hopper: it (needs a Hopper GPU|takes bfloat16)"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nybble.gated_delta_rule(**dict(zip(("q", "k", "v", "g", "beta"), inputs(4), strict=False)) | changes)


@pytest.mark.exhaustive
def test_memory_is_linear_in_the_length():
    short, long = (
        both_passes.lower("chunked", inputs(length)).compile().memory_analysis().temp_size_in_bytes
        for length in (1024, 4096)
    )
    assert long < 4.4 * short


@pytest.mark.exhaustive
def test_second_derivatives():
    def curvature(backend):
        def loss(arrays):
            return jnp.sum(nybble.gated_delta_rule(*arrays, backend=backend) ** 2)

        return jax.jit(jax.grad(lambda arrays: sum(jnp.sum(x**2) for x in jax.grad(loss)(arrays))))(inputs(70)[:5])

    assert_trees_close(curvature("chunked"), curvature("reference"), 1e-5)
