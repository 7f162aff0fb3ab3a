"""The ways in which a served model's linear layers are quantised, as compressed-tensors and ModelOpt name them."""

import dataclasses
from collections.abc import Collection
from typing import Literal

from nybble.framework.formats import FORMATS, Format
from nybble.framework.recipes import RECIPES, Recipe
from nybble.layers.layer import Path
from nybble.train.config.recipes import RecipeConfig
from nybble.train.models.families.settings import Json
from nybble.train.models.family import Family

type SchemeName = Literal["nvfp4", "nvfp4_w4a4", "mxfp4", "mxfp4_w4a16", "mxfp8", "fp8"]

OWN_RECIPES: dict[str, Json] = {"fp8_dynamic": {"base": "fp8_per_token", "fprop": {"w": "bf16"}}}
"""The entries of `precision.recipes` for schemes that no stock recipe serves. The weights arrive rounded."""
INPUT_REACH = FORMATS["nvfp4"].reach
"""A static input scale maps the largest magnitude that calibration saw to this."""


@dataclasses.dataclass(frozen=True)
class Scheme:
    name: SchemeName
    recipe_name: str
    """The recipe whose forward pass is the server's."""
    format: Format
    """The rule by which that recipe rounds weights. It leaves as they are any weights that the layout can hold."""
    layout: str
    """The `format` of compressed-tensors."""
    weights: Json
    inputs: Json | None
    """The `input_activations` of compressed-tensors."""

    @property
    def recipe(self) -> Recipe:
        name = self.recipe_name
        return RecipeConfig.model_validate(OWN_RECIPES[name]).build(name) if name in OWN_RECIPES else RECIPES[name]

    @property
    def input_format(self) -> Format | None:
        fprop = self.recipe.fprop
        return fprop[0].format if fprop and self.inputs else None

    @property
    def has_input_scale(self) -> bool:
        return self.format.is_two_level and self.inputs is not None

    @property
    def bits(self) -> float:
        """The bits for each weight, its share of a block's scale included."""
        return self.format.element.bits + (8 / self.format.block if self.format.block else 0)

    def group(self, targets: list[str]) -> Json:
        """Its entry in the `config_groups` of compressed-tensors."""
        inputs = {"input_activations": self.inputs} if self.inputs else {}
        return {"targets": targets, "format": self.layout, "weights": self.weights} | inputs


def _floats(bits: int, strategy: str, **more: object) -> Json:
    return {"type": "float", "symmetric": True, "num_bits": bits, "strategy": strategy, **more}


_NV = _floats(4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn")
# vLLM and compressed-tensors recognise an MX format by the type of its scales.
_MX4, _MX8 = (_floats(bits, "group", group_size=32, scale_dtype="torch.uint8") for bits in (4, 8))
_DYNAMIC = {"dynamic": True}
_NV_WEIGHTS = FORMATS["nvfp4_4over6"], "nvfp4-pack-quantized", _NV
_MX4_WEIGHTS = FORMATS["mxfp4"], "mxfp4-pack-quantized", _MX4
_FP8_WEIGHTS = FORMATS["fp8_per_token"], "float-quantized", _floats(8, "channel")
SCHEMES: dict[str, Scheme] = {
    scheme.name: scheme
    for scheme in (
        Scheme("nvfp4", "nvfp4_w4a16", *_NV_WEIGHTS, None),
        Scheme("nvfp4_w4a4", "nvfp4_w4a4", *_NV_WEIGHTS, _NV | {"dynamic": "local"}),
        Scheme("mxfp4", "mxfp4_w4a4", *_MX4_WEIGHTS, _MX4 | _DYNAMIC),
        Scheme("mxfp4_w4a16", "mxfp4_w4a16", *_MX4_WEIGHTS, None),
        Scheme("mxfp8", "mxfp8", FORMATS["mxfp8"], "mxfp8-quantized", _MX8, _MX8 | _DYNAMIC),
        Scheme("fp8", "fp8_dynamic", *_FP8_WEIGHTS, _floats(8, "token") | _DYNAMIC),
    )
}
MODELOPT_SCHEMES = {
    "NVFP4": SCHEMES["nvfp4_w4a4"],
    "W4A16_NVFP4": SCHEMES["nvfp4"],
    "MXFP8": SCHEMES["mxfp8"],
    "FP8_PER_CHANNEL_PER_TOKEN": SCHEMES["fp8"],
}
"""The scheme for each `quant_algo`."""


def scheme_serving(recipe: Recipe) -> Scheme | None:
    """Returns the scheme that runs this recipe's forward pass exactly, if there is one."""
    return next((each for each in SCHEMES.values() if each.recipe.fprop == recipe.fprop and not recipe.basis), None)


def kernel_path(layer: str) -> Path:
    """Returns the path of the kernel of a layer such as `blocks/0/mlp/down`."""
    return *(int(part) if part.isdigit() else part for part in layer.split("/")), "kernel"


def fused_groups(family: Family, kernels: Collection[Path]) -> dict[Path, tuple[Path, ...]]:
    """For each kernel, those that vLLM makes one layer of, itself included.

    Queries, keys and values need no such group, since we hold them in one kernel, as we do gates and values.
    """

    def group(path: Path) -> tuple[Path, ...]:
        siblings = [(*path[:-2], name, "kernel") for name in family.fused_in_vllm]
        return tuple(each for each in siblings if each in kernels) if path in siblings else (path,)

    return {path: group(path) for path in kernels}
