"""A model's files, in a folder or on the Hub. Weights are read from safetensors alone, and nothing is executed."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from nybble.train.errors import UserError
from nybble.train.hugging_face.generation_config import token_ids
from nybble.train.hugging_face.settings import family_of, prediction_layers
from nybble.train.models.families.settings import Json

CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer.json"
FACTS = "facts.json"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MODELOPT = "hf_quant_config.json"
_SHARD_BYTES = 5 * 10**9
_NESTING = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
"""What a multimodal model adds to the names of its text model's tensors."""
_SLICE = re.compile(r"(.*)\[(\d+)\]")
"""The name of one expert's slice of a tensor that holds them all."""


def _text_config(model: str) -> Json:
    """Returns `config.json` as its family would write it, which for a multimodal model is that of its text model."""
    config = read_json(_fetch(model, CONFIG) or _missing(model, CONFIG))
    family = family_of(config)
    return config if config["model_type"] == family.model_type else family.text_config(config)


def read_config(model: str) -> Json:
    """Returns the text model's `config.json`, with the `quantization_config` even if ModelOpt wrote that apart."""
    config = _text_config(model)
    if not config.get("quantization_config") and (path := _fetch(model, _MODELOPT)):
        config["quantization_config"] = {"quant_method": "modelopt"} | read_json(path)
    return config


def source_files(model: str) -> dict[str, bytes]:
    """What an export needs of the model that a run starts from, by file name.

    That is its `config.json`, its `generation_config.json` if it has one, and a file of our own. The last says how its
    tokenizer spells the tokens that those two name, and whether it has layers for multi-token prediction.
    """
    configs = {CONFIG: _text_config(model)}
    configs |= {GENERATION: read_json(path)} if (path := _fetch(model, GENERATION)) else {}
    named = {token for config in configs.values() for token in token_ids(config)}
    tokenizer, extra = _fetch(model, TOKENIZER), prediction_layers(configs[CONFIG])
    ids = vocabulary(tokenizer) if tokenizer else {}
    facts = {
        "spellings": {token: spelling for spelling, token in ids.items() if token in named},
        "has_prediction_layers": bool(extra) and any(name.startswith(extra) for name in Tensors(model).shards),
    }
    return {name: json.dumps(content).encode() for name, content in (configs | {FACTS: facts}).items()}


def vocabulary(path: Path) -> dict[str, int]:
    """The id of each token in a `tokenizer.json`. A Unigram model lists its tokens in order, each with a score."""
    tokenizer = read_json(path)
    try:
        tokens = tokenizer["model"]["vocab"]
        ids = tokens if isinstance(tokens, dict) else {entry[0]: index for index, entry in enumerate(tokens)}
        return ids | {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or []}
    except (LookupError, TypeError) as error:
        raise UserError(f"{path} is not a Hugging Face tokenizer.json: {error!r}") from error


