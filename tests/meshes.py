"""Small models, and their raw gradients on a mesh. As a program, it compares a mesh with one device."""

import functools
import sys

import jax
import numpy as np
from helpers import assert_trees_close

from nybble.train.config import load_config
from nybble.train.data import Batch
from nybble.train.step.program import Program

VOCABULARY = 67  # A prime, so that a tensor axis has to pad it.
_COMMON = "model.width=32 model.ffn=32 model.heads=4 model.kv_heads=2 data.seq_len=32 data.batch_size=16"
_COMMON += " data.mask_documents=true precision.recipe=bf16 optimizer.warmup_steps=0 model.init_std=0.1 mesh.data=1"
DENSE = "model.tie_embeddings=true model.qk_norm=true model.sinks=true"
MIXED = "model.moe.experts=4 model.moe.dense_layers=1 model.moe.shared_experts=1 model.moe.z_loss=0.01"
"""A dense block, and then mixtures."""


def make_batch(rows, length):
    """Packed documents. The rows are padded unevenly, and the last quarter is nothing but padding."""
    random = np.random.default_rng(0)
    tokens = random.integers(0, VOCABULARY, (rows, length + 1), dtype=np.int32)
    starts = random.random((rows, length)) < 3 / length
    ids, place = 1 + np.cumsum(starts, 1, dtype=np.int32), np.arange(length, dtype=np.int32)
    positions = place - np.maximum.accumulate(np.where(starts, place, 0), 1)
    ends = np.where(np.arange(rows) < rows - rows // 4, random.integers(length // 2, 2 * length, rows), 0)
    is_token = place < ends[:, None]
    return Batch(
        tokens[:, :-1], np.where(is_token, tokens[:, 1:], -1), np.where(is_token, ids, -1), positions * is_token
    )


@functools.cache
def program(*overrides):
    """Each of `overrides` may hold several, between spaces."""
    return Program(load_config("quickstart", " ".join([_COMMON, *overrides]).split()), VOCABULARY)


@functools.cache
def _initial_state(model):
    return jax.device_get(program(model).initial_state())


def on_mesh(model, mesh=""):
    """The program, with the state and the batch that every mesh starts this model from."""
    built, data = program(model, mesh), load_config("quickstart", f"{_COMMON} {model}".split()).data
    state = jax.device_put(_initial_state(model), jax.tree.map(lambda leaf: leaf.sharding, built.abstract_state))
    return built, state, make_batch(data.batch_size, data.seq_len)


@functools.cache
def gradients(model, mesh=""):
    built, state, batch = on_mesh(model, mesh)
    return jax.device_get(built.gradients(state, batch))


def mesh(**sizes):
    """Overrides. A pipeline gets microbatches to fill it."""
    microbatches = sizes.pop("microbatches", 2 if "pipeline" in sizes else 1)
    return " ".join([f"data.microbatches={microbatches}", *(f"mesh.{name}={size}" for name, size in sizes.items())])


def assert_equals_one_device(model, mesh, tolerance=1e-5):
    assert_trees_close(gradients(model, mesh), gradients(model), tolerance)


if __name__ == "__main__":
    assert_equals_one_device(*sys.argv[1:])
    print("devices:", program(*sys.argv[1:]).mesh.size)
