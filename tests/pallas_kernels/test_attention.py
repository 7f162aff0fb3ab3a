"""Each attention backend against the definition, gradients included."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import by_definition, documents, inputs, with_gradients
from helpers import assert_trees_close, normal

import nybble
from nybble.pallas_kernels import sharing
from nybble.pallas_kernels.attention import choose_backend
from nybble.pallas_kernels.attention.call import Call, Options
from nybble.pallas_kernels.attention.scheduler import Worklist
from nybble.pallas_kernels.devices import Device

BF16 = jnp.bfloat16
gpu, slow = pytest.mark.gpu, pytest.mark.slow
exhaustive = pytest.mark.exhaustive
BACKENDS = ["reference", pytest.param("cudnn", marks=gpu), pytest.param("hopper", marks=exhaustive)]

PACKED = documents([(1, 37), (2, 91), (3, 200), (0, 56)], [(7, 384)])
SCATTERED = documents([(5, 100), (-1, 30), (2, 140), (5, 60), (-4, 54)], [(-1, 256), (0, 128)])


@pytest.fixture
def check(request):
    """Compares the output, the log-sum-exp where there is one, and all gradients."""

    def run(backend, arguments, tolerance=None, deterministic=False, **options):
        if backend == "hopper":
            request.getfixturevalue("hopper")
        if backend != "reference":
            arguments = [x.astype(BF16) if x.ndim > 1 and x.dtype == jnp.float32 else x for x in arguments]
        has_lse = backend != "cudnn"

        def ours(q, k, v, sinks=None):
            extras = {"sinks": sinks, "return_lse": has_lse, "deterministic": deterministic}
            return nybble.attention(q, k, v, backend=backend, **extras, **options)

        def expected(*arguments):
            out, lse = by_definition(*arguments, **options)
            return (out, lse) if has_lse else out

        wanted = with_gradients(expected, *(x.astype(jnp.float32) for x in arguments))
        tolerance = tolerance or (2e-5 if backend == "reference" else 6e-3)
        assert_trees_close(with_gradients(ours, *arguments), wanted, tolerance)

    return run


MASKS = {
    "causal": (129, {}),
    "full": (127, {"causal": False}),
    "packed": (384, {"segment_ids": PACKED}),
    "scattered": (384, {"segment_ids": SCATTERED, "causal": False}),
    "window": (384, {"window": 100}),
    "packed_window": (384, {"window": 270, "causal": False, "segment_ids": PACKED}),
    "all": ((250, 384), {"window": 270, "causal": False, "segment_ids": PACKED[:, -250:], "kv_segment_ids": PACKED}),
    "prefix": ((70, 301), {}),
    "queries_before_all_keys": ((300, 45), {}),
    "cross": ((129, 77), {"causal": False}),
    "cross_of_even_lengths": ((30, 200), {"causal": False}),
    "keys_before_the_window": ((130, 420), {"window": 33}),
    "window_of_fewer_keys": ((333, 140), {"window": 60, "causal": False}),
    "own_ids": (384, {"causal": False, "segment_ids": PACKED, "kv_segment_ids": PACKED[:, ::-1]}),
    "packed_prefix": ((200, 384), {"segment_ids": SCATTERED[:, 150:350], "kv_segment_ids": SCATTERED}),
}
ON_HOPPER = {"all": slow} | dict.fromkeys(
    [
        "causal",
        "scattered",
        "packed_window",
        "queries_before_all_keys",
        "cross",
        "keys_before_the_window",
        "packed_prefix",
    ],
    exhaustive,
)
"""The masks that are interpreted too. The others need a GPU."""
QUICK = "causal", "full", "packed", "scattered", "window", "all", "queries_before_all_keys"


@pytest.mark.parametrize(
    ("mask", "backend"),
    [
        *(pytest.param(mask, "reference", marks=() if mask in QUICK else exhaustive) for mask in MASKS),
        *(pytest.param(mask, "cudnn", marks=gpu) for mask in MASKS),
        *(pytest.param(mask, "hopper", marks=ON_HOPPER.get(mask, gpu)) for mask in MASKS),
    ],
)
def test_masks(check, mask, backend):
    length, options = MASKS[mask]
    check(backend, inputs(length, heads=(2, 1)), **options)


# Queries that see nothing, keys that nothing sees, gaps, and own blocks that are hidden.
BLOCKS = np.array([[0, 0, 0], [1, 0, 1], [1, 0, 1]], bool)


def random_blocks(*shape):
    return np.random.default_rng(0).random(shape) < 0.4


@pytest.mark.parametrize("backend", ["reference", pytest.param("hopper", marks=exhaustive)])
def test_a_mask_of_blocks(check, backend):
    check(backend, inputs(380, heads=(2, 1), batch=1), causal=False, block_mask=BLOCKS)


@pytest.mark.parametrize("backend", ["reference", pytest.param("hopper", marks=gpu)])
def test_a_mask_of_blocks_for_each_row_and_head_beside_other_masks(check, backend):
    check(backend, inputs(384, heads=(2, 1)), block_mask=random_blocks(2, 2, 3, 3), segment_ids=PACKED, window=200)


@pytest.mark.parametrize("backend", ["reference", pytest.param("hopper", marks=exhaustive)])
def test_a_rectangular_mask_of_blocks(check, backend):
    check(backend, inputs((200, 380), heads=(1, 1), batch=1), block_mask=BLOCKS[1:] ^ BLOCKS[:2])


@gpu
@pytest.mark.parametrize(
    ("lengths", "sizes", "options"),
    [
        ((1, 5000), (128, 128), {}),
        ((1500, 4001), (128, 128), {"window": 900, "deterministic": True}),
        ((4001, 1500), (64, 64), {}),
        ((3000, 77), (192, 128), {"causal": False}),
        ((1000, 2100), (256, 256), {"block_mask": random_blocks(2, 8, 8, 17)}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else str(value),
)
def test_long_sequences_of_two_lengths(check, lengths, sizes, options):
    check("hopper", inputs(lengths, BF16, heads=(8, 4), sizes=sizes), **options)


@gpu
@pytest.mark.parametrize(
    ("sizes", "causal"), [((128, 128), False), ((64, 64), True), ((192, 128), True), ((256, 256), False)]
)
def test_long_masks_of_blocks(check, sizes, causal):
    check(
        "hopper", inputs(4092, BF16, heads=(4, 4), sizes=sizes), causal=causal, block_mask=random_blocks(2, 4, 32, 32)
    )


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("precision", ["mxfp8", "nvfp4"])
@exhaustive
def test_a_mask_of_blocks_for_each_key_value_head_in_low_precision(precision):
    options = {"causal": False, "precision": precision, "block_mask": np.stack([BLOCKS, BLOCKS.T])}
    arguments = inputs(384, BF16, heads=(4 if jax.default_backend() == "gpu" else 2, 2), batch=1)
    ours, reference = (functools.partial(nybble.attention, backend=name, **options) for name in ("auto", "reference"))
    assert_trees_close(with_gradients(ours, *arguments), with_gradients(reference, *arguments), 8e-3)


@exhaustive
@pytest.mark.usefixtures("hopper")
def test_the_hopper_kernels_on_packed_documents(check):
    check("hopper", inputs(256, heads=(2, 1), sizes=(128, 128), batch=1), segment_ids=PACKED[:1, 20:276])


@pytest.mark.parametrize("backend", ["reference", pytest.param("hopper", marks=slow)])
@pytest.mark.parametrize(
    ("sizes", "heads", "deterministic"),
    [
        pytest.param((64, 64), (2, 2), True, marks=exhaustive),
        pytest.param((128, 128), (3, 1), True, marks=exhaustive),
        pytest.param((192, 128), (2, 2), False, marks=exhaustive),
        pytest.param((256, 256), (2, 1), False, marks=exhaustive),
        pytest.param((80, 40), (4, 2), False, marks=exhaustive),
    ],
    ids=str,
)
def test_heads(check, backend, sizes, heads, deterministic):
    arguments = inputs(250, heads=heads, sizes=sizes, batch=1)
    check(backend, arguments, deterministic=deterministic, segment_ids=PACKED[:1, 100:350])


@pytest.mark.parametrize("backend", ["reference", pytest.param("hopper", marks=exhaustive)])
@pytest.mark.parametrize("size", [64, pytest.param(128, marks=gpu)])
def test_soft_cap_sinks_and_scale(check, backend, size):
    arguments = *inputs(384, heads=(2, 1), sizes=(size, size)), jnp.array([3.0, -1.0])
    check(backend, arguments, soft_cap=4.0, scale=0.3, segment_ids=SCATTERED)


@pytest.mark.parametrize("backend", BACKENDS)
def test_all_logits_near_minus_a_hundred(check, backend):
    q, k, v = inputs(130, heads=(1, 1), batch=1)
    # The offset in k multiplies the rounding error of dS, in any 16-bit backward pass.
    arguments = q.at[..., 0].set(40), k.at[..., 0].set(-20), v
    check(backend, arguments, tolerance=2e-4 if backend == "reference" else 6e-2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_token_sees_itself(request, backend):
    if backend == "hopper":
        request.getfixturevalue("hopper")
    q, k, v = inputs(1, BF16, heads=(1, 1), batch=1)
    out, (dq, dk, dv) = with_gradients(functools.partial(nybble.attention, backend=backend), q, k, v)
    np.testing.assert_array_equal(out, v)
    np.testing.assert_array_equal(dv, normal(*v.shape, seed=9, dtype=BF16))
    assert jnp.abs(dq).max() < 1e-5 and jnp.abs(dk).max() < 1e-5


@gpu
@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((128, 128), BF16, {}),
        ((128, 128), jnp.float16, {"window": 1000, "deterministic": True}),
        ((64, 64), BF16, {"segment_ids": documents([(1, 3000), (2, 92), (3, 1000)], [(1, 200), (2, 3892)])}),
        ((192, 128), BF16, {"causal": False}),
        ((256, 256), BF16, {"soft_cap": 30.0}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else str(value),
)
def test_many_items_for_each_multiprocessor(check, sizes, dtype, options):
    check("hopper", inputs(4092, dtype, heads=(8, 4), sizes=sizes), **options)


@gpu
def test_a_deterministic_backward_repeats_itself():
    attend = functools.partial(nybble.attention, deterministic=True, backend="hopper")
    run = jax.jit(jax.grad(lambda *arrays: attend(*arrays).astype(jnp.float32).var(), (0, 1, 2)))
    arguments = inputs(4096, BF16, heads=(8, 2), sizes=(128, 128))
    first = run(*arguments)
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, run(*arguments), first)


@gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("precision", ["bf16", "mxfp8"])
def test_no_bit_depends_on_how_many_thread_blocks_share_the_work(monkeypatch, precision):
    attend = functools.partial(nybble.attention, precision=precision, deterministic=True)
    arguments = inputs(2048, BF16, heads=(16, 8), sizes=(128, 128))
    on_all = with_gradients(attend, *arguments)
    monkeypatch.setattr(Worklist, "clusters", 7)
    sharing.forget()
    jax.tree.map(np.testing.assert_array_equal, with_gradients(attend, *arguments), on_all)


@gpu
@pytest.mark.usefixtures("hopper")
def test_dq_is_cleared_while_most_thread_blocks_have_not_started(monkeypatch):
    """There are more blocks than multiprocessors, as beside a collective. Each run finds the last one's sums."""
    arguments = inputs(4096, BF16, heads=(16, 8), sizes=(128, 128))
    expected = with_gradients(functools.partial(nybble.attention, backend="reference"), *arguments)
    monkeypatch.setattr(Worklist, "clusters", 400)
    run = jax.jit(functools.partial(with_gradients, nybble.attention))
    for _ in range(5):
        assert_trees_close(run(*arguments), expected, 6e-3)


