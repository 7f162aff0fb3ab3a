"""Blackwell's attention kernels against the definition and the reference, in the interpreter, which looks for races."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import by_definition, documents, inputs, with_gradients
from helpers import assert_trees_close
from private_jax import check_unions_by_part

import nybble
from nybble.pallas_kernels import devices, first_use, sharing
from nybble.pallas_kernels.attention import choose_backend
from nybble.pallas_kernels.attention.blackwell import factors, tensor_core
from nybble.pallas_kernels.attention.call import Call, Options
from nybble.pallas_kernels.attention.passes import AttentionPasses
from nybble.pallas_kernels.attention.scheduler import Worklist
from nybble.pallas_kernels.backends import KernelFault
from nybble.pallas_kernels.mosaic import private_jax

BF16 = jnp.bfloat16
exhaustive = pytest.mark.exhaustive
PACKED = documents([(1, 37), (2, 300), (0, 47)], [(7, 384)])
SCATTERED = documents([(5, 100), (-1, 30), (2, 140), (5, 60), (-4, 54)], [(-1, 256), (0, 128)])
BLOCKS = np.array([[0, 0, 0], [1, 0, 1], [1, 0, 1]], bool)


def _part_of(is_shared_memory, shape, slices):
    """Views share memory slot by slot, and in tensor memory consumer by consumer."""
    return getattr(slices[0], "start", slices[0]) if is_shared_memory else 2 * slices[1].start // shape[1]


@pytest.fixture
def kernels(request, monkeypatch):
    """The interpreter runs no inline code, so these are what it is said to do."""
    if not devices.current().is_blackwell:
        monkeypatch.setattr(tensor_core, "order_tensor_core", lambda _: None)
        monkeypatch.setattr(private_jax, "any_row", lambda flags, _: jnp.any(flags))
        monkeypatch.setattr(Worklist, "clusters", 1)  # Even in a small test, one item then follows another.
        check_unions_by_part(monkeypatch, _part_of)
    request.getfixturevalue("blackwell")


def attend(q, k, v, sinks=None, backend="blackwell", **options):
    return nybble.attention(q, k, v, sinks=sinks, backend=backend, return_lse=True, **options)


def assert_as_defined(arguments, **options):
    wanted = with_gradients(functools.partial(by_definition, **options), *(x.astype(jnp.float32) for x in arguments))
    assert_trees_close(with_gradients(functools.partial(attend, **options), *arguments), wanted, 6e-3)


def assert_as_the_reference(arguments, tolerance=6e-3, **options):
    ours, reference = (functools.partial(attend, backend=name, **options) for name in ("blackwell", "reference"))
    assert_trees_close(with_gradients(ours, *arguments), with_gradients(reference, *arguments), tolerance)


@pytest.mark.usefixtures("kernels")
@pytest.mark.slow
def test_mxfp8_with_sinks():
    arguments = *inputs(256, BF16, heads=(1, 1), batch=1), jnp.array([2.0])
    assert_as_the_reference(arguments, precision="mxfp8")


MASKS = {
    "causal": (129, {}),
    "full": (256, {"causal": False}),
    "scattered": (384, {"segment_ids": SCATTERED, "causal": False}),
    "window": (512, {"window": 100}),
    "all": ((250, 384), {"window": 270, "causal": False, "segment_ids": PACKED[:, -250:], "kv_segment_ids": PACKED}),
    "queries_before_all_keys": ((300, 45), {}),
    "keys_before_the_window": ((130, 420), {"window": 33}),
    "blocks": (380, {"causal": False, "block_mask": BLOCKS}),
}


@exhaustive
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask):
    length, options = MASKS[mask]
    assert_as_defined(inputs(length, BF16, heads=(1, 1), batch=1 + ("segment_ids" in options)), **options)


@exhaustive
@pytest.mark.usefixtures("kernels")
def test_soft_cap_sinks_and_scale():
    arguments = *inputs(384, BF16, heads=(2, 1), batch=1), jnp.array([3.0, -1.0])
    assert_as_defined(arguments, soft_cap=4.0, scale=0.3, segment_ids=SCATTERED[:1])


@exhaustive
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("sizes", "heads", "dtype"),
    [
        ((128, 128), (3, 1), jnp.float16),
        ((192, 128), (1, 1), BF16),
        ((256, 256), (1, 1), BF16),
        ((80, 40), (4, 2), BF16),
    ],
    ids=["128", "192", "256", "80"],
)
def test_heads(sizes, heads, dtype):
    assert_as_defined(inputs(250, dtype, heads=heads, sizes=sizes, batch=1), segment_ids=PACKED[:1, 100:350])


@exhaustive
@pytest.mark.usefixtures("kernels")
def test_the_output_is_rescaled_as_maxima_grow():
    """Logits rise with the key, at another rate for each query. Some rows lag behind their maxima."""
    q, k, v = inputs((128, 512), jnp.float16, heads=(1, 1), batch=1)
    q = q.at[0, :, 0, 0].set(jnp.linspace(-10, 40, 128, dtype=q.dtype))
    k = k.at[0, :, 0, 0].set(jnp.linspace(-6, 6, 512, dtype=k.dtype))
    assert_trees_close(jax.jit(attend)(q, k, v), by_definition(q, k, v), 1e-3)


@exhaustive
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("precision", "sizes", "length", "options"),
    [
        ("mxfp8", (128, 128), 384, {"segment_ids": PACKED[:1]}),
        ("mxfp8", (192, 128), (130, 384), {"soft_cap": 4.0}),
        ("mxfp8", (256, 256), 256, {}),
        ("int8", (80, 80), 384, {"causal": False, "block_mask": BLOCKS}),
        ("int8", (256, 256), 256, {"soft_cap": 4.0}),
        ("nvfp4", (128, 128), 384, {"segment_ids": PACKED[:1], "soft_cap": 4.0}),
        ("nvfp4", (192, 128), 100, {}),
        ("nvfp4_full", (64, 64), 384, {"window": 200}),
        ("nvfp4_full", (256, 256), 256, {}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else str(value),
)
def test_low_precision(precision, sizes, length, options):
    arguments = inputs(length, BF16, heads=(2 if sizes[0] <= 128 else 1, 1), sizes=sizes, batch=1)
    assert_as_the_reference(arguments, precision=precision, **options)


@exhaustive
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("precision", ["mxfp8", "nvfp4"])
def test_each_sequence_head_and_token_has_its_own_scales(precision):
    q, k, v = inputs(256, BF16, heads=(2, 2))
    of_heads = jnp.array([[1e-25, 1], [1e25, 1e-3]], BF16)[:, None, :, None]
    of_tokens = jnp.exp2(jnp.arange(256) % 3 - 2).astype(BF16)[:, None, None]
    arguments = q * of_heads * of_tokens, k / of_heads * of_tokens[::-1], v.at[:, :128].multiply(of_heads**0.3)
    results = [
        with_gradients(functools.partial(attend, backend=name, precision=precision), *arguments)
        for name in ("blackwell", "reference")
    ]
    for sequence, head in np.ndindex(2, 2):
        assert_trees_close(*jax.tree.map(lambda x, at=(sequence, slice(None), head): x[at], results), 6e-3)


@exhaustive
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("precision", ["bf16", "mxfp8", "int8", "nvfp4", "nvfp4_full"])
def test_later_tokens_and_other_documents_change_no_bit(precision):
    ids, arguments = documents([(1, 150), (2, 490)]), inputs(640, BF16, heads=(1, 1), batch=1)
    run = jax.jit(functools.partial(attend, precision=precision, segment_ids=ids))
    is_changed = ((np.arange(640) < 150) | (np.arange(640) >= 450))[:, None, None]
    changed = [jnp.where(is_changed, 1000 * x[:, ::-1], x) for x in arguments]
    for before, after in zip(jax.block_until_ready(run(*arguments)), run(*changed), strict=True):
        np.testing.assert_array_equal(before[:, 150:450], after[:, 150:450])
        assert (before[:, 450:] != after[:, 450:]).any()


@exhaustive
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("precision", ["bf16", "mxfp8"])
def test_the_unmasked_pairs_of_ring_attention(precision):
    """The interpreter cannot run under `shard_map`, so this is one device's visit to another's keys."""
    call = Call(Options(precision=precision), BF16, 64, 64, off_diagonal=True)

    def both_passes(passes, q, k, v):
        operands = passes.prepare(q, k, v, None)
        out, _, lse = passes.forward(operands, None, q.shape[1])
        return out, lse, passes.backward(operands, lse + 0.5, 0.1 * lse, v)

    run, arguments = jax.jit(both_passes, static_argnums=0), inputs(200, BF16, heads=(1, 1), batch=1)
    assert_trees_close(*(run(AttentionPasses(call, name), *arguments) for name in ("blackwell", "reference")), 6e-3)


def checked_when_lowered(monkeypatch, function, *arguments):
    """The variants that lowering a function would check on a GPU."""
    variants = {}
    with monkeypatch.context() as patch:
        patch.setattr(first_use, "_verify_once", lambda variant, _: variants.setdefault(variant))
        jax.jit(function).lower(*arguments)
    return list(variants)


@exhaustive
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("precision", "count"), [("bf16", 2), ("mxfp8", 2), ("nvfp4", 3)])
def test_the_check_at_first_use_passes_every_variant(monkeypatch, precision, count):
    options = {"segment_ids": PACKED[:1], "block_mask": BLOCKS, "sinks": jnp.zeros(1), "scale": 1.0}
    gradients = functools.partial(with_gradients, functools.partial(attend, precision=precision, **options))
    variants = checked_when_lowered(monkeypatch, gradients, *inputs(384, BF16, heads=(1, 1), sizes=(48, 40), batch=1))
    assert len(variants) == count
    for variant in variants:
        variant.verify()


@exhaustive
@pytest.mark.usefixtures("kernels")
def test_the_check_at_first_use_finds_misplaced_scales(monkeypatch):
    tile = factors.scale_tiles.tile
    monkeypatch.setattr(factors.scale_tiles, "tile", lambda scales: tile(jnp.roll(scales, 32, 1)))
    sharing.forget()
    run = functools.partial(attend, precision="mxfp8")
    (variant,) = checked_when_lowered(monkeypatch, run, *inputs(256, BF16, heads=(1, 1), batch=1))
    with pytest.raises(KernelFault, match="Blackwell's attention failed its check"):
        variant.verify()


@pytest.mark.parametrize(
    ("options", "call", "expected"),
    [
        ({"window": 9}, {}, "cudnn"),
        ({"soft_cap": 30.0}, {}, "blackwell (native)"),
        ({"return_lse": True}, {}, "blackwell (native)"),
        ({"deterministic": True}, {}, "blackwell (native)"),
        ({}, {"has_sinks": True}, "blackwell (native)"),
        ({}, {"has_block_mask": True}, "blackwell (native)"),
        ({"precision": "mxfp8"}, {"head_size": 256}, "blackwell (native)"),
        ({"precision": "nvfp4"}, {}, "blackwell (native)"),
        ({"precision": "int8"}, {}, "blackwell (exact emulation of the scores, native P V)"),
        ({"precision": "nvfp4_full"}, {}, "blackwell (native scores, exact emulation of P V)"),
        ({"precision": "mxfp8"}, {"dtype": jnp.float16}, "reference"),
        ({}, {"has_block_mask": True, "mask_block": 1}, "reference"),
        ({}, {"head_size": 512}, "reference"),
    ],
)
def test_cudnn_keeps_what_it_can_run(options, call, expected):
    call = Call(Options(**options), **{"dtype": BF16, "head_size": 128, "value_size": 128} | call)
    assert str(choose_backend(call, devices.Device("GPU", (10, 0)))) == expected
    assert "blackwell" not in str(choose_backend(call, devices.Device("GPU", (12, 0))))
