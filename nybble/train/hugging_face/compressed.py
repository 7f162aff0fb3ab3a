"""Writes quantised weights in the layouts of the compressed-tensors library, which vLLM and transformers read."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nybble.framework.encoding import Encoded, decode, encode
from nybble.framework.formats import E2M1, FORMATS, Format
from nybble.framework.gptq import searched_scales
from nybble.framework.qtensor import pack
from nybble.framework.recipes import Recipe, match_overrides
from nybble.framework.scales import tensor_scale
from nybble.layers import Transformer
from nybble.layers.conversion import recipes_of
from nybble.layers.layer import Path, name_of
from nybble.layers.linear import Projection, linear_layers
from nybble.train.errors import UserError
from nybble.train.hugging_face.schemes import INPUT_REACH, SCHEMES, Scheme, fused_groups, kernel_path, scheme_serving
from nybble.train.models.families.settings import Json
from nybble.train.models.family import Family
from nybble.train.models.links import Link

_NVFP4 = FORMATS["nvfp4"]
_MOST_ERROR = 0.15
"""The relative error allowed to a matrix that cannot have its own global scale. NVFP4's usual error is 0.1."""
_EXPERTS = r"re:.*\.experts\.\d+\."


class Calibrated(NamedTuple):
    """What calibration found for one layer."""

    kernel: np.ndarray | None = None
    """Values on the format's grid that replace the layer's kernel, if it was fitted."""
    input_amax: float | None = None


