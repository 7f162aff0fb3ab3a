"""The learning rate's schedule and the update rule."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from nybble.train.config import Config
from nybble.train.optimizers import offload
from nybble.train.optimizers.muon import Orthogonalizer
from nybble.train.step.gradients import Parameters


def build_schedule(config: Config) -> optax.Schedule:
    """The learning rate as a function of the number of updates made so far."""
    settings = config.optimizer
    peak, warmup = settings.lr, settings.warmup_steps
    end = settings.decay_steps or config.run.steps
    # A short trial of a long run may end inside the warm-up, and then never reaches the decay.
    remaining = max(end - warmup, 1)
    match settings.schedule:
        case "cosine":
            decay = optax.cosine_decay_schedule(peak, remaining, alpha=settings.final_lr_fraction)
        case "stable_decay":
            cooldown = min(max(round(settings.cooldown_fraction * end), 1), remaining)
            floor = peak * settings.final_lr_fraction
            decay = optax.linear_schedule(peak, floor, cooldown, transition_begin=remaining - cooldown)
        case "constant":
            decay = optax.constant_schedule(peak)
    return optax.join_schedules([optax.linear_schedule(0.0, peak, max(warmup, 1)), decay], [warmup])


def updates_made(state: optax.OptState) -> jax.Array:
    """The optimizer's own count, which leaves skipped steps out."""
    return optax.tree.get_all_with_path(state, "count")[0][-1]


def build_adamw(config: Config) -> optax.GradientTransformation:
    """Its state has one structure whatever the settings, so a resumed run may change them."""
    settings = config.optimizer
    return optax.adamw(
        build_schedule(config),
        b1=settings.beta1,
        b2=settings.beta2,
        eps=settings.epsilon,
        weight_decay=settings.weight_decay,
        mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights),
    )


class Gradients(NamedTuple):
    values: Parameters
    survivors: Parameters
    """For each parameter, None or a mask outside which it and its moments are to be zero after the update."""
    norm: jax.Array
    is_finite: jax.Array
    """Otherwise the update changes nothing."""


class AdamW:
    """In any optimizer's state, each dict holds moments, under the paths of their parameters."""

    def __init__(self, config: Config) -> None:
        self._adamw, self._schedule = build_adamw(config), build_schedule(config)
        self._offloads = config.mesh.offload_optimizer

    def init(self, parameters: Parameters) -> optax.OptState:
        return self._adamw.init(parameters)

    def rate(self, state: optax.OptState) -> jax.Array:
        """Of the next update."""
        return jnp.asarray(self._schedule(updates_made(state)))

    def update(self, gradients: Gradients, parameters: Parameters, state: Any) -> tuple[Parameters, optax.OptState]:
        def apply(values: Any, survivors: Any, parameters: Any, state: Any) -> Any:
            updates, (moments, *rest) = self._adamw.update(values, state, parameters)
            moments = moments._replace(mu=_cleared(moments.mu, survivors), nu=_cleared(moments.nu, survivors))
            after = _cleared(optax.apply_updates(parameters, updates), survivors), (moments, *rest)
            return optax.tree.where(gradients.is_finite, after, (parameters, state))

        return self._run(apply, gradients, parameters, state)

    def _run(self, function: Callable[..., Any], gradients: Gradients, parameters: Parameters, state: Any) -> Any:
        run = functools.partial(offload.in_turns, function, gradients.norm) if self._offloads else function
        return run(gradients.values, gradients.survivors, parameters, state)


class Muon(AdamW):
    """Its state is AdamW's for the other parameters, and the hidden matrices' momentum."""

    def __init__(self, config: Config, orthogonalizer: Orthogonalizer) -> None:
        super().__init__(config)
        self._orthogonalizer, self._weight_decay = orthogonalizer, config.optimizer.weight_decay
        self._momentum = optax.trace(config.optimizer.momentum, nesterov=True)

    def init(self, parameters: Parameters) -> optax.OptState:
        return super().init(self._part(parameters, False)), self._momentum.init(self._part(parameters, True))

    def update(self, gradients: Gradients, parameters: Parameters, state: Any) -> tuple[Parameters, optax.OptState]:
        def share(hidden: bool) -> tuple[Gradients, Parameters]:
            values, survivors, own = (self._part(tree, hidden) for tree in (*gradients[:2], parameters))
            return gradients._replace(values=values, survivors=survivors), own

        others, of_adamw = super().update(*share(False), state[0])
        hidden, momentum = self._update_hidden(*share(True), state[1], self.rate(state))
        return unflatten_dict(flatten_dict(others) | flatten_dict(hidden)), (of_adamw, momentum)

    def _update_hidden(self, gradients: Gradients, parameters: Parameters, state: Any, rate: jax.Array) -> Any:
        def accumulate(values: Any, survivors: Any, _: Any, state: Any) -> Any:
            directions, after = self._momentum.update(values, state)
            after = optax.TraceState(_cleared(after.trace, survivors))  # type: ignore[attr-defined]
            return _cleared(directions, survivors), optax.tree.where(gradients.is_finite, after, state)

        directions, state = self._run(accumulate, gradients, parameters, state)
        updates = unflatten_dict(self._orthogonalizer(flatten_dict(directions)))
        after = jax.tree.map(lambda w, update: w - rate * (update + self._weight_decay * w), parameters, updates)
        return optax.tree.where(gradients.is_finite, _cleared(after, gradients.survivors), parameters), state

    def _part(self, tree: Parameters, hidden: bool) -> Parameters:
        paths = self._orthogonalizer.paths
        return unflatten_dict({path: x for path, x in flatten_dict(tree).items() if (path in paths) == hidden})


def _cleared(tree: Any, survivors: Any) -> Any:
    return jax.tree.map(lambda x, mask: x if mask is None else jnp.where(mask, x, 0), tree, survivors)


def clipped[T](gradients: T, norm: jax.Array, limit: float | None) -> T:
    """By one scalar factor, which XLA fuses into AdamW's pass; Optax's clipping selects and divides per element."""
    return gradients if limit is None else optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)