@exhaustive
def test_the_reference_needs_memory_linear_in_length():
    def temporary_bytes(length):
        shape = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        attend = functools.partial(nybble.attention, backend="reference", precision="nvfp4")
        gradient = jax.grad(lambda q, k, v, ids: attend(q, k, v, segment_ids=ids).sum(), (0, 1, 2))
        compiled = jax.jit(gradient).lower(shape, shape, shape, jax.ShapeDtypeStruct((1, length), jnp.int32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) < 9 * temporary_bytes(4096)


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "options", "expected"),
    [
        ((9, 0), BF16, 256, {"soft_cap": 30.0}, "hopper (native)"),
        ((9, 0), BF16, 128, {"precision": "nvfp4"}, "hopper (exact emulation)"),
        ((9, 0), BF16, 128, {"precision": "mxfp8"}, "hopper_fp8 (native)"),
        ((9, 0), BF16, 64, {"precision": "int8"}, "hopper_fp8 (native)"),
        ((9, 0), BF16, 256, {"precision": "nvfp4"}, "reference"),
        ((9, 0), jnp.float32, 128, {}, "reference"),
        ((8, 0), BF16, 128, {"window": 9}, "cudnn"),
        ((8, 0), BF16, 128, {"soft_cap": 30.0}, "reference"),
        ((8, 0), BF16, 128, {"precision": "mxfp8"}, "reference"),
    ],
)
def test_no_backend_is_chosen_that_would_ignore_an_argument(capability, dtype, size, options, expected):
    assert str(choose_backend(Call(Options(**options), dtype, size, size), Device("GPU", capability))) == expected