@dataclasses.dataclass(frozen=True)
class Compression:
    """Which of a model's kernels are packed, and how."""

    family: Family
    model: Transformer
    """The abstract model, with the recipes that it was trained in."""
    read: Callable[[Path], np.ndarray]
    """Gives any of the model's arrays."""
    scheme: Scheme
    layers: dict[Path, Projection]
    """The linear layers of the blocks, by the paths of their kernels."""
    schemes: dict[Path, Scheme]
    """The scheme of each packed kernel."""
    fitted: Collection[Path] = ()
    """The kernels that GPTQ rounds."""
    _amaxes: dict[Path, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        family: Family,
        model: Transformer,
        read: Callable[[Path], np.ndarray],
        name: str,
        overrides: Collection[str],
    ) -> Self:
        """Packs the blocks' projections, less those that are to stay wider. `overrides` is `precision.overrides`."""
        patterns = {pattern: "bf16" for pattern in overrides if pattern != "head"}  # A tied head is no layer.
        matched = match_overrides(list(recipes_of(model)), patterns)
        layers = {kernel_path(each): layer for each, layer in linear_layers(model).items() if each != "head"}
        overridden, served = (
            set(map(kernel_path, matched)),
            {path: scheme_serving(layers[path].recipe) for path in layers},
        )
        is_w4a4 = name == "nvfp4" and SCHEMES["nvfp4_w4a4"] in served.values()
        self = cls(family, model, read, scheme := SCHEMES["nvfp4_w4a4" if is_w4a4 else name], layers, {})

        # Pack the layers that trained in as few bits as the scheme has, or else any that no override protects.
        bits, narrow = {path: _weight_bits(layer.recipe) for path, layer in layers.items()}, scheme.format.element.bits
        ranks = {path: (0, 0) if bits[path] <= narrow else (1 + (path in overridden), bits[path]) for path in layers}
        best = min(ranks.values())
        wanted = {path: scheme if ranks[path] == best else None for path in layers}
        if not self.suits_transformers:  # A layer that was set apart is served as it was trained, if it can be.
            wanted |= {
                path: served[path] for path in layers if served[path] and (path in overridden or not wanted[path])
            }
        schemes: dict[Path, Scheme] = {}
        for unit in self.units:
            if all(choices := [wanted[path] for path in unit]):
                schemes |= dict.fromkeys(unit, max(filter(None, choices), key=lambda each: each.bits))
        if not schemes:
            raise UserError("nothing can be packed: vLLM fuses each quantised layer with one that was kept wider")
        return self.with_schemes(schemes)

    def with_schemes(self, schemes: Mapping[Path, Scheme]) -> Self:
        """Returns a copy that packs these kernels, in these schemes."""
        experts, schemes = self._experts, dict(schemes)
        # transformers unpacks all experts by one scheme, and under NVFP4 it drops those that are not packed.
        if self.suits_transformers and any(schemes.get(path) is not self.scheme for path in experts):
            schemes |= dict.fromkeys(experts & schemes.keys(), SCHEMES["fp8"])
        for path, scheme in schemes.items():
            layer, block = self.layers[path], scheme.format.block or 1
            if (inputs := layer.kernel.shape[layer.is_stacked]) % block:
                name = name_of(path[:-1])
                raise UserError(
                    f"{name} has {inputs} inputs, and {scheme.name} needs a multiple of {block}; "
                    f"precision.overrides.{name}=bf16 leaves it unpacked"
                )
        return dataclasses.replace(self, schemes=schemes)

    @property
    def suits_transformers(self) -> bool:
        """Whether experts are written around the faults of transformers, at some cost in accuracy."""
        return self.scheme.name in ("nvfp4", "fp8")

    @property
    def units(self) -> list[tuple[Path, ...]]:
        """The sets of kernels that vLLM needs in one scheme: a layer's experts, and the layers that it fuses."""
        groups = fused_groups(self.family, self.layers)
        for path in self._experts:
            groups[path] = tuple(each for each in groups if each[:-2] == path[:-2] and self.layers[each].is_stacked)
        return list(dict.fromkeys(groups.values()))

    @property
    def unpacked(self) -> list[str]:
        """The layers of the blocks that stay wider."""
        return [name_of(path[:-1]) for path in self.layers if path not in self.schemes]

    @property
    def misleads_transformers(self) -> bool:
        """Whether it has experts that transformers does not unpack as the layout defines them."""
        found = {self.schemes[path].name if path in self.schemes else None for path in self._experts}
        return not self.suits_transformers and (len(found) > 1 or bool(found - {None, "mxfp4", "mxfp4_w4a16"}))

    @property
    def _experts(self) -> set[Path]:
        return {path for path, layer in self.layers.items() if layer.is_stacked}

    def is_trained(self, path: Path) -> bool:
        """Whether the model has adapted to values of this kernel that its layout can hold. Those are what to keep, and
        not the master weights."""
        own, format = _weight_format(self.layers[path].recipe), self.schemes[path].format
        kinds = [
            (each.element, each.block, each.is_two_level, each.per_row, each.gain) for each in (own, format) if each
        ]
        return len(kinds) == 2 and kinds[0] == kinds[1]

    def held_amax(self, path: Path, operand: str) -> np.ndarray | None:
        """Returns the static scale that the layer was trained with, for its `input` or its `weight`."""
        layer = self.layers[path]
        if layer.amax is None or not layer.recipe.static_scales:
            return None
        if operand == "input" and not (layer.recipe.fprop and layer.recipe.fprop[0].format.is_two_level):
            return None
        amax = self.read((*path[:-1], "amax", operand))
        return amax if (amax > 0).all() else None

    @property
    def lacks_input_scales(self) -> bool:
        return any(
            each.has_input_scale and self.held_amax(path, "input") is None for path, each in self.schemes.items()
        )

    def matrices(self, path: Path, kernel: np.ndarray) -> np.ndarray:
        """Returns a kernel as [experts, inputs, outputs]. A dense layer counts as one expert."""
        stack = kernel if self.layers[path].is_stacked else kernel[None]
        return stack.reshape(*stack.shape[:2], -1)

    def global_scale(self, path: Path, expert: int) -> np.float32:
        """The factor on all of a matrix's block scales."""
        if not self.schemes[path].format.is_two_level or (self.suits_transformers and self.layers[path].is_stacked):
            return np.float32(1)  # transformers ignores the global scales of experts.
        # vLLM keeps one global scale for a fused layer, and does not requantise its parts.
        group = fused_groups(self.family, self.layers)[path]
        return np.float32(max(_scale(self._format(each), self._amax(each)[expert]) for each in group) or 1)

    def rounded(self, path: Path, matrix: np.ndarray, expert: int) -> jax.Array:
        """Returns the values that `tensors` writes for one matrix of a kernel, as [inputs, outputs]."""
        return _decode(self._encoded(path, matrix, expert), self.schemes[path].format.block).T

    def config(self, theirs: Json) -> Json:
        """The `quantization_config` for `theirs`, the model's config.json."""

        def modules(tensors: list[str]) -> list[str]:
            names = dict.fromkeys(name.removesuffix(".weight") for name in tensors)
            return ["re:" + name.format(r"\d+") + "$" if "{}" in name else name for name in names]

        links = self.family.links(self.model, theirs)
        if sliced := [links[path].names[0] for path in self.schemes if links[path].is_sliced]:
            raise UserError(f"compressed-tensors has no layout for experts that share a tensor, as in {sliced[0]}")
        plain = ("router", "gates", "shared_gate")  # These are linear layers in transformers, and bare matrices here.
        matrices = {path: link for path, link in links.items() if path[-1] in ("kernel", *plain)}
        kept = [name for path, link in matrices.items() if path not in self.schemes for name in link.names]
        kept += [name for name in self.family.placeholders(self.model, theirs) if name.endswith(".weight")]
        usual = self.scheme if self.scheme in self.schemes.values() else next(iter(self.schemes.values()))
        groups = [usual.group(["Linear"])]
        for scheme in (each for each in SCHEMES.values() if each is not usual and each in self.schemes.values()):
            names = [name for path, each in self.schemes.items() if each is scheme for name in links[path].names]
            targets = modules(self.family.unquantized_names(names, theirs))
            groups.append(scheme.group([_EXPERTS] if self.suits_transformers and scheme.name == "fp8" else targets))
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": usual.layout if len(groups) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": modules([self.family.head_tensor, *self.family.unquantized_names(kept, theirs)]),
        }

    def tensors(self, path: Path, link: Link, found: Calibrated) -> Iterator[tuple[str, np.ndarray]]:
        """The tensors of one packed kernel."""
        scheme, kernel = self.schemes[path], self.read(path) if found.kernel is None else found.kernel
        format = scheme.format
        for expert, matrix in enumerate(self.matrices(path, kernel)):
            encoded = self._encoded(path, matrix, expert)
            codes, scales = _pack(encoded, format)
            if format.per_row:
                scales = jnp.asarray(encoded.tensor_scale)[:, None]
            elif format.is_microscaled:
                scales = scales.view(jnp.uint8)
            for suffix, array in ("_packed" if format.element.bits == 4 else "", codes), ("_scale", scales):
                yield from ((name + suffix, part) for name, part in link.split(np.asarray(array).T, expert))
            divisors = {"weight": 1 / np.float32(encoded.tensor_scale)} if format.is_two_level else {}
            if scheme.has_input_scale:
                divisors["input"] = INPUT_REACH / np.float32(found.input_amax or self.held_amax(path, "input"))
            for name in link.names:
                module = name.format(expert).removesuffix(".weight")
                for kind, divisor in divisors.items():
                    yield f"{module}.{kind}_global_scale", np.full(1, divisor, np.float32)

    def _format(self, path: Path) -> Format:
        """The rule by which a kernel is rounded."""
        if path in self.fitted:
            return self.schemes[path].format
        if self.is_trained(path) and (own := _weight_format(self.layers[path].recipe)):
            return own
        return _NVFP4 if self.schemes[path].name == "nvfp4" else self.schemes[path].format

    def _amax(self, path: Path) -> np.ndarray:
        """For each matrix of a kernel, the magnitude that its global scale is set for."""
        if path not in self._amaxes:
            amax = None if path in self.fitted else self.held_amax(path, "weight")
            if bound := self._format(path).bound:
                amax = np.full(self.layers[path].kernel.shape[: self.layers[path].is_stacked], bound)
            elif amax is None:
                amax = np.array([np.abs(matrix).max() for matrix in self.matrices(path, self.read(path))])
            self._amaxes[path] = np.asarray(amax, np.float32).ravel()
        return self._amaxes[path]

    def _encoded(self, path: Path, matrix: np.ndarray, expert: int) -> Encoded:
        format, rows, name = self._format(path), matrix.T, name_of(path[:-1])
        if not np.isfinite(matrix).all():
            raise UserError(f"{name} has weights that are not finite")
        if path in self.fitted and format.is_two_level:  # The search finds the scales that these values already have.
            return _under_scale(rows, self.global_scale(path, expert))[0]
        is_kept = self.is_trained(path) and path not in self.fitted
        if is_kept and scheme_serving(self.layers[path].recipe):  # Training rounded these values, and not the master's.
            rows = rows.astype(self.model.dtype)
        if not format.is_two_level:
            return _encode(rows, format)
        encoded = _encode(rows, format, largest=self._amax(path)[expert])
        if encoded.tensor_scale == (scale := self.global_scale(path, expert)):
            return encoded
        encoded, error = _under_scale(_decode(encoded, format.block) if is_kept else rows, scale)
        if error > _MOST_ERROR:
            raise UserError(
                f"{name} has weights too small for NVFP4 under the global scale that transformers and vLLM need it to "
                f"have: the relative error would be {error:.2f}. Use --quantize fp8."
            )
        return encoded


