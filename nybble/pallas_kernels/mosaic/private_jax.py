"""Every private JAX name that the package uses. A test fails when one moves."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dispatch, distributed, xla_bridge
from jax._src.cudnn import fused_attention_stablehlo
from jax._src.lib import _jax
from jax._src.mesh import thread_resources
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu import lowering, primitives
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import tcgen05
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core
from jax.extend.backend import register_backend_factory
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike
from jaxlib._hlo import HloModule as HloModule

from nybble.framework.types import Index

# From JAX 0.12 on, inline code must say that it does not write a kernel's input.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


@contextlib.contextmanager
def remembering_ptxas_version() -> Iterator[None]:
    """Within this, Mosaic asks `ptxas` for its version once.

    It otherwise starts that program at every 8-bit cast, which is a fifth of the time to lower a training step.
    """
    extension = getattr(mgpu.fragmented_array.mgpu_lib, "_mosaic_gpu_ext", None)
    if extension is None:  # It comes with the CUDA plugin.
        yield
        return
    with mock.patch.object(extension, "_get_ptxas_isa_version", functools.cache(extension._get_ptxas_isa_version)):
        yield


def store_unoptimized(x: jax.Array, destination: Any) -> None:
    """Stores from a layout in which a warp may fill only part of a cache line, or meet bank conflicts.

    From JAX 0.12 on, a plain assignment refuses that.
    """
    if hasattr(primitives, "store"):
        primitives.store(destination, x, optimized=False)
    else:
        destination[...] = x


def as_fp8_operand(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A float32 accumulator, rounded with saturation, in the registers that an 8-bit `wgmma` reads.

    Of each 16 columns a thread holds two pairs, 8 apart, where the instruction wants four in a row. Nothing is moved
    between threads, so the columns come out as 0 1 8 9 2 3 10 11 and so on. That does no harm to a matmul whose other
    operand has been through here too.
    """

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA,),
        return_type=plgpu.ShapeDtypeStruct(x.shape, np.dtype(dtype), plgpu.Layout.WGMMA_8BIT),
    )
    def join_pairs(_: Any, codes: Any) -> Any:
        # Registers are ordered by 64 rows, by 8 columns, and then by a thread's two rows.
        pairs = codes.registers.reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 2)
        fours = np.array([mgpu.utils.vector_concat(list(both)) for both in pairs], object)
        layout = mgpu.WGMMA_LAYOUT_8BIT
        return mgpu.FragmentedArray(
            _registers=fours.reshape(layout.registers_shape(x.shape)), _layout=layout, _is_signed=None
        )

    return join_pairs(x.astype(dtype))


REGISTER_ORDER = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 64), (16, 64), (8, 64), (16,))), warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1
)
"""A layout in which each thread holds 16 neighbouring columns of each 64, in the rows that it has of an accumulator."""


def to_register_order(x: jax.Array) -> jax.Array:
    """Permutes an accumulator's columns as `framework.activations.to_register_order` does, by renaming registers."""

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, REGISTER_ORDER)
    )
    def join_pairs(_: Any, matrix: Any) -> Any:
        pairs = matrix.registers.reshape(-1, 8, 2).swapaxes(1, 2).reshape(-1, 8)
        return _fragmented([mgpu.utils.vector_concat(list(run)) for run in pairs], REGISTER_ORDER, x.shape)

    return join_pairs(x)


def from_register_order(x: jax.Array) -> jax.Array:
    @plgpu.inline_mgpu(
        arg_types=(REGISTER_ORDER,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, plgpu.Layout.WGMMA)
    )
    def split_runs(_: Any, matrix: Any) -> Any:
        runs, pairs = matrix.registers.reshape(-1, 2), [slice(first, first + 2) for first in range(0, 16, 2)]
        registers = [mgpu.utils.vector_slice(run, pair) for rows in runs for pair in pairs for run in rows]
        return _fragmented(registers, plgpu.Layout.WGMMA, x.shape)

    return split_runs(x)


def widen_pairs(x: jax.Array, layout: Any) -> jax.Array:
    """Casts bfloat16 to float32 with one instruction for each value, where LLVM takes three for a register's two."""

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, np.dtype(np.float32), layout))
    def widen(_: Any, matrix: Any) -> Any:
        utils, word, single = mgpu.utils, ir.IntegerType.get_signless(32), ir.VectorType.get((1,), ir.F32Type.get())

        def halves(pair: Any) -> Any:
            bits = utils.bitcast(pair, word)
            both = utils.arith.shli(bits, mgpu.c(16, word)), utils.arith.andi(bits, mgpu.c(-(1 << 16), word))
            return utils.vector_concat([utils.bitcast(each, single) for each in both])

        return _fragmented(list(map(halves, matrix.registers.flat)), layout, x.shape)

    return widen(x)


