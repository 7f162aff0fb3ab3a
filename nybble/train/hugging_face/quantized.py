"""Reads a quantised model in the layouts of compressed-tensors and of ModelOpt, as vLLM reads it, and in those
of `mxfp4.py` and `blockwise_fp8.py`."""

import functools
import re
import warnings
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np

from nybble.framework.formats import E4M3
from nybble.framework.qtensor import QTensor
from nybble.framework.recipes import Recipe
from nybble.layers import Transformer
from nybble.layers.layer import Path, name_of
from nybble.layers.linear import linear_layers
from nybble.train.errors import UserError
from nybble.train.hugging_face import blockwise_fp8, mxfp4
from nybble.train.hugging_face.files import Tensors, read_config, split_slice
from nybble.train.hugging_face.schemes import (
    INPUT_REACH,
    MODELOPT_SCHEMES,
    SCHEMES,
    Scheme,
    fused_groups,
    kernel_path,
)
from nybble.train.hugging_face.settings import family_of
from nybble.train.models.families.settings import Json
from nybble.train.models.family import Family
from nybble.train.models.links import Link

_GLOBAL_SCALES = {"weight": ("weight_global_scale", "weight_scale_2"), "input": ("input_global_scale", "input_scale")}
"""Their names in compressed-tensors, which stores divisors, and in ModelOpt, which stores factors."""


def unquantized_source(model: str) -> str | None:
    """Returns the model or the checkpoint from which `nybble export` made this quantised model, if it did."""
    record = read_config(model).get("nybble")
    return str(record["quantized_from"]) if isinstance(record, dict) and record.get("quantized_from") else None


