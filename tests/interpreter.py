"""The `hopper` and `blackwell` fixtures, and what they stand in for where there is no GPU."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
import tensor_cores
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from private_jax import (
    detect_races_on_strided_slices,
    ignore_races_on_registers,
    interpreter_found_races,
    pass_numpy_to_callbacks,
)

from nybble.framework import activations
from nybble.pallas_kernels import devices, mosaic, sharing
from nybble.pallas_kernels.attention.hopper import backward_qkv, forward
from nybble.pallas_kernels.attention.hopper.dq_sums import DqSums
from nybble.pallas_kernels.gemm import hopper as gemm
from nybble.pallas_kernels.gemm import promotion
from nybble.pallas_kernels.groups import take_rows
from nybble.pallas_kernels.mosaic import private_jax, tile_queue
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import PingPongBarrier, launch


def _copy_or_add(source, destination, reduction_op=None, copy=plgpu.copy_smem_to_gmem):
    """The interpreter has no TMA reduction, so here it is a read and a write. Only a GPU tests the real one."""
    if reduction_op is None:
        copy(source, destination)
    else:
        destination[...] += source[...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Tickets:
    """The interpreter has no atomics, so clusters get the tickets in turn. Only a GPU tests the real counter."""

    words: object

    @classmethod
    def allocate(cls, slots):
        return cls(plgpu.SMEM((slots + 1,), jnp.int32))  # The last word is the cluster's next ticket.

    def prepare(self, slot):
        pass

    def open_counter(self, counter):
        self.words[self.words.shape[0] - 1] = jax.lax.axis_index("cluster")

    def close_counter(self, counter):
        counter[2] = jnp.int32(0)  # It would be a race if two blocks did this.

    def draw(self, counter, slot, full):
        self.words[slot] = self.words[self.words.shape[0] - 1]
        self.words[self.words.shape[0] - 1] += jax.lax.axis_size("cluster")

    def read(self, slot):
        return self.words[slot]


def _as_fp8_operand(x, dtype):
    """The interpreter runs no inline code, so this is what that is said to do. Only a GPU tests the real one."""
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -largest, largest).astype(dtype).reshape(len(x), -1, 2, 4, 2).swapaxes(2, 3).reshape(x.shape)


def _start_gather(matrix, rows, first_column, tile):
    """Likewise."""
    tile[...] = take_rows(matrix[:, pl.ds(first_column, tile.shape[1])], rows)


def _scatter(words, places, values):
    """Likewise. Where the places are two runs that are 16 bytes apart within each, two stores are much faster."""
    stride, runs = 16 // words.dtype.itemsize, places.reshape(2, -1)
    is_regular = jnp.all(jnp.diff(runs) == stride)

    @pl.when(is_regular)
    def _():
        for run, part in zip(runs, values.reshape(2, -1), strict=True):
            words[pl.ds(run[0], len(run), stride)] = part

    @pl.loop(0, jnp.where(is_regular, 0, len(places)))
    def _(index):
        words[jax.lax.dynamic_index_in_dim(places, index, keepdims=False)] = jnp.take(values, index)


def _load_accumulator(memory, first, count):
    """Likewise."""
    return plgpu.async_load_tmem(memory.at[pl.ds(64 * jax.lax.axis_index("warpgroup"), 64), pl.ds(first, count)])


def _store(x, destination):
    """The interpreter knows only the plain assignment."""
    destination[...] = x


def _runs_share_scales(scales, per_run):
    """Likewise."""
    return jnp.all(scales[...].reshape(len(per_run), -1) == jnp.stack(per_run)[:, None])


def _clear_all(dq):
    """The interpreter has no atomics, so its one block clears every tile first. Only a GPU tests the real protocol."""
    dq.sums[...] = jnp.zeros(dq.sums.shape, jnp.float32)


def _release_after_loads(ring, slot):
    """The race detector does not know that a load has ended once its value is used."""
    plgpu.commit_smem()
    ring.release(slot)


def pytest_itemcollected(item):
    """`-k on_a_gpu` selects every test that executes kernels where there is a GPU.

    Some ask for the `hopper` fixture only once they have seen their parameters.
    """
    given = item.callspec.params if hasattr(item, "callspec") else {}
    asks_later = "request" in item.fixturenames and (given.get("backend") == "hopper" or given.get("in_kernel"))
    if item.get_closest_marker("gpu") or "hopper" in item.fixturenames or asks_later:
        item.extra_keyword_matches.add("on_a_gpu")


@pytest.fixture
def hopper(monkeypatch):
    """Runs Hopper kernels on the GPU if there is one, and otherwise in the interpreter, which looks for races."""
    sharing.forget()  # A test may replace a part of a kernel.
    if devices.current().is_hopper:
        yield
        return
    monkeypatch.setattr(private_jax, "as_fp8_operand", _as_fp8_operand)
    monkeypatch.setattr(private_jax, "overwrite_with_last_wgmma", lambda: None)  # Adding to zero is the same.
    monkeypatch.setattr(promotion, "runs_share_scales", _runs_share_scales)
    monkeypatch.setattr(Ring, "release_after_loads", _release_after_loads)
    monkeypatch.setattr(forward, "in_same_memory", lambda *types: types)
    monkeypatch.setattr(forward, "NamedPingPongBarrier", PingPongBarrier)  # Inline code again.
    monkeypatch.setattr(DqSums, "sweep", _clear_all)
    monkeypatch.setattr(DqSums, "await_tile", lambda *_: None)
    # One block does all of attention's backward pass, since that read and write would race with another's.
    monkeypatch.setattr(backward_qkv, "launch", lambda *given, **options: launch(*given, **options | {"clusters": 1}))
    yield from _interpret(monkeypatch, devices.Device("interpreted H100", (9, 0), cores=4))


@pytest.fixture
def traced_for_hopper(monkeypatch):
    """For tests that trace the Hopper kernels and run none."""
    monkeypatch.setattr(devices, "current", lambda: devices.Device("traced H100", (9, 0), cores=4))


@pytest.fixture
def blackwell(monkeypatch):
    """The same for Blackwell's."""
    sharing.forget()
    if devices.current().is_blackwell:
        yield
        return
    tensor_cores.extend_interpreter(monkeypatch)
    monkeypatch.setattr(plgpu, "mma", lambda total, a, b: total + jnp.dot(a, b, preferred_element_type=jnp.float32))
    monkeypatch.setattr(private_jax, "as_mma_operand", lambda x: x)
    monkeypatch.setattr(private_jax, "regroup_consumer_warps", lambda: None)
    monkeypatch.setattr(private_jax, "load_accumulator", _load_accumulator)
    detect_races_on_strided_slices(monkeypatch)
    monkeypatch.setattr(private_jax, "scatter", _scatter)
    monkeypatch.setattr(private_jax, "store_unoptimized", _store)
    yield from _interpret(monkeypatch, devices.Device("interpreted B200", (10, 0), cores=2, is_imaginary=True))


