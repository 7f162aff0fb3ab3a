"""Collects the files that a tokenizer and its chat templates come from, from a disk or the Hugging Face Hub."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nybble.train.data.chat.template import CHATML
from nybble.train.data.config import BYTES, DataConfig
from nybble.train.errors import UserError

SPECIFICATION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
_SPECIAL_TOKENS = "special_tokens_map.json"
_PROCESSOR_TEMPLATE = "chat_template.json"
_OPTIONAL = (SETTINGS, _SPECIAL_TOKENS, TEMPLATE, _PROCESSOR_TEMPLATE)
_NAMED_TEMPLATES = "additional_chat_templates"
# Of the named templates, this is the only one that transformers chooses by itself.
_TOOL_TEMPLATE = f"{_NAMED_TEMPLATES}/tool_use.jinja"


def tokenizer_files(config: DataConfig) -> dict[str, bytes]:
    """Returns the files by plain names; the byte tokenizer needs none.

    `data.chat_template` takes the place of the tokenizer's templates as `chat_template.jinja`. A template with a name
    becomes `chat_template.NAME.jinja`.
    """
    files: dict[str, bytes] = {}
    if config.tokenizer != BYTES:
        path = _locate(config.tokenizer)
        paths = {SPECIFICATION: path} | {name: each for name in _OPTIONAL if (each := path.with_name(name)).exists()}
        if config.chat_template is None:
            named = sorted(path.with_name(_NAMED_TEMPLATES).glob("*.jinja"))
            paths |= {f"chat_template.{each.name}": each for each in named}
        files = {name: _read(each, "data.tokenizer") for name, each in paths.items()}
    if config.chat_template == "chatml":
        files[TEMPLATE] = CHATML.encode()
    elif config.chat_template:
        files[TEMPLATE] = _read(_expand(config.chat_template), "data.chat_template is `chatml` or a file")
    return files


def parse_json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Returns the object in one of the files, which is empty if there is no such file."""
    try:
        content = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"data.tokenizer: {name}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"data.tokenizer: {name}: not a JSON object")
    return content


def parse_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Returns `tokenizer_config.json`, with the special tokens that older tokenizers keep in a file apart."""
    return parse_json(files, _SPECIAL_TOKENS) | parse_json(files, SETTINGS)


def parse_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns the templates by name. As in transformers, files of their own take the place of all in the settings."""
    templates = {}
    for name in files:
        if name.endswith(".jinja"):
            try:
                source = files[name].decode("utf-8-sig")
            except UnicodeError as error:
                raise UserError(f"the chat template must be saved as UTF-8: {error}") from error
            templates[name.removesuffix(".jinja").partition(".")[2] or "default"] = source
    if templates:
        return templates
    given = parse_json(files, SETTINGS).get("chat_template") or parse_json(files, _PROCESSOR_TEMPLATE).get(
        "chat_template"
    )
    if isinstance(given, list):
        given = {each.get("name"): each.get("template") for each in given if isinstance(each, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def _expand(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def _locate(name: str) -> Path:
    path = _expand(name)
    if path.is_dir():
        return path / SPECIFICATION
    if path.exists() or name.endswith(".json") or name.startswith((".", "/", "~")):
        return path
    return _download(name)


def _download(name: str) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = huggingface_hub.hf_hub_download(name, SPECIFICATION)
        for optional in (*_OPTIONAL, _TOOL_TEMPLATE):  # They are downloaded into the same folder.
            with contextlib.suppress(EntryNotFoundError):
                huggingface_hub.hf_hub_download(name, optional)
    except Exception as error:  # The client's network errors have no common base.
        raise UserError(
            f"data.tokenizer: {name!r} is not `{BYTES}`, a file or a folder, "
            f"and the Hugging Face Hub did not supply it: {error}"
        ) from error
    return Path(path)


def _read(path: Path, key: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{key}: {path}: {error.strerror}") from error
