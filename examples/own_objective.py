"""Label smoothing with a z-loss, through a pipeline of two stages with tensor parallelism in each.

The loss is written as for one device. Four simulated CPU devices stand in for GPUs.
"""

import os
import tempfile

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import jax.numpy as jnp

import nybble
from nybble.train.data import Batch

SMOOTHING, Z_LOSS = 0.1, 1e-4


def smoothed_loss(model: nybble.layers.Transformer, batch: Batch, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = model(batch.inputs, batch.segment_ids, batch.positions, key).astype(jnp.float32)
    normalizer = jax.nn.logsumexp(logits, -1)
    labels = (1 - SMOOTHING) * jax.nn.one_hot(batch.targets, logits.shape[-1]) + SMOOTHING / logits.shape[-1]
    per_token = normalizer - jnp.sum(labels * logits, -1) + Z_LOSS * normalizer**2
    is_target = batch.targets >= 0
    return jnp.sum(jnp.where(is_target, per_token, 0)), jnp.sum(is_target)


losses = []
with tempfile.TemporaryDirectory() as folder:
    settings = [f"run.dir={folder}", "run.steps=30", "optimizer.warmup_steps=0", "optimizer.lr=1e-2", "log.every=1"]
    settings += ["model={width: 32, ffn: 64}", "precision.recipe=bf16", "data.valid=null", "log.sample_tokens=0"]
    settings += ["mesh={pipeline: 2, tensor: 2}", "data.microbatches=4"]
    callback = lambda step, metrics: losses.append(metrics["loss"])  # noqa: E731
    nybble.Trainer("quickstart", settings, loss=smoothed_loss, callbacks=[callback]).fit()
assert losses[-1] < losses[0] - 1
