"""Teaches the Mosaic GPU interpreter the parts of `tcgen05` that it lacks: block scales, and pairs of thread blocks.

They follow the PTX manual, and report every access to the race detector. Only a GPU tests the real instructions.
"""

import dataclasses
import time
from unittest import mock

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from private_jax import interpreter_parts

callbacks, Interpreter, memory, primitives = interpreter_parts()


def extend_interpreter(monkeypatch):
    for task, run in ((callbacks.TcGen05Mma, _multiply), (callbacks.TcGen05Copy, _copy_to_tensor_memory)):
        monkeypatch.setattr(task, "__call__", run)
    # A copy waits for the MMAs before it, which may still be reading the scales that it replaces.
    monkeypatch.setattr(callbacks.TcGen05Copy, "forms_pipeline", lambda *_: True)
    scales, any_tile = primitives.async_copy_scales_to_tmem_p, primitives.async_copy_smem_to_tmem_p
    monkeypatch.setattr(any_tile, "abstract_eval", scales.abstract_eval)
    monkeypatch.setattr(primitives, "async_copy_scales_to_tmem_p", any_tile)
    monkeypatch.setattr(plgpu, "async_copy_scales_to_tmem", _copy_scales)
    monkeypatch.setattr(plgpu, "copy_gmem_to_smem", _load)
    monkeypatch.setattr(plgpu, "ClusterBarrier", _cluster_barrier)
    monkeypatch.setattr(callbacks, "tcgen05_mma", _issue)
    monkeypatch.setattr(callbacks, "_pad_to_requested", _pad_with_zero_bytes)
    monkeypatch.setattr(callbacks, "tcgen05_commit_arrive", _commit)
    monkeypatch.setattr(Interpreter, "_interpret_copy_gmem_to_smem_p", _interpret_load)
    monkeypatch.setattr(Interpreter, "_interpret_barrier_arrive_p", _interpret_arrival)


def _in_block(key, block):
    """Returns the same allocation in another block of the cluster, once that block has got as far as making it."""
    key, state = dataclasses.replace(key, block_id=block), callbacks._get_shared_memory()
    while key not in state.mem:
        state.check_failed()
        time.sleep(0.01)
    return key


def _blocks(thread, collective_axis):
    """The blocks on which an instruction acts. That of a pair is issued by its leader alone."""
    return [thread.block_id] if collective_axis is None else [] if thread.block_id else [0, 1]


class _Accesses:
    """The reads and writes of one asynchronous instruction, which follows those that it is pipelined with."""

    def __init__(self, task, pipeline_clock, unit):
        self.task, self.state = task, callbacks._get_shared_memory()
        self.clock = self.state.get_clock(task.thread)
        if pipeline_clock is not None:
            self.clock.update(pipeline_clock)
        self.clock.inc(unit)

    def read(self, key, access, block):
        key = _in_block(key, block)
        is_shared = key.memory_space_id == memory.get_memory_space_idx(plgpu.MemorySpace.SMEM)
        clock = self.clock.async_smem_clock if is_shared else self.clock.generic_clock
        callbacks.get_races().check_read(self.task.thread, clock, key, access, source_info=self.task.source_info)
        return self.state.get_buffer_content(key, access, None)[0]

    def write(self, key, access, block, values):
        key, thread = _in_block(key, block), self.task.thread
        self.state.store_buffer_content(key, access, values, thread, increment_clock=False)
        callbacks.get_races().check_write(
            thread, self.clock.generic_clock, key, access, source_info=self.task.source_info
        )


def _issue(issue=callbacks.tcgen05_mma, **given):
    """Scales may be one view of a union, whose key is then a row of keys."""
    for name in ("a_scale", "b_scale"):
        if np.ndim(keys := given[f"{name}_allocation_key_as_array"]) > 1:
            view, *rest = given[f"{name}_transforms"]
            given |= {f"{name}_allocation_key_as_array": keys[view.alias_group_idx], f"{name}_transforms": tuple(rest)}
    return issue(**given)