def _fragmented(registers: list[Any], layout: Any, shape: tuple[int, ...]) -> Any:
    array = np.array(registers, object).reshape(layout.to_mgpu().registers_shape(shape))
    return mgpu.FragmentedArray(_registers=array, _layout=layout.to_mgpu(), _is_signed=None)


def as_mma_operand(x: jax.Array) -> jax.Array:
    """A 16-bit matrix as the left side of `plgpu.mma`. Its registers are those of an accumulator, in the same order."""
    layout = plgpu.Layout.MMA_LHS(x.dtype)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout))
    def relabel(_: Any, matrix: Any) -> Any:
        registers = matrix.registers.reshape(layout.to_mgpu().registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return relabel(x)


def overwrite_with_last_wgmma() -> None:
    """Has the `plgpu.wgmma` just issued, of 64 rows, replace its accumulator rather than add to it.

    The instruction has a flag for that, which Mosaic always sets to add. With it clear, ptxas drops the instructions
    that zero the accumulator.
    """

    def is_wgmma(operation: Any) -> bool:
        return "asm_string" in operation.attributes and "wgmma.mma_async" in operation.attributes["asm_string"].value

    @plgpu.inline_mgpu()
    def clear_flag(_: Any) -> None:
        first: Any = next(filter(is_wgmma, reversed(list(ir.InsertionPoint.current.block))))
        # A matmul is a chain of instructions, each of which takes its registers from the result of the one before.
        while is_wgmma(earlier := first.operands[0].owner.operands[0].owner):
            first = earlier
        flag = -first.attributes["constraints"].value.split(",").count("n")  # The first of the immediate operands.
        with ir.InsertionPoint(first):
            first.operands[flag] = mgpu.c(0, first.operands[flag].type)

    clear_flag()


def start_gather(matrix: Any, rows: jax.Array, first_column: Index, tile: Any) -> None:
    """Starts copying matrix[rows, first_column:] into a swizzled `tile` of 64 rows, with zeros for a negative row.

    Hopper's TMA cannot gather, so each thread copies chunks of 16 bytes with `cp.async`.
    """
    per_chunk = 16 // tile.dtype.itemsize
    shape, layout = (tile.shape[0], tile.shape[1] // per_chunk), plgpu.Layout.WGMMA
    row, column = (plgpu.broadcasted_iota(np.int32, shape, axis, layout=layout) for axis in range(2))
    # A thread holds a pair of columns. This gives each instruction's threads neighbouring chunks.
    chunk = (column & ~7) | ((column & 7) >> 1) | ((column & 1) << 2)
    place = (row & ~7) * shape[1] + (chunk & ~7) * 8 + (row & 7) * 8 + ((chunk ^ row) & 7)
    rows = plgpu.layout_cast(jax.lax.broadcast_in_dim(rows, shape, (0,)), layout)
    origin = jax.numpy.maximum(rows, 0) * (matrix.shape[1] // per_chunk) + jax.lax.div(first_column, per_chunk) + chunk
    transforms = plgpu.TilingTransform((8, 8 * per_chunk)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, plgpu.RefType(transforms), layout, layout, layout))
    def copy(_: Any, matrix: Any, tile: Any, *arrays: Any) -> None:
        utils, chunk_type = mgpu.utils, ir.IntegerType.get_signless(128)
        for origin, place, size in zip(*map(_elements, arrays), strict=True):
            source = utils.getelementptr(utils.memref_ptr(matrix), [origin], chunk_type)
            source = utils.llvm.addrspacecast(utils.llvm.PointerType.get(1), source)
            destination = utils.getelementptr(utils.memref_ptr(tile), [place], chunk_type)
            utils.nvvm.cp_async_shared_global(
                destination, source, 16, utils.nvvm.LoadCacheModifierKind.CG, cp_size=size
            )

    copy(matrix, tile, origin, place, jax.numpy.where(rows < 0, 0, 16))


def finish_gathers() -> None:
    """Waits for every thread's share of the gathers that the warpgroup has started."""

    @plgpu.inline_mgpu()
    def wait(context: Any) -> None:
        mgpu.utils.nvvm.cp_async_commit_group()
        context.await_cp_async_copy(0)

    wait()


def fence_cluster() -> None:
    """Orders the warpgroup's accesses to global memory for its cluster, which a cluster's barrier alone does not."""

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        mgpu.utils.inline_ptx("fence.acq_rel.cluster;", has_side_effects=True)
        mgpu.utils.warpgroup_barrier()

    fence()


def scatter(words: Any, places: jax.Array, values: jax.Array) -> None:
    """words[places] = values, in global memory, for vectors with an entry for each row of a matrix in registers."""
    layout = plgpu.Layout.WGMMA.reduce(1)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store(_: Any, words: Any, places: Any, values: Any) -> None:
        for place, value in zip(_elements(places), _elements(values), strict=True):
            mgpu.utils.llvm.store(value, mgpu.utils.getelementptr(mgpu.utils.memref_ptr(words), [place], value.type))

    store(words, places, values)


def run_ptx(code: str, *operands: Any, has_result: bool = False) -> Any:
    """Runs PTX in every thread. Its operands are scalars, and references to global memory, which become pointers.

    They are numbered from $0, after the result if there is one. That is an int32 on which all threads must agree.
    """
    scalar = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(
        arg_types=[plgpu.RefType() if each.shape else scalar for each in operands],
        return_type=plgpu.ShapeDtypeStruct((), np.dtype(np.int32), scalar) if has_result else None,
    )
    def run(_: Any, *operands: Any) -> Any:
        values = [mgpu.utils.memref_ptr(x) if isinstance(x, ir.Value) else x.registers.item() for x in operands]
        result_type = ir.IntegerType.get_signless(32) if has_result else ()
        result: Any = mgpu.utils.inline_ptx(code, *values, result_types=result_type, has_side_effects=True)
        return mgpu.FragmentedArray.splat(result, (), is_signed=True) if has_result else None

    return run(*operands)


def shared_address(barriers: Any, index: Index) -> jax.Array:
    """Returns the address in shared memory of one of an array of barriers, which inline code cannot be given."""
    return _FIRST_ADDRESS.bind(barriers) + 8 * index


def _lower_first_address(_: Any, barriers: Any) -> Any:
    address = mgpu.utils.llvm.ptrtoint(ir.IntegerType.get_signless(32), barriers[0].get_ptr())
    return mgpu.FragmentedArray.splat(address, (), is_signed=True)


_FIRST_ADDRESS = core.Primitive("first_barrier_address")
_FIRST_ADDRESS.def_abstract_eval(lambda _: jax.core.ShapedArray((), np.int32))
for _threads in gpu_core.PrimitiveSemantics:
    lowering.register_lowering_rule(_FIRST_ADDRESS, mgpu.LoweringSemantics.Lane, _threads)(_lower_first_address)


def _elements(array: Any) -> list[Any]:
    """Returns the elements of a fragmented array that this thread holds."""
    found: list[Any] = []
    array.foreach(lambda element, _: found.append(element))
    return found


def kernel_compilers(lowered: jax.stages.Lowered) -> list[Callable[[], Any]]:
    """For each of a program's kernels, a function that compiles it for this process's GPUs. Any thread may call it.

    Mosaic keeps what a process has compiled by the kernel's hash, and does not look at a call's operands until it runs.
    """
    target, calls = "mosaic_gpu_v2", {}

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call" and operation.attributes["call_target_name"].value == target:
            settings = {
                each.name: each.attr.value_bytes if isinstance(each.attr, ir.StringAttr) else each.attr.value
                for each in operation.attributes["mhlo.backend_config"]
            }
            calls[settings["kernel_hash"]] = settings
        return ir.WalkResult.ADVANCE

    def lower_alone(settings: dict[str, Any]) -> jax.stages.Lowered:
        call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((), np.float32))
        return jax.jit(lambda: call(**settings)).lower()

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)
    return [lower_alone(settings).compile for settings in calls.values()]