def _interpret(monkeypatch, device):
    monkeypatch.setattr(devices, "current", lambda: device)
    monkeypatch.setattr(plgpu, "copy_smem_to_gmem", _copy_or_add)
    monkeypatch.setattr(tile_queue, "Tickets", _Tickets)
    monkeypatch.setattr(private_jax, "start_gather", _start_gather)
    monkeypatch.setattr(private_jax, "finish_gathers", lambda: None)
    monkeypatch.setattr(private_jax, "fence_cluster", lambda: None)
    monkeypatch.setattr(private_jax, "widen_pairs", lambda x, _: x.astype(jnp.float32))
    monkeypatch.setattr(private_jax, "to_register_order", activations.to_register_order)
    monkeypatch.setattr(private_jax, "from_register_order", activations.from_register_order)
    # It does not lay buffers out, so two views of one would not agree. Nor does it round rows down as TMA does.
    monkeypatch.setattr(mosaic.AnyRow, "allocate", lambda *type: mosaic.AnyRow([mosaic.swizzled(*type)], type[0]))
    # The race detector takes any two views of one buffer to overlap, whatever their slots.
    monkeypatch.setattr(gemm, "in_two_widths", lambda *type, both=gemm.in_two_widths: list(both(*type).refs))
    ignore_races_on_registers(monkeypatch)
    pass_numpy_to_callbacks(monkeypatch)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield
        jax.effects_barrier()
        assert not interpreter_found_races()