def _multiply(task, pipeline_clock, unit):
    """Each block has its own rows of A and of the result, a part of B's columns, and the scales of all of them."""
    accesses, blocks = _Accesses(task, pipeline_clock, unit), _blocks(task.thread, task.collective_axis)
    assert task.a_sparse_metadata_key is None

    def scaled(codes, key, transforms, block):
        if key is None:
            return codes.astype(np.float64)
        scales = accesses.read(key, accesses.state.access(key, transforms), block)[: len(codes)].astype(np.float64)
        return codes.astype(np.float64) * scales.repeat(codes.shape[1] // scales.shape[1], 1)

    for block in blocks:
        left = scaled(accesses.read(task.a_key, task.a_access, block), task.a_scale_key, task.a_scale_transforms, block)
        right = np.concatenate([accesses.read(task.b_key, task.b_access, each) for each in blocks], 1)
        with np.errstate(all="ignore"):
            total = left @ scaled(right.T, task.b_scale_key, task.b_scale_transforms, block).T
            before = accesses.state.get_buffer_content(_in_block(task.acc_key, block), task.acc_access, None)[0]
            total = (before + total if task.accumulate else total).astype(before.dtype)
        accesses.write(task.acc_key, task.acc_access, block, total)
    for block in blocks if task.barrier_key else []:
        _arrive_for_tensor_core(_in_block(task.barrier_key, block), task.thread, accesses.clock)
    return accesses.clock.copy()


def _copy_scales(tiles, destination, copy=plgpu.async_copy_scales_to_tmem, **options):
    """The interpreter cannot reshape a reference, and the copy below does not need it to."""
    if type(getattr(tiles, "transforms", [None])[-1]).__name__ == "ReshapeTransform":
        tiles = dataclasses.replace(tiles, transforms=tiles.transforms[:-1])
    copy(tiles, destination, **options)


def _copy_to_tensor_memory(task, pipeline_clock, unit):
    accesses = _Accesses(task, pipeline_clock, unit)
    for block in _blocks(task.thread, task.collective_axis):
        values, shape = accesses.read(task.smem_key, task.smem_access, block), task.tmem_access.shape
        if values.ndim > 2:  # Tiles of scales.
            row, index = np.indices(shape)
            tiles = values.reshape(shape[0] // 128, shape[1] // 4, 32, 16)
            values = tiles[row // 128, index // 4, row % 32, row % 128 // 32 * 4 + index % 4]
        accesses.write(task.tmem_key, task.tmem_access, block, values)
    return accesses.clock.copy()


def _arrive_for_tensor_core(key, thread, clock):
    barrier = callbacks._get_shared_memory().get_barrier(key)
    assert barrier.orders_tensor_core
    barrier.arrive(thread, clock)


@callbacks.fail_on_exception
def _commit(*, token, thread, barrier_key_as_array, collective_axis=None, **_):
    state, key = callbacks._get_shared_memory(), callbacks.HostAllocationKey.from_array(barrier_key_as_array)
    clock = state.incr_clock(thread)
    if (completed := state.get_tcgen05_async_clock(thread)) is not None:
        clock.update(completed)
    for block in _blocks(thread, collective_axis):
        _arrive_for_tensor_core(_in_block(key, block), thread, clock)
    return token


def _load(source, destination, barrier, copy=plgpu.copy_gmem_to_smem, **options):
    """Turns a load that a pair divides between them into one of this block's half."""
    if (axis := getattr(options.get("leader_tracked"), "axis", None)) is not None:
        size = destination.shape[axis]
        source = source.at[*[slice(None)] * axis, pl.ds(jax.lax.axis_index(options["collective_axes"]) * size, size)]
        options["leader_tracked"] = plgpu.CopyPartition.REPLICATED
    copy(source, destination, barrier, **options)


def _pad_with_zero_bytes(values, shape, dtype, fill, pad=callbacks._pad_to_requested):
    """TMA reads zero bytes beyond an array. E8M0 has no zero, and takes them for its least scale."""
    return pad(values, shape, dtype, np.zeros((), dtype))


def _interpret_load(self, equation, *rest, interpret=Interpreter._interpret_copy_gmem_to_smem_p):
    if equation.params["leader_tracked"] is None:
        return interpret(self, equation, *rest)
    with mock.patch.object(callbacks, "copy_gmem_to_smem", _load_for_leader):
        return interpret(self, equation, *rest)


@callbacks.fail_on_exception
def _load_for_leader(*, token, mesh_location, thread, source_info, barrier_allocation_key_as_array, **given):
    """The leader's barrier counts the two blocks' loads as one arrival."""
    state, key_of, places = callbacks._get_shared_memory(), callbacks.HostAllocationKey.from_array, []
    for side in ("src", "dst"):
        key, transforms = key_of(given[f"{side}_allocation_key_as_array"]), given[f"{side}_transforms"]
        transforms = [each for each in transforms if not isinstance(each, getattr(memory, "LAYOUT_TRANSFORMS", ()))]
        places += [key, state.access(key, jax.tree.map(int, transforms))]
    leader = _in_block(key_of(barrier_allocation_key_as_array), 0)
    load = callbacks.AsyncCopyGmemToSmemTask(
        mesh_location, thread, *places, leader, source_info, state.incr_clock(thread)
    )
    with load.barrier.cv:
        load.barrier.arrivals_count -= 0.5
    state.execute_async_task(load)
    return token


class _Leader(int):
    """A value of `leader_tracked` that the interpreter takes for False, and so does not refuse."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def _cluster_barrier(leader_tracked=False, kind=plgpu.ClusterBarrier, leader=_Leader(), **options):  # noqa: B008
    return kind(leader_tracked=leader if leader_tracked else False, **options)


def _interpret_arrival(self, equation, *rest, interpret=Interpreter._interpret_barrier_arrive_p):
    if not isinstance(getattr(equation.invars[0].aval.dtype, "leader_tracked", None), _Leader):
        return interpret(self, equation, *rest)
    with mock.patch.object(callbacks, "_barrier_arrive", _arrive_at_leader):
        return interpret(self, equation, *rest)


@callbacks.fail_on_exception
def _arrive_at_leader(token, _, thread, key, source_info):
    key = callbacks.HostAllocationKey.from_array(key)
    barrier, clock = callbacks._get_shared_memory().get_barrier_and_increment_clock(key, thread)
    barrier.barriers[0].arrive(thread, clock)
    return token
