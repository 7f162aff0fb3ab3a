"""What training does with each of a model's variables.

A parameter says so in its NNX metadata, as in `nnx.Param(value, weight_decay=False)`, with the fields of `Role`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from nybble.layers.layer import Path
from nybble.layers.linear import Projection
from nybble.layers.linear.adapter import Adapter
from nybble.parallel.axis import NO_AXIS, Axis

type Arrays = dict[Any, Any]
"""Nested dicts, as `nnx.to_pure_dict` gives them: of arrays, or of something that describes each array."""


@dataclasses.dataclass(frozen=True)
class Role:
    weight_decay: bool = True
    muon: bool = False
    """Whether Muon updates it, when that is the optimizer. It must be a matrix, a kernel or an adapter's factor."""
    keep_float32: bool = True
    """Otherwise it may be cast to the activations' dtype before it is stacked or sent."""
    frozen: bool = False
    """A frozen parameter has no gradient and no optimizer state."""


ROLE_KEYS = tuple(field.name for field in dataclasses.fields(Role))

# Flax's own layers carry no such metadata. Nor does `Linear`, whose state is to be interchangeable with `nnx.Linear`'s.
_NORMS = nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm
_WITH_BIAS = nnx.Conv, nnx.ConvTranspose, nnx.Einsum, nnx.Linear, nnx.LinearGeneral, Projection
_BUILT_IN: list[tuple[tuple[type, ...], str, Role]] = [
    ((Projection,), "kernel", Role(muon=True, keep_float32=False)),
    ((Adapter,), "a", Role(muon=True)),
    ((Adapter,), "b", Role(muon=True)),
    (_WITH_BIAS + _NORMS, "bias", Role(weight_decay=False)),
    (_NORMS, "scale", Role(weight_decay=False)),
]


def roles(model: nnx.Module) -> dict[Path, Role]:
    """Returns the role of every parameter. Metadata wins over the usual role of a linear layer's or a Flax norm's
    arrays."""
    built_in = {
        id(getattr(module, name, None)): role
        for _, module in nnx.iter_modules(model)
        for kinds, name, role in _BUILT_IN
        if isinstance(module, kinds)
    }

    def role_of(parameter: nnx.Param) -> Role:
        given = {key: bool(value) for key, value in parameter.get_metadata().items() if key in ROLE_KEYS}
        return dataclasses.replace(built_in.get(id(parameter), Role()), **given)

    return {path: role_of(node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}


def is_trained(path: Path, variable: object) -> bool:
    """An NNX filter for the parameters that are not frozen."""
    return isinstance(variable, nnx.Param) and not variable.get_metadata("frozen", False)


def frozen_paths(model: nnx.Module) -> set[Path]:
    return {path for path, role in roles(model).items() if role.frozen}


def arrays_of(model: nnx.Module) -> list[Arrays]:
    """The trained parameters, and the buffers: all other state but that of random streams, which is never stored."""
    parameters, _, buffers = nnx.state(model, is_trained, nnx.RngState, ...)
    return [nnx.to_pure_dict(parameters), nnx.to_pure_dict(buffers)]


def overlaid(arrays: Arrays, others: Arrays) -> Arrays:
    """Returns `arrays`, with each replaced by the one that has its path in `others`, if there is one."""
    given = flatten_dict(others)
    return unflatten_dict({path: given.get(path, array) for path, array in flatten_dict(arrays).items()})


def random_state(model: nnx.Module, key: jax.Array | None, devices: Axis = NO_AXIS) -> Arrays:
    """New state for the model's random streams, such as dropout's, which differs between `devices`.

    `model` may be abstract. Without a key the noise is fixed, as it may be in evaluation.
    """
    if not (streams := flatten_dict(nnx.to_pure_dict(nnx.state(model, nnx.RngState)))):
        return {}
    own_key = jax.random.fold_in(jax.random.key(0) if key is None else key, devices.index())

    def fresh(index: int, like: jax.Array) -> jax.Array:
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.fold_in(own_key, index), like.shape)
        return jnp.zeros(like.shape, like.dtype)

    return unflatten_dict({path: fresh(index, like) for index, (path, like) in enumerate(streams.items())})


def castable(module: nnx.Module) -> set[Path]:
    """The parameters that their layers would cast anyway. Casting them early halves what is stacked or sent."""
    return {path for path, role in roles(module).items() if not role.keep_float32}


def cast(state: nnx.State, paths: set[Path], dtype: DTypeLike) -> nnx.State:
    chosen, rest = nnx.split_state(state, lambda path, _: path in paths, ...)
    return nnx.merge_state(jax.tree.map(lambda leaf: leaf.astype(dtype), chosen), rest)
