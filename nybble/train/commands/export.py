"""`nybble export`: a run's checkpoint or a Hugging Face model, as a folder that transformers and vLLM load."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from nybble.layers import Transformer
from nybble.layers.layer import Path as ArrayPath
from nybble.layers.layer import name_of
from nybble.layers.linear import linear_layers
from nybble.train.config import Config
from nybble.train.data import Batch, Tokenizer
from nybble.train.distributed import gpus
from nybble.train.errors import UserError
from nybble.train.hugging_face.compressed import Calibrated, Compression
from nybble.train.hugging_face.destination import drafting
from nybble.train.hugging_face.files import (
    CONFIG,
    FACTS,
    GENERATION,
    TOKENIZER,
    read_json,
    source_files,
    vocabulary,
    write_json,
    write_tensors,
)
from nybble.train.hugging_face.generation_config import with_tokens
from nybble.train.hugging_face.model_config import config_of, vllm_differences
from nybble.train.hugging_face.peft import Adapters
from nybble.train.hugging_face.schemes import SCHEMES, SchemeName
from nybble.train.hugging_face.settings import family_of, with_defaults
from nybble.train.models.building import abstract_model
from nybble.train.models.families.settings import Json
from nybble.train.models.links import check_links
from nybble.train.post_training.blocks import calibration_batches
from nybble.train.post_training.calibration import calibrate
from nybble.train.post_training.plan import WINDOWS, Method, Protection, Quantizing, average_bits, plan
from nybble.train.post_training.stored import StoredModel
from nybble.train.run.run_storage import names_a_run
from nybble.train.run.trained import Trained, open_model, open_run
from nybble.train.section import with_keys
from nybble.train.storage.remote import Remote, is_url


@dataclasses.dataclass(frozen=True)
class Request:
    """How to write a model."""

    dtype: str | None = None
    """That of the weights that are not packed. By default it is a Hugging Face model's own, and a run's is float32."""
    quantizing: Quantizing | None = None
    windows: int = WINDOWS
    """How many sequences of `data.train` calibrate."""


def export(
    source: str | Path | Remote,
    out: Path,
    dtype: str | None = None,
    scheme: SchemeName | None = None,
    adapter: bool = False,
    *,
    overrides: Sequence[str] = (),
    method: Method | None = None,
    windows: int | None = None,
    bits: float | None = None,
    protect: Protection | None = None,
) -> None:
    """`source` is a run's folder, with or without `:STEP`, or a Hugging Face model. The rest are the options."""
    source, has_text = str(source), any(each.startswith(("data.train", "data=")) for each in overrides)
    if adapter and scheme:
        raise UserError("--adapter writes no base model, so there is nothing for --quantize to pack")
    if not scheme and (method or windows or bits is not None or has_text):
        raise UserError("--method, --windows, --bits and data.train are for quantising, so they need --quantize")
    if protect and bits is None:
        raise UserError("--protect needs --bits, which says how much to protect")
    request = Request(
        dtype, scheme and Quantizing(scheme, method, bits, protect or "mxfp8", has_text), windows or WINDOWS
    )
    with drafting(out) as draft:
        if adapter or names_a_run(source):
            trained = open_run(source, overrides)
            notes = (
                write_adapters(trained, draft, dtype or "float32") if adapter else write_model(trained, draft, request)
            )
            source = f"Step {trained.step} of {trained.location}"
        else:
            notes = _write_pretrained(source, overrides, draft, request)
    kind = "a PEFT adapter" if adapter else read_json(out / CONFIG)["architectures"][0]
    print(f"{source} is in {out}, as {kind}", *notes, sep="\n")


def write_adapters(trained: Trained, folder: Path, dtype: str) -> list[str]:
    """Writes the adapters and the tokenizer. Returns what the user should know about them."""
    config, arrays, base = trained.config, _arrays(trained), trained.pretrained_base
    if not config.lora.rank:
        raise UserError("this run has no adapters, since its lora.rank is 0; export it without --adapter")
    vocab_size, source = len(arrays["embedding",]), trained.source_files.get(CONFIG)
    theirs = config_of(config, vocab_size, json.loads(source) if source else None)
    model = abstract_model(config, vocab_size)
    family = family_of(theirs)
    check_links(links := family.links(model, theirs), model, f"the Hugging Face form of {family.architecture}")
    Adapters(model, links, arrays, config.lora).write(folder, jnp.dtype(dtype), base)
    trained.tokenizer.save(folder)
    notes = [] if base else ["It names no base model, since the run did not start from a Hugging Face model as it is."]
    if bits := _fewest_adapted_bits(model):
        notes.append(f"It was trained on the base model's weights as rounded to {bits} bits.")
    return notes