@pytest.mark.parametrize(
    ("capability", "expected"), [((8, 9), "reference"), ((10, 0), "cudnn"), ((10, 3), "cudnn"), ((12, 0), "reference")]
)
def test_cudnn_gets_latent_heads_only_where_its_backward_pass_takes_them(capability, expected):
    assert str(choose_backend(Call(Options(), BF16, 192, 128), Device("GPU", capability))) == expected


def test_cudnn_refuses_a_mask_of_blocks():
    with pytest.raises(ValueError, match="cudnn: has no block_mask"):
        choose_backend(Call(Options(), BF16, 128, 128, has_block_mask=True), Device("GPU", (9, 0)), "cudnn")


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [(np.ones((3, 3)), TypeError, "boolean"), (np.ones((6, 6), bool), ValueError, r"\[2 or 1, 4 or 2 or 1, 3, 3\]")],
)
def test_a_bad_mask_of_blocks(mask, error, message):
    with pytest.raises(error, match=message):
        nybble.attention(*inputs(300), block_mask=mask)


@pytest.mark.parametrize("precision", ["bf16", "nvfp4"])
def test_the_fp8_kernels_refuse_other_precisions(precision):
    with pytest.raises(ValueError, match="hopper_fp8: needs precision 'mxfp8'"):
        choose_backend(Call(Options(precision=precision), BF16, 128, 128), Device("GPU", (9, 0)), "hopper_fp8")