_encode = jax.jit(encode, static_argnames="format")
_decode = jax.jit(decode, static_argnames="block")
_pack = jax.jit(pack, static_argnames="format")
_scale = jax.jit(lambda format, amax: tensor_scale(format, amax).decode, static_argnums=0)


@jax.jit
def _under_scale(rows: jax.Array, scale: jax.Array) -> tuple[Encoded, jax.Array]:
    """Rounds a matrix to NVFP4 under a given global scale, and gives the relative error.

    The block scales are searched for, since they may lie among E4M3's subnormals, which are far apart.
    """
    rows = rows.astype(jnp.float32) / scale
    block_scales = searched_scales(rows.T, _NVFP4, jnp.ones(rows.shape[1])).T
    steps = jnp.repeat(block_scales, rows.shape[1] // block_scales.shape[1], 1)
    codes = E2M1.round(rows / steps)
    error = jnp.linalg.norm(codes * steps - rows) / jnp.maximum(jnp.linalg.norm(rows), 1e-30)
    return Encoded(codes, block_scales, scale), error


def _weight_format(recipe: Recipe) -> Format | None:
    """The format of the forward pass's weight, unless that is rotated first."""
    return recipe.fprop[1].format if recipe.fprop and not (recipe.basis or recipe.fprop[1].rotation) else None


def _weight_bits(recipe: Recipe) -> int:
    return recipe.fprop[1].format.element.bits if recipe.fprop else 16
