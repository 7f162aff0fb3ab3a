"""Finds a family by `model.architecture` or by `model_type`, among ours and those of installed packages.

A package's family is imported only when a config or a `config.json` names something that is not built in.
"""

import importlib.metadata

from nybble.train.config.suggestions import expected_one_of
from nybble.train.errors import UserError
from nybble.train.models.families.deepseek_v3 import DeepSeekV3
from nybble.train.models.families.gemma3 import Gemma3
from nybble.train.models.families.glm4_moe import Glm4MoE
from nybble.train.models.families.gpt_oss import GptOss
from nybble.train.models.families.llama import Llama
from nybble.train.models.families.mistral import Mistral
from nybble.train.models.families.mixtral import Mixtral
from nybble.train.models.families.ngpt import NGPT
from nybble.train.models.families.olmo3 import Olmo3
from nybble.train.models.families.qwen2 import Qwen2
from nybble.train.models.families.qwen3 import Qwen3
from nybble.train.models.families.qwen3_5 import Qwen35
from nybble.train.models.families.qwen3_5_moe import Qwen35MoE
from nybble.train.models.families.qwen3_moe import Qwen3MoE
from nybble.train.models.families.qwen3_next import Qwen3Next
from nybble.train.models.families.smollm3 import SmolLM3
from nybble.train.models.family import Family, Options

GROUP = "nybble.families"
"""The group of entry points. An entry's name is a `model.architecture`, and its object is a subclass of `Family`."""

_BUILT_IN: dict[str, list[Family]] = {
    "llama": [family("llama") for family in (Llama, Mistral, Qwen2, Qwen3, Mixtral, Qwen3MoE, Glm4MoE, DeepSeekV3)],
    "smollm3": [SmolLM3("smollm3")],
    "olmo3": [Olmo3("olmo3")],
    "gemma3": [Gemma3("gemma3")],
    "gpt_oss": [GptOss("gpt_oss")],
    "qwen3_next": [Qwen3Next("qwen3_next")],
    "qwen3_5": [Qwen35("qwen3_5"), Qwen35MoE("qwen3_5")],
    "ngpt": [NGPT("ngpt")],
}
"""The families of each architecture. The first builds the model, and an export takes the last that suits it."""
MODEL_TYPES = {each.model_type: each for families in _BUILT_IN.values() for each in families if each.model_type}
"""The built-in families that have a Hugging Face form."""

_HOW_TO_ADD = f"To add a family, install a package that has it as an entry point in the group {GROUP}."


def is_built_in(architecture: str) -> bool:
    """Whether nybble's own code is all that builds a model of this `model.architecture`."""
    return architecture in _BUILT_IN


def families_of(architecture: str) -> list[Family]:
    """The families that a model of this `model.architecture` may belong to. The first is the one that builds it."""
    if is_built_in(architecture):
        return _BUILT_IN[architecture]
    if architecture in (installed := _installed()):
        return [_load(architecture)]
    if architecture in MODEL_TYPES:
        shared = MODEL_TYPES[architecture].architecture
        raise UserError(
            f"a {architecture} model has model.architecture={shared}, and differs in the other keys of `model`, "
            "which model.init_from sets"
        )
    choices = expected_one_of(architecture, [*_BUILT_IN, *installed])
    raise UserError(f"model.architecture cannot be {architecture!r}: {choices}\n{_HOW_TO_ADD}")


def family_of_type(model_type: object) -> Family:
    """The family that reads a `config.json` with this `model_type`."""
    if built_in := [family for family in MODEL_TYPES.values() if _reads(family, model_type)]:
        return built_in[0]
    families, faults = [], []
    for name in _installed():
        try:
            families.append(_load(name))
        except UserError as error:  # It matters only if no other family reads the model.
            faults.append(str(error))
    readers = [family for family in families if _reads(family, model_type)]
    if len(readers) > 1:
        names = " and ".join(family.architecture for family in readers)
        raise UserError(f"the families {names} each have model_type {model_type!r}; uninstall all but one")
    if not readers:
        known = ", ".join([*MODEL_TYPES, *(family.model_type for family in families if family.model_type)])
        lines = f"model_type {model_type!r} is not implemented; nybble reads {known}", _HOW_TO_ADD, *faults
        raise UserError("\n".join(lines))
    return readers[0]


def _reads(family: Family, model_type: object) -> bool:
    return bool(family.model_type) and model_type in (family.model_type, *family.other_types)


def _installed() -> list[str]:
    return sorted(importlib.metadata.entry_points(group=GROUP).names - _BUILT_IN.keys())


def _load(architecture: str) -> Family:
    entry, *others = importlib.metadata.entry_points(group=GROUP, name=architecture)
    if rivals := sorted({other.value for other in others} - {entry.value}):
        raise UserError(f"the family {architecture} is both {entry.value} and {rivals[0]}; uninstall one of them")
    described = f"the family {architecture} ({entry.value}" + (f", from {entry.dist.name})" if entry.dist else ")")
    try:
        kind = entry.load()
        family = kind(architecture) if isinstance(kind, type) and issubclass(kind, Family) else None
    except (Exception, SystemExit) as error:  # Importing another package's code may raise anything.
        raise UserError(f"{described} cannot be loaded: {type(error).__name__}: {error}") from error
    if family is None:
        raise UserError(f"{described} must be a subclass of nybble.families.Family")
    if not (isinstance(family.Options, type) and issubclass(family.Options, Options)):
        raise UserError(f"{described} must derive its Options from nybble.families.Options")
    if family.model_type in MODEL_TYPES:
        raise UserError(f"{described} has model_type {family.model_type!r}, which is built in; give it another")
    if family.model_type and not family.class_name:
        raise UserError(f"{described} has a model_type, so it needs a class_name too")
    return family
