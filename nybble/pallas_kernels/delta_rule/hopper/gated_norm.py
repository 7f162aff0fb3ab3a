"""RMSNorm of each head's output times SiLU of its gate, in one kernel a pass.

The blocks are those of `token_runs.py`, and a key head's parts are its value heads.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from nybble.framework.first_order import first_order_only
from nybble.framework.types import PyTree
from nybble.pallas_kernels.delta_rule.hopper.token_runs import Columns, Runs, sigmoid
from nybble.pallas_kernels.mosaic import Ref, vary_like
from nybble.pallas_kernels.sharing import shared

_NAME = "Gated DeltaNet's fused norm"


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def normalize_and_gate(x: jax.Array, gates: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    """`x` is [batch, seq, heads, size], and `scale` is float32[size].

    The gates are the last columns of `gates`[batch, seq, key heads, columns]. The gradient of any columns before them
    is left undefined, for `convolution.queries_keys_values` to write.
    """
    return _forward(x, gates, scale, epsilon)[0]


def _forward(x: jax.Array, gates: jax.Array, scale: jax.Array, epsilon: float) -> PyTree:
    x, gates, scale = first_order_only(_NAME, (x, gates, scale))
    return vary_like(_run(x, gates, scale, None, epsilon)[0], x), (x, gates, scale)


def _backward(epsilon: float, saved: PyTree, dout: jax.Array) -> PyTree:
    x, gates, scale, dout = first_order_only(_NAME, (*saved, dout))
    return tuple(map(vary_like, _run(x, gates, scale, dout, epsilon), saved))


normalize_and_gate.defvjp(_forward, _backward)


@shared
def _run(x: jax.Array, gates: jax.Array, scale: jax.Array, dout: jax.Array | None, epsilon: float) -> list[jax.Array]:
    """Returns the result or, given its cotangent, the three gradients."""
    (batch, length, heads, size), key_heads = x.shape, gates.shape[2]
    runs = Runs(batch * length, key_heads, heads // key_heads)
    columns, skipped = Columns(runs.heads, size), gates.shape[3] - runs.parts * size

    def kernel(inputs: list[Ref], scale: Ref, *outputs: Ref) -> None:
        own = lax.axis_index("part") * size
        firsts, gain = (own, skipped + own, own), columns.load(scale, 0, 0)

        def load(token: jax.Array) -> list[jax.Array]:
            return [columns.load(array, token, first) for array, first in zip(inputs, firsts, strict=False)]

        def step(first: jax.Array, loaded: list[PyTree], dgain: jax.Array | None) -> jax.Array | None:
            results = []
            for offset, arrays in enumerate(loaded):
                x, z, *cotangent = (each.astype(jnp.float32) for each in arrays)
                factor, gate = columns.spread(lax.rsqrt(columns.dots(x, x) * (1 / size) + epsilon)), sigmoid(z)
                unit, silu = x * factor, z * gate
                if dgain is None:
                    results.append([unit * gain * silu])
                    continue
                dy = cotangent[0] if runs.tokens % runs.length == 0 else cotangent[0] * exists(first + offset)
                dunit, dgain = dy * silu * gain, dgain + dy * silu * unit
                dx = (dunit - unit * columns.spread(columns.dots(dunit, unit) * (1 / size))) * factor
                results.append([dx, dy * unit * gain * (gate + silu * (1 - gate))])

            def store(token: jax.Array, offset: int) -> None:
                for result, array, column in zip(results[offset], outputs, firsts, strict=False):
                    columns.store(result, array, token, column)

            runs.store_step(first, store)
            return dgain

        if (dgain := runs.fold(load, step, None if dout is None else columns.zeros())) is not None:
            columns.store(dgain, outputs[2], lax.axis_index("run"), own)

    def exists(token: jax.Array) -> jax.Array:
        return jnp.where(token < runs.tokens, 1.0, 0.0)

    inputs = [each.reshape(runs.tokens, key_heads, -1) for each in (x, gates, dout) if each is not None]
    arguments = inputs, jnp.broadcast_to(scale, (1, key_heads, size))
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs[:2]]
    if dout is None:
        return [runs.launch("gated_norm", kernel, arguments, types[:1])[0].reshape(x.shape)]
    types.append(jax.ShapeDtypeStruct((runs.count, *inputs[0].shape[1:]), jnp.float32))
    dx, dgates, dscale = runs.launch("gated_norm_backward", kernel, arguments, types)
    return [dx.reshape(x.shape), dgates.reshape(gates.shape), dscale.reshape(-1, size).sum(0)]
