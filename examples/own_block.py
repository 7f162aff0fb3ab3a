"""Blocks with a GELU MLP and alternating windows, under tensor, context and pipeline parallelism together.

The raw gradients on that mesh of eight simulated CPU devices are compared with one device's, and the planner then costs
a large model of the same blocks.
"""

import functools
import os
from collections.abc import Iterable

os.environ["JAX_NUM_CPU_DEVICES"] = "8"

import jax
import numpy as np
from flax import nnx

import nybble
from nybble import layers


class GeluMLP(layers.Layer):
    # Each device of the tensor axis computes a share of the hidden features.
    tensor_parallel = {"up": "column", "down": "row"}

    def __init__(self, width: int, ffn: int, rngs: nnx.Rngs) -> None:
        self.ffn = ffn
        self.up = layers.Linear(width, ffn, use_bias=True, rngs=rngs)
        self.down = layers.Linear(ffn, width, use_bias=True, rngs=rngs)

    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        up_key, down_key = (None, None) if key is None else jax.random.split(key)
        return self.down(jax.nn.gelu(self.up(x, up_key)), down_key)

    def operations(self) -> Iterable[layers.Work]:
        """The linear layers describe themselves. The backward pass also keeps GELU's input."""
        return [layers.Work(saved=self.ffn)]


def build(rngs: nnx.Rngs, *, width: int, depth: int, window: int, dtype: str) -> layers.Transformer:
    heads = max(width // 128, 4)
    model = layers.Transformer(
        vocab_size=256, width=width, layers=depth, heads=heads, ffn=4 * width, dtype=dtype, scan=True, rngs=rngs
    )
    for index, block in enumerate(model.blocks):
        block.attention = layers.Attention(width, heads, window=window if index % 2 == 0 else None, rngs=rngs)
        block.mlp = GeluMLP(width, 4 * width, rngs)
    return model


small = functools.partial(build, width=32, depth=4, window=8, dtype="float32")
common = ["precision.recipe=bf16", "data.seq_len=32", "data.batch_size=4", "data.valid=null", "mesh.data=1"]
# Ring attention has no window, so the context axis trades sequences for heads.
mesh = ["mesh={tensor: 2, context: 2, pipeline: 2, context_method: ulysses}", "data.microbatches=2"]
_, expected = nybble.Trainer("quickstart", common, model=small).gradients()
_, actual = nybble.Trainer("quickstart", common + mesh, model=small).gradients()
errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), actual, expected)
worst = max(jax.tree.leaves(errors))
print(f"The gradients on the mesh differ from one device's by at most {worst:.1e}.")
assert worst < 1e-5

large = functools.partial(build, width=4096, depth=32, window=1024, dtype="bfloat16")
job = {"data": {"train": "builtin:random", "seq_len": 8192, "batch_size": 64}, "mesh": {"context_method": "ulysses"}}
print(*nybble.Trainer(job, model=large).plan(gpus=16))
