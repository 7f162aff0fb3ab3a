"""What quantisation does to each operand of each layer, measured in both passes over a batch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from nybble.framework.fidelity import Tally
from nybble.layers.linear import Probe, linear_layers
from nybble.layers.sharding import placements
from nybble.pallas_kernels.linear.dense import OPERANDS
from nybble.pallas_kernels.quantize.probes import Reports
from nybble.train.distributed import processes
from nybble.train.step.gradients import Objective, Parameters

type Numerics = dict[str, dict[str, dict[str, float]]]
"""By layer, operand and figure."""


class Probes:
    """An objective's twin, whose quantised layers report their errors."""

    def __init__(self, objective: Objective) -> None:
        model = nnx.clone(objective.model)
        layers = {path: layer for path, layer in linear_layers(model).items() if layer.recipe.products}
        # A pipeline fills its shorter stages with blank layers, whose number is 0.
        self.paths = dict(enumerate(layers, start=1))
        for number, layer in enumerate(layers.values(), start=1):
            layer.probe = Probe(np.int32(number))
        self._numbers = flatten_dict(nnx.to_pure_dict(nnx.state(model, Probe)))
        self.objective = dataclasses.replace(objective, model=model, placements=placements(model))

    def attach(self, buffers: Parameters) -> Parameters:
        return unflatten_dict(flatten_dict(buffers) | jax.tree.map(jnp.asarray, self._numbers))

    def summarize(self, reports: Reports) -> Numerics:
        """Every process calls this, with what its own devices reported."""
        keys = [(number, operand) for number in self.paths for operand in OPERANDS]
        # A process sends one row for each operand, which is empty if the layer is on other stages.
        everywhere = processes.gather([_pool(reports.get(key, [])) for key in keys])
        numerics: Numerics = {path: {} for path in self.paths.values()}
        for (number, operand), *rows in zip(keys, *everywhere, strict=True):
            numerics[self.paths[number]][operand] = _figures(Tally(*np.array(_pool([np.array(rows)]))))
        return numerics


def _pool(tables: list[np.ndarray]) -> Any:
    """Rows of tallies as one, in a unit of 1, for which float64 has the range."""
    each = Tally(*np.concatenate([np.zeros((1, len(Tally._fields))), *tables]).T)
    sums = [np.sum(squares * each.unit**2) for squares in (each.signal, each.noise, each.folding)]
    counts = map(np.sum, (each.nonzero, each.underflowed, each.saturated))
    return [float(value) for value in (np.max(each.amax), 1, *sums, *counts)]


def _figures(tally: Any) -> dict[str, float]:
    with np.errstate(divide="ignore", invalid="ignore"):
        figures = {
            "snr_db": 10 * np.log10(tally.signal / tally.noise),
            "underflow": tally.underflowed / tally.nonzero,
            "saturation": tally.saturated / tally.nonzero,
            "amax": tally.amax,
            "folding_error": np.sqrt(tally.folding / tally.signal),
        }
    return {name: float(f"{value:.4g}") for name, value in figures.items()}