def cudnn_attention(
    arrays: Sequence[jax.Array],
    *,
    scale: float,
    causal: bool,
    window: int | None,
    mask: jax.Array | None = None,
    documents: Sequence[jax.Array] | None = None,
) -> Sequence[jax.Array]:
    """Runs a pass of cuDNN's attention: from q, k and v to the output and the softmax's statistics, or from those
    three, the statistics, the output and its gradient to their gradients.

    `documents` are their lengths, [batch, slots], and their offsets among all the elements of q and of k, [batch,
    slots + 1]. cuDNN reads each as one flat list. JAX's own function would tie each document to a row of the batch.
    """
    module, q = fused_attention_stablehlo, arrays[0]
    kinds, unused = module.MaskType, jnp.zeros(0, q.dtype)
    bias = unused if mask is None else jnp.where(mask, 0, module.get_large_negative_number(q.dtype))
    lengths, of_queries, of_keys = documents or [unused] * 3
    options: dict[str, Any] = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (mask is not None, False),
        "mask_type": [[kinds.NO_MASK, kinds.CAUSAL], [kinds.PADDING, kinds.PADDING_CAUSAL]][bool(documents)][causal],
        "layout": module.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
    if "score_mod_name" in inspect.signature(module._dot_product_attention_fwd_cuda_lowering).parameters:
        options |= {"score_mod_name": None, "score_mod_jaxpr": None}
    operands = *arrays[:3], bias, lengths, lengths, of_queries, of_keys, unused, unused, *arrays[3:]
    if len(arrays) == 3:
        return module._dot_product_attention_fwd_p.bind(*operands, **options, is_training=True)
    return module._dot_product_attention_bwd_p.bind(*operands, **options)


