"""Quantised weights in the layout of the compressed-tensors library, which vLLM and transformers read."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from nybble.framework.encoding import Encoded, decode, encode
from nybble.framework.formats import E2M1, E4M3, FORMATS, Format
from nybble.framework.qtensor import pack, quantize
from nybble.framework.recipes import Recipe, match_overrides
from nybble.layers import Transformer
from nybble.layers.conversion import recipes_of
from nybble.layers.layer import Path, name_of
from nybble.layers.linear import linear_layers
from nybble.train.errors import UserError
from nybble.train.models.family import Family
from nybble.train.models.links import Link
from nybble.train.models.settings import Json

type Scheme = Literal["nvfp4", "fp8"]

_NVFP4, _FP8 = FORMATS["nvfp4"], FORMATS["fp8_per_token"]
_NVFP4_BLOCK = 16
_FLOATS: Json = {"type": "float", "symmetric": True}
_SCHEMES: dict[Scheme, Json] = {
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
_MOST_ERROR = 0.15
"""The relative error allowed to a matrix that cannot have its own global scale. NVFP4's usual error is 0.1."""


@dataclasses.dataclass(frozen=True)
class Compression:
    """Which of a model's kernels are packed, and how."""

    family: Family
    scheme: Scheme
    experts_scheme: Scheme
    formats: dict[Path, Format]
    """The format of each packed kernel."""
    groups: dict[Path, list[Path]]
    """For each kernel of the blocks, those that vLLM makes one layer of, itself included."""
    trained_in_nvfp4: set[Path]
    """The model has adapted to these kernels' rounded values, so those are what to keep, and not the master weights."""

    @classmethod
    def of(cls, family: Family, model: Transformer, scheme: Scheme, overrides: Mapping[str, str]) -> "Compression":
        """Packs the blocks' projections, less those that training kept wider. `overrides` is `precision.overrides`."""
        named, protected = linear_layers(model), dict.fromkeys(overrides, "bf16")
        overridden = {_kernel_path(name) for name in match_overrides(list(recipes_of(model)), protected)}
        layers = {_kernel_path(name): layer for name, layer in named.items() if name != "head"}
        experts = [path for path, layer in layers.items() if layer.is_stacked]
        fused = {path: ("up", "down") if path in experts else family.fused_in_vllm for path in layers}
        groups = {path: _fused_with(path, fused[path], layers) for path in layers}

        # Pack the layers that trained in as few bits as the scheme has, or else any that no override protects.
        bits = {path: _weight_bits(layer.recipe) for path, layer in layers.items()}
        narrow = _SCHEMES[scheme]["weights"]["num_bits"]
        ranks = {path: (0, 0) if bits[path] <= narrow else (1 + (path in overridden), bits[path]) for path in layers}
        best = min(ranks.values())
        packed = [path for path in layers if all(ranks[member] == best for member in groups[path])]
        if not packed:
            raise UserError("nothing can be packed: vLLM fuses each quantised layer with one that was kept wider")

        # transformers unpacks all experts by one scheme, and under NVFP4 it drops those that are not packed.
        experts_scheme = scheme if set(experts) <= set(packed) else "fp8"
        formats = {}
        for path in packed:
            if (experts_scheme if path in experts else scheme) == "fp8":
                formats[path] = _FP8
                continue
            if (inputs := layers[path].kernel.shape[int(path in experts)]) % _NVFP4_BLOCK:
                raise UserError(f"{_layer_name(path)} has {inputs} inputs, and packed NVFP4 needs a multiple of 16")
            formats[path] = _nvfp4_format(layers[path].recipe) or _NVFP4
        trained_in_nvfp4 = {path for path, layer in layers.items() if _nvfp4_format(layer.recipe)}
        return cls(family, scheme, experts_scheme, formats, groups, trained_in_nvfp4)

    @property
    def unpacked(self) -> list[str]:
        """The layers of the blocks that stay wider."""
        return [_layer_name(path) for path in self.groups if path not in self.formats]

    def config(self, model: Transformer, theirs: Json) -> Json:
        """The `quantization_config` for `theirs`, the model's config.json."""
        links = self.family.links(model, theirs)
        matrices = {path: link for path, link in links.items() if path[-1] in ("kernel", "router")}
        kept = [name for path, link in matrices.items() if path not in self.formats for name in link.names]
        kept += [name for name in self.family.placeholders(model, theirs) if name.endswith(".weight")]
        kept = [self.family.head_tensor, *self.family.unquantized_names(kept, theirs)]
        modules = dict.fromkeys(name.removesuffix(".weight") for name in kept)
        groups = {"group_0": {"targets": ["Linear"], **_SCHEMES[self.scheme]}}
        if self.experts_scheme != self.scheme:
            groups["group_1"] = {"targets": [r"re:.*\.experts\.\d+\."], **_SCHEMES[self.experts_scheme]}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": _SCHEMES[self.scheme]["format"] if len(groups) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": ["re:" + name.format(r"\d+") + "$" if "{}" in name else name for name in modules],
        }

    def tensors(self, path: Path, link: Link, read: Callable[[Path], np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        """The tensors of one packed kernel. `read` gives any kernel by its path."""
        for expert, kernel in enumerate(read(path) if link.is_stacked else [read(path)]):
            if self.formats[path] == _FP8:
                packed = quantize(_rows(kernel), _FP8)
                by_rows = {"": packed.codes, "_scale": np.asarray(packed.tensor_scale)[:, None]}
            else:
                if link.is_stacked:  # transformers ignores the global scales of experts.
                    scale = np.float32(1)
                else:  # vLLM keeps one global scale for a fused layer, and does not requantise its parts.
                    scales = (_encode(_rows(read(each)), self.formats[each]).tensor_scale for each in self.groups[path])
                    scale = np.float32(max(scales) or 1)
                by_rows = dict(zip(("_packed", "_scale"), self._nvfp4(path, _rows(kernel), scale), strict=True))
                yield from ((f"{name.format(expert)}_global_scale", 1 / scale[None]) for name in link.names)
            for suffix, array in by_rows.items():
                yield from ((name + suffix, part) for name, part in link.split(np.asarray(array).T, expert))

    def _nvfp4(self, path: Path, rows: np.ndarray, scale: np.float32) -> tuple[jax.Array, jax.Array]:
        """The packed codes and the block scales of one matrix, relative to this tensor scale."""
        encoded = _encode(rows, self.formats[path])
        if encoded.tensor_scale != scale:
            wanted = decode(encoded, _NVFP4_BLOCK) if path in self.trained_in_nvfp4 else rows
            encoded, error = _rescale(encoded, wanted, scale)
            if error > _MOST_ERROR:
                raise UserError(
                    f"{_layer_name(path)} has weights too small for NVFP4 under the global scale that transformers and "
                    f"vLLM need it to have: the relative error would be {error:.2f}. Use --quantize fp8."
                )
        return _pack(encoded, _NVFP4)


_encode = jax.jit(encode, static_argnames="format")
_pack = jax.jit(pack, static_argnames="format")


@jax.jit
def _rescale(encoded: Encoded, wanted: jax.Array, scale: jax.Array) -> tuple[Encoded, jax.Array]:
    """Moves a matrix in NVFP4 to a larger tensor scale, and gives its relative error against the `wanted` values.

    The block scales may then lie among E4M3's subnormals, which are far apart. So each block tries the scale on either
    side of its exact one, and takes that which leaves the smaller error.
    """
    assert encoded.block_scales is not None and encoded.tensor_scale is not None
    blocks = wanted.reshape(len(wanted), -1, _NVFP4_BLOCK) / scale
    exact = encoded.block_scales * (encoded.tensor_scale / scale)
    sides = jnp.stack([E4M3.round(exact, jnp.float32(shift)) for shift in (-0.499, 0.499)])
    sides = jnp.maximum(sides, float(jnp.finfo(E4M3.dtype).smallest_subnormal))[..., None]
    codes = E2M1.round(blocks / sides)
    errors = jnp.sum((codes * sides - blocks) ** 2, -1, keepdims=True)
    codes, sides = (jnp.where(errors[0] <= errors[1], pair[0], pair[1]) for pair in (codes, sides))
    error = jnp.sqrt(jnp.sum(jnp.min(errors, 0)) / jnp.maximum(jnp.sum(blocks**2), 1e-30))
    return Encoded(codes.reshape(wanted.shape), sides[..., 0], scale), error


def _rows(kernel: np.ndarray) -> np.ndarray:
    """The kernel as [outputs, inputs]."""
    return kernel.reshape(len(kernel), -1).T


def _kernel_path(layer: str) -> Path:
    return *(int(part) if part.isdigit() else part for part in layer.split("/")), "kernel"


def _layer_name(path: Path) -> str:
    return name_of(path[:-1])


def _fused_with(path: Path, siblings: tuple[str, ...], kernels: Mapping[Path, object]) -> list[Path]:
    """The kernels that vLLM fuses with this one, itself included, given that it fuses the layers named `siblings`.

    Queries, keys and values need no such group, since we hold them in one kernel, as we do gates and values.
    """
    group = [(*path[:-2], name, "kernel") for name in siblings]
    return [member for member in group if member in kernels] if path in group else [path]


def _weight_bits(recipe: Recipe) -> int:
    return recipe.fprop[1].format.element.bits if recipe.fprop else 16


def _nvfp4_format(recipe: Recipe) -> Format | None:
    """The recipe's own rule for rounding weights, if NVFP4's layout can hold the result."""
    if not recipe.fprop:
        return None
    own = recipe.fprop[1].format
    return own if own.element == E2M1 and own.block == _NVFP4_BLOCK and own.is_two_level and not own.per_row else None
