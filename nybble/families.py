"""What a package needs to add a family of models, which it then names as an entry point in `nybble.families`."""

from nybble.train.config.model import ModelConfig
from nybble.train.models.family import Family, Options
from nybble.train.models.links import Link
from nybble.train.models.llama import Llama

__all__ = ["Family", "Link", "Llama", "ModelConfig", "Options"]
