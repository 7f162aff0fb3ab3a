"""The feed-forward half of a block."""

import functools

import jax
from flax import nnx

from nybble.framework.activations import swiglu
from nybble.framework.recipes import Recipe
from nybble.layers.linear import DEFAULT_INIT, Linear, subkey


class MLP(nnx.Module):
    """SwiGLU: down(silu(gate) * value). `up` gives the gate and then the value, in one product."""

    def __init__(
        self,
        width: int,
        ffn: int,
        *,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(Linear, recipe=recipe, backend=backend, kernel_init=kernel_init, rngs=rngs)
        self.up = linear(width, 2 * ffn, parts=2)
        self.down = linear(ffn, width)

    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return self.down(_swiglu(self.up(x, subkey(key, 0))), subkey(key, 1))


_swiglu = jax.checkpoint(swiglu)  # Only the input is kept for the backward pass.
