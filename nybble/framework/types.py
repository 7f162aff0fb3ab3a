"""Type aliases that several folders share."""

from typing import Any

import jax

type Index = jax.Array | int
"""An integer that may be traced."""

type PyTree = Any
"""A nested structure of arrays, as `jax.tree` takes. Python's types cannot describe one."""
