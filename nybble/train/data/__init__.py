"""The input pipeline: files are tokenised once into a cache, which is cut into rows, shuffled, mixed and batched.

A row is one packed sequence of a batch.
"""

from nybble.train.data.config import DataConfig
from nybble.train.data.inspection import show
from nybble.train.data.pipeline import Data, load
from nybble.train.data.preparation import Prepared, prepare
from nybble.train.data.rows import Batch
from nybble.train.data.tokenizer import Tokenizer, open_tokenizer
from nybble.train.data.tokenizer_sources import tokenizer_files

__all__ = [
    "Batch",
    "Data",
    "DataConfig",
    "Prepared",
    "Tokenizer",
    "load",
    "open_tokenizer",
    "prepare",
    "show",
    "tokenizer_files",
]