def write_model(trained: Trained, folder: Path, request: Request) -> list[str]:
    """Writes a run's configs, tokenizer and weights. Returns what the user should know about them."""
    config, stored, tokenizer = trained.config, StoredModel.of_run(trained), trained.tokenizer
    source = {name: json.loads(content) for name, content in trained.source_files.items()}
    theirs = _their_config(config, stored.vocab_size, source)
    if quantizing := request.quantizing:
        bits = _fewest_adapted_bits(abstract_model(config, stored.vocab_size)) if config.lora.rank else None
        if bits and bits <= SCHEMES[quantizing.scheme].format.element.bits:
            raise UserError(
                f"the adapters are far smaller than the steps between the base model's {bits}-bit values, so "
                f"--quantize {quantizing.scheme} would round them away; export without it, or with --adapter"
            )

    tokenizer.save(folder)
    ids = vocabulary(folder / TOKENIZER)
    moved = {int(token): ids.get(spelling) for token, spelling in source.get(FACTS, {}).get("spellings", {}).items()}
    theirs, generation = with_tokens(
        theirs,
        source.get(GENERATION),
        start=tokenizer.start_token,
        stops=trained.stop_tokens,
        pad=ids.get(tokenizer.special_tokens.get("pad_token", ""), tokenizer.end_token),
        moved=moved,
    )
    _raise_tokenizer_limit(folder, with_defaults(theirs)["max_position_embeddings"], source.get(CONFIG))
    write_json(folder / GENERATION, generation)

    def text() -> list[Batch]:
        is_named = quantizing and quantizing.has_text
        return _text(config if is_named else trained.with_training_data, tokenizer, request.windows)

    name = f"{_absolute(str(trained.location))}:{trained.step}"
    return _write_weights(stored, name, theirs, folder, request.dtype or "float32", quantizing, text)


def _write_pretrained(name: str, overrides: Sequence[str], folder: Path, request: Request) -> list[str]:
    """Writes a Hugging Face model, whose configs change only in what they say of the weights."""
    (config, tokenizer, _), quantizing = open_model(name, overrides), request.quantizing
    source = {file: json.loads(content) for file, content in source_files(name).items()}
    stored = StoredModel.of_pretrained(config, config.model.vocab_size or tokenizer.vocab_size)
    # Calibration's sequences say nothing of the length that the model can read.
    theirs = _their_config(with_keys(config, {"data.seq_len": 1}), stored.vocab_size, source)
    tokenizer.save(folder)
    if GENERATION in source:
        write_json(folder / GENERATION, source[GENERATION])

    def text() -> list[Batch]:
        if not (quantizing and quantizing.has_text):
            raise UserError("that needs text to calibrate on: add data.train=... to the command")
        return _text(config, tokenizer, request.windows)

    dtype = request.dtype or stored.read(("embedding",)).dtype.name
    return _write_weights(stored, _absolute(name), theirs, folder, dtype, quantizing, text)


def _their_config(config: Config, vocab_size: int, source: dict[str, Json]) -> Json:
    """Returns the `config.json` of the unquantised model. `source` has the configs of the one that it started from."""
    theirs = config_of(config, vocab_size, source.get(CONFIG))
    theirs.pop("quantization_config", None)
    if source.get(FACTS, {}).get("has_prediction_layers"):  # They were not loaded, and the export does not hold them.
        theirs |= {"num_nextn_predict_layers": 0} | {name: 0 for name in theirs if name == "num_mtp_layers"}
    return theirs


def _text(config: Config, tokenizer: Tokenizer, windows: int) -> list[Batch]:
    gpus.refuse_cpu_fallback()
    batches = calibration_batches(config, tokenizer, windows)
    count, names = sum(len(batch.inputs) for batch in batches), ", ".join(each.name for each in config.data.train)
    print(f"Calibrating on {count:,} sequences of {config.data.seq_len:,} tokens from {names}", flush=True)
    return batches


