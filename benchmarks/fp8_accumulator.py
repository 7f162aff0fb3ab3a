"""Estimates, on a CPU, the bias of Hopper's FP8 sums on all-positive inputs, by how often they are promoted.

One instruction adds 32 products to the accumulator. The model aligns them all to the largest exponent among them, and
cuts each to 13 fractional bits. On `nybble bench`'s inputs it gives what an H100 shows: 5.8e-3 for K blocks of 512, and
3.4e-3 for 384.

Usage: python benchmarks/fp8_accumulator.py
"""

import jax
import jax.numpy as jnp
import numpy as np

MMA_K, FRACTION_BITS = 32, 13
K_BLOCKS = (128, 256, 384, 512, 1024)


def exponent(x: np.ndarray) -> np.ndarray:
    return np.floor(np.log2(np.maximum(x, 2.0**-6)))  # No exponent is below that of E4M3's subnormals.


def truncate(x: np.ndarray, top: np.ndarray) -> np.ndarray:
    unit = 2.0 ** (top - FRACTION_BITS)
    return np.floor(x / unit) * unit


def bias(a: np.ndarray, b: np.ndarray, k_block: int) -> float:
    products, exponents = (
        x.reshape(-1, k_block // MMA_K, MMA_K).swapaxes(0, 1) for x in (a * b, exponent(a) + exponent(b))
    )
    sums = np.zeros((products.shape[1], 1))
    for terms, of_terms in zip(products, exponents, strict=True):
        top = np.maximum(of_terms.max(1, keepdims=True), exponent(sums))
        sums = truncate(terms, top).sum(1, keepdims=True) + truncate(sums, top)
        sums = truncate(sums, exponent(sums))
    return 1 - sums.sum() / products.sum()


if __name__ == "__main__":
    draws = jax.random.normal(jax.random.key(0), (2, 3 << 19), jnp.bfloat16)
    a, b = np.asarray(jnp.abs(draws).astype(jnp.float8_e4m3fn), np.float64)
    for k_block in K_BLOCKS:
        print(f"every {k_block:4}: {bias(a, b, k_block):.1e}")
