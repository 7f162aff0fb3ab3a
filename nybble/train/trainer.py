"""`nybble.Trainer`: what `nybble train` does, from Python, with any model, loss, optimizer and data."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import jax
import optax
from flax import nnx

from nybble.layers import Transformer
from nybble.layers.variables import Arrays
from nybble.train.config import Config
from nybble.train.config.loading import ConfigSource, load_config_and_origin
from nybble.train.distributed import job
from nybble.train.errors import UserError
from nybble.train.loop.callbacks import Callbacks
from nybble.train.loop.examples import Dataset
from nybble.train.loop.training import Experiment
from nybble.train.models.building import abstract
from nybble.train.models.user_model import build_user_model
from nybble.train.objectives import Loss
from nybble.train.planner import WITHOUT_DATA, changes, show_layouts
from nybble.train.planner.search import Search
from nybble.train.schedule.cluster import Cluster
from nybble.train.step.user_code import UserCode


class Trainer:
    """A training run. Whatever is not given comes from the config.

    Args:
        config: A YAML file, a preset's name, or a mapping such as that file would hold.
        overrides: Settings as on the command line, such as `["run.steps=100"]`.
        model: Maps an `nnx.Rngs` to an `nnx.Module`. Its linear layers are converted to `precision.recipe`. Under the
            default loss, it maps token ids to logits.
        loss: Maps `(model, batch, key)` to `(sum, count)` for one device's part of one microbatch. The logged loss and
            the gradient are of the sum of the sums over the sum of the counts.
        optimizer: Any Optax transformation, in place of the whole `optimizer` section.
        data: A Grain `MapDataset` of examples, each any tree of arrays, in place of `data.train`.
        valid_data: The same in place of `data.valid`, which a run on its own `data` does not read.
        callbacks: `Callback`s, or functions of `(step, metrics)`.
    """

    def __init__(
        self,
        config: ConfigSource,
        overrides: Sequence[str] = (),
        *,
        model: Callable[[nnx.Rngs], nnx.Module] | None = None,
        loss: Loss | None = None,
        optimizer: optax.GradientTransformation | None = None,
        data: Dataset | None = None,
        valid_data: Dataset | None = None,
        callbacks: Iterable[object] = (),
    ) -> None:
        if isinstance(overrides, str):
            raise UserError(f"`overrides` is a list of key=value, as in [{overrides!r}]")
        if isinstance(model, nnx.Module):
            raise UserError("`model` is a function that builds the model, as in `lambda rngs: Model(rngs)`")
        if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise UserError("`optimizer` is an Optax transformation, as in `optax.adamw(1e-3)`")
        if valid_data is not None and data is None:
            raise UserError("`valid_data` goes with `data`; text is validated on the config's data.valid")
        self.config, origin = load_config_and_origin(config, [*overrides, *(() if data is None else WITHOUT_DATA)])
        user = UserCode(model, loss, optimizer)
        self._experiment = Experiment(self.config, origin, user, data, valid_data, Callbacks(callbacks))
        self._given_keys = {each.partition("=")[0] for each in overrides}

    def fit(self) -> nnx.Module:
        """Trains or resumes, as `nybble train` does, and returns the model, in evaluation."""
        with job.joined():
            return self._experiment.train()

    def gradients(self) -> tuple[float, Arrays]:
        """The first step's loss and raw gradients, as nested dicts of NumPy arrays. Nothing is saved.

        They are the same on every mesh, to rounding, which is the test of a layer's sharding.
        """
        start = self._experiment.prepare(None)
        program = start.phases.at(1)
        with contextlib.closing(start.data.train_batches(0, program.local_rows, start.order.origin)) as batches:
            loss, gradients = program.gradients(start.initial_state(), next(batches))
        return float(loss), jax.device_get(gradients)

    def plan(self, gpus: int, gpu: str = "h100", per_node: int | None = None) -> list[str]:
        """Prints what `nybble plan` does, and returns the overrides that give the fastest layout."""
        config, make, cluster = self.config, self._experiment.user.model, Cluster.of(gpu, gpus, per_node)

        def build(phase: Config) -> Transformer:
            assert make
            model = abstract(lambda: build_user_model(make, phase, phase.run.seed))
            if not isinstance(model, Transformer):
                raise UserError(f"the planner needs a layers.Transformer, and this model is a {type(model).__name__}")
            return model

        options = Search(config, cluster, self._given_keys, build if make else None)
        return changes(config, show_layouts(config, options, cluster, search=True, top=8))
