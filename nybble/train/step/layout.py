"""From a config's `mesh` section to axes and stages, or to the reason why it does not divide the model."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from nybble.layers import Transformer
from nybble.layers.sharding import Division, divisions
from nybble.pallas_kernels.groups import TILE
from nybble.parallel.mesh import FOLDED, ORDER, Axes
from nybble.parallel.schedules import Schedule, Stages, even_chunks
from nybble.train.config import Config
from nybble.train.errors import UserError


def choose_axes(config: Config, model: Transformer, devices: int) -> Axes:
    """`devices` is how many there are. The mesh may use fewer."""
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
    return Axes.of(**sizes, ring=config.mesh.context_method == "ring")


def choose_stages(config: Config, model: Transformer) -> Stages:
    mesh, layers = config.mesh, config.model.layers
    schedule = Schedule(mesh.pipeline, config.data.microbatches, mesh.chunks_per_stage, mesh.schedule == "gpipe")
    lengths = mesh.chunk_layers or even_chunks(layers, schedule.chunks)
    if sum(lengths) != layers:
        raise UserError(f"mesh.chunk_layers adds up to {sum(lengths)}, and model.layers is {layers}.")
    return Stages.of(schedule, lengths, [nnx.graphdef(block) for block in model.blocks])


def notes_on(config: Config, axes: Axes, placements: Any, stages: Stages) -> list[str]:
    """What is legal but costly."""
    count, microbatches, notes = stages.schedule.stages, stages.schedule.microbatches, []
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


def first_fault(config: Config, model: Transformer, sizes: dict[str, int]) -> str | None:
    """Why axes of these sizes will not do, if they will not. One block of each kind is model enough."""
    data, experts, stage = config.data, sizes["expert"] * sizes["expert_tensor"], math.prod(map(sizes.get, ORDER[1:]))  # type: ignore[arg-type]
    if experts > 1 and not config.model.moe.experts:
        return "mesh.expert and mesh.expert_tensor divide experts, and the model has none."
    if stage % experts:
        return f"mesh.expert x mesh.expert_tensor = {experts} must divide the {stage} devices of a pipeline stage."
    axes = axes_of(config, sizes)
    if axes.context and axes.ring and config.model.window is not None:
        return "Ring attention has no sliding window; mesh.context_method = ulysses does."
    chunks = axes.pipeline.size * config.mesh.chunks_per_stage
    if config.mesh.chunk_layers is None and axes.pipeline and chunks > config.model.layers:
        return f"The pipeline has {chunks} chunks, and the model only {config.model.layers} layers."
    if data.batch_size % (parts := data.microbatches * axes.batch.size):
        return (
            f"data.batch_size = {data.batch_size} must be a multiple of {parts}: "
            f"{data.microbatches} microbatches on each of {axes.batch.size} devices."
        )
    return next((_describe(each) for each in divisions(model, axes, data.seq_len) if not each.is_even), None)


def _describe(division: Division) -> str:
    what, size, axis, block = division
    blocks = f", each with whole blocks of {block}" if block > 1 else ""
    return f"The mesh cannot divide {what}, {size}, among {axis.size} devices{blocks}."


def _remedies(config: Config, model: Transformer, sizes: dict[str, int]) -> Iterator[str]:
    """The sizes that would do for each axis that is to blame, with the other axes as they are."""
    for name in (name for name, size in sizes.items() if size > 1):
        candidates = range(1, min(2 * sizes[name], 1024) + 1)
        if works := [size for size in candidates if not first_fault(config, model, sizes | {name: size})]:
            yield f"mesh.{name} could be {', '.join(map(str, works))}."