class ServedTensors:
    """A model's tensors by the names that they would have unquantised, and how it quantises each of our layers.

    Attributes:
        names: The tensors, with one `weight` for the codes and the scales of a quantised matrix, and with a name for
            each slice of a tensor that holds all of a layer's experts.
        links: The family's links, each in the form that the files have.
        schemes: The scheme of each quantised kernel, by its path in `model`.
    """

    def __init__(self, source: str, model: Transformer) -> None:
        config, self.source, self._files = read_config(source), source, Tensors(source)
        self.names: set[str] = set(self._files.shards)
        self.schemes: dict[Path, Scheme] = {}
        self._kernels: dict[str, tuple[Path, int]] = {}
        family = family_of(config)
        self.links = {path: self._present(link) for path, link in family.links(model, config).items()}
        sliced = (name for link in self.links.values() if link.is_sliced for name in link.names)
        for stack in self.names & {name.removesuffix("[{}]") for name in sliced}:
            self.names ^= {stack, *self._slices(stack, stack)}
        self._method = _method(config)
        if not (settings := config.get("quantization_config")):
            return
        if self._method == blockwise_fp8.METHOD:
            self._block = blockwise_fp8.block_size(settings)
            self.names -= {name + blockwise_fp8.SCALES for name in self._files.shards}
        elif self._method == mxfp4.METHOD:
            self._find_mxfp4()
        else:
            self._find_schemes(settings, family, model)

    def _find_mxfp4(self) -> None:
        for path, link in self.links.items():
            stack = link.names[0].removesuffix("[{}]")
            if link.is_sliced and stack + mxfp4.CODES in self.names:
                self.schemes[path] = mxfp4.SCHEME
                self.names -= {stack + mxfp4.CODES, stack + mxfp4.SCALES}
                self.names |= self._slices(stack, stack + mxfp4.CODES)

    def _slices(self, name: str, stored: str) -> set[str]:
        return {f"{name}[{index}]" for count in self._files.shape(stored)[:1] for index in range(count)}

    def _find_schemes(self, settings: Json, family: Family, model: Transformer) -> None:
        self._is_modelopt, finder = _is_modelopt(settings), _scheme_finder(settings)

        def scheme_of(module: str) -> Scheme:
            return finder(self._files.stored_names[f"{module}.weight_scale"].removesuffix(".weight_scale"))

        layers = {kernel_path(name): layer for name, layer in linear_layers(model).items()}
        self._groups = fused_groups(family, layers)
        self._experts = {path: layer.kernel.shape[0] if layer.is_stacked else 1 for path, layer in layers.items()}
        self._global_scale = functools.cache(self._read_global_scale)
        for path in filter(self.links.__contains__, layers):
            modules = {each: expert for expert in range(self._experts[path]) for each in self._modules([path], expert)}
            found = [scheme_of(each) if f"{each}.weight_scale" in self.names else None for each in modules]
            if any(scheme is not found[0] for scheme in found):
                layer = name_of(path[:-1])
                raise UserError(f"{self.source} quantises the parts of {layer} differently, which vLLM refuses")
            if scheme := found[0]:
                self.schemes[path] = scheme
                self._kernels |= {f"{module}.weight": (path, expert) for module, expert in modules.items()}
        parts = "weight_packed", "weight_scale", "weight_shape", *_GLOBAL_SCALES["weight"], *_GLOBAL_SCALES["input"]
        self.names -= {name.removesuffix("weight") + part for name in self._kernels for part in parts}
        self.names |= self._kernels.keys()

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor, or in float32 the values that a quantised matrix stands for."""
        whole, index = split_slice(name)
        at, stored = "" if index is None else f"[{index}]", self._files.shards
        if self._method == mxfp4.METHOD and whole + mxfp4.CODES in stored:
            codes, scales = (self._checked(whole + part + at, "uint8") for part in (mxfp4.CODES, mxfp4.SCALES))
            return mxfp4.dequantize(codes, scales, f"{self.source}: {name}")
        if self._method == blockwise_fp8.METHOD and whole + blockwise_fp8.SCALES in stored:
            codes = self._checked(name, "float8_e4m3fn")
            scales = self._checked(whole + blockwise_fp8.SCALES + at, "float32", "float16", "bfloat16")
            return blockwise_fp8.dequantize(codes, scales, self._block, f"{self.source}: {name}")
        if name not in self._kernels:
            return self._checked(name, "float32", "float16", "bfloat16")
        (path, expert), module = self._kernels[name], name.removesuffix(".weight")
        format = self.schemes[path].format
        is_packed = format.element.bits == 4
        codes = self._checked(
            f"{module}.weight_packed" if is_packed and not self._is_modelopt else name,
            "uint8" if is_packed else "float8_e4m3fn",
        )
        scales, inputs = self._block_scales(module, path), codes.shape[-1] * 8 // format.element.bits
        if format.per_row and scales.size == len(codes):
            return codes.astype(np.float32) * scales.astype(np.float32).reshape(-1, 1)
        if not format.block or codes.ndim != 2 or scales.shape != (len(codes), inputs / format.block):
            raise UserError(f"{self.source}: {name}_scale is {list(scales.shape)}, which does not fit its codes")
        global_scale = self._global_scale("weight", self._groups[path], expert) if format.is_two_level else None
        scales = scales.view(jnp.float8_e8m0fnu) if format.is_microscaled else scales
        return np.asarray(QTensor(codes, scales, global_scale, format, -1, inputs).dequantize())  # type: ignore[arg-type]

    def static_scales(self, path: Path, recipe: Recipe) -> dict[str, np.ndarray]:
        """Returns what the files give of the `amax` of a kernel's layer, which is to run under `recipe`."""
        if path not in self.schemes or not (scheme := self.schemes[path]).format.is_two_level:
            return {}
        reach = (recipe.fprop[1].format if recipe.fprop and recipe.static_scales else scheme.format).reach
        experts, group = range(self._experts[path]), self._groups[path]
        weight = [reach * self._global_scale("weight", group, expert) / self._slack(path, expert) for expert in experts]
        found = {"weight": np.array(weight if self.links[path].is_stacked else weight[0])}
        if scheme.has_input_scale:  # All experts take the widest range, as in vLLM's FlashInfer kernels.
            found["input"] = np.array(INPUT_REACH * max(self._global_scale("input", group, n) for n in experts))
        return {name: value.astype(np.float32) for name, value in found.items()}

    def _present(self, link: Link) -> Link:
        """The first of a link's forms that the files have, or else the link itself."""
        form: Link | None = link
        while form:
            first = split_slice(form.names[0].format(0))[0]
            if first in self._files.shards or f"{first}_packed" in self._files.shards:
                return form
            form = form.otherwise
        return link

    def _slack(self, path: Path, expert: int) -> float:
        """A power of two to move from a global scale of 1 to the block scales. They then leave E4M3's subnormals, among
        which rounding the same values again could change them."""
        if self._global_scale("weight", self._groups[path], expert) != 1:
            return 1
        largest = max(self._block_scales(module, path).max() for module in self._modules(self._groups[path], expert))
        return 2 ** np.floor(np.log2(E4M3.largest / float(largest))) if largest > 0 else 1

    def _modules(self, paths: Iterable[Path], expert: int) -> list[str]:
        return [name.format(expert).removesuffix(".weight") for path in paths for name in self.links[path].names]

    def _block_scales(self, module: str, path: Path) -> np.ndarray:
        format = self.schemes[path].format
        wide = ("float32", "float16", "bfloat16") if format.per_row else ("uint8",)
        return self._checked(f"{module}.weight_scale", *("float8_e4m3fn",) if format.is_two_level else wide)

    def _read_global_scale(self, kind: str, group: tuple[Path, ...], expert: int) -> np.float32:
        """Returns the factor for matrices that vLLM fuses. It keeps the largest stored number, whatever that means."""
        names = [f"{module}.{_GLOBAL_SCALES[kind][self._is_modelopt]}" for module in self._modules(group, expert)]
        stored = np.concatenate([self._checked(name, "float32", "float16", "bfloat16").ravel() for name in names])
        largest = np.float32(stored.max(initial=0))
        if not 0 < largest < np.inf:
            raise UserError(f"{self.source}: {names[0]} is {largest}, so that layer was never calibrated")
        if (stored != largest).any():
            warnings.warn(
                f"{self.source} has unequal {kind} scales in layers that vLLM fuses. As in vLLM, the largest is used.",
                stacklevel=2,
            )
        return largest if self._is_modelopt else 1 / largest

    def _checked(self, name: str, *dtypes: str) -> np.ndarray:
        name, index = split_slice(name)
        if name not in self._files.shards:
            raise UserError(f"{self.source} lacks the tensor {name}")
        if (tensor := self._files.read(name, index)).dtype.name not in dtypes:
            raise UserError(f"{self.source}: {name} is in {tensor.dtype}, and must be in {' or '.join(dtypes)}")
        return tensor


