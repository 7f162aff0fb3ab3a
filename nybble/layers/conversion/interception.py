"""Finds the matmuls that a model's own code makes with its weights, however it spells them, and replaces them.

`jnp.einsum`, `jnp.dot` and `@` all come down to one primitive. While a module runs, a JAX trace stands between it and
whichever trace was current. It has no tracers of its own, and passes every operation on, noting which results are views
of a weight, until one of those reaches a matmul. Nothing is patched, and other threads see none of this.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from nybble.layers.conversion.products import Product
from nybble.pallas_kernels.mosaic import private_jax
from nybble.parallel.matmul import BEFORE_BASIS_NAME
from nybble.parallel.matmul.einsum import dot_labels

type Weight = Callable[[], Product | None]
"""Stands for one weight. It is called when a matmul takes that, and gives what is to multiply instead, if anything."""

type Weights = Callable[[], Iterable[tuple[jax.Array, Weight]]]

_VIEWS = {
    *("convert_element_type", "copy", "device_put", "name", "optimization_barrier", "stage", "stop_gradient"),
    *("broadcast_in_dim", "dynamic_slice", "reshape", "slice", "split", "squeeze", "transpose", "unstack"),
    *("all_gather", "pvary", "reshard", "sharding_constraint"),
}
_CALLS = "jit", "remat2", "scan"
"""The primitives that pass their arguments, in order, to a jaxpr."""
_RAGGED = jax.lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
"""Those of `jax.lax.ragged_dot`."""


@functools.cache
def _conversion() -> Any:
    """The conversion that is running, if any. `jit` keys its caches on this, so no trace serves the wrong model."""
    return jax.make_user_context(None)


@contextlib.contextmanager
def intercepting(conversion: Hashable, weights: Weights, is_growing: bool = False) -> Iterator[None]:
    """Replaces the matmuls that take any of `weights`. If `is_growing`, more of those may appear at any time."""
    with core.take_current_trace() as current:
        trace = current if isinstance(current, _Interceptor) else _Interceptor(current)
    trace.note(weights())
    outer, trace.growing = trace.growing, weights if is_growing else None
    try:
        with _conversion()(conversion), core.set_current_trace(trace):
            yield
    finally:
        trace.growing = outer


class _View(NamedTuple):
    array: jax.Array
    """Holding the array keeps its identity from being reused."""
    weight: Weight
    master: jax.Array | None = None
    """The float32 array that this one is a cast of."""


class _Interceptor(jax.core.Trace):
    def __init__(self, parent: jax.core.Trace) -> None:
        super().__init__()
        self.parent_trace, self.requires_low = parent, parent.requires_low
        private_jax.pass_for(self, parent)  # NNX lets a variable change only under the trace that made it.
        self.views: dict[Hashable, _View] = {}
        self.growing: Weights | None = None

    def note(self, weights: Iterable[tuple[jax.Array, Weight]]) -> None:
        self.views |= {_identity(array): _View(array, weight) for array, weight in weights}

    def process_primitive(self, primitive: core.Primitive, arguments: Sequence[Any], params: dict[str, Any]) -> Any:
        if (conversion := _conversion().value) is None:  # An interceptor further in has seen this already.
            return self.parent_trace.process_primitive(primitive, arguments, params)
        if self.growing:
            self.note(self.growing())
        views = [self.views.get(_identity(each)) for each in arguments]
        weights, name = [view and view.weight for view in views], primitive.name
        with _conversion()(None), core.set_current_trace(self.parent_trace):
            outputs, product = _follow(name, [*map(jax.typeof, arguments)], params, weights)
            if product and name not in _CALLS:
                return _multiply(product, name, arguments, views, params)
            if product and name != "jit":
                params = params | {"jaxpr": _intercepted(conversion, params["jaxpr"], weights)}
        if product and name == "jit":
            with core.set_current_trace(self):
                return core.jaxpr_as_fun(params["jaxpr"])(*arguments)
        results = self._passed_on("process_primitive", primitive, arguments, params)
        is_cast = name == "convert_element_type" and jax.typeof(arguments[0]).dtype == jnp.float32
        for result, weight in zip(results if primitive.multiple_results else [results], outputs, strict=False):
            if weight:
                self.views[_identity(result)] = _View(result, weight, arguments[0] if is_cast else None)
        return results

    def _passed_on(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        with _conversion()(None):
            return getattr(self.parent_trace, name)(*arguments, **keywords)

    process_custom_jvp_call = functools.partialmethod(_passed_on, "process_custom_jvp_call")
    process_custom_vjp_call = functools.partialmethod(_passed_on, "process_custom_vjp_call")
    process_shard_map = functools.partialmethod(_passed_on, "process_shard_map")

    def stage_value(self, value: Any) -> Any:
        staged = self._passed_on("stage_value", value)
        if view := self.views.get(_identity(value)):
            self.note([(staged, view.weight)])
        return staged

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)


def _identity(x: object) -> Hashable:
    """A NumPy array is known by its memory, because JAX wraps it anew for each operation."""
    return ("numpy", x.ctypes.data) if isinstance(x, np.ndarray) else id(x)


def _follow(
    name: str, types: Sequence[Any], params: Mapping[str, Any], weights: Sequence[Weight | None]
) -> tuple[Iterable[Weight | None], Product | None]:
    """Says which weight each result of a primitive is a view of, and which product it calls for, or holds first."""
    if not any(weights) or (name == "name" and params["name"] == BEFORE_BASIS_NAME):
        return [], None
    if name in _CALLS:
        outputs, product = _follow_jaxpr(params["jaxpr"], weights)
        return outputs if name != "scan" else [], product
    if name in ("dot_general", "ragged_dot_general"):
        weight = _weight_of_matmul(name, types, params, weights)
        return [], weight and weight()
    if name == "optimization_barrier":
        return weights, None
    if name in _VIEWS or (name in ("concatenate", "stack") and all(weights)):
        return itertools.repeat(weights[0]), None
    if name in ("mul", "div"):  # A weight times a gain or a scale is still a weight.
        largest = max(range(2), key=lambda index: types[index].size)
        return [weights[largest] if types[0].size != types[1].size else None], None
    return [], None


def _follow_jaxpr(jaxpr: core.Jaxpr, weights: Sequence[Weight | None]) -> tuple[list[Weight | None], Product | None]:
    known, first = dict(zip(jaxpr.invars, weights, strict=True)), None

    def read(atoms: Sequence[Any]) -> list[Weight | None]:
        return [known.get(atom) if isinstance(atom, core.Var) else None for atom in atoms]

    for each in jaxpr.eqns:
        outputs, product = _follow(each.primitive.name, [x.aval for x in each.invars], each.params, read(each.invars))
        known |= zip(each.outvars, outputs, strict=False)
        first = first or product
    return read(jaxpr.outvars), first


def _weight_of_matmul(
    name: str, types: Sequence[Any], params: Mapping[str, Any], weights: Sequence[Weight | None]
) -> Weight | None:
    """The weight, if this multiplies a matrix of it by something that is no weight, in dtypes that nybble takes."""
    left, right = weights[:2]
    if (left and right) or any(each.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32) for each in types[:2]):
        return None
    if name == "ragged_dot_general":
        is_usual = params["ragged_dot_dimension_numbers"] == _RAGGED and params["group_offset"] is None
        return right if is_usual and types[0].ndim == 2 else None
    side = 1 if right else 0
    contracted, stacked = (each[side] for each in params["dimension_numbers"])
    return (left or right) if 0 < len(contracted) < types[side].ndim - len(stacked) else None


def _multiply(
    product: Product, name: str, arguments: Sequence[Any], views: Sequence[_View | None], params: Mapping[str, Any]
) -> jax.Array:
    lhs, rhs = map(jnp.asarray, arguments[:2])
    if name == "ragged_dot_general":
        y = product.grouped(lhs, rhs, arguments[2], params.get("out_sharding"))
    else:
        of_lhs, of_rhs, of_result = dot_labels(lhs, rhs, params["dimension_numbers"])
        x, w, of_x, of_w = (lhs, rhs, of_lhs, of_rhs) if views[1] else (rhs, lhs, of_rhs, of_lhs)
        master = next(view.master for view in views if view)
        y = product.contract(x, w, (of_x, of_w, of_result), params["out_sharding"], master)
    return y.astype(params["preferred_element_type"] or y.dtype)


def _intercepted(conversion: Hashable, jaxpr: core.Jaxpr, weights: Sequence[Weight | None]) -> core.Jaxpr:
    """The body of a loop or a checkpoint, with its matmuls replaced."""

    @jax.jit  # This keeps any new constants to itself, so that the body has the same arguments as before.
    def body(*arguments: jax.Array) -> list[jax.Array]:
        with intercepting(conversion, lambda: [(x, each) for x, each in zip(arguments, weights, strict=True) if each]):
            return core.jaxpr_as_fun(jaxpr)(*arguments)

    return jax.make_jaxpr(body)(*jaxpr.in_avals)
