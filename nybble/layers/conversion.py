"""`nybble.convert`: a recipe for the linear layers of a model that was written without nybble."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nybble.framework.recipes import Recipe, covers, get_recipe, match_overrides
from nybble.layers.layer import HasMode, layers_of
from nybble.layers.linear import Probe, Projection
from nybble.parallel.matmul import MatmulOptions, split_matmul

_NNX_LINEAR, _LINEN_LINEAR = (nnx.Linear, nnx.LinearGeneral), (nn.Dense, nn.DenseGeneral)
_NNX_OTHERS, _LINEN_OTHERS = (nnx.Einsum, nnx.Conv, nnx.ConvTranspose), (nn.Einsum, nn.Conv, nn.ConvTranspose)


def convert[M](
    model: M,
    recipe: str | Recipe,
    *,
    only: str | Sequence[str] = "*",
    overrides: Mapping[str, str | Recipe] | None = None,
    backend: str = "auto",
    evaluation: bool = False,
    verbose: bool = True,
) -> M:
    """A Flax NNX or Linen model whose linear layers multiply under `recipe`. Its parameter tree is unchanged.

    The model that is given stays as it was. An NNX one shares its variables with the result. A Linen one shows its
    layers only when it is called, so the report and any error come then.

    Args:
        only: Patterns of paths, such as `blocks/*/mlp`. Other layers are left alone.
        overrides: Other recipes, by pattern. A later one wins, and `bf16` leaves a layer alone.
        evaluation: Convert the layers for evaluation, in which no token changes how another is quantised. This is for
            Linen, since an NNX model also follows its `eval()` and `train()`.
        verbose: Print what was converted, and what was skipped.
    """
    patterns = dict.fromkeys([only] if isinstance(only, str) else only, recipe)
    for pattern, own in (overrides or {}).items():
        patterns.pop(pattern, None)
        patterns[pattern] = own
    plan = _Plan({pattern: get_recipe(each) for pattern, each in patterns.items()}, backend, evaluation, verbose)
    if isinstance(model, nnx.Module):
        return _convert_nnx(model, plan)
    if isinstance(model, nn.Module):
        return _convert_linen(model, plan)
    raise TypeError(f"convert takes an instance of a Flax NNX or Linen module, not {model!r}.")


class _QuantizedDot(HasMode):
    """In place of a layer's `dot_general`. It has no state, so no loop or transformation can repeat its noise: that is
    seeded by the tensors themselves."""

    def __init__(self, recipe: Recipe, backend: str, deterministic: bool) -> None:
        self.recipe, self.backend, self.deterministic = recipe, backend, deterministic
        self.probe: Probe | None = nnx.data(None)

    def __call__(
        self, x: jax.Array, w: jax.Array, dimension_numbers: jax.lax.DotDimensionNumbers, **options: Any
    ) -> jax.Array:
        of_x, of_w = map(tuple, dimension_numbers[0])
        x, w = jnp.moveaxis(x, of_x, range(-len(of_x), 0)), jnp.moveaxis(w, of_w, range(len(of_w)))
        matrix = w.reshape(math.prod(w.shape[: len(of_w)]), -1)
        recipe = self.recipe.for_evaluation() if self.deterministic else self.recipe
        probe = None if self.probe is None else self.probe[...]
        y, _ = split_matmul(
            jax.lax.collapse(x, x.ndim - len(of_x)), matrix, MatmulOptions(recipe, self.backend, probe=probe)
        )
        y = y.reshape(*y.shape[:-1], *w.shape[len(of_w) :]).astype(options.get("preferred_element_type") or y.dtype)
        return y if options.get("out_sharding") is None else jax.reshard(y, options["out_sharding"])


@dataclasses.dataclass
class _Plan:
    patterns: dict[str, Recipe]
    backend: str
    evaluation: bool
    verbose: bool

    def settle(self, unsupported: dict[str, str | None]) -> dict[str, Recipe]:
        """Checks the patterns against every layer's path, reports, and gives each converted layer's recipe."""
        if not unsupported:
            raise ValueError("The model has no linear layer to convert.")
        matched = match_overrides(list(unsupported), self.patterns)
        chosen = {path: recipe for path, recipe in matched.items() if not unsupported[path]}
        outcomes = {
            path: chosen[path].name if path in chosen else "skipped: no pattern matches it" for path in unsupported
        }
        outcomes |= {path: f"skipped: {reason}" for path, reason in unsupported.items() if reason}
        report = "".join(f"\n  {path or '(the model itself)'}: {outcome}" for path, outcome in outcomes.items())
        if not chosen:
            raise ValueError(f"No layer could be converted.{report}")
        if self.verbose:
            print(f"Converted {sum(bool(each.matmuls) for each in chosen.values())} of {len(outcomes)} layers.{report}")
        return chosen

    def dot(self, recipe: Recipe | None, evaluation: bool = False) -> _QuantizedDot | None:
        return _QuantizedDot(recipe, self.backend, self.evaluation or evaluation) if recipe and recipe.matmuls else None


def _unsupported_reason(layer: nnx.Module | nn.Module) -> str | None:
    if isinstance(layer, Projection):
        return None
    if not isinstance(layer, _NNX_LINEAR + _LINEN_LINEAR):
        return f"{type(layer).__name__} is no linear layer"
    if getattr(layer, "batch_axis", None) or getattr(layer, "batch_dims", None):
        return "it has batch axes"
    is_stock = layer.dot_general in (None, jax.lax.dot_general) or isinstance(layer.dot_general, _QuantizedDot)
    return None if is_stock and getattr(layer, "dot_general_cls", None) is None else "it has a dot_general of its own"


def _convert_nnx[M: nnx.Module](model: M, plan: _Plan) -> M:
    model = nnx.clone(model, variables=False)
    layers: dict[str, Any] = layers_of(model, (Projection, *_NNX_LINEAR, *_NNX_OTHERS))  # type: ignore[arg-type]
    # Flax keeps no record of `eval()` but these flags.
    modes = [layer.deterministic for _, layer in nnx.iter_modules(model) if isinstance(layer, HasMode | nnx.Dropout)]
    evaluation = plan.evaluation or (bool(modes) and all(modes))
    for path, recipe in plan.settle({path: _unsupported_reason(layer) for path, layer in layers.items()}).items():
        if isinstance(layer := layers[path], Projection):
            layer.recipe, layer.backend = recipe, plan.backend
        else:
            dot = plan.dot(recipe, evaluation)
            layer.dot_general = nnx.static(jax.lax.dot_general) if dot is None else nnx.data(dot)
    if plan.evaluation:
        for layer in layers_of(model, HasMode).values():
            layer.deterministic = True
    return model


class StockMatmul(NamedTuple):
    inputs: int
    outputs: int
    recipe: Recipe
    layer: nnx.Linear | nnx.LinearGeneral


def stock_matmuls(model: nnx.Module) -> Iterator[StockMatmul]:
    """Flax's own linear layers in an NNX model, whether converted or not."""
    layers: dict[str, nnx.Linear | nnx.LinearGeneral] = layers_of(model, _NNX_LINEAR)  # type: ignore[arg-type]
    for layer in layers.values():
        inputs, outputs = (int(np.prod(each)) for each in (layer.in_features, layer.out_features))
        yield StockMatmul(inputs, outputs, _recipe_of(layer), layer)


