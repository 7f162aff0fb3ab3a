"""What devices gather is, bit for bit, the operand that one device would make."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import hostile

from nybble.framework.recipes import RECIPES
from nybble.pallas_kernels.linear.dense import LinearPasses, Role
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.matmul.quantized_shards import quantize_shards
from nybble.parallel.mesh import Axes

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
AXES = Axes.of(tensor=4)


def without_padding(operand, rows, depth):
    numbers = operand.data[:rows, :depth], None if operand.k_block_scales is None else operand.k_block_scales[:, :rows]
    return jax.tree.map(lambda x: np.asarray(x, np.float32), (*numbers, operand.tensor_scale, operand.row_scales))


@pytest.mark.parametrize(
    ("role", "along"), [(Role.WEIGHT, 0), pytest.param(Role.WEIGHT, 1, marks=slow), (Role.INPUT, 0)], ids=str
)
@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        ("mxfp8", "reference_folded"),
        ("nvfp4", "reference"),
        pytest.param("mxfp8", "reference", marks=exhaustive),
        pytest.param("fp8", "reference", marks=exhaustive),
        pytest.param("fp8_blockwise", "reference", marks=exhaustive),
        pytest.param("nvfp4_per_token", "reference", marks=exhaustive),
    ],
)
def test_gathered_operands_equal_one_devices(recipe, backend, role, along):
    """The shards' largest values differ a thousandfold, and a span of 384 straddles them."""
    passes, magnitudes = LinearPasses(RECIPES[recipe], backend), jnp.repeat(jnp.array([1, 1000, 1, 30]), 128)
    assert_gathered_as_on_one_device(
        passes, jnp.moveaxis(hostile(512, 176) * magnitudes[:, None], 0, along), role, along
    )


@pytest.mark.parametrize("along", [0, pytest.param(1, marks=exhaustive)])
def test_shards_may_cut_through_square_tiles(along):
    """As gpt-oss's width of 2,880 does among eight devices. Here the devices do not divide the other side either."""
    x = jnp.moveaxis(hostile(4 * 24, 50), 0, along)
    assert_gathered_as_on_one_device(LinearPasses(RECIPES["nvfp4"], "reference"), x, Role.WEIGHT, along)


def assert_gathered_as_on_one_device(passes, x, role, along):
    def gathered(x):
        return [
            share.gather()
            for share in quantize_shards(passes, x, role, Seeds(signs=jnp.uint32(7)), (True, True), AXES.tensor, along)
        ]

    mesh, spec = AXES.mesh(jax.devices()), jax.P(*[None] * along, "tensor")
    on_each = jax.shard_map(gathered, mesh=mesh, in_specs=spec, out_specs=jax.P(), check_vma=False)
    actual = jax.jit(on_each)(jax.device_put(x, jax.NamedSharding(mesh, spec)))
    expected = jax.jit(lambda x: passes.quantize(x, role, Seeds(signs=jnp.uint32(7)), (True, True)))(x)
    for ours, theirs, shape in zip(actual, expected, (x.shape, x.T.shape), strict=True):
        assert ours.data.dtype == theirs.data.dtype
        jax.tree.map(np.testing.assert_array_equal, without_padding(ours, *shape), without_padding(theirs, *shape))
