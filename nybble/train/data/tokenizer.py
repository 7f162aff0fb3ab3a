"""Text to token ids, as UTF-8 bytes or with a Hugging Face tokenizer."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nybble.train.data.chat import CHATML, ChatTemplate
from nybble.train.data.config import BYTES, DataConfig
from nybble.train.errors import UserError

# UTF-8 never uses this byte, so it can end documents without a 257th token.
_END_BYTE = 0xFF
_TEMPLATE_FILE = "chat_template.jinja"
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """An encoder that adds no tokens of its own. `identity` differs whenever the ids might."""

    identity: str
    vocab_size: int
    end_token: int
    encode_batch: Callable[[list[str]], list[np.ndarray]]
    decode: Callable[[list[int]], str]
    chat_template: ChatTemplate | None


def load_tokenizer(name: str, end_token: str | int | None = None, chat_template: str | None = None) -> Tokenizer:
    """Loads what `data.tokenizer` names. The other arguments are the `data` keys of their names."""
    if name == BYTES:
        vocabulary = {chr(byte): byte for byte in range(128)}
        end = _token_id(_END_BYTE if end_token is None else end_token, vocabulary, 256)
        return Tokenizer(
            BYTES,
            256,
            end,
            lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts],
            lambda ids: bytes(ids).decode(errors="replace"),
            _chat_template(chat_template, None),
        )

    path = _locate(name)
    specification = _read_json(path)
    encoder = _compile(specification, path)
    vocabulary = encoder.get_vocab()
    vocab_size = max(vocabulary.values(), default=-1) + 1
    if end_token is None:
        end_token = _infer_end_token(path, vocabulary)

    def encode_batch(texts: list[str]) -> list[np.ndarray]:
        try:
            encodings = encoder.encode_batch(texts, add_special_tokens=False)
        except Exception as error:  # tokenizers 0.x raises nothing narrower.
            raise UserError(f"{path}: cannot encode the text: {error}") from error
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    identity = hashlib.sha256(json.dumps(specification).encode()).hexdigest()
    end = _token_id(end_token, vocabulary, vocab_size)
    return Tokenizer(identity, vocab_size, end, encode_batch, encoder.decode, _chat_template(chat_template, path))


def save_tokenizer(config: DataConfig, folder: Path) -> int:
    """Writes the files that transformers reads, and gives the end token."""
    tokenizer = load_tokenizer(config.tokenizer, config.end_token, config.chat_template)
    end, settings = tokenizer.end_token, dict[str, Any]()
    if config.tokenizer == BYTES:
        specification = _byte_specification()
    else:
        specification, settings = _read_json(path := _locate(config.tokenizer)), _settings_beside(path)
    if tokenizer.chat_template:
        settings["chat_template"] = tokenizer.chat_template.source
    spelling = {token_id: token for token, token_id in _compile(specification, folder).get_vocab().items()}[end]
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": spelling}
    for file, content in (("tokenizer.json", specification), ("tokenizer_config.json", settings)):
        (folder / file).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return end


def _byte_specification() -> dict[str, Any]:
    """In GPT-2's spelling: a byte that prints stands for itself, and the others take the code points from 256 on."""
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    vocabulary = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(_END_BYTE)}
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": bytewise,
        "model": {"type": "BPE", "vocab": vocabulary | {_USUAL_END_TOKENS[0]: _END_BYTE}, "merges": []},
        "decoder": bytewise,
    }


def _locate(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if path.is_dir():
        return path / "tokenizer.json"
    if path.exists() or name.endswith(".json") or name.startswith((".", "/", "~")):
        return path
    return _download(name)


def _download(name: str) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = huggingface_hub.hf_hub_download(name, "tokenizer.json")
        for optional in ("tokenizer_config.json", _TEMPLATE_FILE):  # They land beside it.
            with contextlib.suppress(EntryNotFoundError):
                huggingface_hub.hf_hub_download(name, optional)
    except Exception as error:  # The client's network errors have no common base.
        raise UserError(
            f"data.tokenizer: {name!r} is not `{BYTES}`, a file or a folder, "
            f"and the Hugging Face Hub did not supply it: {error}"
        ) from error
    return Path(path)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"data.tokenizer: {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"data.tokenizer: {path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"data.tokenizer: {path}: not a JSON object")
    return content


def _compile(specification: dict[str, Any], path: Path) -> Any:
    import tokenizers

    # Files saved for inference often ask for these, and would cut documents short or fill them with padding.
    specification = specification | {"truncation": None, "padding": None}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(specification))
        # From tokenizers 1.0 on, only a compiled tokenizer encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # tokenizers 0.x raises nothing narrower.
        raise UserError(f"data.tokenizer: {path}: not a Hugging Face tokenizer.json: {error}") from error


def _settings_beside(path: Path) -> dict[str, Any]:
    settings = path.with_name("tokenizer_config.json")
    return _read_json(settings) if settings.exists() else {}


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {name: token.get("content") if isinstance(token, dict) else token for name, token in settings.items()}
    return {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}


def _chat_template(choice: str | None, tokenizer: Path | None) -> ChatTemplate | None:
    settings = _settings_beside(tokenizer) if tokenizer else {}
    if choice is None and tokenizer and tokenizer.with_name(_TEMPLATE_FILE).exists():
        choice = str(tokenizer.with_name(_TEMPLATE_FILE))
    source = CHATML if choice else settings.get("chat_template")
    if choice and choice != "chatml":
        try:
            source = Path(choice).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"data.chat_template is `chatml` or a file in UTF-8: {error}") from error
    elif isinstance(source, list):
        source = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}.get("default")
    return ChatTemplate(source, _special_tokens(settings)) if isinstance(source, str) else None


def _infer_end_token(path: Path, vocabulary: Mapping[str, int]) -> str:
    declared = _special_tokens(_settings_beside(path)).get("eos_token")
    names = [declared] if isinstance(declared, str) else _USUAL_END_TOKENS
    candidates = [name for name in names if name in vocabulary]
    if len(candidates) == 1:
        return candidates[0]
    found = f"it could be {' or '.join(candidates)}" if candidates else f"it has none of {', '.join(names)}"
    raise UserError(f"data.end_token must be set, since {path} does not say which token ends a document: {found}")


def _token_id(token: str | int, vocabulary: Mapping[str, int], vocab_size: int) -> int:
    token_id = vocabulary.get(token, -1) if isinstance(token, str) else token
    if not 0 <= token_id < vocab_size:
        raise UserError(f"data.end_token: {token!r} is not among the tokenizer's {vocab_size:,} tokens")
    return token_id
