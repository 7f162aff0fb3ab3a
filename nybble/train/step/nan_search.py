"""Finds the layer in which a step stopped being finite, by running its batch again. Sound steps pay nothing for it."""

import bisect
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from nybble.train.data import Batch
from nybble.train.step.exhaustion import is_out_of_memory
from nybble.train.step.program import Program, TrainState


def find_nan(program: Program, state: TrainState, batch: Batch, step: int) -> str:
    """A sentence about that step, whose batch and rounding noise are given to the weights of `state`."""
    state = state._replace(step=jnp.full((), step - 1, jnp.int32, device=state.step.sharding))
    layers = _layers(state.parameters)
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


def _first_forward(program: Program, state: TrainState, batch: Batch, layers: dict[str, list[Any]]) -> str | None:
    """A layer whose parameters are zero adds nothing to the residual stream, and passes on what is not finite."""
    names, flat = list(layers), flatten_dict(state.parameters)

    @functools.cache
    def zeros(shape: tuple[int, ...], sharding: Any) -> jax.Array:
        return jnp.zeros(shape, jnp.float32, device=sharding)

    def fails_up_to(index: int) -> bool:
        later = {path: flat[path] for name in names[index + 1 :] for path in layers[name]}
        parameters = unflatten_dict(flat | {path: zeros(x.shape, x.sharding) for path, x in later.items()})
        return not math.isfinite(program.eval_step(state._replace(parameters=parameters), batch)[0])

    last = len(names) - 1
    return names[bisect.bisect_left(range(last), True, key=fails_up_to)] if fails_up_to(last) else None


def _layers(parameters: dict[str, Any]) -> dict[str, list[Any]]:
    """The parameters' paths by layer, in the order of the forward pass. A norm belongs to what follows it."""
    blocks = (f"blocks/{index}/{part}" for index in sorted(parameters["blocks"]) for part in ("attention", "mlp"))
    layers: dict[str, list[Any]] = {name: [] for name in ("embedding", *blocks, "head")}
    for path in flatten_dict(parameters):
        name = f"blocks/{path[1]}/{path[2].partition('_')[0]}" if path[0] == "blocks" else path[0]
        layers.get(name, layers["head"]).append(path)
    return layers


_norm = jax.jit(optax.tree.norm)
