"""`nybble.gated_delta_rule`: on one device, or with the batch and the heads sharded."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nybble.framework.masks import checked_segment_ids, document_numbers
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.delta_rule import IMPLEMENTATIONS, choose_backend
from nybble.pallas_kernels.mosaic import private_jax, vary_like
from nybble.parallel.regions import as_sides, mesh_of, per_device, reshard, spec_of


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    segment_ids: ArrayLike | None = None,
    *,
    scale: float | None = None,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    backend: str = "auto",
) -> Any:
    """The linear attention of Gated DeltaNet (arXiv 2412.06464), over arrays of [batch, seq, heads, size].

    Each head has a state S of [key size, value size]. For each token in turn:

        S = exp(g) * S
        S = S + beta * outer(k, v - k @ S)
        output = scale * q @ S

    `q` and `k` may have fewer heads than `v`, each of which then serves a run of neighbouring value heads. The state
    stays bounded if beta * |k|^2 is at most 2, so keys are usually normalised first. That is not done here.

    Args:
        g: [batch, seq, heads]. The log of the decay, from minus infinity to 0.
        beta: [batch, seq, heads]. How much of the value that a key recalls is replaced.
        segment_ids: Integers, [batch, seq]. The state starts again from zero wherever the id changes. A negative id
            marks padding, which leaves the state as it is and has an output of zero.
        scale: By default 1 / sqrt(key size).
        initial_state: [batch, heads, key size, value size], from which the first document goes on. By default zero.
        return_state: Also give the state after the last token, in float32.
        backend: `hopper`, `chunked` or `reference`. `auto` takes the first that can run the call.
    """
    q, k, v, g, beta = (jnp.asarray(x) for x in (q, k, v, g, beta))
    state = None if initial_state is None else jnp.asarray(initial_state, jnp.float32)
    _check(q, k, v, g, beta, state)
    ids = None if segment_ids is None else checked_segment_ids("segment_ids", segment_ids, v.shape[:2])
    device, scale = devices.current(), k.shape[3] ** -0.5 if scale is None else float(scale)
    chosen = choose_backend(v.dtype, k.shape[3], device, backend, is_left_to_xla(q, k, v, g, beta)).name
    function = functools.partial(on_device, scale=scale, backend=chosen, device=device)
    # Each device takes whole sequences and whole groups of heads, and otherwise keeps the sharding of `v`.
    mesh, (batch, _, heads, _) = mesh_of(v, q, k, g, beta), spec_of(v)
    heads = None if k.shape[2] % as_sides(jax.P(heads), mesh)[0].size else heads
    of_tokens, of_state = jax.P(batch, None, heads), jax.P(batch, heads)
    specs = (*[of_tokens] * 5, jax.P(batch), of_state)
    arrays = q, k, v, g, beta, ids, state
    placed = [None if x is None else reshard(x, spec, mesh) for x, spec in zip(arrays, specs, strict=True)]
    out, state = per_device(function, mesh, specs, (of_tokens, of_state), is_typed=True)(*placed)
    return (out, state) if return_state else out


def is_left_to_xla(*arrays: jax.Array) -> bool:
    """Whether a mesh has auto axes of several devices, each of which would run a kernel on the whole of the arrays."""
    meshes = mesh_of(*arrays), jax.sharding.get_abstract_mesh(), private_jax.mesh_of_with_block()
    return any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)


@jax.jit(static_argnames=("scale", "backend", "device", "clears_padding"))
def on_device(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    ids: jax.Array | None,
    state: jax.Array | None,
    *,
    scale: float,
    backend: str,
    device: devices.Device,
    clears_padding: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """`device` only keeps the traces for two devices apart. Without `clears_padding`, q, k and v must be zero there."""
    g, beta = g.astype(jnp.float32), beta.astype(jnp.float32)
    if ids is not None:
        if clears_padding:
            q, k, v = (jnp.where((ids >= 0)[..., None, None], x, 0) for x in (q, k, v))
        g, beta = (jnp.where((ids >= 0)[..., None], x, 0) for x in (g, beta))
        starts_anew = jnp.diff(document_numbers(ids), axis=1, prepend=0) > 0
        g = jnp.where(starts_anew[..., None], -jnp.inf, g)
    if state is None:
        state = jnp.zeros((len(v), v.shape[2], k.shape[3], v.shape[3]), jnp.float32)
    arrays = q, k, v, g, beta, state
    return IMPLEMENTATIONS[backend](*(vary_like(x, *arrays) for x in arrays), scale)


def _check(q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array, state: jax.Array | None) -> None:
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    if any(x.ndim != 4 or not x.size for x in (q, k, v)) or k.shape[:2] != v.shape[:2]:
        raise ValueError(
            f"gated_delta_rule takes non-empty [batch, seq, heads, size] of the same tokens, not {shapes}."
        )
    if q.shape != k.shape:
        raise ValueError(f"q and k must have one shape, but the shapes are {shapes}.")
    if v.shape[2] % k.shape[2]:
        raise ValueError(f"The key heads must divide the value heads, but the shapes are {shapes}.")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        dtypes = f"{q.dtype}, {k.dtype}, {v.dtype}"
        raise TypeError(f"gated_delta_rule takes one of bfloat16, float16 and float32, not {dtypes}.")
    for name, gate in ("g", g), ("beta", beta):
        if gate.shape != v.shape[:3]:
            raise ValueError(f"{name} must be [batch, seq, value heads] = {v.shape[:3]}, not {gate.shape}.")
    if state is not None and state.shape != (wanted := (len(v), v.shape[2], k.shape[3], v.shape[3])):
        raise ValueError(f"initial_state must be [batch, heads, key size, value size] = {wanted}, not {state.shape}.")
