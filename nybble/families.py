"""What a package needs to add a family of models, which it then names as an entry point in `nybble.families`."""

from nybble.train.config.model import ModelConfig
from nybble.train.models.families.llama import Llama
from nybble.train.models.family import Family, Options
from nybble.train.models.links import Link

__all__ = ["Family", "Link", "Llama", "ModelConfig", "Options"]
