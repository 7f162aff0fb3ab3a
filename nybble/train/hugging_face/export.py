"""`nybble export`: a run's newest checkpoint, as a folder that transformers loads."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from nybble.layers import Transformer
from nybble.train.config.keys import ARCHITECTURE_DEFAULTS, flatten
from nybble.train.data.tokenizer import save_tokenizer
from nybble.train.errors import UserError
from nybble.train.hugging_face.compressed import Compression, Scheme
from nybble.train.hugging_face.files import write_json, write_tensors
from nybble.train.hugging_face.links import links
from nybble.train.hugging_face.settings import config_of
from nybble.train.model import abstract_model
from nybble.train.trained import read_config, read_weights


def export(run: Path, out: Path, dtype: str, scheme: Scheme | None = None) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder")
    config = read_config(run)
    step, parameters, buffers = read_weights(run)
    vocab_size, scaling = len(parameters["embedding"]), config.model.rope_scaling
    theirs = config_of(flatten(config) | {"model.vocab_size": vocab_size}, ARCHITECTURE_DEFAULTS)
    length = max(config.data.seq_len, round(scaling.original_length * scaling.factor) if scaling.kind != "none" else 0)
    arrays = flatten_dict(parameters) | flatten_dict(buffers)
    model = abstract_model(config, vocab_size)
    if compression := None if scheme is None else Compression.of(model, scheme):
        theirs["quantization_config"] = compression.config(links(model, theirs))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
            (draft := Path(scratch, "model")).mkdir()
            end_token = save_tokenizer(config.data, draft)
            more = {"dtype": dtype, "max_position_embeddings": length, "bos_token_id": None, "eos_token_id": end_token}
            write_json(draft / "config.json", theirs | more)
            write_tensors(draft, tensors_of(model, arrays, theirs, dtype, compression))
            draft.replace(out)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from error
    print(f"Step {step} of {run} is in {out}, as {theirs['architectures'][0]}")
    if scheme == "nvfp4" and config.model.moe.experts:
        print("Do not load it with transformers 5.27, which leaves out the global scales of experts in NVFP4.")


def tensors_of(
    model: Transformer,
    arrays: dict[Any, Any],
    config: dict[str, Any],
    dtype: str,
    compression: Compression | None = None,
) -> Iterator[tuple[str, np.ndarray]]:
    """`arrays` are the model's by their paths, and `config` is its `config.json`."""
    has_bias = config["model_type"] == "deepseek_v3"
    for path, link in links(model, config).items():
        array, layer = np.asarray(arrays[path]), path[:-1]
        if path[-2:] == ("mlp", "bias"):
            if not has_bias:
                raise UserError(
                    f"transformers' {config['model_type']} has no router bias, as model.moe.bias_rate gives"
                )
            yield from link.split(array)  # It stays in float32.
            continue
        if path[-1] == "router" and has_bias and (*layer, "bias") not in arrays:
            yield link.names[0].removesuffix("weight") + "e_score_correction_bias", np.zeros(array.shape[1], np.float32)
        if arrays.get((*layer, "is_sparse")):  # Under 2:4 the stored kernel is dense. Pruned blocks are zero already.
            array = array * arrays[*layer, "mask"]
        for expert, matrix in enumerate(array if link.is_stacked else [array]):
            if compression and path in compression.formats:
                yield from compression.tensors(path, link, matrix, expert)
            else:
                yield from link.split(matrix.astype(jnp.dtype(dtype)), expert)
