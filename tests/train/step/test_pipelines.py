"""What a pipeline costs. `test_meshes.py` has its gradients."""

import collections

import jax
import pytest
from meshes import DENSE, mesh, on_mesh, program

from nybble.layers import MLP

pytestmark = pytest.mark.slow


def test_under_1f1b_memory_is_flat_in_the_microbatches():
    def temporary_bytes(schedule, microbatches):
        layout = mesh(pipeline=2, schedule=schedule, microbatches=microbatches)
        built = program(layout, f"data.batch_size={8 * microbatches}")
        return built.compile().memory_analysis().temp_size_in_bytes

    few, many = temporary_bytes("1f1b", 4), temporary_bytes("1f1b", 32)
    assert many < 1.1 * few and temporary_bytes("gpipe", 32) > 4 * few


def test_idle_ticks_run_no_layer(monkeypatch):
    runs, run_mlp = collections.Counter(), MLP.__call__

    @jax.custom_vjp
    def counted(x):
        return forward(x)[0]

    def forward(x):
        jax.debug.callback(lambda _: runs.update(["forward"]), x[0, 0, 0])
        return x, None

    def backward(_, dy):
        jax.debug.callback(lambda _: runs.update(["backward"]), dy[0, 0, 0])
        return (dy,)

    counted.defvjp(forward, backward)
    monkeypatch.setattr(MLP, "__call__", lambda *arguments: counted(run_mlp(*arguments)))
    built, state, batch = on_mesh(f"{DENSE} model.layers=5", mesh(pipeline=4, microbatches=2))
    jax.block_until_ready(built.gradients(state, batch))
    jax.effects_barrier()
    assert runs == {"forward": 5 * 2, "backward": 5 * 2}
