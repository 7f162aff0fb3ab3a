"""Checks a recipe's three matmuls from end to end, on kernels that no hardware has run, before their first use.

`first_use.py` checks each kernel by itself. This shows that they also agree with each other, and with plain JAX.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nybble.framework.activations import swiglu
from nybble.pallas_kernels import devices, first_use
from nybble.pallas_kernels.backends import KernelFault
from nybble.pallas_kernels.groups import Groups, take_rows
from nybble.pallas_kernels.linear.dense import LinearPasses, Quantization, Role, requested
from nybble.pallas_kernels.linear.grouped.passes import GroupedPasses
from nybble.pallas_kernels.linear.sparse import SparseGemm
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.job import Grouping
from nybble.pallas_kernels.seeds import Seeds

SHAPE = 4500, 1280, 2560
"""Tokens, inputs and outputs: enough for the rings to wrap, and for each multiprocessor to take several wide tiles."""


def before_first_use(passes: Quantization, sparse_block: int | None = None) -> None:
    """Raises KernelFault if these are Blackwell kernels, ours or cuDNN's, and wrong. It may be called while tracing."""
    is_cudnn = passes.backend == "cudnn" and devices.current().has_block_scaled_cores
    if (passes.backend.startswith("blackwell") or is_cudnn) and not devices.current().is_imaginary:
        _check_once(type(passes)(passes.recipe, passes.backend), sparse_block, jax.default_device.value)


@functools.cache
def _check_once(passes: Quantization, sparse_block: int | None, device: jax.Device | str | None) -> None:
    first_use.run_apart(lambda: check(passes, sparse_block), device)


def check(passes: Quantization, sparse_block: int | None = None) -> None:
    matmuls: Any
    if isinstance(passes, GroupedPasses):
        kind, matmuls = "grouped", _grouped
    elif sparse_block:
        kind, matmuls = "block-sparse", functools.partial(_sparse, block=sparse_block)
    else:
        kind, matmuls = "dense", _dense
    tokens, inputs, outputs = SHAPE
    arrays = [
        _uneven(seed, *shape) for seed, shape in enumerate([(tokens, inputs), (inputs, outputs), (tokens, outputs)])
    ]
    reference = dataclasses.replace(passes, backend="reference")
    actual, expected = (
        jax.device_get(jax.jit(functools.partial(matmuls, each))(*arrays)) for each in (passes, reference)
    )
    for name, theirs in expected.items():
        ours, theirs = np.asarray(actual[name], np.float64), np.asarray(theirs, np.float64)
        if not (error := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) <= first_use.TOLERANCE:
            raise KernelFault(
                f"Backend {passes.backend!r} failed its check on this {devices.current().kind}: its {kind} {name} in "
                f"recipe {passes.recipe.name!r} differs from the reference by {error:.1e}. Please report this. Backend "
                "'reference' gives the right results, slowly."
            )


def _uneven(seed: int, rows: int, columns: int) -> np.ndarray:
    """Returns a matrix whose rows and columns differ in scale, so that mix-ups show. It fits a bounded format."""
    random = np.random.default_rng(seed)
    scales = np.exp2(random.uniform(-4, -1, (rows, 1)) + random.uniform(-4, -1, columns))
    return (random.standard_normal((rows, columns)) * scales).astype(jnp.bfloat16)


def _seeds() -> Seeds:
    return Seeds(jnp.uint32(1), jnp.uint32(2))


def _operands(passes: Quantization, *arrays: jax.Array) -> list[list[Operand]]:
    return [
        [*map(requested, passes.quantize(x, role, _seeds(), (True, True)))]
        for x, role in zip(arrays, Role, strict=True)
    ]


def _dense(passes: LinearPasses, x: jax.Array, w: jax.Array, dy: jax.Array) -> dict[str, jax.Array]:
    of_x, of_w, of_dy = _operands(passes, x, w, dy)
    return {
        "fprop": passes.multiply(of_x[0], of_w[1], dy.shape, x.dtype),  # type: ignore[arg-type]
        "dgrad": passes.multiply(of_dy[0], of_w[0], x.shape, x.dtype),  # type: ignore[arg-type]
        "wgrad": passes.multiply(of_x[1], of_dy[1], w.shape, jnp.float32),  # type: ignore[arg-type]
    }


def _grouped(passes: GroupedPasses, x: jax.Array, w: jax.Array, dy: jax.Array) -> dict[str, jax.Array]:
    groups, w = Groups(jnp.array([5, 0, len(x) - 30]), len(x)), jnp.stack([w, w[::-1], w[:, ::-1]])
    of_w = [*map(requested, passes.quantize(w, Role.WEIGHT, _seeds(), (True, True)))]
    y, of_x = passes.forward(x, of_w[1], groups, _seeds(), dy.shape[1], for_backward=True)
    assert of_x is not None
    dx, dw = passes.backward(dy, of_x, of_w[0], groups, _seeds(), x.shape[1])
    fused = dataclasses.replace(passes, gated=True)
    rows = requested(fused.quantize(x, Role.INPUT, _seeds(), (True, False), Grouping(groups, groups.sources()))[0])
    kernels = requested(fused.quantize(w, Role.WEIGHT, _seeds(), (False, True))[1])
    activation = fused.gemm(groups).with_activation(rows, kernels, dy.shape[1], x.dtype, swiglu)[1]
    return {"fprop": y, "dgrad": dx, "wgrad": dw, "SwiGLU": take_rows(activation, groups.places())}


def _sparse(passes: LinearPasses, x: jax.Array, w: jax.Array, dy: jax.Array, block: int) -> dict[str, jax.Array]:
    rows, columns = np.indices((w.shape[0] // block, w.shape[1] // block))
    pattern = Pattern.of(jnp.asarray(((rows + columns) % 3 > 0) & (columns > 0)), block, 1)
    gemm, (of_x, of_w, of_dy) = SparseGemm(passes.in_kernel), _operands(passes, x, w, dy)
    return {
        "fprop": gemm.by_weight(of_x[0], Weight.in_place(pattern, of_w[1]), len(x), x.dtype),
        "dgrad": gemm.by_weight(of_dy[0], Weight.in_place(pattern.transposed(), of_w[0]), len(x), x.dtype),
        "wgrad": gemm.kept_blocks(of_x[1], of_dy[1], pattern, jnp.float32),
    }
