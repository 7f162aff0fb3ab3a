"""The `precision` section of a config."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from nybble.framework.recipes import RECIPES, Recipe
from nybble.train.config.recipes import RecipeConfig
from nybble.train.config.suggestions import expected_one_of
from nybble.train.section import Section


def _known_recipe(name: str, info: ValidationInfo) -> str:
    own = info.data.get("recipes", [name])  # Faulty recipes have an error of their own.
    if name not in (known := [*RECIPES, *own]):
        raise ValueError(expected_one_of(name, known))
    return name


def _new_recipe(name: str) -> str:
    if name in RECIPES:
        raise ValueError(f"that is a stock recipe; choose another name, and give it base: {name}")
    if not name.replace("-", "_").isidentifier():
        raise ValueError("a recipe's name starts with a letter, and has letters, digits, - and _")
    return name


RecipeName = Annotated[str, AfterValidator(_known_recipe)]
_OneForAll = BeforeValidator(
    lambda value: {"*": value} if isinstance(value, str) else value, json_schema_input_type=str | dict[str, str]
)
AttentionPrecision = Literal["bf16", "mxfp8", "int8", "nvfp4", "nvfp4_full"]


class Phase(Section):
    """What changes in `precision` from step `start` on."""

    start: int
    recipe: str | None = None
    overrides: dict[str, str] | None = None
    attention: AttentionPrecision | None = None

    @field_validator("start")
    @classmethod
    def _is_a_step(cls, start: int) -> int:
        if not start:
            raise ValueError("steps count from 1, or back from -1, the last")
        return start

    def first_step(self, steps: int) -> int:
        return self.start if self.start > 0 else max(steps + 1 + self.start, 1)


class PrecisionConfig(Section):
    """Number formats, and the code that computes in them."""

    recipes: dict[Annotated[str, AfterValidator(_new_recipe)], RecipeConfig] = Field(default_factory=dict)
    """[Recipes of your own](precision.md#your-own-recipe), by name."""
    recipe: RecipeName = "mxfp8"
    """The recipe of the blocks' linear layers: one of `recipes`, or a [stock one](precision.md#recipes) such as `bf16`,
    `mxfp8`, `nvfp4` or `quartet2`."""
    overrides: dict[str, RecipeName] = Field(default_factory=dict)
    """Other recipes for some layers, by a glob of paths such as `blocks/3/mlp/down`. `blocks/0` covers all below it,
    `blocks/-1` is the last block, and later entries win."""
    frozen: Annotated[dict[str, RecipeName], _OneForAll] = Field(default_factory=dict)
    """The recipe in whose format [frozen kernels](fine_tuning.md#frozen-weights) are stored, or recipes by glob. By
    default each is stored for the recipe that it starts the run with."""
    hold_static_scales: bool = False
    """Whether every linear layer holds [static scales](precision.md#static-scales), so that the run can change to or
    from a recipe that has them. A `schedule` that needs this sets it."""
    attention: AttentionPrecision = "bf16"
    """The precision of attention's own matmuls; `bf16` means no quantisation."""
    schedule: list[Phase] = Field(default_factory=list)
    """Changes during the run. Each has a `start` step and a new `recipe`, `overrides` or `attention`:
    `[{start: -100, recipe: bf16}]` takes the last 100 steps in BF16."""
    backend: Literal[
        "auto",
        "reference",
        "reference_folded",
        "hopper",
        "hopper_exact",
        "blackwell",
        "blackwell_exact",
        "cudnn",
        "portable",
        "portable_exact",
    ] = "auto"
    """What computes the linear layers; `auto` chooses by device and recipe."""
    attention_backend: Literal["auto", "reference", "cudnn", "hopper", "hopper_fp8", "blackwell"] = "auto"
    """What computes attention; `auto` chooses by device and shape."""
    deterministic_attention: bool = False
    """Take a slower backward pass on GPUs, whose sums always run in one order."""

    @field_validator("recipes")
    @classmethod
    def _can_be_built(cls, recipes: dict[str, RecipeConfig]) -> dict[str, RecipeConfig]:
        for name, recipe in recipes.items():
            recipe.build(name)
        return recipes

    @field_validator("schedule")
    @classmethod
    def _names_known_recipes(cls, schedule: list[Phase], info: ValidationInfo) -> list[Phase]:
        for phase in schedule:
            for name in filter(None, [phase.recipe, *(phase.overrides or {}).values()]):
                _known_recipe(name, info)
        return schedule

    def build(self, name: str) -> Recipe:
        return self.recipes[name].build(name) if name in self.recipes else RECIPES[name]

    def phases(self, steps: int) -> dict[int, "PrecisionConfig"]:
        """The settings of a run of so many steps, by the first step of each. A later phase overrides an earlier."""
        changes: dict[str, Any] = {"schedule": []}
        names = [self.recipe, *self.overrides.values()]
        names += [name for each in self.schedule for name in (each.recipe, *(each.overrides or {}).values()) if name]
        if self.schedule and any(self.build(name).static_scales for name in names):
            changes["hold_static_scales"] = True
        phases = {1: self.model_copy(update=changes)}
        for phase in sorted(self.schedule, key=lambda phase: phase.first_step(steps)):
            changes |= phase.model_dump(exclude={"start"}, exclude_none=True)
            phases[phase.first_step(steps)] = self.model_copy(update=changes)
        return {start: settings for start, settings in phases.items() if start <= steps}
