"""Private JAX names are confined to the two private_jax.py, and must still mean what those take them to."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import tcgen05
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core
from private_jax import interpreter_found_races

import nybble
from nybble.pallas_kernels.mosaic.private_jax import HloModule, cudnn_attention, pass_for


def test_the_rest_of_the_package_uses_none():
    sources = Path(nybble.__file__).parent.rglob("*.py")
    users = [path.name for path in sources if re.search(r"\._src|experimental\.mosaic", path.read_text())]
    assert users == ["private_jax.py"]


def test_registers_are_still_built_and_laid_out_as_as_fp8_operand_expects():
    assert set(inspect.signature(mgpu.FragmentedArray).parameters) == {"_registers", "_layout", "_is_signed"}
    assert callable(mgpu.utils.vector_concat)
    assert mgpu.WGMMA_LAYOUT.tiling.tiles == ((64, 8), (16, 8), (8, 8), (2,))
    assert mgpu.WGMMA_LAYOUT_8BIT.tiling.tiles == ((64, 16), (16, 16), (8, 16), (4,))


def test_an_accumulator_still_has_the_registers_of_an_mma_operand():
    layouts = mgpu.WGMMA_LAYOUT, plgpu.Layout.MMA_LHS(jnp.bfloat16).to_mgpu()
    assert [layout.tiling.tiles[1:] for layout in layouts] == [((16, 8), (8, 8), (2,))] * 2
    assert len({(layout.warp_dims[0], layout.lane_dims, layout.vector_dim) for layout in layouts}) == 1
    assert callable(mgpu.utils.llvm.store)


def test_the_names_that_a_gather_is_built_from_are_still_there():
    assert {"cp_size", "modifier"} <= set(inspect.signature(mgpu.utils.nvvm.cp_async_shared_global).parameters)
    assert all(map(callable, (mgpu.utils.getelementptr, mgpu.utils.memref_ptr, mgpu.utils.llvm.addrspacecast)))
    assert callable(mgpu.LaunchContext.await_cp_async_copy) and callable(mgpu.FragmentedArray.foreach)


def test_the_names_that_the_tile_queue_is_built_from_are_still_there():
    assert {"result_types", "has_side_effects"} <= set(inspect.signature(mgpu.utils.inline_ptx).parameters)
    assert callable(mgpu.utils.BarrierRef.get_ptr) and callable(mgpu.utils.llvm.ptrtoint)


def test_a_modules_schedule_can_still_be_read_and_replaced():
    methods = {"from_serialized_hlo_module_proto", "schedule", "set_schedule", "make_nonfusion_computations"}
    assert methods <= set(dir(HloModule))


def test_a_cast_still_asks_for_the_assemblers_version_by_the_name_that_is_cached():
    assert "mgpu_lib._mosaic_gpu_ext._get_ptxas_isa_version()" in inspect.getsource(mgpu.FragmentedArray.astype)


def test_cudnn_still_takes_documents_by_their_offsets():
    def gradients(x, lengths, offsets):
        options = {"scale": 1.0, "causal": True, "window": 9, "documents": (lengths, offsets, offsets)}
        out, statistics = cudnn_attention((x, x, x), **options)
        return cudnn_attention((x, x, x, statistics, out, out), **options)

    given = np.zeros((2, 64, 1, 8), np.float16), np.zeros((2, 3), np.int32), np.zeros((2, 4), np.int32)
    text = jax.jit(gradients).trace(*given).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmaxBackward" in text and text.count(r"max_seg_per_batch\22: 3") == 2


def test_the_coordinator_and_gloo_are_still_reached_the_same_way():
    assert distributed.global_state.client is None
    calls = {"wait_at_barrier", "key_value_set", "key_value_dir_get", "blocking_key_value_get"}
    assert calls <= set(dir(_jax.DistributedRuntimeClient))
    assert "hostname" in _jax.make_gloo_tcp_collectives.__doc__
    assert "collectives" in inspect.signature(xla_bridge.make_cpu_client).parameters


def test_a_trace_is_still_known_by_its_weak_reference():
    trace, outside = jax.core.Trace(), core.get_opaque_trace_state()
    with core.take_current_trace() as current:
        pass_for(trace, current)
    with core.set_current_trace(trace):
        assert core.get_opaque_trace_state() == outside


def test_the_interpreter_still_reports_on_races():
    def copy(x, out):
        out[...] = x[...]

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        plgpu.kernel(copy, out_type=jax.ShapeDtypeStruct((128,), jnp.float32))(jnp.ones(128)).block_until_ready()
    assert interpreter_found_races() is False


def test_tensor_memory_is_still_read_as_load_accumulator_expects():
    assert list(inspect.signature(tcgen05._tmem_load).parameters)[:4] == ["tmem_addr", "shape", "num", "pack"]
    assert "address" in inspect.signature(tcgen05.TMEMRef).parameters
    # A thread's registers go by runs of 8 columns, and then by its two rows, as those of a load of 16x256b do.
    assert [size for size in mgpu.WGMMA_LAYOUT.registers_shape((64, 24)) if size > 1] == [3, 2]