def recipes_of(model: nnx.Module) -> dict[str, Recipe]:
    """The present recipe of every layer of an NNX model that `convert` can change, by its path."""
    layers: dict[str, Any] = layers_of(model, (Projection, *_NNX_LINEAR))
    return {path: _recipe_of(layer) for path, layer in layers.items() if not _unsupported_reason(layer)}


def probed_layers(model: nnx.Module) -> dict[str, Projection | _QuantizedDot]:
    """What holds the recipe and the probe of each of nybble's linear layers, and of each converted one."""
    holders: dict[str, Projection | _QuantizedDot] = layers_of(model, (Projection, _QuantizedDot))
    return {path.removesuffix("/dot_general"): holder for path, holder in holders.items()}


def unconvertible(model: nnx.Module) -> dict[str, str]:
    """Why `convert` skips each of an NNX model's other layers that multiply by a weight."""
    layers: dict[str, Any] = layers_of(model, (*_NNX_LINEAR, *_NNX_OTHERS))
    return {path: reason for path, layer in layers.items() if (reason := _unsupported_reason(layer))}


def _recipe_of(layer: Projection | nnx.Linear | nnx.LinearGeneral) -> Recipe:
    holder = layer if isinstance(layer, Projection) else layer.dot_general
    return holder.recipe if isinstance(holder, Projection | _QuantizedDot) else get_recipe("bf16")


def _convert_linen[M: nn.Module](model: M, plan: _Plan) -> M:
    """Returns the model as a subclass of the same name, whose methods run under an interceptor."""
    kind, reported = type(model), list[dict[str, Recipe]]()

    def intercepted(name: str) -> Callable[..., object]:
        @functools.wraps(getattr(kind, name), updated=())
        def method(self: M, *arguments: object, **keywords: object) -> object:
            seen: dict[str, str | None] = {}
            with nn.intercept_methods(functools.partial(_intercept, plan, len(self.path), seen)):
                result = getattr(kind, name)(self, *arguments, **keywords)
            if name == "__call__" and not reported:  # Another method may well reach only some of the layers.
                reported.append(plan.settle(seen))
            return result

        return method

    fields, of_flax = {field.name for field in dataclasses.fields(model)}, set(dir(nn.Module))
    methods = (name for name, _ in inspect.getmembers(kind, inspect.isfunction) if name not in fields)
    own = [name for name in methods if name == "__call__" or not (name.startswith("_") or name in of_flax)]
    converted = type(kind.__name__, (kind,), {name: intercepted(name) for name in own})
    return converted(**{field.name: getattr(model, field.name) for field in dataclasses.fields(model) if field.init})


def _intercept[R](
    plan: _Plan,
    depth: int,
    seen: dict[str, str | None],
    call: Callable[..., R],
    arguments: tuple[object, ...],
    keywords: dict[str, object],
    context: nn.module.InterceptorContext,
) -> R:
    layer = context.module
    if context.method_name != "__call__" or not isinstance(layer, _LINEN_LINEAR + _LINEN_OTHERS):
        return call(*arguments, **keywords)
    path = "/".join(layer.path[depth:])
    seen[path] = _unsupported_reason(layer)
    recipes = [recipe for pattern, recipe in plan.patterns.items() if covers(pattern.strip("/"), path)]
    if seen[path] or not (dot := plan.dot(recipes[-1] if recipes else None)):
        return call(*arguments, **keywords)
    before = layer.dot_general
    object.__setattr__(layer, "dot_general", dot)  # Linen's modules are frozen.
    try:
        return call(*arguments, **keywords)
    finally:
        object.__setattr__(layer, "dot_general", before)
