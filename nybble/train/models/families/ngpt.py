"""nGPT: a decoder whose activations and weights lie on the unit sphere. It has no Hugging Face form."""

from nybble.layers import NormalizedTransformer
from nybble.train.models.families.llama import Llama


class NGPT(Llama):
    transformer = NormalizedTransformer
