"""Recipes: how each operand of a linear layer's three products is quantised."""

import dataclasses

from nybble.framework import hadamard
from nybble.framework.formats import FORMATS, Format
from nybble.framework.names import look_up


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """How one operand is quantised, along the axis that its product contracts."""

    format: Format
    stochastic: bool = False
    rotate: bool = False
    """Whether the random Hadamard transform comes first."""

    def __post_init__(self) -> None:
        if self.rotate and self.format.per_row:
            raise ValueError("A format with a scale per row cannot be rotated.")


type Product = tuple[Quantizer, Quantizer]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The operands of y = x @ w and of its gradients. With no products, nothing is quantised."""

    name: str
    fprop: Product | None = None
    """(x, w) in y = x @ w."""
    dgrad: Product | None = None
    """(dy, w) in dx = dy @ w.T."""
    wgrad: Product | None = None
    """(x, dy) in dw = x.T @ dy."""

    def __post_init__(self) -> None:
        if len(self.products) not in (0, 3):
            raise ValueError(f"Recipe {self.name!r} must give all of fprop, dgrad and wgrad, or none.")
        if any(left.rotate != right.rotate for left, right in self.products):
            raise ValueError(f"Recipe {self.name!r} rotates only one operand of a product, which changes its value.")

    @property
    def products(self) -> tuple[Product, ...]:
        return tuple(product for product in (self.fprop, self.dgrad, self.wgrad) if product is not None)

    @property
    def blocks(self) -> list[int]:
        """For each of the three products, the longest run of its depth that shares a scale or a rotation."""
        runs = [[max(each.format.block or 1, hadamard.SIZE if each.rotate else 1) for each in p] for p in self.products]
        return [max(each) for each in runs] or [1, 1, 1]

    @property
    def weight_tile(self) -> int:
        """The side of the square tiles that the weight is scaled in, or 1."""
        return max((w.format.tile_rows for _, w in self.products[:2]), default=1)


def _nearest(name: str, activations: str, weights: str, gradients: str) -> Recipe:
    x, w, dy = (Quantizer(FORMATS[format]) for format in (activations, weights, gradients))
    return Recipe(name, fprop=(x, w), dgrad=(dy, w), wgrad=(x, dy))


def _nvfp4() -> Recipe:
    blocks, w = FORMATS["nvfp4"], Quantizer(FORMATS["nvfp4_16x16"])
    return Recipe(
        "nvfp4",
        fprop=(Quantizer(blocks), w),
        dgrad=(Quantizer(blocks, stochastic=True), w),
        wgrad=(Quantizer(blocks, rotate=True), Quantizer(blocks, stochastic=True, rotate=True)),
    )


def _per_token(recipe: Recipe) -> Recipe:
    """The forward pass scales each token by itself, so that no output depends on a later token."""
    name, (_, w) = f"{recipe.name}_per_token", recipe.products[0]
    return dataclasses.replace(recipe, name=name, fprop=(Quantizer(FORMATS[name]), w))


_FP8 = _nearest("fp8", activations="fp8", weights="fp8", gradients="fp8_e5m2")
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("bf16"),
        _FP8,
        _per_token(_FP8),
        _nearest("fp8_blockwise", activations="fp8_blockwise", weights="fp8_128x128", gradients="fp8_blockwise"),
        _nearest("mxfp8", activations="mxfp8", weights="mxfp8", gradients="mxfp8"),
        _nvfp4(),
        _per_token(_nvfp4()),
    )
}


def get_recipe(recipe: str | Recipe) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else look_up("recipe", recipe, RECIPES)