def lower_cudnn_attention_opaquely() -> None:
    """From now on, `cudnn_attention` lowers to calls that XLA can schedule with no GPU or driver, and cannot run."""

    def lower(
        name: str, context: Any, *operands: Any, mask_type: Any, sliding_window_length: int | None, **_: Any
    ) -> Any:
        band = f"{mask_type.name} window {sliding_window_length or 0}"
        return jax.ffi.ffi_lowering(f"cudnn_attention_{name}")(context, *operands, band=band)

    module = fused_attention_stablehlo
    primitives = {"forward": module._dot_product_attention_fwd_p, "backward": module._dot_product_attention_bwd_p}
    for name, primitive in primitives.items():
        mlir.register_lowering(primitive, functools.partial(lower, name), platform="cuda")
        dispatch.prim_requires_devices_during_lowering.discard(primitive)


def pass_for(trace: jax.core.Trace, other: jax.core.Trace) -> None:
    """Makes `get_opaque_trace_state` give the same under `trace` as under `other`."""
    trace._weakref = other._weakref


def mesh_of_with_block() -> jax.sharding.AbstractMesh:
    """The mesh of the `with mesh:` block around this call, whose axes are always auto ones. Outside one it is empty."""
    mesh = thread_resources.env.physical_mesh.abstract_mesh
    return mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))


def coordination_client() -> Any:
    """The client of `jax.distributed`. Its barriers and key-value store need no device, and wait as long as asked."""
    return distributed.global_state.client


def bind_cpu_collectives(host: str) -> None:
    """Have gloo listen on this address, rather than on whichever the machine's name resolves to."""

    def make_client() -> Any:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(coordination_client(), hostname=host))

    register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def any_row(flags: jax.Array, layout: Any) -> jax.Array:
    """Whether any of a warpgroup's flags is set, of which `layout` gives each thread one. It is a barrier too."""
    scalar = plgpu.ShapeDtypeStruct((), np.dtype(np.int32), plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=scalar)
    def vote(_: Any, flags: Any) -> Any:
        code = "{ .reg .pred flag; setp.ne.s32 flag, $1, 0; bar.red.popc.u32 $0, $2, 128, flag; }"
        operands = *_elements(flags), mgpu.utils.warpgroup_barrier_idx(sync=False)
        word = ir.IntegerType.get_signless(32)
        count: Any = mgpu.utils.inline_ptx(code, *operands, result_types=word, has_side_effects=True)
        return mgpu.FragmentedArray.splat(count, (), is_signed=True)

    return vote(flags.astype(np.int32)) > 0


_LOOPS = "scf.while", "scf.for"
_REGROUPED_THREAD = """{
    .reg .b32 thread, quarter, half; .reg .pred is_consumer;
    mov.u32 thread, %tid.x; setp.lt.u32 is_consumer, thread, 256;
    bfe.u32 quarter, thread, 5, 2; bfe.u32 half, thread, 7, 1;
    @is_consumer bfi.b32 thread, half, thread, 5, 1;
    @is_consumer bfi.b32 thread, quarter, thread, 6, 2;
    mov.u32 $0, thread;
}"""


