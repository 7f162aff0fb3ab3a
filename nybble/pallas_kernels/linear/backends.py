"""Chooses the backend that runs a recipe's matmuls, dense, grouped or block-sparse."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import folding
from nybble.framework.arguments import look_up
from nybble.framework.recipes import Quantizer, Recipe
from nybble.pallas_kernels import backends
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.gemm import blackwell, hopper
from nybble.pallas_kernels.operand import Storage
from nybble.pallas_kernels.quantize import kernel as quantizer_kernel
from nybble.pallas_kernels.quantize import scale_tiles

KERNELS = "hopper", "hopper_exact", "blackwell", "blackwell_exact"
"""The backends that run our own kernels."""
PORTABLE = "cudnn", "portable", "portable_exact"
"""The backends in which XLA quantises, and one of NVIDIA's libraries multiplies."""
EXACT = {
    "hopper": "hopper_exact",
    "blackwell": "blackwell_exact",
    "cudnn": "portable_exact",
    "portable": "portable_exact",
    "reference_folded": "reference",
}
"""Maps each backend that keeps codes in 8 or 4 bits to the one that multiplies them by their scales into bfloat16."""
_NAMES = *KERNELS, *PORTABLE, "reference", "reference_folded"
_UNTRIED = ", never run on hardware: checked at first use"


def storage(backend: str, quantizer: Quantizer, for_transfer: bool = False) -> Storage:
    if quantizer.widened:
        backend = EXACT.get(backend, backend)
    fold, native = backend in ("hopper", "portable", "reference_folded"), backend in ("blackwell", "cudnn")
    return Storage(quantizer, fold, for_transfer, native, portable=backend in PORTABLE)


def allows_kernels(requested: str) -> bool:
    """Whether our kernels may do the work around the matmuls, such as norms, where this backend is asked for."""
    return requested == "auto" or requested in KERNELS


def choose_backend(recipe: Recipe, device: Device, requested: str = "auto") -> Backend:
    """Chooses our kernels where they exist, and NVIDIA's libraries on other GPUs. XLA multiplies unquantised layers."""
    if recipe.matmuls:
        return _choose(f"recipe {recipe.name!r}", recipe, device, requested, {})
    look_up("backend", requested, dict.fromkeys(("auto", *_NAMES)))
    return Backend("xla", "cuBLAS" if device.compute_capability else "XLA")


def choose_own_backend(
    kind: str, recipe: Recipe, dtype: DTypeLike, device: Device, requested: str, block: int = scale_tiles.ROWS
) -> Backend:
    """Chooses the backend for a `kind` of matmul that cuBLAS lacks, which our kernels run even when unquantised.

    `block` is the side of a sparse weight's blocks.
    """
    unsupported_reasons = {"cudnn": f"has no {kind} matmul"}
    if not recipe.matmuls:
        if jnp.dtype(dtype).itemsize != 2:
            unsupported_reasons |= dict.fromkeys((*KERNELS, *PORTABLE), "needs bfloat16 or float16")
        return _choose(f"a {kind} {jnp.dtype(dtype)} matmul", recipe, device, requested, unsupported_reasons)
    (_, w), (_, w_again), along_tokens = recipe.matmuls
    if any(each.format.per_row for each in (w, w_again, *along_tokens)):
        raise ValueError(f"A {kind} matmul has row scales for its tokens only, unlike recipe {recipe.name!r}.")
    splits_tiles = block % scale_tiles.ROWS and any(storage("blackwell", each).is_tiled for each in recipe.quantizers)
    if splits_tiles:
        unsupported_reasons["blackwell"] = f"scales sparse blocks of {scale_tiles.ROWS} only"
    return _choose(f"recipe {recipe.name!r}", recipe, device, requested, unsupported_reasons)


def _choose(
    operation: str, recipe: Recipe, device: Device, requested: str, unsupported_reasons: dict[str, str]
) -> Backend:
    """Chooses among all backends. On Hopper, "auto" refuses a quantised recipe that has no kernel."""
    candidates = [
        Backend(
            name,
            _label(name, recipe, device),
            _unsupported_reason(name, recipe, device) or unsupported_reasons.get(name),
        )
        for name in _NAMES
    ]
    libraries = ["cudnn"] * device.has_block_scaled_cores + ["portable", "portable_exact"] * device.has_bf16_cores
    automatic = ["hopper", "blackwell", "blackwell_exact", *libraries, "reference"]
    automatic = automatic[:1] if device.is_hopper and recipe.matmuls else automatic
    return backends.choose(f"{operation} on {device.kind}", requested, candidates, automatic)


def _label(backend: str, recipe: Recipe, device: Device) -> str:
    storages = [storage(backend, quantizer) for quantizer in recipe.quantizers]
    is_folded = any(each.is_folded for each in storages)
    if backend.startswith("reference"):
        return "reference, folded" if is_folded else "reference"
    label = "folded" if is_folded else "exact emulation" if any(x.is_premultiplied for x in storages) else "native"
    if backend == "cudnn" and not device.has_block_scaled_cores:
        return "exact emulation"
    return label + _UNTRIED * backend.startswith(("blackwell", "cudnn"))


def _unsupported_reason(backend: str, recipe: Recipe, device: Device) -> str | None:
    family = backend.partition("_")[0]
    if family == "reference":
        return None
    if backend in PORTABLE:
        return _portable_unsupported_reason(backend, recipe, device)
    gemm, is_there = {"hopper": (hopper, device.is_hopper), "blackwell": (blackwell, device.is_blackwell)}[family]
    if not is_there:
        return f"needs a {family.title()} GPU"
    for matmul in recipe.matmuls:
        left, right = (storage(backend, quantizer) for quantizer in matmul)
        if (
            unsupported_reason := quantizer_kernel.unsupported_reason(left)
            or quantizer_kernel.unsupported_reason(right)
            or gemm.unsupported_reason(left, right)
        ):
            return unsupported_reason
    return None


def _portable_unsupported_reason(backend: str, recipe: Recipe, device: Device) -> str | None:
    """A CPU runs these backends too, with the same results."""
    if backend == "portable" and device.compute_capability and not device.has_fp8_cores:
        return "needs FP8 tensor cores"
    formats = [each.format for each in recipe.quantizers]
    if any(each.block and not (each.is_two_level or folding.can_fold_rows(each)) for each in formats):
        return "needs block scales that are powers of two, or those of NVFP4"
    if backend == "cudnn":
        kinds = (
            {(x.format.element.bits, x.format.block, x.format.is_microscaled, x.format.is_two_level) for x in matmul}
            for matmul in recipe.matmuls
            if not matmul[0].widened
        )
        if not all(each in ({(8, 32, True, False)}, {(4, 16, False, True)}) for each in kinds):
            return "needs both operands of a matmul in MXFP8, or both in NVFP4"
    return None
