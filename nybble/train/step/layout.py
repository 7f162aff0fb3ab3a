"""From a config's `mesh` section to axes and stages, or to the reason why it does not divide the model."""

import math
from collections.abc import Iterator

import jax
from flax import nnx
from jax.sharding import Mesh

from nybble.layers import MoE, Transformer
from nybble.layers.cost import operations
from nybble.layers.distributed import sharding
from nybble.layers.layer import modules_of
from nybble.layers.operations import ExpertMatmul, Matmul, Operation
from nybble.layers.transformer.stack import kind_of
from nybble.layers.variables import Arrays
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.groups import TILE
from nybble.parallel.experts.transports import TRANSPORTS, failure_of, spans_nodes
from nybble.parallel.mesh import FOLDED, ORDER, Axes
from nybble.parallel.pipeline.schedules import Schedule, Stages, balanced_chunks
from nybble.train.config import Config
from nybble.train.distributed import processes
from nybble.train.errors import UserError


def choose_axes(config: Config, model: nnx.Module, devices: int) -> Axes:
    """Returns the config's mesh axes for this many devices, of which the mesh may use fewer, or raises with a
    remedy."""
    mesh = config.mesh
    sizes = {name: getattr(mesh, name) for name in ORDER + FOLDED}
    given = {f"mesh.{name}": size for name in ORDER if (size := sizes[name] or 1) > 1}
    product, stated = math.prod(given.values()), f"{' x '.join(given)} = {' x '.join(map(str, given.values()))}"
    if mesh.data is None and devices % product:
        raise UserError(f"{stated} does not divide the {devices} devices.")
    if product > devices:
        raise UserError(f"{stated} is more than the {devices} devices.")
    sizes["data"] = mesh.data or devices // product
    if fault := first_fault(config, model, sizes):
        raise UserError(" ".join([fault, *_remedies(config, model, sizes)]))
    return axes_of(config, sizes)


def axes_of(config: Config, sizes: dict[str, int]) -> Axes:
    return Axes.of(**sizes, ring=config.mesh.context_method == "ring", reduce_dtype=config.mesh.reduce_dtype)


def choose_stages(config: Config, model: Transformer) -> Stages:
    mesh, layers = config.mesh, len(model.blocks)
    schedule = Schedule(mesh.pipeline, config.data.microbatches, mesh.chunks_per_stage, mesh.schedule == "gpipe")
    lengths = mesh.chunk_layers or balanced_chunks(*relative_times(model, config.data.seq_len), schedule.chunks)
    if sum(lengths) != layers:
        raise UserError(f"mesh.chunk_layers adds up to {sum(lengths)}, and the model has {layers} layers.")
    return Stages.of(schedule, lengths, list(map(kind_of, model.blocks)))


def relative_times(model: Transformer, seq_len: int) -> tuple[list[float], float]:
    """Returns the time of each block, and of all that lies outside them, from the FLOPs that their layers declare.

    A quantised matmul counts half. The embedding is only a look-up, so the second figure is in effect the head's.
    """

    def time(module: nnx.Module) -> float:
        def speed(work: Operation) -> int:
            return 2 if isinstance(work, Matmul | ExpertMatmul) and work.recipe.matmuls else 1

        return math.fsum(work.flops(seq_len) / speed(work) for work in operations(module, model.axes))

    blocks = list(map(time, model.blocks))
    return blocks, time(model) - math.fsum(blocks)


def choose_transport(config: Config, axes: Axes, mesh: Mesh) -> tuple[dict[str, str], dict[str, bool]]:
    """Chooses how tokens reach experts on other GPUs, by trying it. Every process must call this.

    Returns the line for the run to print, by its label, and the compiler options of any program that runs the model.
    """
    axis, asked, device = axes.expert + axes.expert_tensor, config.mesh.expert_transport, devices.current()
    if not axis or device.compute_capability is None:
        return {}, {}
    names = [asked] if asked != "auto" else ["nccl"] if spans_nodes(mesh, axis) else ["peer", "nccl"]
    failures: list[str] = []
    for name in names:
        transport = TRANSPORTS[name]
        found = [] if device.is_imaginary else processes.gather(failure_of(transport, mesh, axis))
        if (failure := next(filter(None, found), None)) is None:
            return {"expert transport": "; ".join([f"{name}: {transport.description}", *failures])}, transport.options
        failures.append(f"{name} failed: {failure}")
    remedy = "mesh.expert=1 mesh.expert_tensor=1" if asked == "auto" else "mesh.expert_transport=auto"
    raise UserError(f"These GPUs cannot exchange the experts' tokens ({'; '.join(failures)}). Set {remedy}.")


def notes_on(config: Config, axes: Axes, placements: Arrays) -> list[str]:
    """Returns a warning for each part of the layout that is legal but costly."""
    count, microbatches, notes = axes.pipeline.size, config.data.microbatches, []
    if count > 1 and microbatches < count:
        notes.append(f"data.microbatches = {microbatches} leaves the {count} stages idle most of the time.")
    copied = [each for each in jax.tree.leaves(placements) if len(each.shape) > 1 and each.staged_side is None]
    if count > 1 and copied:
        notes.append(
            f"mesh.pipeline = {count} divides no side of {len(copied)} matrices, so each stage stores them all."
        )
    moe, tokens = config.model.moe, config.data.batch_size * config.data.seq_len // microbatches // axes.tokens.size
    if moe.experts and moe.token_rounding and (load := tokens * moe.top_k // moe.experts) < TILE:
        notes.append(f"A device has about {load} tokens for each expert, which token_rounding makes 0 or {TILE}.")
    return notes


def first_fault(config: Config, model: nnx.Module, sizes: dict[str, int], layers: int | None = None) -> str | None:
    """Why axes of these sizes will not do, if they will not. Given `layers`, one block of each kind is model enough."""
    data, experts = config.data, sizes["expert"] * sizes["expert_tensor"]
    others = [f"mesh.{name}" for name in ORDER + FOLDED if name not in ("data", "fsdp") and sizes[name] > 1]
    if others and not isinstance(model, Transformer):
        return f"{others[0]} needs a layers.Transformer; a {type(model).__name__} trains under mesh.data and mesh.fsdp."
    if experts > 1 and not modules_of(model, MoE):
        return "mesh.expert and mesh.expert_tensor divide experts, and the model has none."
    if (stage := math.prod(sizes[name] for name in ORDER[1:])) % experts:
        return f"mesh.expert x mesh.expert_tensor = {experts} must divide the {stage} devices of a pipeline stage."
    axes = axes_of(config, sizes)
    if data.batch_size % (parts := data.microbatches * axes.batch.size):
        return (
            f"data.batch_size = {data.batch_size} must be a multiple of {parts}: "
            f"{data.microbatches} microbatches on each of {axes.batch.size} devices."
        )
    if not isinstance(model, Transformer):
        return None
    chunks = axes.pipeline.size * config.mesh.chunks_per_stage
    if config.mesh.chunk_layers is None and axes.pipeline and chunks > (layers := layers or len(model.blocks)):
        return f"The pipeline has {chunks} chunks, and the model only {layers} layers."
    return sharding.first_fault(model, axes, data.seq_len)


def _remedies(config: Config, model: nnx.Module, sizes: dict[str, int]) -> Iterator[str]:
    """The sizes that would do for each axis that is to blame, with the other axes as they are."""
    for name in (name for name, size in sizes.items() if size > 1):
        candidates = range(1, min(2 * sizes[name], 1024) + 1)
        if works := [size for size in candidates if not first_fault(config, model, sizes | {name: size})]:
            yield f"mesh.{name} could be {', '.join(map(str, works))}."
