"""How much quantising each layer changes a model's predictions, and which layers to protect with a budget of bits.

Let e be the error that quantising a layer adds to its output for one token, and g the gradient there of the
cross-entropy of tokens that are drawn from the model itself. Half the mean of (g . e)^2 is then, to second order, the
KL divergence that those errors cause if they are independent. One backward pass measures it for every layer.
"""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nybble.framework.recipes import Recipe
from nybble.layers import MoE
from nybble.layers.layer import Path, name_of
from nybble.layers.transformer.stack import Tokens, run_block
from nybble.train.data import Batch
from nybble.train.errors import UserError
from nybble.train.post_training import blocks
from nybble.train.post_training.stored import StoredModel


def divergences(stored: StoredModel, recipes: Mapping[Path, Recipe], batches: list[Batch]) -> dict[Path, float]:
    """Estimates the KL divergence, in nats for each token, that comes of giving each kernel's layer its recipe.

    The projections of a layer's experts are measured together, and each is given an equal share.
    """
    ends, depth = stored.without_blocks(), len(stored.model.blocks)
    streams = [[np.asarray(ends.embed(batch.inputs)) for batch in batches]]  # type: ignore[arg-type]
    for index in range(depth):
        streams.append(blocks.outputs(stored.block(index), streams[-1], batches))
    keys = jax.random.split(jax.random.key(stored.config.run.seed), len(batches))
    gradients = [
        np.asarray(_head_gradient(*nnx.split(ends), x, batch.targets >= 0, key))
        for x, batch, key in zip(streams.pop(), batches, keys, strict=True)
    ]
    del ends
    totals, targets = dict.fromkeys(recipes, 0.0), sum(np.sum(batch.targets >= 0) for batch in batches)
    for index in reversed(range(depth)):
        graph, state = nnx.split(stored.block(index))
        own = tuple((path[2:], recipe) for path, recipe in recipes.items() if path[:2] == ("blocks", index))
        for n, (x, batch) in enumerate(zip(streams.pop(), batches, strict=True)):
            gradients[n], sums = jax.device_get(_backward(graph, own, state, x, blocks.tokens_of(batch), gradients[n]))
            for (path, _), each in zip(own, sums, strict=True):
                totals["blocks", index, *path] += float(each / (2 * max(targets, 1)))
    if faulty := [path for path, total in totals.items() if not math.isfinite(total)]:
        raise UserError(f"the gradient at {name_of(faulty[-1][:-1])} is not finite, so the layers cannot be ranked")
    return totals


def worth_protecting[U](divergence: Mapping[U, float], cost: Mapping[U, float], budget: float) -> list[U]:
    """Takes the units in order of divergence for their cost, and passes over any that no longer fits."""
    chosen = []
    for unit in sorted(divergence, key=lambda unit: -divergence[unit] / cost[unit]):
        if cost[unit] <= budget:
            chosen.append(unit)
            budget -= cost[unit]
    return chosen


@functools.partial(jax.jit, static_argnums=0, compiler_options=blocks.UNTUNED)
def _head_gradient(graph: nnx.GraphDef, state: nnx.State, x: jax.Array, mask: jax.Array, key: jax.Array) -> jax.Array:
    """Returns the gradient of the last block's output. It holds the logits of one sequence at a time."""

    def loss(x: jax.Array, mask: jax.Array, key: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(nnx.merge(graph, state, copy=True).logits(x[None])[0].astype(jnp.float32))
        drawn = jax.random.categorical(key, jax.lax.stop_gradient(log_p))
        return -jnp.sum(jnp.take_along_axis(log_p, drawn[:, None], 1)[:, 0], where=mask)

    return jax.lax.map(lambda each: jax.grad(loss)(*each), (x, mask, jax.random.split(key, len(x))))


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=blocks.UNTUNED)
def _backward(
    graph: nnx.GraphDef,
    recipes: tuple[tuple[Path, Recipe], ...],
    state: nnx.State,
    x: jax.Array,
    tokens: Tokens,
    gradient: jax.Array,
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the gradient of a block's input, and the sum of (g . e)^2 for each of `recipes`.

    Each layer's output gets its error times a dial for each token. The dials are zero, so their gradients are g . e.
    """
    known = blocks.sites(nnx.merge(graph, state))
    owners = [path[:-1] if path[:-1] in known else path[:-2] for path, _ in recipes]

    def forward(x: jax.Array, dials: list[jax.Array]) -> jax.Array:
        block, twin = (nnx.merge(graph, state, copy=True) for _ in range(2))
        layers, twins = blocks.sites(block), blocks.sites(twin)
        twins = {site: nnx.clone(layer, variables=False) for site, layer in twins.items()}
        for (path, recipe), owner in zip(recipes, owners, strict=True):
            layer = twins[owner]
            (getattr(layer, str(path[-2])) if isinstance(layer, MoE) else layer).recipe = recipe
        for owner, dial in zip(dict.fromkeys(owners), dials, strict=True):
            blocks.intercept(layers[owner], after=functools.partial(_with_error, twins[owner], dial))
        return run_block(block, x, tokens, None)[0]

    distinct = list(dict.fromkeys(owners))
    gradient, of_dials = jax.vjp(forward, x, [jnp.zeros(x.shape[:2]) for _ in distinct])[1](gradient)
    return gradient, [jnp.sum(of_dials[distinct.index(owner)] ** 2) / owners.count(owner) for owner in owners]


def _with_error(quantized: nnx.Module, dial: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    error = quantized(jax.lax.stop_gradient(x)).astype(jnp.float32) - jax.lax.stop_gradient(y)  # type: ignore[operator]
    by_token = error.reshape(*dial.shape, -1) * dial[..., None]
    return (y + by_token.reshape(y.shape)).astype(y.dtype)
