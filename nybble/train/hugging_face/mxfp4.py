"""The MXFP4 in which gpt-oss is published, read and written. Only the experts' weights are quantised.

In place of a tensor NAME of [experts, inputs, outputs], a file has NAME_blocks of [experts, outputs, inputs / 32, 16],
with two codes in a byte, and NAME_scales of [experts, outputs, inputs / 32], in E8M0.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Self

import jax.numpy as jnp
import numpy as np

from nybble.framework.qtensor import QTensor
from nybble.layers import Transformer
from nybble.layers.layer import Path
from nybble.layers.linear import linear_layers
from nybble.train.errors import UserError
from nybble.train.hugging_face.compressed import Calibrated, Compression
from nybble.train.hugging_face.schemes import SCHEMES, kernel_path
from nybble.train.models.families.settings import Json
from nybble.train.models.family import Family
from nybble.train.models.links import Link

METHOD = "mxfp4"
"""The `quant_method` of its `quantization_config`."""
SCHEME = SCHEMES["mxfp4_w4a16"]
CODES, SCALES = "_blocks", "_scales"
_BYTES = 16
"""The size of one block's codes."""


def dequantize(codes: np.ndarray, scales: np.ndarray, name: str) -> np.ndarray:
    """Returns one expert's matrix in float32, as [inputs, outputs]. Errors call it `name`."""
    if scales.ndim != 2 or codes.shape != (*scales.shape, _BYTES):
        raise UserError(f"{name} has codes of {list(codes.shape)}, which its scales of {list(scales.shape)} do not fit")
    rows = codes.reshape(len(codes), -1)
    quantized = QTensor(rows, scales.view(jnp.float8_e8m0fnu), None, SCHEME.format, -1, 2 * rows.shape[1])  # type: ignore[arg-type]
    return np.asarray(quantized.dequantize()).T


class PackedExperts(Compression):
    """Packs all of the experts, and nothing else."""

    @classmethod
    def of(
        cls,
        family: Family,
        model: Transformer,
        read: Callable[[Path], np.ndarray],
        name: str,
        overrides: Collection[str],
    ) -> Self:
        if name != SCHEME.name:
            raise UserError(
                f"{family.model_type} holds a layer's experts in one tensor, for which compressed-tensors has no "
                f"layout; use --quantize {SCHEME.name}, which writes the MXFP4 that such models are published in"
            )
        layers = {kernel_path(each): layer for each, layer in linear_layers(model).items() if layer.is_stacked}
        if uneven := [size for layer in layers.values() if (size := layer.kernel.shape[1]) % (2 * _BYTES)]:
            raise UserError(f"the experts have {uneven[0]} inputs, and MXFP4 needs a multiple of {2 * _BYTES}")
        return cls(family, model, read, SCHEME, layers, dict.fromkeys(layers, SCHEME))

    def config(self, theirs: Json) -> Json:
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": METHOD, "modules_to_not_convert": kept}

    def tensors(self, path: Path, link: Link, found: Calibrated) -> Iterator[tuple[str, np.ndarray]]:
        arrays = [array for _, array in super().tensors(path, dataclasses.replace(link, inputs_first=False), found)]
        name, codes, scales = link.names[0].removesuffix("[{}]"), np.stack(arrays[::2]), np.stack(arrays[1::2])
        yield name + CODES, codes.reshape(*scales.shape, _BYTES)
        yield name + SCALES, scales
