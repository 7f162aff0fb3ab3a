"""A stock Flax model with its own loss, optimizer and data, in MXFP8 under FSDP, stopped and resumed on another mesh.

It learns to tell whether a sequence of digits begins higher than it ends. Four simulated CPU devices stand in for GPUs.
"""

import os
import tempfile

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import grain
import jax
import numpy as np
import optax
from flax import nnx

import nybble

LENGTH, WIDTH = 4, 32


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(10, WIDTH, rngs=rngs)
        self.hidden = nnx.Linear(LENGTH * WIDTH, 64, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(64, 2, rngs=rngs)

    def __call__(self, digits: jax.Array) -> jax.Array:
        x = self.embed(digits).reshape(len(digits), -1)
        return self.head(self.dropout(nnx.gelu(self.hidden(x))))


def loss(model: Classifier, batch: dict[str, jax.Array], key: jax.Array) -> tuple[jax.Array, int]:
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["digits"]), batch["label"])
    return losses.sum(), len(losses)


def example(index: int) -> dict[str, np.ndarray]:
    digits = np.random.default_rng(index).integers(10, size=LENGTH)
    return {"digits": digits, "label": np.int32(digits[0] > digits[-1])}


losses = []
with tempfile.TemporaryDirectory() as folder:
    config = {
        "run": {"dir": folder},
        "data": {"batch_size": 64, "microbatches": 2},
        "precision": {"recipe": "mxfp8", "overrides": {"head": "bf16"}},
        "log": {"every": 20},
    }
    for settings in (["run.steps=40", "mesh.fsdp=4"], ["run.steps=100", "mesh.data=2", "mesh.fsdp=2"]):
        trainer = nybble.Trainer(
            config,
            settings,
            model=Classifier,
            loss=loss,
            optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3)),
            data=grain.MapDataset.range(4096).shuffle(seed=0).map(example),
            valid_data=grain.MapDataset.range(4096, 4196).map(example),
            callbacks=[lambda step, metrics: losses.append(metrics["loss"])],
        )
        model = trainer.fit()

print("7 1 1 2 and 2 9 9 7:", model(np.array([[7, 1, 1, 2], [2, 9, 9, 7]])).argmax(-1))
