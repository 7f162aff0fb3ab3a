import types

import jax
import numpy as np
import pytest

from nybble.parallel import mesh
from nybble.parallel.mesh import Axes


def test_experts_fold_over_the_innermost_axes():
    axes = Axes.of(pipeline=2, data=3, fsdp=8, tensor=2, expert=4, expert_tensor=2)
    assert axes.expert_tensor == axes.tensor
    assert axes.expert.parts == (("fsdp_expert", 4),) and axes.fsdp.parts == (("fsdp", 2), ("fsdp_expert", 4))
    assert axes.all.size == 2 * 3 * 8 * 2


def test_the_talkative_axes_stay_inside_a_node(monkeypatch):
    monkeypatch.setattr(mesh, "Mesh", lambda devices, names, _: (devices, names))
    # Processes are not numbered node by node, nor listed in order.
    gpus = [types.SimpleNamespace(id=id, process_index=id, slice_index=id % 4) for id in reversed(range(32))]
    devices, names = Axes.of(pipeline=2, data=2, fsdp=2, context=2, tensor=2, expert=8).mesh(gpus)
    assert names[:2] == ("pipeline", "data")
    nodes = np.vectorize(lambda gpu: gpu.slice_index)(devices).reshape(4, 8)
    np.testing.assert_array_equal(nodes, np.repeat(range(4), 8).reshape(4, 8))


def on_ring(function, axes, x, spec):
    grid = axes.mesh(jax.devices())
    on_each = jax.shard_map(function, mesh=grid, in_specs=spec, out_specs=jax.P(axes.all.names), check_vma=False)
    return np.asarray(jax.jit(on_each)(jax.device_put(x, jax.NamedSharding(grid, spec))))


def test_each_device_of_a_ring_has_an_equal_share_of_a_causal_mask():
    axes = Axes.of(context=4)
    positions = on_ring(axes.context_part, axes, np.arange(64)[None], jax.P())
    assert sorted(positions.ravel()) == list(range(64)) and len(set(positions.sum(1))) == 1


@pytest.mark.parametrize("by", [1, -1])
def test_shifting_by_gathering_is_shifting(by):
    axes, x = Axes.of(context=4), np.arange(12).reshape(4, 3)
    for shift in (axes.context.ppermute, axes.context.ppermute_by_gathering):
        shifted = on_ring(lambda x, shift=shift: shift(x, by), axes, x, jax.P("context"))
        np.testing.assert_array_equal(shifted, np.roll(x, by, 0))
