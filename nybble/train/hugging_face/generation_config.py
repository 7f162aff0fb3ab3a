"""Writes the token ids of an export's `config.json`, and its `generation_config.json`."""

from collections.abc import Callable, Mapping, Sequence

from nybble.train.models.families.settings import Json

_SAMPLING = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "num_beams",
    "min_length",
    "max_length",
    "suppress_tokens",
)
"""Old models have these in `config.json`, where transformers reads them only if there is no generation config."""


def token_ids(config: Json) -> list[int]:
    """The ids that either of the two files names."""
    return [token for key, value in config.items() if _names_tokens(key) for token in _as_list(value)]


def with_tokens(
    config: Json,
    generation: Json | None,
    *,
    start: int | None,
    stops: Sequence[int],
    pad: int,
    moved: Mapping[int, int | None],
) -> tuple[Json, Json]:
    """Both files, with the tokens that the model was trained with added to those that they name already.

    Args:
        config: The export's `config.json` so far.
        generation: The source model's `generation_config.json`, if it had one.
        start: The token that began each sequence in training.
        stops: The tokens that ended documents and answers.
        pad: The token to pad with, if the source named none.
        moved: Where training used another tokenizer, the new id of each of the source's tokens, or None if it has none.
    """
    config = _renumbered(config, lambda token: moved.get(token, token))
    if generation is None:
        generation = {key: value for key, value in config.items() if key.endswith("_token_id") or key in _SAMPLING}
        generation = {key: value for key, value in generation.items() if value is not None}
        generation.setdefault("pad_token_id", pad)
    else:
        generation = _renumbered(generation, lambda token: moved.get(token, token))

    # transformers and vLLM stop at the generation config's tokens, so config.json may well name fewer.
    named = _as_list(config.get("eos_token_id"))
    known = _as_list(generation.get("eos_token_id")) or named
    new = [token for token in stops if token not in known]
    if new or not _as_list(generation.get("eos_token_id")):
        generation["eos_token_id"] = _one_or_list([*new, *known])
    if new or not named:
        config["eos_token_id"] = _one_or_list([*new, *(named or known)])
    if start is not None:
        config["bos_token_id"] = generation["bos_token_id"] = start
    config.setdefault("bos_token_id", generation.get("bos_token_id"))  # Left out, it would be the family's default.
    return config, generation


def _names_tokens(key: str) -> bool:
    return key.endswith(("_token_id", "suppress_tokens"))


def _as_list(value: object) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)]


def _one_or_list(tokens: list[int]) -> int | list[int]:
    unique = list(dict.fromkeys(tokens))
    return unique[0] if len(unique) == 1 else unique


def _renumbered(config: Json, new_id: Callable[[int], int | None]) -> Json:
    renumbered = dict(config)
    for key in filter(_names_tokens, config):
        if isinstance(config[key], list):
            renumbered[key] = _as_list([new_id(token) for token in _as_list(config[key])])
        elif isinstance(config[key], int):
            renumbered[key] = new_id(config[key])
    return renumbered