def regroup_consumer_warps() -> None:
    """Renumbers a kernel's first eight warps, so that warp w can read rows 16 w to 16 w + 15 of tensor memory.

    A warp reaches only the quarter of tensor memory's rows that its place in its warpgroup gives it. Here warps 0, 4,
    1 and 5 act as warpgroup 0, and the others as warpgroup 1. Only `wgmma`, which Blackwell lacks, needs a warpgroup's
    warps to be neighbours. This rewrites the code so far, so it must be the kernel's last call.
    """

    @plgpu.inline_mgpu()
    def renumber(_: Any) -> None:
        launch: Any = ir.InsertionPoint.current.block.owner.operation
        while launch.name != "gpu.launch":
            launch = launch.parent
        reads: dict[ir.Block, list[Any]] = {}

        def visit(operation: Any) -> Any:
            if operation.name == "gpu.thread_id" and "x" in str(operation.attributes["dimension"]).split()[-1]:
                # Each turn of an outermost loop reads the number anew. LLVM would otherwise compute all of an
                # epilogue's addresses before the loop over tiles, and they would spill.
                scope, inner = launch.regions[0].blocks[0], operation
                while inner != launch:
                    scope, inner = inner.block if inner.parent.name in _LOOPS else scope, inner.parent
                reads.setdefault(scope, []).append(operation)
            return ir.WalkResult.ADVANCE

        launch.walk(visit)
        for scope, operations in reads.items():
            with ir.InsertionPoint.at_block_begin(scope):
                word = ir.IntegerType.get_signless(32)
                thread: Any = mgpu.utils.inline_ptx(_REGROUPED_THREAD, result_types=word, has_side_effects=True)
                # The mask tells LLVM that the number is small.
                thread = mgpu.utils.arith.index_castui(
                    ir.IndexType.get(), mgpu.utils.arith.andi(thread, mgpu.c(511, word))
                )
            for operation in operations:
                operation.result.replace_all_uses_with(thread)

    renumber()


def load_accumulator(memory: Any, first: Index, count: int) -> jax.Array:
    """Starts reading this warpgroup's 64 rows of some float32 columns of tensor memory, in the layout of `wgmma`.

    It needs `regroup_consumer_warps`. `plgpu.wait_load_tmem` waits for it.
    """
    layout = plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WG_SPLAT(()),),
        return_type=plgpu.ShapeDtypeStruct((64, count), np.dtype(np.float32), layout),
    )
    def load(_: Any, address: Any) -> Any:
        utils, pair, words = mgpu.utils, ir.VectorType.get((1,), ir.F32Type.get()), []
        address, warp = address.registers.item(), utils.warp_idx()
        address = utils.arith.addi(address, utils.arith.shli(warp, mgpu.c(20, warp.type)))  # Rows count from bit 16.
        for column in range(0, count, width := math.gcd(count, 64)):
            place = utils.arith.addi(address, mgpu.c(column, address.type))
            words += tcgen05._tmem_load(place, "16x256b", width // 8, False)
        values = [utils.bitcast(word, pair) for word in words]
        return _fragmented([utils.vector_concat(list(x)) for x in itertools.batched(values, 2)], layout, (64, count))

    return load(_TENSOR_MEMORY_ADDRESS.bind(memory) + first)


_TENSOR_MEMORY_ADDRESS = core.Primitive("tensor_memory_address")
_TENSOR_MEMORY_ADDRESS.def_abstract_eval(lambda _: jax.core.ShapedArray((), np.int32))
lowering.register_lowering_rule(_TENSOR_MEMORY_ADDRESS, mgpu.LoweringSemantics.Lane)(
    lambda _, memory: mgpu.FragmentedArray.splat(memory.address, (), is_signed=True)
)


def unvarying(x: Any) -> Any:
    """Returns an array, typed as not varying over any axis of a caller's `shard_map`, as a kernel's results are."""
    return _UNVARYING.bind(x) if jax.typeof(x).manual_axis_type.varying and not isinstance(x, jax.Ref) else x


_UNVARYING = core.Primitive("nybble_unvarying")
_UNVARYING.def_abstract_eval(lambda x: x.update(manual_axis_type=x.manual_axis_type.update(varying=frozenset())))
mlir.register_lowering(_UNVARYING, lambda _, x: [x])
batching.defvectorized(_UNVARYING)
