"""Quantised weights in the layout of the compressed-tensors library, which vLLM and transformers read."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from nybble.framework.elements import E2M1
from nybble.framework.formats import FORMATS, Format
from nybble.framework.qtensor import quantize
from nybble.framework.recipes import Recipe
from nybble.layers import Transformer
from nybble.layers.linear import Projection, linear_layers
from nybble.train.errors import UserError
from nybble.train.hugging_face.links import Link, Path

type Scheme = Literal["nvfp4", "fp8"]

_NVFP4_BLOCK = 16
_FLOATS = {"type": "float", "symmetric": True}
_SCHEMES: dict[Scheme, dict[str, Any]] = {
    "nvfp4": {
        "format": "nvfp4-pack-quantized",
        "weights": _FLOATS | {"num_bits": 4, "strategy": "tensor_group", "group_size": _NVFP4_BLOCK},
    },
    "fp8": {
        "format": "float-quantized",
        "weights": _FLOATS | {"num_bits": 8, "strategy": "channel"},
        "input_activations": _FLOATS | {"num_bits": 8, "strategy": "token", "dynamic": True},
    },
}


@dataclasses.dataclass(frozen=True)
class Compression:
    """Which of a model's kernels are packed, and how."""

    scheme: Scheme
    formats: dict[Path, Format]

    @classmethod
    def of(cls, model: Transformer, scheme: Scheme) -> "Compression":
        """The blocks' projections, less those that training kept in 16 bits while it quantised others."""
        layers = {_kernel_path(name): layer for name, layer in linear_layers(model).items() if name != "head"}
        layers = {path: layer for path, layer in layers.items() if layer.recipe.fprop} or layers
        if scheme == "fp8":
            return cls(scheme, dict.fromkeys(layers, FORMATS["fp8_per_token"]))
        for path, layer in layers.items():
            if (inputs := _inputs(layer)) % _NVFP4_BLOCK:
                name = "/".join(map(str, path[:-1]))
                raise UserError(f"{name} has {inputs} inputs, and packed NVFP4 needs a multiple of {_NVFP4_BLOCK}")
        return cls(scheme, {path: _nvfp4_format(layer.recipe) for path, layer in layers.items()})

    def config(self, links: dict[Path, Link]) -> dict[str, Any]:
        """The `quantization_config` of config.json."""
        kept = [link for path, link in links.items() if path[-1] in ("kernel", "router") and path not in self.formats]
        modules = dict.fromkeys(["lm_head", *(name.removesuffix(".weight") for link in kept for name in link.names)])
        scheme = _SCHEMES[self.scheme]
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": scheme["format"],
            "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
            "ignore": ["re:" + name.format(r"\d+") + "$" if "{}" in name else name for name in modules],
        }

    def tensors(self, path: Path, link: Link, kernel: np.ndarray, expert: int) -> Iterator[tuple[str, np.ndarray]]:
        """A fused kernel is quantised whole, so its parts share a global scale, as vLLM needs in order to fuse them."""
        packed = quantize(kernel.reshape(len(kernel), -1), self.formats[path], axis=0)
        codes, tensor_scale = np.asarray(packed.codes), np.asarray(packed.tensor_scale)
        if self.scheme == "fp8":
            by_rows = {"": codes, "_scale": tensor_scale[:, None]}
        else:
            by_rows = {"_packed": codes, "_scale": np.asarray(packed.scales)}
            yield from ((f"{name.format(expert)}_global_scale", 1 / tensor_scale[None]) for name in link.names)
        for suffix, rows in by_rows.items():
            yield from ((name + suffix, part) for name, part in link.split(rows.T, expert))


def _kernel_path(layer: str) -> Path:
    return *(int(part) if part.isdigit() else part for part in layer.split("/")), "kernel"


def _inputs(layer: Projection) -> int:
    return layer.kernel.shape[int(layer.is_stacked)]


def _nvfp4_format(recipe: Recipe) -> Format:
    """A model that was trained in NVFP4 has adapted to its own rule of rounding."""
    own = recipe.fprop[1].format if recipe.fprop else FORMATS["nvfp4"]
    fits = own.element == E2M1 and own.block == _NVFP4_BLOCK and own.is_two_level and not own.per_row
    return own if fits else FORMATS["nvfp4"]
