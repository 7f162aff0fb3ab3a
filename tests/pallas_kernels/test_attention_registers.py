"""What Blackwell's attention does in registers, a row for each thread. That needs no `tcgen05`, so Hopper can run it.

The interpreter ignores layouts and runs no inline code, so only a GPU tests these.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, normal
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework import attention_modes, floats
from nybble.framework.masks import Band
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention.blackwell import tensor_core
from nybble.pallas_kernels.attention.blackwell.scores import masked
from nybble.pallas_kernels.attention.blackwell.stages import Side
from nybble.pallas_kernels.attention.call import Call, Options
from nybble.pallas_kernels.attention.registers import ROW_PER_THREAD
from nybble.pallas_kernels.attention.rounding import round_weights
from nybble.pallas_kernels.attention.scheduler import Geometry
from nybble.pallas_kernels.attention.softmax import Logits, RowMask, Softmax
from nybble.pallas_kernels.attention.token_metadata import TokenMetadata
from nybble.pallas_kernels.mosaic import private_jax

SHAPE = 128, 128
CALL = Call(Options(window=70, scale=0.5), jnp.bfloat16, 64, 64)
FP4 = attention_modes.MODES["nvfp4_full"].values


def one_step(products, table):
    """Returns P in BF16, in E4M3 and in NVFP4, the log-sum-exp, and whether a row has id 1 and whether one has id 9."""

    def kernel(products, table, wide, narrow, rounded, lse, votes, *, staging):
        side = Side(metadata=TokenMetadata(table, ("scale", "id")))
        ids, scale = ROW_PER_THREAD.load_rows(table.at[1]), Logits(CALL).scale
        mask = RowMask(jnp.int32(0), Geometry.of(Band(True, 70), *SHAPE), ids, False, ROW_PER_THREAD)
        loaded = plgpu.load(products, layout=ROW_PER_THREAD.layout, optimized=False)
        scores = masked(CALL, loaded, side, side, mask, table[1, 0] < 0, jnp.int32(0))
        start = Softmax.start(None, ROW_PER_THREAD)
        softmax = start.add_lazily(scores, scale)
        tensor_core.store_rows(softmax.weights, wide)
        private_jax.store_unoptimized(softmax.lse, lse)
        tensor_core.store_rows(start.for_blocks(False).add_block(scores, scale, 448).weights, narrow)
        weights = start.for_blocks(False).add_block(scores, scale, FP4.reach).weights
        tensor_core.store_rows(round_weights(weights, FP4, ROW_PER_THREAD), staging)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, rounded)
        for index, wanted in enumerate((1, 9)):
            votes[index] = private_jax.any_row(ids == wanted, ROW_PER_THREAD.per_row).astype(jnp.int32)
        plgpu.wait_smem_to_gmem(0)

    types = [(SHAPE, dtype) for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.bfloat16)]
    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(*each) for each in [*types, (SHAPE[:1], jnp.float32), ((2,), jnp.int32)]],
        scratch_types={"staging": mosaic.swizzled(SHAPE, jnp.bfloat16)},
        compiler_params=dataclasses.replace(mosaic.COMPILER_PARAMS, approx_math=True),
    )(products, table)


@pytest.mark.gpu
def test_a_step_of_the_softmax():
    tokens, products = np.arange(128), normal(*SHAPE)
    ids, scales = np.where(tokens == 101, 1, 2 + (tokens >= 90)).astype(np.int32), np.exp2(tokens % 3 - 1.0, dtype="f4")
    *weights, lse, votes = jax.jit(one_step)(products, jnp.stack([floats.to_bits(scales), ids]))

    distance = tokens[:, None] - tokens
    is_visible = (distance >= 0) & (distance < 70) & (ids[:, None] == ids)
    logits = jnp.where(is_visible, CALL.scale * products * scales[:, None] * scales, -jnp.inf)
    p = jnp.exp(logits - logits.max(1, keepdims=True))
    fp8 = attention_modes.MODES["mxfp8"].values
    wanted = [p, *(attention_modes.round_weights(p, format) * format.reach for format in (fp8, FP4))]
    assert_trees_close([each.astype(jnp.float32) for each in weights], wanted, 3e-3)
    np.testing.assert_allclose(lse, jax.nn.logsumexp(logits, 1), atol=1e-4)
    assert votes.tolist() == [1, 0]
