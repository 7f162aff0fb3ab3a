"""The layouts that a config could take on a cluster, each with its estimate."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from flax import nnx

from nybble.parallel.mesh import FOLDED, ORDER
from nybble.parallel.schedules import Schedule, even_chunks
from nybble.train.config import Config
from nybble.train.data.tokenizer import load_tokenizer
from nybble.train.layout import axes_of, choose_axes, choose_stages, first_fault
from nybble.train.model import abstract_model
from nybble.train.plan.cluster import Cluster
from nybble.train.plan.costs import Costs
from nybble.train.plan.estimate import Cut, Estimate, Estimator

USABLE_MEMORY = 0.85
"""The rest is for the estimate's error, and for what CUDA and NCCL hold outside XLA's pool."""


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


class Search:
    def __init__(self, config: Config, cluster: Cluster, fixed: Collection[str] = ()) -> None:
        """The keys in `fixed` keep the config's values."""
        self._config, self._cluster, self._fixed = config, cluster, fixed
        vocab_size = config.model.vocab_size or load_tokenizer(config.data.tokenizer, config.data.end_token).vocab_size
        self.model = model = abstract_model(config, vocab_size)
        self._own_stages = choose_stages(config, model)
        kinds = self._own_stages.kinds
        self._counts = [kinds.count(kind) for kind in range(max(kinds) + 1)]
        self._one_of_each = nnx.clone(model)
        self._one_of_each.blocks = nnx.List(model.blocks[kinds.index(kind)] for kind in range(len(self._counts)))
        self._cut = functools.cache(self._make_cut)

    def own(self) -> Layout:
        """The config as it is. If that does not suit the cluster, a UserError says why."""
        sizes, stages = choose_axes(self._config, self.model, self._cluster.count).sizes, self._own_stages
        remat = self._config.model.remat
        return Layout(
            self._estimator(sizes).estimate(stages.schedule, Cut.of(stages), remat), sizes, stages.schedule, remat
        )

    def ranked(self) -> Iterator[Layout]:
        """Each mesh's best, the fastest first. Those that do not fit come last, the smallest first."""
        best = (min(layouts, key=self._rank) for sizes in self._meshes() if (layouts := list(self._layouts(sizes))))
        return filter(self._divides_the_model, sorted(best, key=self._rank))

    def fits(self, layout: Layout) -> bool:
        return layout.estimate.bytes <= USABLE_MEMORY * self._cluster.gpu.memory

    def _rank(self, layout: Layout) -> tuple[float, ...]:
        return (0, *layout.estimate) if self.fits(layout) else (1, layout.estimate.bytes)

    def _meshes(self) -> Iterator[dict[str, int]]:
        """Tensor axes stay within a node, and experts are cut only once each has a device to itself."""
        model, cluster = self._config.model, self._cluster
        limits = {"pipeline": model.layers, "tensor": cluster.per_node, "context": self._config.data.seq_len // 2048}

        def sizes_of(name: str, multiple: int, limit: float = math.inf) -> list[int]:
            sizes = [size for size in _divisors(multiple) if size <= max(limit, 1)]
            return self._choices(f"mesh.{name}", sizes)

        for outer in itertools.product(*(sizes_of(name, cluster.count, limit) for name, limit in limits.items())):
            left, stage = cluster.count / math.prod(outer), cluster.count // outer[0]
            experts = sizes_of("expert", math.gcd(model.moe.experts or 1, stage))
            for fsdp, expert in itertools.product(sizes_of("fsdp", int(left)), experts):
                for parts in sizes_of(
                    "expert_tensor", stage // expert, cluster.per_node * (expert == model.moe.experts)
                ):
                    data = int(left // fsdp)
                    if (
                        data * fsdp == left
                        and stage % (expert * parts) == 0
                        and data in self._choices("mesh.data", [data])
                    ):
                        sizes = dict(zip(limits, outer, strict=True)) | {"data": data, "fsdp": fsdp}
                        sizes |= {"expert": expert, "expert_tensor": parts}
                        yield {name: sizes[name] for name in ORDER + FOLDED}

    def _layouts(self, sizes: dict[str, int]) -> Iterator[Layout]:
        config, stages = self._config, sizes["pipeline"]
        rows, rest = divmod(config.data.batch_size, sizes["data"] * sizes["fsdp"])
        schedules = [self._own_stages.schedule]
        if not {"mesh.schedule", "mesh.interleave", "mesh.chunk_layers"} & set(self._fixed):
            schedules = [
                Schedule(stages, 1, each) for each in (1, 2) if each == 1 or 1 < stages <= config.model.layers // 2
            ]
        counts = [each for each in self._choices("data.microbatches", _divisors(rows)) if rows % each == 0]
        if rest or not counts or config.model.heads % sizes["tensor"]:
            return
        estimator, policies = self._estimator(sizes), self._choices("model.remat", ["none", "matmuls", "full"])
        for base, count, remat in itertools.product(schedules, counts, policies):
            schedule = Schedule(stages, count, base.interleave, base.drains_first)
            yield Layout(
                estimator.estimate(schedule, self._cut(stages, base.interleave), remat), sizes, schedule, remat
            )

    def _choices(self, key: str, values: list[Any]) -> list[Any]:
        own = functools.reduce(getattr, key.split("."), self._config)
        return [own] if key in self._fixed and own is not None else values

    def _estimator(self, sizes: dict[str, int]) -> Estimator:
        costs = Costs(self._config, self._cluster, axes_of(self._config, sizes))
        return Estimator(
            costs, list(map(costs.of_block, self._one_of_each.blocks)), self._counts, costs.of_ends(self._one_of_each)
        )

    def _make_cut(self, stages: int, interleave: int) -> Cut:
        lengths = even_chunks(self._config.model.layers, stages * interleave)
        if "mesh.chunk_layers" in self._fixed:
            lengths = self._own_stages.lengths
        return Cut.of(dataclasses.replace(self._own_stages, schedule=Schedule(stages, 1, interleave), lengths=lengths))

    def _divides_the_model(self, layout: Layout) -> bool:
        data = self._config.data.model_copy(update={"microbatches": layout.schedule.microbatches})
        mesh = self._config.mesh.model_copy(update={"schedule": "1f1b"})
        return not first_fault(
            self._config.model_copy(update={"data": data, "mesh": mesh}), self._one_of_each, layout.sizes
        )


@functools.cache
def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
