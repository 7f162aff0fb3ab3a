"""What quantisation does to each operand of each layer, measured in both passes over a batch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from nybble.framework.error_statistics import ErrorStatistics
from nybble.layers.conversion import probed_layers
from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.linear import Probe
from nybble.layers.variables import Arrays
from nybble.pallas_kernels.linear.dense import OPERANDS
from nybble.pallas_kernels.quantize.probes import Reports
from nybble.train.distributed import processes
from nybble.train.step.gradients import ForwardBackward

type Numerics = dict[str, dict[str, dict[str, float]]]
"""Quantisation errors, by layer, operand and figure."""


class Probes:
    """A twin of the step's passes, whose quantised layers report their errors."""

    def __init__(self, passes: ForwardBackward) -> None:
        model = nnx.clone(passes.sharded.plain)
        layers = {path: layer for path, layer in probed_layers(model).items() if layer.recipe.matmuls}
        # A pipeline fills its shorter stages with blank layers, whose number is 0.
        self.paths = dict(enumerate(layers, start=1))
        for number, layer in enumerate(layers.values(), start=1):
            layer.probe = Probe(np.int32(number))
        self._numbers = flatten_dict(nnx.to_pure_dict(nnx.state(model, Probe)))
        self.passes = dataclasses.replace(passes, sharded=ShardedModel.of(model, passes.sharded.axes))

    def attach(self, buffers: Arrays) -> Arrays:
        return unflatten_dict(flatten_dict(buffers) | jax.tree.map(jnp.asarray, self._numbers))

    def summarize(self, reports: Reports) -> Numerics:
        """Combines what every process's devices reported. Each process calls this with its own reports."""
        keys = [(number, operand) for number in self.paths for operand in OPERANDS]
        # A process sends one row for each operand, which is empty if the layer is on other stages.
        everywhere = processes.gather([_sum_statistics(reports.get(key, [])) for key in keys])
        numerics: Numerics = {path: {} for path in self.paths.values()}
        for (number, operand), *rows in zip(keys, *everywhere, strict=True):
            numerics[self.paths[number]][operand] = _figures(
                ErrorStatistics(*np.array(_sum_statistics([np.array(rows)])))
            )
        return numerics


def _sum_statistics(tables: list[np.ndarray]) -> list[float]:
    """Adds up rows of error statistics, after rescaling each to a unit of 1, for which float64 has the range."""
    each = ErrorStatistics(*np.concatenate([np.zeros((1, len(ErrorStatistics._fields))), *tables]).T)
    sums = [np.sum(squares * each.unit**2) for squares in (each.signal, each.noise, each.folding)]
    counts = map(np.sum, (each.nonzero, each.underflowed, each.saturated))
    return [float(value) for value in (np.max(each.amax), 1, *sums, *counts)]


def _figures(errors: ErrorStatistics) -> dict[str, float]:
    with np.errstate(divide="ignore", invalid="ignore"):
        figures = {
            "snr_db": 10 * np.log10(errors.signal / errors.noise),
            "underflow": errors.underflowed / errors.nonzero,
            "saturation": errors.saturated / errors.nonzero,
            "amax": errors.amax,
            "folding_error": np.sqrt(errors.folding / errors.signal),
        }
    return {name: float(f"{value:.4g}") for name, value in figures.items()}
