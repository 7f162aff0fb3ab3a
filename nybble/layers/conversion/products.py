"""What multiplies in a converted layer, and the hooks through which Flax's own layers call it."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nybble.framework.recipes import Recipe
from nybble.layers.layer import HasMode
from nybble.layers.linear import Probe
from nybble.parallel.matmul import MatmulOptions
from nybble.parallel.matmul.einsum import Labels, contract, dot_labels, einsum_labels
from nybble.parallel.matmul.grouped import grouped_matmul
from nybble.parallel.matmul.passes import OUTPUT_NAME
from nybble.parallel.partitioning import OutSharding

FLAX_PROMOTIONS = nnx.nn.dtypes.promote_dtype, nn.dtypes.promote_dtype


class Product(HasMode):
    """Multiplies by one weight under a recipe.

    It has no state, so no loop or transformation can repeat its noise: that is seeded by the tensors themselves.
    """

    def __init__(self, recipe: Recipe, backend: str, deterministic: bool) -> None:
        self.recipe, self.backend, self.deterministic = recipe, backend, deterministic
        self.probe: Probe | None = nnx.data(None)

    @property
    def active_recipe(self) -> Recipe:
        return self.recipe.for_evaluation() if self.deterministic else self.recipe

    def contract(
        self, x: jax.Array, w: jax.Array, labels: Labels, out_sharding: OutSharding, master: jax.Array | None
    ) -> jax.Array:
        probe = None if self.probe is None else self.probe[...]
        options = MatmulOptions(self.active_recipe, self.backend, probe=probe, out_sharding=out_sharding)
        return checkpoint_name(contract(x, w, labels, options, master=master), OUTPUT_NAME)

    def grouped(self, x: jax.Array, w: jax.Array, sizes: jax.Array, out_sharding: OutSharding) -> jax.Array:
        y = grouped_matmul(x, w, sizes, self.active_recipe, backend=self.backend, out_sharding=out_sharding)
        return checkpoint_name(y, OUTPUT_NAME)


class Hook(Product):
    """Stands in for a Flax layer's `dot_general` or `einsum_op`."""

    def __init__(self, recipe: Recipe, backend: str, deterministic: bool, casts: bool) -> None:
        """If it `casts`, the layer has `promote_all_but_the_kernel`, and this gives the kernel the input's dtype."""
        super().__init__(recipe, backend, deterministic)
        self.casts = casts

    def __call__(
        self,
        *arguments: Any,
        precision: jax.lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        if isinstance(arguments[0], str):
            (x, w), labels = arguments[1:], einsum_labels(*arguments)
        else:
            (x, w), labels = arguments[:2], dot_labels(*arguments)
        y = self.contract(x, w.astype(x.dtype) if self.casts else w, labels, out_sharding, w if self.casts else None)
        return y.astype(preferred_element_type or y.dtype)


def promote_all_but_the_kernel(*arguments: Any, **options: Any) -> list[Any]:
    """Flax's `promote_dtype`, but a float32 kernel stays so, for the quantiser to cast as it reads."""
    inputs, kernel, bias = arguments[0] if len(arguments) == 1 else arguments  # NNX passes a tuple, unlike Linen.
    dtype = nn.dtypes.canonicalize_dtype(inputs, kernel, bias, **options)
    kernel = jnp.asarray(kernel, None if kernel.dtype == jnp.float32 else dtype)
    return [jnp.asarray(inputs, dtype), kernel, None if bias is None else jnp.asarray(bias, dtype)]


def hooks(layer: nnx.Module | nn.Module, product: Product | None) -> dict[str, Callable[..., Any]]:
    """The attributes that make one of Flax's linear layers multiply as `product` does, or else as it did at first."""
    name, stock = ("einsum_op", jnp.einsum) if isinstance(layer, nnx.Einsum) else ("dot_general", jax.lax.dot_general)
    promote = layer.promote_dtype  # type: ignore[union-attr]
    if promote is promote_all_but_the_kernel:
        promote = FLAX_PROMOTIONS[isinstance(layer, nn.Module)]
    if product is None:
        return {name: stock, "promote_dtype": promote}
    # A subclass with its own `__call__` may use either attribute in its own way.
    casts = promote in FLAX_PROMOTIONS and type(layer).__call__.__module__.startswith("flax.")
    hook = Hook(product.recipe, product.backend, product.deterministic, casts)
    return {name: hook, "promote_dtype": promote_all_but_the_kernel if casts else promote}


def has_own_product(layer: nnx.Module | nn.Module) -> bool:
    """Whether one of Flax's linear layers was given something else to multiply with, such as another quantiser."""
    given = [getattr(layer, name, None) for name in ("dot_general", "einsum_op", "dot_general_cls")]
    return any(each not in (None, jax.lax.dot_general, jnp.einsum) and not isinstance(each, Hook) for each in given)
