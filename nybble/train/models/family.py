"""The base class through which a family of models says how it is built, and how Hugging Face stores it."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import pydantic

from nybble.layers import Transformer
from nybble.train.config.model import ModelConfig
from nybble.train.models import settings
from nybble.train.models.links import Links
from nybble.train.models.settings import Json, Settings
from nybble.train.section import Section


class Options(Section):
    """The base of a family's own keys, which a config gives under `model.options`. It is a pydantic model."""

    model_config = pydantic.ConfigDict(use_attribute_docstrings=False)  # A notebook's class has no source to read.


class Family(abc.ABC):
    """A kind of model. It must define `build`. To have a Hugging Face form, it also sets `model_type`, `class_name`
    and `names`, and defines `links`.

    In these methods `theirs` is the content of a `config.json`, and `ours` holds the keys of the `model` section.
    """

    Options: ClassVar[type[Options]] = Options
    """The keys of `model.options`."""

    model_type: ClassVar[str | None] = None
    """Its `model_type` in `config.json`, or None if it has no Hugging Face form. This is never inherited, so that no
    subclass is exported as its parent by mistake."""
    class_name: ClassVar[str] = ""
    """Its class in transformers, as `architectures` names it. This is not inherited either."""
    names: ClassVar[dict[str, str]] = {}
    """The name in `config.json` of each of our keys, such as `width` or `options.stride`."""
    defaults: ClassVar[Json] = {"max_position_embeddings": 2048, "rope_theta": 1e4}
    """What transformers takes for a name that `config.json` leaves out, unless that is null."""
    implied: ClassVar[Settings] = {}
    """The values of our keys that hold for every model of the family."""
    aliases: ClassVar[dict[str, str]] = {}
    """Other spellings that transformers takes, and the name that each stands for."""
    only: ClassVar[Json] = {"quantization_config": None}
    """Names that change the result in transformers or vLLM, and the one value of each that the family implements."""
    head_tensor: ClassVar[str] = "lm_head.weight"
    """The output head's matrix, which a file may hold even if it is tied to the embedding."""
    has_router_bias: ClassVar[bool] = False
    """Whether its files have a place for the bias of an MoE layer's router."""
    fused_in_vllm: ClassVar[tuple[str, ...]] = ()
    """Linear layers of one module that vLLM makes one layer of, so that a quantised export must treat them alike."""

    def __init_subclass__(cls) -> None:
        cls.model_type, cls.class_name = vars(cls).get("model_type"), vars(cls).get("class_name", "")

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        """The value of `model.architecture` that builds its models."""

    @abc.abstractmethod
    def build(self, config: ModelConfig, options: Any, **keywords: Any) -> Transformer:
        """Returns a new model. `options` is an instance of its `Options`.

        `keywords` are those of `layers.Transformer` that come from elsewhere than the `model` section, such as `rngs`,
        `vocab_size` and `recipe`. They win over the config.
        """

    def links(self, model: Transformer, theirs: Json) -> Links:
        """The tensors behind each of the model's parameters, and behind any other variable that its files hold."""
        return {}

    def placeholders(self, model: Transformer, theirs: Json) -> Mapping[str, tuple[int, ...]]:
        """The shapes of the tensors that its files always have and this model does not. They are stored as zeros."""
        return {}

    def with_defaults(self, theirs: Json) -> Json:
        """`theirs` with the default for each name that it lacks, and with aliases resolved."""
        resolved = {name: theirs[alias] for alias, name in self.aliases.items() if alias in theirs}
        return Family.defaults | self.defaults | theirs | resolved

    def read_config(self, theirs: Json) -> Settings:
        """The keys that a `config.json` sets, once its defaults are filled in. What we lack is refused by name."""
        settings.refuse_others(theirs, self.only | {"architectures": [self.class_name]})
        settings.refuse_others(settings.rope_parameters(theirs), self.only)
        given = {key: name for key, name in self.names.items() if name in theirs or not key.startswith("options.")}
        return {key: theirs.get(name) for key, name in given.items()} | self.implied | settings.read_rope(theirs)

    def write_config(self, ours: Settings) -> Json:
        """The inverse of `read_config`, apart from RoPE. An export reads it back, and is refused if a key was lost."""
        identity = {"model_type": self.model_type, "architectures": [self.class_name]}
        return identity | {name: ours[key] for key, name in self.names.items()}

    def write_rope(self, ours: Settings) -> Json:
        """The mapping that describes RoPE's scaling."""
        return settings.write_rope(ours)

    def must_rewrite_rope(self, theirs: Json, ours: Settings) -> bool:
        """Whether an export must spell RoPE anew, although training left it as the source model had it."""
        return False

    def completed(self, theirs: Json, ours: Settings) -> Json:
        """An export's `config.json`, with any names that it needs even if the source model's did not have them."""
        return theirs

    def suits(self, ours: Settings) -> bool:
        """Where several families share an architecture, whether a model with these keys may be exported as this one."""
        return True

    def vllm_differences(self, theirs: Json, ours: Settings) -> list[str]:
        """What vLLM does with this `config.json` that transformers does not. Each follows the word "vLLM"."""
        return []

    def unquantized_names(self, tensors: list[str], theirs: Json) -> list[str]:
        """The names that a quantised export must list as ignored, given the matrices that it leaves unquantised."""
        return tensors