def check_quantization(config: Json) -> None:
    """Raises unless the model is unquantised, or quantised by a method that can be read."""
    if _method(config) == blockwise_fp8.METHOD:
        blockwise_fp8.block_size(config["quantization_config"])
    elif config.get("quantization_config") and _method(config) != mxfp4.METHOD:
        _scheme_finder(config["quantization_config"])


def has_served_precision(config: Json) -> bool:
    """Whether the model's layers are given the recipes that it is served in. Otherwise it is read as plain weights."""
    return bool(config.get("quantization_config")) and _method(config) != blockwise_fp8.METHOD


def _method(config: Json) -> object:
    settings = config.get("quantization_config")
    return settings.get("quant_method") if isinstance(settings, dict) else None


def _scheme_finder(settings: Json) -> Callable[[str], Scheme]:
    """Returns a function that gives the scheme of a module that has scales, from a `quantization_config`."""
    try:
        targets = _modelopt_targets(settings) if _is_modelopt(settings) else _compressed_targets(settings)
        patterns = {re.compile(name[3:]): scheme for name, scheme in targets.items() if name.startswith("re:")}
    except (TypeError, AttributeError, KeyError, re.error) as error:
        raise UserError(f"the quantization_config is malformed: {error!r}") from error

    def find(module: str) -> Scheme:
        matches = (scheme for pattern, scheme in patterns.items() if pattern.match(module))
        if scheme := targets.get(module) or next(matches, None) or targets.get("Linear"):
            return scheme
        raise UserError(f"{module} has scales, but the quantization_config gives it no scheme")

    return find


def _is_modelopt(settings: Json) -> bool:
    return str(settings.get("quant_method")).startswith("modelopt")


def _modelopt_targets(settings: Json) -> dict[str, Scheme]:
    def scheme(entry: Json) -> Scheme:
        found = MODELOPT_SCHEMES.get(str(entry["quant_algo"]).upper())
        if found is None or (found.format.block and entry.get("group_size") not in (None, found.format.block)):
            raise UserError(
                f"a quantization_config with ModelOpt's {entry['quant_algo']} and group_size {entry.get('group_size')} "
                f"is not implemented; those that are: {', '.join(MODELOPT_SCHEMES)}"
            )
        return found

    settings = settings.get("quantization", settings)
    if settings["quant_algo"] != "MIXED_PRECISION":
        return {"Linear": scheme(settings)}
    # An entry may name a layer's experts as a whole.
    return {rf"re:{re.escape(name)}(\.|$)": scheme(entry) for name, entry in settings["quantized_layers"].items()}


def _compressed_targets(settings: Json) -> dict[str, Scheme]:
    def essence(arguments: Json | None) -> tuple[object, ...] | None:
        if not arguments:
            return None
        size = arguments.get("group_size") if "group" in arguments["strategy"] else None
        return arguments["type"], arguments["num_bits"], arguments["strategy"], size, bool(arguments.get("dynamic"))

    def scheme(group: Json) -> Scheme:
        given = essence(group.get("weights")), essence(group.get("input_activations"))
        for each in SCHEMES.values():
            # vLLM quantises the inputs of MXFP8 weights, whether or not the config says so.
            inputs = [essence(each.inputs), *[None] * (each.name == "mxfp8")]
            if given[0] == essence(each.weights) and given[1] in inputs and not group.get("output_activations"):
                return each
        raise UserError(
            f"a quantization_config with weights as {given[0]} and inputs as {given[1]} is not implemented; NVFP4, "
            "MXFP4, MXFP8 and FP8 with a scale for each output and each token are"
        )

    if (method := settings.get("quant_method")) != "compressed-tensors":
        raise UserError(
            f"a quantization_config with quant_method {method} is not implemented; compressed-tensors, modelopt, "
            "mxfp4 and fp8 are"
        )
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise UserError("a quantization_config with a transform_config, which rotates activations, is not implemented")
    return {target: scheme(group) for group in settings["config_groups"].values() for target in group["targets"]}