class Tensors:
    """A model's weights by name. Each is read, and its shard downloaded, when it is asked for.

    Those of a multimodal model's text model have the names that they would have by themselves.
    """

    def __init__(self, model: str) -> None:
        self.model, self._fetch = model, functools.cache(functools.partial(_fetch, model))
        if index := _fetch(model, _INDEX):
            shards = read_json(index).get("weight_map", {})
            if not isinstance(shards, dict) or not all(map(_is_plain_name, shards.values())):
                raise UserError(f"{index} must map each tensor to a .safetensors file in its own folder")
        else:
            with self._open(_SINGLE) as file:
                shards = dict.fromkeys(file.keys(), _SINGLE)
        self.stored_names: dict[str, str] = {_NESTING.sub("", name): name for name in shards}
        if len(self.stored_names) < len(shards):
            raise UserError(f"{model} has the same tensor both inside language_model and outside it")
        self.shards: dict[str, str] = {name: shards[stored] for name, stored in self.stored_names.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        with self._entry(name) as (_, entry):
            return tuple(entry.get_shape())

    def read(self, name: str, index: int | None = None) -> np.ndarray:
        """Returns a tensor, or only its slice at `index`."""
        with self._entry(name) as (file, entry):
            if (dtype := entry.get_dtype()) == "F8_E4M3":
                return self._read_fp8(name)[... if index is None else index]
            if dtype.startswith(("F8", "F6", "F4")):
                raise UserError(f"{self.model}: {name} is in {dtype}, and of narrow floats only F8_E4M3 is read")
            return file.get_tensor(self.stored_names[name]) if index is None else entry[index : index + 1][0]

    @contextlib.contextmanager
    def _entry(self, name: str) -> Iterator[tuple[safetensors.safe_open, Any]]:
        with self._open(self.shards[name]) as file:
            try:
                yield file, file.get_slice(self.stored_names[name])
            except safetensors.SafetensorError as error:
                raise UserError(f"{self.model}: cannot read {name} from {self.shards[name]}: {error}") from error

    def _read_fp8(self, name: str) -> np.ndarray:
        """The library cannot give NumPy this type, so it only checks the file, and the bytes are read here."""
        with Path(str(self._fetch(self.shards[name]))).open("rb") as file:
            entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[self.stored_names[name]]
            start, end = entry["data_offsets"]
            codes = np.fromfile(file, np.uint8, end - start, offset=start)
        return codes.view(ml_dtypes.float8_e4m3fn).reshape(entry["shape"])

    def _open(self, shard: str) -> safetensors.safe_open:
        path = self._fetch(shard) or _missing(self.model, f"{shard}, and weights are read from safetensors only")
        try:
            return safetensors.safe_open(path, "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"cannot read {path}: {error}") from error


def split_slice(name: str) -> tuple[str, int | None]:
    """Turns `NAME[3]` into the name and the index. Any other name has no index."""
    return (match[1], int(match[2])) if (match := _SLICE.fullmatch(name)) else (name, None)


def _stacked(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
    """Joins each run of slices into the tensor that they are of."""
    for name, run in itertools.groupby(tensors, lambda each: split_slice(each[0])[0]):
        names, parts = zip(*run, strict=True)
        yield name, parts[0] if names[0] == name else np.stack(parts)


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Holds one shard in memory at a time."""
    shards: dict[str, str] = {}
    held: dict[str, np.ndarray] = {}
    total = flushed = 0

    def flush() -> None:
        path = folder / f"model-{len(set(shards.values())) + 1:05}.safetensors"
        save_tensors(path, held)
        shards.update(dict.fromkeys(held, path.name))
        held.clear()

    for name, tensor in _stacked(tensors):
        if held and total - flushed + tensor.nbytes > _SHARD_BYTES:
            flush()
            flushed = total
        held[name], total = np.ascontiguousarray(tensor), total + tensor.nbytes
    flush()
    if len(names := set(shards.values())) == 1:
        (folder / names.pop()).rename(folder / _SINGLE)
    else:
        write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": shards})


def save_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    path.touch()
    mode = path.stat().st_mode  # This follows the umask, whereas the library makes a file that is private.
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    if path.stat().st_mode != mode:  # A file system that has no modes may refuse to set one.
        path.chmod(mode)


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _fetch(model: str, name: str) -> Path | None:
    """None if the model has no such file."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if model.startswith((".", "/", "~")):
        raise UserError(f"there is no folder {model}")
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except Exception as error:  # The client's network errors have no common base.
        is_absent = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
        if is_absent or (
            name in (_INDEX, _MODELOPT, GENERATION, TOKENIZER) and isinstance(error, LocalEntryNotFoundError)
        ):
            return None  # Offline, a file that was never fetched cannot be told from one that does not exist.
        raise UserError(
            f"{model!r} is no folder, and the Hugging Face Hub did not supply its {name}: {error}"
        ) from error


def _missing(model: str, what: str) -> Path:
    raise UserError(f"{model} has no {what}")


def _is_plain_name(shard: object) -> bool:
    return isinstance(shard, str) and shard.endswith(".safetensors") and not {"/", "\\", "\0"} & set(shard)


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object")
    return content
