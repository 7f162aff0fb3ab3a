"""The learning rate's schedule and the update rule."""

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


def build_optimizer(config: Config) -> optax.GradientTransformation:
    """AdamW. Its state has one structure whatever the settings, so a resumed run may change them."""
    settings = config.optimizer
    return optax.adamw(
        build_schedule(config),
        b1=settings.beta1,
        b2=settings.beta2,
        eps=settings.epsilon,
        weight_decay=settings.weight_decay,
        mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights),
    )


def clipped[T](gradients: T, norm: jax.Array, limit: float | None) -> T:
    """By one scalar factor, which XLA fuses into AdamW's pass; Optax's clipping selects and divides per element."""
    return gradients if limit is None else optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)
