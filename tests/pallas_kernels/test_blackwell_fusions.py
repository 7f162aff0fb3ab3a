"""Blackwell's schedulers and fused epilogues in the interpreter, and the check at first use of each variant."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, both_passes, hostile, normal, relative_error, variants_of

import nybble
from nybble.framework.activations import ClampedSwiglu, activate_with_derivatives, swiglu
from nybble.framework.recipes import RECIPES
from nybble.layers import MLP
from nybble.pallas_kernels import devices, first_use, norm, softmax
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.backends import KernelFault
from nybble.pallas_kernels.gemm import (
    add_gemm,
    gemm,
    gemm_through_activation,
    gemm_with_chain_rule,
    gemm_with_derivatives,
    rope,
)
from nybble.pallas_kernels.gemm.blackwell import kernel, tiles
from nybble.pallas_kernels.gemm.kernel import gemm_with_squares
from nybble.pallas_kernels.gemm.residual import gemm_with_residual
from nybble.pallas_kernels.groups import Groups
from nybble.pallas_kernels.linear.backends import storage
from nybble.pallas_kernels.linear.dense import LinearPasses, Role
from nybble.pallas_kernels.linear.grouped import GroupedGemm
from nybble.pallas_kernels.linear.grouped import kernel as grouped
from nybble.pallas_kernels.linear.sparse import SparseGemm
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize import Request, quantize, updating
from nybble.pallas_kernels.quantize.deferred import Activated, Chained, Narrowed, Normalized
from nybble.pallas_kernels.quantize.job import Grouping
from nybble.pallas_kernels.rotary import Heads
from nybble.pallas_kernels.seeds import Seeds
from nybble.train.optimizers import rules

pytestmark = pytest.mark.usefixtures("blackwell")
exhaustive, BF16 = pytest.mark.exhaustive, jnp.bfloat16


@functools.partial(jax.jit, static_argnums=1)
def operand(x, format="mxfp8"):
    """Quantises the rows of x with no kernel."""
    if x.ndim > 2:
        return jax.vmap(lambda each: operand(each, format))(x)
    packed = storage("blackwell", nybble.Quantizer(format), for_transfer=True)
    return packed.unpack(quantize(x, Request(packed), None, in_kernel=False)[0])


def rounded(x, format="mxfp8"):
    return np.float64(nybble.quantize(x, format).dequantize())


def assert_same_bytes(actual, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def verify_all(function, *arguments):
    """Runs the checks that a first use of `function` would, to a much tighter tolerance."""
    variants = variants_of(function, *arguments)
    assert variants
    for variant in variants:
        dataclasses.replace(variant, check=dataclasses.replace(variant.check, tolerance=3e-3)).verify()


@pytest.mark.parametrize("features", [pytest.param(128, marks=pytest.mark.slow), pytest.param(320, marks=exhaustive)])
def test_the_dgrad_through_an_activation_writes_the_quantisers_bytes(features):
    """Whole numbers make the product exact, whatever the order of its sum."""
    dy, w = (
        jnp.round(normal(128, 128)) * 2.0 ** (jnp.arange(128)[:, None] % 9),
        jnp.round(normal(features, 128, seed=1)),
    )
    _, derivatives = jax.jit(activate_with_derivatives)(3 * normal(128, 2 * features, seed=2, dtype=BF16))
    run = jax.jit(functools.partial(gemm_through_activation, features=features, in_kernel=True))
    chained = derivatives.chain((dy @ w.T).astype(BF16))
    assert_same_bytes(run(operand(dy), operand(w), derivatives), (operand(chained), operand(chained.T)))


@exhaustive
@pytest.mark.parametrize(("format", "features"), [("mxfp8", 128), ("nvfp4", 192)])
def test_the_activation_of_a_product_with_a_bias(format, features):
    """With 192 features, the values begin within a tile of scales."""
    x, w, bias = normal(256, 256), hostile(2 * features, 256, seed=1) / 64, normal(2 * features, seed=2)
    run = functools.partial(
        gemm_with_derivatives, shape=(256, 2 * features), dtype=BF16, activation=swiglu, in_kernel=True
    )
    active, derivatives = jax.jit(run)(operand(x, format), operand(w, format).with_bias(bias))
    expected, of_product = activate_with_derivatives(
        jnp.asarray(rounded(x, format) @ rounded(w, format).T + bias, BF16)
    )
    assert relative_error(active, expected) < 1e-3
    assert relative_error(*(each.chain(jnp.ones((256, features))) for each in (derivatives, of_product))) < 3e-3


@exhaustive
def test_the_chain_rule_of_an_activation_under_a_scale_for_each_token():
    dy, w, hidden = normal(128, 128), normal(192, 128, seed=1), 3 * normal(128, 384, seed=2, dtype=BF16)
    sizes, activation = 2.0 ** (jnp.arange(128) % 5), ClampedSwiglu(limit=2)
    arguments = dataclasses.replace(operand(dy), row_scales=sizes), operand(w), Activated((hidden,), activation)
    run = functools.partial(gemm_with_chain_rule, in_kernel=True)
    (expected,) = jax.vjp(activation, jnp.float32(hidden))[1](sizes[:, None] * rounded(dy) @ rounded(w).T)
    assert relative_error(jax.jit(run)(*arguments).parts[0], expected) < 4e-3
    verify_all(run, *arguments)


@exhaustive
def test_the_residual_stream_and_its_squares():
    x, w, stream = normal(384, 128), normal(384, 128, seed=1), normal(384, 384, seed=2, dtype=BF16)
    total, squares = jax.jit(gemm_with_residual)(operand(x, "nvfp4"), operand(w, "nvfp4"), stream)
    assert relative_error(total, np.float32(stream) + rounded(x, "nvfp4") @ rounded(w, "nvfp4").T) < 3e-3
    np.testing.assert_allclose(squares, np.sum(np.float32(total) ** 2, 1), rtol=1e-5)


@exhaustive
def test_rope():
    x, w, angles = normal(256, 128), normal(256, 128, seed=1), normal(1, 128, 32, seed=2)
    heads, (cos, sin) = Heads(group=2, size=64, pairs=32), (np.tile(f(angles[0]), (2, 1)) for f in (np.cos, np.sin))
    run = jax.jit(lambda a, b: rope.gemm_with_rope(a, b, heads, (jnp.cos(angles), jnp.sin(angles)), BF16))
    *halves, value = np.split(rounded(x) @ rounded(w).T, range(32, 224, 32), 1)
    turned = [np.hstack([a * cos - b * sin, a * sin + b * cos]) for a, b in zip(halves[::2], halves[1::2], strict=True)]
    assert_trees_close(run(operand(x), operand(w)), [np.hstack(turned[:2]), turned[2], value], 3e-3)


@exhaustive
def test_the_heads_softmax():
    x, w, targets = normal(256, 128, dtype=BF16), normal(512, 128, seed=1, dtype=BF16) / 4, jnp.arange(256) * 7 % 500
    found = jax.jit(lambda x, w: softmax.exponentials(Operand(x), Operand(w), targets, 500))(x, w)
    logits = (np.float64(x) @ np.float64(w).T)[:, :500]
    np.testing.assert_allclose(found.lse, jax.nn.logsumexp(logits, 1), rtol=1e-5)
    np.testing.assert_allclose(found.chosen, logits[np.arange(256), targets], atol=1e-4)
    assert relative_error(found.values[:, :500], np.exp(logits)) < 4e-3 and not found.values[:, 500:].any()


@exhaustive
def test_a_weights_gradient_with_its_squares_and_added_to_its_sum():
    x, dy, total = normal(320, 128), normal(320, 128, seed=1), normal(2, 320, 320, seed=2)
    operands, expected = (operand(x), operand(dy)), rounded(x) @ rounded(dy).T
    product, squares = jax.jit(functools.partial(gemm_with_squares, dtype=jnp.float32, shape=(320, 320)))(*operands)
    assert relative_error(product, expected) < 1e-6 and np.isclose(squares, np.sum(expected**2), rtol=1e-5)
    add = functools.partial(add_gemm, in_kernel=True)
    accumulator = Accumulator(total, jnp.int32(1), jnp.bool_(False))
    assert relative_error(jax.jit(add)(accumulator, *operands), total.at[1].add(expected)) < 1e-6
    verify_all(add, accumulator, *operands)


@exhaustive
def test_a_long_k_is_split(monkeypatch):
    monkeypatch.setattr(tiles, "_SHORTEST_PART", 2)
    x, w = hostile(100, 640), hostile(100, 640, seed=1)
    run = jax.jit(functools.partial(gemm, shape=(100, 100), dtype=jnp.float32, in_kernel=True))
    operands = operand(x, "nvfp4"), operand(w, "nvfp4")
    assert "gemm_split" in str(run.trace(*operands).jaxpr)
    assert relative_error(run(*operands), rounded(x, "nvfp4") @ rounded(w, "nvfp4").T) < 1e-6


@exhaustive
@pytest.mark.parametrize("format", ["mxfp8", "fp8"])
def test_a_low_rank_part(format):
    x, w, narrow, wide = (
        normal(*shape, seed=i) for i, shape in enumerate([(512, 256), (256, 256), (512, 72), (256, 72)])
    )
    narrow, wide = narrow.astype(BF16), wide.astype(BF16)
    operands = operand(x, format).with_low_rank(narrow), operand(w, format).with_low_rank(wide)
    run = functools.partial(gemm, shape=(512, 256), dtype=jnp.float32, in_kernel=True)
    expected = rounded(x, format) @ rounded(w, format).T + np.float64(narrow) @ np.float64(wide).T
    # Under tensor scales, B's part is rounded once more.
    assert relative_error(jax.jit(run)(*operands), expected) < (1e-6 if format == "mxfp8" else 2e-3)
    verify_all(run, *operands)


@exhaustive
def test_grouped_matmuls_of_fp4_in_pairs(monkeypatch):
    """The groups have three tiles and one, so that both end in a pair, and in a stage, that is half empty."""
    monkeypatch.setattr(grouped, "_PAIRED_ROWS", 0)
    groups = Groups(jnp.array([300, 70]), 384)
    x, w, matmuls = normal(640, 256), normal(2, 256, 256, seed=1), GroupedGemm(groups, True)
    by_rows = jax.jit(lambda a, b: matmuls.by_rows(a, b, 256, jnp.float32))(operand(x, "mxfp4"), operand(w, "mxfp4"))
    by_k = jax.jit(lambda a: matmuls.by_k(a, a, (256, 256), jnp.float32))(operand(x.T, "nvfp4"))
    for group, rows in enumerate([slice(0, 384), slice(384, 512)]):
        assert relative_error(by_rows[rows], rounded(x, "mxfp4")[rows] @ rounded(w[group], "mxfp4").T) < 1e-6
        part = rounded(x.T, "nvfp4")[:, rows]
        assert relative_error(by_k[group], part @ part.T) < 1e-6


@exhaustive
def test_packed_groups_in_pairs(monkeypatch):
    monkeypatch.setattr(grouped, "_PAIRED_ROWS", 0)
    sizes = jnp.array([300, 0, 70])
    arguments = normal(400, 256, seed=1), normal(400, 256, dtype=BF16), normal(3, 256, 256, seed=2, dtype=BF16)
    actual, expected = (
        both_passes(lambda x, w, name=name: nybble.grouped_matmul(x, w, sizes, "bf16", backend=name))
        for name in ("blackwell", "reference")
    )
    assert_trees_close(actual(*arguments), expected(*arguments), 3e-3)


@exhaustive
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_block_sparse_matmuls_in_pairs(format):
    """One column has no blocks, and another an odd number."""
    mask = np.array([[1, 0, 1], [1, 0, 0], [1, 0, 1]], bool)
    x, w, dy = normal(384, 384), normal(384, 384, seed=1), normal(384, 384, seed=2)
    pattern, sparse = Pattern.of(jnp.asarray(mask), 128), SparseGemm(True)

    def run(x, w, dy):
        product = sparse.by_weight(x, Weight.in_place(pattern, w), 384, jnp.float32)
        return product, sparse.kept_blocks(x, dy, pattern, jnp.float32)

    product, blocks = jax.jit(run)(*(operand(each, format) for each in (x, w, dy)))
    x, w, dy = (rounded(each, format) for each in (x, w, dy))
    assert relative_error(product, x @ (w.T * np.kron(mask, np.ones((128, 128))))) < 1e-6
    expected = (x @ dy.T).reshape(3, 128, 3, 128).swapaxes(1, 2) * mask[..., None, None]
    assert relative_error(blocks, expected.reshape(blocks.shape)) < 1e-6


@exhaustive
def test_a_whole_mlp():
    def passes(backend):
        graph, state = nnx.split(MLP(128, 128, recipe="mxfp8", backend=backend, rngs=nnx.Rngs(0)))
        run = both_passes(lambda state, x: nnx.merge(graph, state)(x))
        arguments = normal(128, 128, seed=1), state, normal(128, 128, dtype=BF16)
        assert ("gemm_swiglu_gradient" in str(run.trace(*arguments).jaxpr)) == (backend == "blackwell")
        return run(*arguments)

    assert_trees_close(passes("blackwell"), passes("reference"), 5e-3)


@exhaustive
@pytest.mark.parametrize("kind", [Narrowed, Normalized, Chained], ids=lambda kind: kind.__name__)
def test_the_quantiser_computes_as_it_loads(kind):
    x = hostile(128, 128, dtype=BF16) / 64
    deferred = {
        Narrowed: lambda: Narrowed(hostile(128, 256), BF16),
        Normalized: lambda: Normalized(x, norm.row_factors(x, 1e-6), normal(128, seed=1)),
        Chained: lambda: Chained(x, jax.jit(activate_with_derivatives)(3 * normal(128, 256, dtype=BF16))[1]),
    }[kind]()
    run = jax.jit(lambda x: LinearPasses(RECIPES["mxfp8"], "blackwell").quantize(x, Role.INPUT, Seeds(), (True, True)))
    assert f"quantize_{kind.__name__.lower()}" in str(run.trace(deferred).jaxpr)
    value = jax.jit(kind.value)(deferred)
    assert_same_bytes(run(deferred), (operand(value), operand(value.T)))
    verify_all(run.__wrapped__, deferred)


@exhaustive
def test_the_update_gives_the_rules_results_and_the_quantisers_bytes():
    rule, shape = rules.Adam(0.9, 0.95, 1e-8), (1, 64, 448)
    scalars = rules.Scalars(
        *map(jnp.float32, (1e-3, 0.1, 0.5)), jnp.bool_(True), jnp.uint32(7), (jnp.float32(1.5),) * 2
    )
    gradient, before = normal(*shape, dtype=BF16), [hostile(64, 448).reshape(shape), *jnp.abs(normal(2, *shape))]
    storages = (storage("blackwell", nybble.Quantizer("mxfp8")),) * 2
    assert updating.suits(shape, BF16, storages)

    def run(gradient, before):
        return updating.update_and_quantize(rule, scalars, gradient, before, BF16, storages)

    after, operands = jax.jit(run)(gradient, before)
    assert_trees_close(after, jax.jit(rule)(scalars, gradient, before, rules.flat_indices(shape)), 1e-6)
    assert_same_bytes(operands, [operand(x.astype(BF16)) for x in (after[0], after[0].mT)])
    verify_all(run, *jax.tree.map(lambda x: x[..., :128].reshape(2, 64, 64), (gradient, before)))


@exhaustive
@pytest.mark.parametrize("kind", ["rows", "k", "packed", "sparse", "kept_blocks", "gradient", "softmax", "quantiser"])
def test_each_kind_of_variant_passes_its_check(monkeypatch, kind):
    monkeypatch.setattr(grouped, "_PAIRED_ROWS", 0)
    groups, pattern = Groups(jnp.array([200, 100]), 384), Pattern.of(jnp.ones((2, 2), bool), 128)
    tokens, square = jnp.zeros((groups.aligned_rows, 256), BF16), operand(jnp.zeros((256, 256)), "nvfp4")
    stack, derivatives = operand(jnp.zeros((2, 256, 256))), activate_with_derivatives(tokens[:128])[1]
    by_groups, passes = GroupedGemm(groups, True), LinearPasses(RECIPES["nvfp4"], "blackwell")
    packed, seeds = GroupedGemm(groups, True, True, True), Seeds(jnp.uint32(1), jnp.uint32(2))
    small, gathered = operand(tokens[:128, :128]), Grouping(groups, groups.sources())
    verify_all(
        {
            "rows": lambda: by_groups.by_rows(operand(tokens), stack, 256, BF16),
            "k": lambda: by_groups.by_k(*[operand(tokens.T, "mxfp4")] * 2, (256, 256), BF16),
            "packed": lambda: (
                packed.by_rows(Operand(tokens[:384]), Operand(jnp.zeros((2, 128, 256), BF16)), 128, BF16),
                packed.by_k(*[Operand(tokens[:384], k_first=True)] * 2, (256, 256), BF16),
            ),
            "sparse": lambda: SparseGemm(True).by_weight(square, Weight.in_place(pattern, square), 256, BF16),
            "kept_blocks": lambda: SparseGemm(True).kept_blocks(square, square, pattern, BF16),
            "gradient": lambda: gemm_through_activation(small, small, derivatives, 128, in_kernel=True),
            "softmax": lambda: softmax.exponentials(square, square, jnp.zeros(256, jnp.int32), 200),
            "quantiser": lambda: passes.quantize(tokens[:100, :128], Role.GRADIENT, seeds, (True, True), gathered),
        }[kind]
    )


@exhaustive
def test_the_check_finds_a_pair_that_loads_the_same_half_twice(monkeypatch):
    monkeypatch.setattr(kernel._Loader, "own_half", lambda self, runs: [dataclasses.replace(runs[0], size=64)])
    x, w = operand(normal(256, 128)), operand(normal(128, 128))
    with pytest.raises(KernelFault, match=r"Blackwell's GEMM failed its check .* float8_e4m3fn\[256, 128\]"):
        verify_all(functools.partial(gemm, shape=(256, 128), dtype=BF16, in_kernel=True), x, w)


def test_a_variant_is_verified_once_when_it_is_lowered_and_never_if_it_is_dropped(monkeypatch):
    def doubled(x):
        return 2 * x

    def wrong_if_long(x):
        tried.append(len(x))
        return x + x + (len(x) > 8)

    def lower(size, is_used=True):
        jax.jit(lambda x: [x, first_use.checked(check, x)][is_used]).lower(jnp.ones(size))

    tried, check = [], first_use.Check("Doubling", doubled, wrong_if_long)
    monkeypatch.setattr(devices, "current", lambda: devices.Device("B200", (10, 0)))
    lower(4), lower(4), lower(16, is_used=False), lower(5)
    with pytest.raises(KernelFault, match=r"Doubling failed its check on this B200: given float32\[16\]"):
        lower(16)
    assert tried == [4, 5, 16]
