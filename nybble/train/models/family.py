"""The base class through which a family of models says how it is built, and how Hugging Face stores it."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import pydantic

from nybble.layers import Transformer
from nybble.train.config.model import ModelConfig
from nybble.train.models.families import settings
from nybble.train.models.families.settings import Json, Settings
from nybble.train.models.links import Links
from nybble.train.section import Section

_OUTER = "quantization_config", "dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id"
"""What a multimodal model's `config.json` says of its text model outside the `text_config`."""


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
    other_types: ClassVar[tuple[str, ...]] = ()
    """Further values of `model_type` that are read as this one, and not inherited: other names for the same model, and
    multimodal models whose `text_config` describes one."""
    skipped_tensors: ClassVar[tuple[str, ...]] = ()
    """The prefixes of tensors that change no logit of a text, such as a vision encoder's. They are not loaded."""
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
    gain_offset: ClassVar[float] = 0
    """What the norms of its blocks add to their stored weights, to get their gains."""
    has_router_bias: ClassVar[bool] = False
    """Whether its files have a place for the bias of an MoE layer's router."""
    has_mxfp4_experts: ClassVar[bool] = False
    """Whether a quantised export takes gpt-oss's MXFP4 layout, in place of those of compressed-tensors."""
    fused_in_vllm: ClassVar[tuple[str, ...]] = ()
    """Linear layers of one module that vLLM makes one layer of, so that a quantised export must treat them alike."""

    def __init_subclass__(cls) -> None:
        cls.model_type, cls.class_name = vars(cls).get("model_type"), vars(cls).get("class_name", "")
        cls.other_types = vars(cls).get("other_types", ())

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

    def text_config(self, theirs: Json) -> Json:
        """Turns the `config.json` of one of the `other_types` into that of the family's own."""
        identity = {"model_type": self.model_type, "architectures": [self.class_name]}
        if not isinstance(text := theirs.get("text_config"), dict):
            return {name: value for name, value in theirs.items() if name != "auto_map"} | identity
        settings.refuse_others(text, {"model_type": self.model_type})
        tying = {name: value for name, value in theirs.items() if name == "tie_word_embeddings"}
        return tying | text | {name: theirs[name] for name in _OUTER if theirs.get(name) is not None} | identity

    def with_defaults(self, theirs: Json) -> Json:
        """`theirs` with the default for each name that it lacks, and with aliases resolved."""
        resolved = {name: theirs[alias] for alias, name in self.aliases.items() if alias in theirs}
        return Family.defaults | self.defaults | theirs | resolved

    def read_config(self, theirs: Json) -> Settings:
        """The keys that a `config.json` sets, once its defaults are filled in. What we lack is refused by name."""
        only = {name: value for name, value in self.only.items() if name not in self.names.values()}
        settings.refuse_others(theirs, only | {"architectures": [self.class_name]})
        settings.refuse_others(rope := settings.rope_parameters(theirs), only)
        theirs = theirs | {name: value for name, value in rope.items() if name == "partial_rotary_factor"}
        given = {key: name for key, name in self.names.items() if name in theirs or not key.startswith("options.")}
        return {key: theirs.get(name) for key, name in given.items()} | self.implied | settings.read_rope(theirs)

    def write_config(self, ours: Settings) -> Json:
        """The inverse of `read_config`, apart from RoPE. An export reads it back, and is refused if a key was lost."""
        identity = {"model_type": self.model_type, "architectures": [self.class_name]}
        return identity | {name: ours[key] for key, name in self.names.items()}

    def write_rope(self, ours: Settings) -> Json:
        """The mapping that describes RoPE's scaling."""
        return settings.write_rope(ours)

    def rope_config(self, ours: Settings, name: str) -> Json:
        """RoPE's keys, where `name` is `rope_scaling`, which transformers 4 and 5 both read, or `rope_parameters`."""
        rope = self.write_rope(ours)
        if name == "rope_parameters":
            return {name: rope | {"rope_theta": ours["rope_base"]}}
        return {"rope_theta": ours["rope_base"], name: None if ours["rope_scaling.kind"] == "none" else rope}

    def spelt_out(self, ours: Settings) -> Settings:
        """`ours` in one spelling, if several values of an option give the same model. An export compares these."""
        return ours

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
