"""Finds the layer in which a step stopped being finite, by running its batch again. Sound steps pay nothing for it."""

import bisect
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from nybble.layers import Layer
from nybble.layers.layer import Path, name_of
from nybble.train.errors import is_out_of_memory
from nybble.train.objectives.objective import Batch
from nybble.train.step.program import Program, TrainState


def find_nan(program: Program, state: TrainState, batch: Batch, step: int) -> str:
    """Returns a sentence that names the layer at fault. The step's batch and noise are run on the weights of
    `state`."""
    state = state._replace(step=jnp.full((), step - 1, jnp.int32, device=state.step.sharding))
    layers = _layers(program.model, list(flatten_dict(state.parameters)))
    try:
        if layer := _first_forward(program, state, batch, layers):
            return f"The forward pass is first not finite in {layer}."
        loss, gradients = program.gradients(state, batch)
        if not math.isfinite(loss):
            return "The forward pass is finite as validation runs it, and not with training's rounding and routing."
        flat = flatten_dict(gradients)
        for layer, paths in reversed(layers.items()):
            with jax.set_mesh(program.mesh):
                if not math.isfinite(_norm([flat[path] for path in paths])):
                    return f"The backward pass is first not finite in {layer}."
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return "The devices lack the memory to find the layer at fault."
    return "No layer fails when its batch is run again, on the weights as they now are."


def _first_forward(program: Program, state: TrainState, batch: Batch, layers: dict[str, list[Path]]) -> str | None:
    """Bisects for the first layer whose output is not finite, by setting the parameters of all later ones to zero.

    Such a layer adds nothing to the residual stream, and passes on what is not finite.
    """
    names, flat = list(layers), flatten_dict(state.parameters)

    @functools.cache
    def zeros(shape: tuple[int, ...], dtype: jnp.dtype, sharding: jax.sharding.Sharding) -> jax.Array:
        return jnp.zeros(shape, dtype, device=sharding)

    def fails_up_to(index: int) -> bool:
        later = {path: flat[path] for name in names[index + 1 :] for path in layers[name]}
        parameters = unflatten_dict(flat | {path: zeros(x.shape, x.dtype, x.sharding) for path, x in later.items()})
        return not math.isfinite(program.eval_step(state._replace(parameters=parameters), batch)[0])

    last = len(names) - 1
    return names[bisect.bisect_left(range(last), True, key=fails_up_to)] if fails_up_to(last) else None


def _layers(model: nnx.Module, paths: list[Path]) -> dict[str, list[Path]]:
    """The parameters' paths by layer, in the order of the forward pass. What no layer claims goes to the last."""
    groups = dict(_groups(model, ()))
    owners = {prefix: name for name, prefixes in groups.items() for prefix in prefixes}
    layers: dict[str, list[Path]] = {name: [] for name in groups}
    for path in paths:
        found = (owners[path[:end]] for end in range(len(path) + 1) if path[:end] in owners)
        layers[next(found, list(groups)[-1])].append(path)
    return layers


def _groups(node: object, path: Path) -> Iterator[tuple[str, list[Path]]]:
    """A Layer says in what order its parts run. Any other module's are taken to run as they were assigned."""
    if isinstance(node, Layer):
        for name, attributes in node.forward_order.items():
            if isinstance(only := getattr(node, attributes[0], None), nnx.List):
                yield from _groups(only, (*path, attributes[0]))
            else:
                yield name_of((*path, name)), [(*path, attribute) for attribute in attributes]
        if node.forward_order:
            return
    elif isinstance(node, nnx.Module):
        children = dict(enumerate(node)) if isinstance(node, nnx.List) else vars(node)
        parts = {key: child for key, child in children.items() if isinstance(child, nnx.Module | nnx.Param)}
        if any(isinstance(child, nnx.Module) and nnx.state(child, nnx.Param) for child in parts.values()):
            for key, child in parts.items():
                yield from _groups(child, (*path, key))
            return
    if isinstance(node, nnx.Param) or nnx.state(node, nnx.Param):
        yield name_of(path) or "the model", [path]


_norm = jax.jit(optax.tree.norm)