def _write_weights(
    stored: StoredModel,
    name: str,
    theirs: Json,
    folder: Path,
    dtype: str,
    quantizing: Quantizing | None,
    text: Callable[[], list[Batch]],
) -> list[str]:
    """Writes `config.json` and the weights of the model called `name`. `text` reads the calibration text."""
    family, text, load_as, origin = family_of(theirs), functools.cache(text), dtype, theirs.pop("nybble", None)
    check_links(family.links(stored.model, theirs), stored.model, f"the Hugging Face form of {family.architecture}")
    notes, compression = [f"vLLM {difference}." for difference in vllm_differences(theirs)], None
    calibrated: Iterator[dict[ArrayPath, Calibrated]] = itertools.repeat({})
    if quantizing:
        compression, protected = plan(stored, family, quantizing, text)
        notes += [*_describe(compression, dtype, lists_layers=quantizing.bits is None), *protected]
        theirs["quantization_config"] = compression.config(theirs)
        # Distillation takes its teacher from this. Weights that have adapted to four bits are no teacher.
        if not any(compression.is_trained(path) and each.bits < 8 for path, each in compression.schemes.items()):
            origin = {"quantized_from": name}
        elif teacher := stored.config.objective.teacher:
            origin = origin or {"quantized_from": _absolute(teacher)}
        theirs |= {"nybble": origin} if origin else {}
        if compression.scheme.name != "fp8":  # compressed-tensors unpacks to bfloat16, and any other type would fail.
            load_as = "bfloat16"
        if compression.fitted or compression.lacks_input_scales:
            calibrated = _reported(calibrate(stored, compression, text()), len(stored.model.blocks))
    theirs |= dict.fromkeys([key for key in ("dtype", "torch_dtype") if key in theirs] or ["dtype"], load_as)
    write_json(folder / CONFIG, theirs)
    write_tensors(folder, _tensors(stored, theirs, dtype, compression, calibrated))
    return notes


def _describe(compression: Compression, dtype: str, lists_layers: bool) -> Iterator[str]:
    scheme, fitted = compression.scheme, len(compression.fitted)
    yield (
        f"It is quantised as {scheme.name}, with {average_bits(compression):.3g} bits for each weight of the blocks. "
        f"GPTQ fitted {fitted} layers, and {len(compression.schemes) - fitted} were rounded to nearest."
    )
    others = [
        f"{name_of(path[:-1])} in {each.name}" for path, each in compression.schemes.items() if each is not scheme
    ]
    if lists_layers and compression.unpacked:
        yield f"These layers stay in {dtype}, since their recipes keep them wider: {', '.join(compression.unpacked)}."
    if others and compression.suits_transformers and lists_layers:
        yield "Any other experts are in FP8, since transformers cannot read NVFP4 experts beside wider ones."
    elif others and lists_layers:
        yield f"These layers follow their own recipes: {', '.join(others)}."
    if compression.misleads_transformers:
        yield "Use vLLM or nybble. transformers 5.27 misreads these experts, unlike those of nvfp4 or fp8."


def _reported[T](blocks: Iterator[T], count: int) -> Iterator[T]:
    for done, block in enumerate(blocks, 1):
        print(f"Quantised block {done} of {count}", flush=True)
        yield block


def _absolute(name: str) -> str:
    """A folder's name that holds in any working directory. The name of a model on the Hub, or a URL, stays as it is."""
    return str(path.resolve()) if not is_url(name) and (path := Path(name).expanduser()).is_dir() else name


def _arrays(trained: Trained) -> dict[ArrayPath, np.ndarray]:
    parameters, buffers = trained.weights
    return flatten_dict(parameters) | flatten_dict(buffers)


def _fewest_adapted_bits(model: Transformer) -> int | None:
    """Returns the bits of the narrowest quantised kernel that has an adapter, if there is one."""
    adapted = (layer.stored_bits for layer in linear_layers(model).values() if layer.adapter is not None)
    return min((bits for bits in adapted if bits and bits < 16), default=None)


def _raise_tokenizer_limit(folder: Path, length: int, source: Json | None) -> None:
    """Where training lengthened the context, the tokenizer's old limit would still cut prompts short."""
    settings = read_json(path := folder / "tokenizer_config.json")
    is_longer = source is None or length > with_defaults(source)["max_position_embeddings"]
    if is_longer and (settings.get("model_max_length") or length) < length:
        write_json(path, settings | {"model_max_length": length})


def _tensors(
    stored: StoredModel,
    config: Json,
    dtype: str,
    compression: Compression | None,
    calibrated: Iterator[dict[ArrayPath, Calibrated]],
) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor with its name. `config` is the `config.json`, and `calibrated` has an entry for each block."""
    family = family_of(config)
    links = family.links(stored.model, config)

    def tensors_of(paths: list[ArrayPath], found: dict[ArrayPath, Calibrated]) -> Iterator[tuple[str, np.ndarray]]:
        for path, link in ((path, links[path]) for path in paths):
            if compression and path in compression.schemes:
                yield from compression.tensors(path, link, found.get(path, Calibrated()))
                continue
            array, own = stored.read(path), np.float32 if link.keeps_float32 else jnp.dtype(dtype)
            for expert, matrix in enumerate(array if link.is_stacked else [array]):
                yield from ((name, tensor.astype(own)) for name, tensor in link.split(matrix, expert))

    yield from tensors_of([path for path in links if path[0] != "blocks"], {})
    for index, found in zip(range(len(stored.model.blocks)), calibrated, strict=False):
        yield from tensors_of([path for path in links if path[:2] == ("blocks", index)], found)
    for name, shape in family.placeholders(stored.model, config).items():
        yield name, np.zeros(shape, np.float32)
