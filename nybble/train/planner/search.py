"""The layouts that a config could take on a cluster, each with its estimate."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from flax import nnx

from nybble.layers import Layer, MoE, Transformer
from nybble.layers.layer import modules_of
from nybble.layers.transformer.stack import kind_of
from nybble.parallel.pipeline.schedules import Schedule, Stages, balanced_chunks
from nybble.train.config import Config
from nybble.train.config.phases import latest, phase_configs
from nybble.train.data import open_tokenizer
from nybble.train.data.config import DataConfig
from nybble.train.models.building import abstract_model
from nybble.train.planner.candidates import Candidates
from nybble.train.planner.costs import Costs
from nybble.train.planner.estimate import Cut, Estimate, Estimator, Frozen
from nybble.train.planner.muon import cost_of_muon
from nybble.train.schedule.cluster import Cluster
from nybble.train.section import with_keys
from nybble.train.step.layout import axes_of, choose_axes, choose_stages, first_fault, relative_times
from nybble.train.step.teacher import teacher_config

USABLE_MEMORY = 0.88
"""The share of a GPU's memory that a layout may take. The rest is for the estimate's error, CUDA and NCCL."""


class Layout(NamedTuple):
    estimate: Estimate
    sizes: dict[str, int]
    schedule: Schedule
    remat: str

    @property
    def settings(self) -> dict[str, Any]:
        schedule = self.schedule
        name = "gpipe" if schedule.drains_first else "interleaved" if schedule.interleave > 1 else "1f1b"
        mesh = self.sizes | {"schedule": name, "interleave": schedule.interleave if name == "interleaved" else None}
        settings = {f"mesh.{key}": value for key, value in mesh.items()}
        return settings | {"data.microbatches": schedule.microbatches, "model.remat": self.remat}


class _Phase:
    """A model in one phase of a run, reduced to one block of each kind."""

    def __init__(self, model: Transformer, steps: range) -> None:
        self.steps = steps
        self.kinds = Stages.of(Schedule(1, 1), [len(model.blocks)], list(map(kind_of, model.blocks))).kinds
        self.counts = [self.kinds.count(kind) for kind in range(max(self.kinds) + 1)]
        self.ends = nnx.clone(model)
        self.one_of_each = nnx.clone(model)
        self.one_of_each.blocks = nnx.List(model.blocks[self.kinds.index(kind)] for kind in range(len(self.counts)))
        self.ends.blocks = nnx.List()
        self.model = model

    def as_frozen(self, costs: Costs) -> Frozen:
        blocks = [costs.of_block(costs.work_of(each), "none") for each in self.one_of_each.blocks]
        return Frozen(blocks, self.counts, costs.of_ends(self.ends))

    def estimators(self, costs: Costs, policies: Iterable[str], teacher: Frozen | None) -> dict[str, Estimator]:
        frozen = self.as_frozen(costs) if costs.config.objective.name == "dpo" else teacher
        work, ends = list(map(costs.work_of, self.one_of_each.blocks)), costs.of_ends(self.ends)
        is_muon = costs.config.optimizer.name == "muon"
        optimizer = cost_of_muon(costs, self.one_of_each.blocks, self.counts) if is_muon else Estimate(0, 0)
        return {
            remat: Estimator(
                costs, remat, [costs.of_block(each, remat) for each in work], self.counts, ends, optimizer, frozen
            )
            for remat in policies
        }


class Search:
    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        fixed: Collection[str] = (),
        model: Callable[[Config], Transformer] | None = None,
    ) -> None:
        """The keys in `fixed` keep the config's values, and so do those that such a value depends on.

        `model` makes the abstract model of one phase. By default it is the config's.
        """
        if model is None:
            vocab_size = config.model.vocab_size or open_tokenizer(config.data).vocab_size
            model = functools.partial(abstract_model, vocab_size=vocab_size)
        phases = phase_configs(config)
        self._phases = [_Phase(model(each), steps) for steps, each in phases.items()]
        self.mean_batch_size = sum(len(steps) * x.data.batch_size for steps, x in phases.items()) / config.run.steps
        self.model = self._phases[0].model
        self._teacher = None
        if config.objective.name == "distill":
            of_teacher = teacher_config(config)
            if "model.layers" in config.objective.teacher_settings:
                teacher = abstract_model(of_teacher, of_teacher.model.vocab_size or self.model.vocab_size)
            else:
                teacher = model(of_teacher)
            self._teacher = _Phase(teacher, range(0))
        config = _describing(self.model, config)
        if config.mesh.chunk_layers is not None:
            fixed = {*fixed, "mesh.pipeline", "mesh.schedule"}
        elif "mesh.interleave" in fixed:
            fixed = {*fixed, "mesh.schedule"}
        self._config, self._cluster, self._candidates = config, cluster, Candidates(config, cluster, fixed)
        self._own_schedule = choose_stages(config, self.model).schedule
        every = [*self._phases, *filter(None, [self._teacher])]
        self._layers = [layer for phase in every for layer in modules_of(phase.one_of_each, Layer).values()]
        self._times = functools.cache(lambda phase: relative_times(phase.model, config.data.seq_len))
        self._cut, self._data = functools.cache(self._make_cut), functools.cache(self._data_of)

    def own(self) -> Layout:
        """Returns the config's own layout. If that does not suit the cluster, a UserError says why."""
        for phase in self._phases:
            config = with_keys(self._config, {"data": self._data(phase, self._config.data.microbatches)})
            sizes = choose_axes(config, self.model, self._cluster.count).sizes
        return next(self._layouts(sizes, [self._own_schedule], [self._config.model.remat]))

    def ranked(self) -> Iterator[Layout]:
        """Yields each mesh's best layout, the fastest first. Those that do not fit come last, the smallest first."""
        of_meshes = map(self._of_mesh, self._candidates.meshes())
        best = (min(layouts, key=self._rank) for layouts in of_meshes if layouts)
        return filter(self._divides_the_model, sorted(best, key=self._rank))

    def fits(self, layout: Layout) -> bool:
        return layout.estimate.bytes <= USABLE_MEMORY * self._cluster.gpu.memory

    def _rank(self, layout: Layout) -> tuple[float, ...]:
        return (0, *layout.estimate) if self.fits(layout) else (1, layout.estimate.bytes)

    def _of_mesh(self, sizes: dict[str, int]) -> list[Layout]:
        if any(layer.unsupported(axes_of(self._config, sizes)) for layer in self._layers):
            return []
        return list(self._layouts(sizes, self._candidates.schedules(sizes), self._candidates.remat_policies()))

    def _layouts(self, sizes: dict[str, int], schedules: Iterable[Schedule], policies: list[str]) -> Iterator[Layout]:
        """A layout's time is the mean over the run's steps, and its memory is the most that any phase takes."""
        costs, steps = Costs(self._config, self._cluster, axes_of(self._config, sizes)), self._config.run.steps
        teacher = self._teacher.as_frozen(costs) if self._teacher else None
        estimators = {phase: phase.estimators(costs, policies, teacher) for phase in self._phases}
        for schedule, remat in itertools.product(schedules, policies):
            seconds = bytes = 0.0
            for phase, of_policies in estimators.items():
                data, cut = (
                    self._data(phase, schedule.microbatches),
                    self._cut(phase, schedule.stages, schedule.interleave),
                )
                own = of_policies[remat].estimate(
                    data.batch_size, dataclasses.replace(schedule, microbatches=data.microbatches), cut
                )
                seconds, bytes = seconds + len(phase.steps) / steps * own.seconds, max(bytes, own.bytes)
            yield Layout(Estimate(seconds, bytes), sizes, schedule, remat)

    def _data_of(self, phase: _Phase, microbatches: int) -> DataConfig:
        """Returns a phase's batches, if the run begins with so many microbatches."""
        batches = with_keys(self._config.data, {"microbatches": microbatches}).phases()
        return batches[latest(batches, phase.steps[0])]

    def _make_cut(self, phase: _Phase, stages: int, interleave: int) -> Cut:
        lengths = self._config.mesh.chunk_layers or (len(phase.kinds),)
        if len(lengths) < stages * interleave:
            lengths = balanced_chunks(*self._times(phase), stages * interleave)
        return Cut.of(Stages(Schedule(stages, 1, interleave), tuple(lengths), phase.kinds))

    def _divides_the_model(self, layout: Layout) -> bool:
        def fault(phase: _Phase) -> str | None:
            data = self._data(phase, layout.schedule.microbatches)
            config = with_keys(self._config, {"data": data, "mesh.schedule": layout.settings["mesh.schedule"]})
            return first_fault(config, phase.one_of_each, layout.sizes, config.model.layers)

        return not any(map(fault, self._phases))


def _describing(model: Transformer, config: Config) -> Config:
    """The config, with the `model` keys that the planner reads taken from the model, which may be a user's own."""
    experts = math.gcd(*(layer.rules.experts for layer in modules_of(model, MoE).values()))
    keys = {key: getattr(model, key) for key in ("scan", "remat", "loss_chunk")}
    keys |= {"layers": len(model.blocks), "width": model.embedding.shape[1], "dtype": model.dtype.name}
    return with_keys(config, {f"model.{key}": value for key, value in (keys | {"moe.experts": experts}).items()})
