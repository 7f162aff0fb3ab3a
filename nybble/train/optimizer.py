"""The learning rate's schedule and the update rule."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from nybble.train.config import Config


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


def build_optimizer(config: Config) -> optax.GradientTransformationExtraArgs:
    """Clipped AdamW. Its state has one structure whatever the settings, so a resumed run may change them.

    To update only some of the parameters, pass the `norm` of all the gradients.
    """
    settings = config.optimizer
    return optax.chain(
        optax.identity() if settings.clip_norm is None else _clip_by_global_norm(settings.clip_norm),
        optax.adamw(
            build_schedule(config),
            b1=settings.beta1,
            b2=settings.beta2,
            eps=settings.epsilon,
            weight_decay=settings.weight_decay,
            mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights),
        ),
    )


def _clip_by_global_norm(limit: float) -> optax.GradientTransformationExtraArgs:
    """Clipping as one scalar factor, which XLA fuses into AdamW's pass; Optax's selects and divides per element."""

    def clip(gradients: optax.Updates, state: optax.OptState, params: Any = None, **given: Any) -> Any:
        factor = limit / jnp.maximum(given["norm"] if given else optax.tree.norm(gradients), limit)
        return jax.tree.map(lambda gradient: gradient * factor.astype(gradient.dtype), gradients), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, clip)
