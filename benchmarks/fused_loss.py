"""The time and temporary memory of the head and the loss in both passes, whole and in chunks.

Usage: python benchmarks/fused_loss.py [TOKENS WIDTH VOCABULARY CHUNK]
"""

import functools
import sys

import jax

from nybble.framework.recipes import get_recipe
from nybble.parallel.matmul import MatmulOptions
from nybble.parallel.vocabulary.head import Head
from nybble.parallel.vocabulary.loss import fused_cross_entropy, summed_cross_entropy
from nybble.train.commands.bench.measuring import normal, worst_error
from nybble.train.commands.bench.result import Contender, interleave, require
from nybble.train.distributed import xla_flags


def main(tokens: int = 16384, width: int = 4096, vocabulary: int = 128256, chunk: int = 8192) -> None:
    targets = jax.random.randint(jax.random.key(2), (1, tokens), 0, vocabulary)
    arrays = normal(0, 1, tokens, width), 0.02 * normal(1, width, vocabulary).astype("float32"), targets
    options = MatmulOptions(get_recipe("bf16"))
    losses = {
        "whole": lambda x, w, targets: summed_cross_entropy(x @ w.astype(x.dtype), targets, vocabulary),
        "fused": lambda x, w, targets: fused_cross_entropy(x, Head(w, options), targets, vocabulary, chunk),
    }
    steps = {
        name: jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile(xla_flags.for_step())
        for name, loss in losses.items()
    }
    require("The fused loss", worst_error(steps["fused"](*arrays), steps["whole"](*arrays)), 1e-2)
    times = interleave({name: Contender(functools.partial(step, *arrays)) for name, step in steps.items()}, 2, 7)
    for name, step in steps.items():
        print(f"{name}: {times[name]:.1f} ms, {step.memory_analysis().temp_size_in_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
