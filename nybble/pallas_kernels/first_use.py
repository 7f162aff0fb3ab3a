"""Checks a kernel that no hardware has run against its reference, on the user's GPU, before its first use.

A call goes through `checked`. When a program that contains it is lowered, the same function first runs by itself, with
the same static arguments and shapes, on made-up values. So whatever a run launches has been checked, in just that
variant, and a call that is traced and then dropped costs nothing.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.backends import KernelFault

TOLERANCE = 2e-2
"""A near tie that rounds the other way in FP4 stays well below this relative error, and a misplaced scale does not."""
_THREAD = threading.local()


def made_up(tree: PyTree, seed: int = 0) -> PyTree:
    """Replaces each `jax.ShapeDtypeStruct` in a tree by an array. Those of integers are zeros.

    In the others, rows and columns differ in scale, so that mix-ups show. Their values fit a bounded format.
    """

    def fill(index: int, x: Any) -> Any:
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.zeros(x.shape, x.dtype)
        values = jax.random.normal(key := jax.random.key(1000 * seed + index), x.shape)
        for axis in range(x.ndim)[-2:]:
            exponents = jax.random.uniform(jax.random.fold_in(key, axis), x.shape[axis : axis + 1], float, -4, -1)
            values *= jnp.expand_dims(jnp.exp2(exponents), [each for each in range(x.ndim) if each != axis])
        return values.astype(x.dtype)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [fill(*each) for each in enumerate(leaves)])


def relative_errors(actual: PyTree, expected: PyTree) -> list[jax.Array]:
    """Returns the norm of each array's error over the norm of what was expected. Equal infinities are no error."""

    def error(ours: jax.Array, theirs: jax.Array) -> jax.Array:
        ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
        is_same, size = ours == theirs, jnp.where(jnp.isfinite(theirs), theirs, 0)
        unit = jnp.maximum(jnp.max(jnp.abs(size)), 1e-30)  # Squares must not overflow.
        difference, size = (jnp.linalg.norm(x.ravel() / unit) for x in (jnp.where(is_same, 0, ours - theirs), size))
        return jnp.where(jnp.all(is_same), 0, difference / size)

    return jax.tree.leaves(jax.tree.map(error, actual, expected))


def unwritten(type: jax.ShapeDtypeStruct) -> jax.Array:
    """Returns an array with which a reference marks the elements that a kernel need not write."""
    return jnp.full(type.shape, jnp.nan if jnp.issubdtype(type.dtype, jnp.floating) else -1, type.dtype)


def errors_where_written(actual: list[jax.Array], expected: list[jax.Array]) -> list[jax.Array]:
    """As `relative_errors`, but for what is `unwritten`. Integers are packed bytes, and are compared as such."""

    def error(ours: jax.Array, theirs: jax.Array) -> jax.Array:
        if jnp.issubdtype(theirs.dtype, jnp.integer):
            ours, theirs = ours.view(jnp.uint8), theirs.view(jnp.uint8)
            return jnp.sum((ours != theirs) & (theirs != 255), dtype=float) / jnp.sum(theirs != 255, dtype=float)
        ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
        is_written = ~jnp.isnan(theirs)
        (found,) = relative_errors(*(jnp.where(is_written, x, 0) for x in (ours, theirs)))
        return jnp.where(jnp.any(is_written), found, jnp.nan)

    return [error(*both) for both in zip(actual, expected, strict=True)]


@dataclasses.dataclass(frozen=True)
class Check:
    """How to check one kind of kernel. Its functions must be hashable, and equal from one call to the next."""

    name: str
    kernel: Callable[..., PyTree]
    reference: Callable[..., PyTree]
    """Takes the same arguments."""
    example: Callable[[tuple[Any, ...]], tuple[Any, ...]] = made_up
    """Turns the arguments, in which each array is a `jax.ShapeDtypeStruct`, into valid ones. It is traced."""
    errors: Callable[[PyTree, PyTree], list[jax.Array]] = relative_errors
    """Compares the kernel's results with the reference's. It is traced."""
    tolerance: float = TOLERANCE


@dataclasses.dataclass(frozen=True)
class Variant:
    """A call of a kernel, without the values of its arrays."""

    check: Check
    structure: Any
    leaves: tuple[Hashable, ...]

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.structure.unflatten(self.leaves)

    def errors(self) -> list[jax.Array]:
        """Runs the kernel and its reference on made-up values, and compares them."""
        check = self.check
        leaves, structure = jax.tree.flatten(check.example(self.arguments))
        # Both must read the same stored values, which XLA would otherwise be free to compute more exactly for one.
        stored = (jax.lax.optimization_barrier(x) if isinstance(x, jax.Array) else x for x in leaves)
        arguments = jax.tree.unflatten(structure, stored)
        return check.errors(check.kernel(*arguments), check.reference(*arguments))

    def verify(self) -> None:
        """Raises KernelFault if the kernel is wrong."""
        check = self.check
        for index, error in enumerate(jax.device_get(jax.jit(self.errors)())):
            if not error <= check.tolerance:
                types = [f"{x.dtype}{list(x.shape)}" for x in self.leaves if isinstance(x, jax.ShapeDtypeStruct)]
                raise KernelFault(
                    f"{check.name} failed its check on this {devices.current().kind}: given {', '.join(types)}, its "
                    f"result {index} differs from the reference by {error:.1e}. Please report this. Backend "
                    "'reference' gives the right results, slowly."
                )


def checked(check: Check, *arguments: Any) -> PyTree:
    """Returns `check.kernel(*arguments)`, which is verified before it first runs. What is no array must be hashable."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [index for index, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)]
    types = (jax.ShapeDtypeStruct(x.shape, x.dtype) if index in arrays else x for index, x in enumerate(leaves))
    variant, device = Variant(check, structure, tuple(types)), jax.default_device.value
    leaves[arrays[0]] = _VERIFIED.bind(leaves[arrays[0]], variant=variant, device=device)
    return check.kernel(*jax.tree.unflatten(structure, leaves))


def run_apart(work: Callable[[], None], device: jax.Device | str | None) -> None:
    """Does some work on a device unless that is imaginary, outside the caller's trace and mesh.

    The work is a check, so the kernels that it calls are not checked in turn.
    """

    def run() -> None:
        _THREAD.is_checking = True
        with jax.default_device(device):
            if not devices.current().is_imaginary:
                work()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()


@functools.cache
def _verify_once(variant: Variant, device: jax.Device | str | None) -> None:
    run_apart(variant.verify, device)


def _verified[T](x: T, *, variant: Variant, device: jax.Device | str | None) -> T:
    if not getattr(_THREAD, "is_checking", False):
        _verify_once(variant, device)
    return x


_VERIFIED = core.Primitive("nybble_verified")
"""The identity, which verifies a variant when it is lowered or executed."""
_VERIFIED.def_impl(_verified)
_VERIFIED.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_VERIFIED, lambda _, x, **parameters: [_verified(x, **parameters)])
batching.defvectorized(_VERIFIED)
ad.deflinear2(_VERIFIED, lambda cotangent, _, **parameters: [cotangent])
