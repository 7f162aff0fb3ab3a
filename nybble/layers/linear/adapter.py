"""A LoRA adapter (arXiv 2106.09685): a trained change of low rank to a linear layer's frozen kernel."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from nybble.layers.layer import Layer
from nybble.pallas_kernels.linear.dense import unquantized_matmul
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.matmul.weights import Split


class Adapter(Layer):
    """Adds `alpha / rank * a @ b` to a kernel of `shape`. As in PEFT, `a` starts uniform and `b` at zero.

    A kernel that fuses several matrices has an adapter for each of the chosen `parts`. Their `a`s lie side by side, so
    that one matmul serves them all. `b` has the kernel's outputs, each of which takes the `a` of its own part.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        widths: tuple[int, ...],
        parts: Iterable[int],
        *,
        rank: int,
        alpha: float,
        is_stacked: bool,
        key: jax.Array,
    ) -> None:
        """The kernel's outputs repeat the pattern of `widths`, whose indices `parts` are."""
        self.widths, self.parts, self.scale, self.is_stacked = widths, tuple(parts), alpha / rank, is_stacked
        stack, inputs, outputs = shape[:is_stacked], shape[is_stacked], shape[is_stacked + 1 :]
        bound = inputs**-0.5
        self.a = nnx.Param(
            jax.random.uniform(key, (*stack, inputs, len(self.parts) * rank), jnp.float32, -bound, bound)
        )
        self.b = nnx.Param(jnp.zeros((*stack, rank, *outputs)))
        self.split = Split()
        """That of its layer."""

    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns what to add to the layer's output. Under tensor parallelism, only the narrow x @ a is exchanged."""
        a, b = self.factors(x.dtype)
        narrow = self.split.scatters_tokens.reduce_scatter(unquantized_matmul(x, a), -2)
        return unquantized_matmul(self.split.gathers_tokens.gather(narrow, -2), b)

    def factors(self, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
        """Returns two matrices whose product is the change to the part of the kernel that this device multiplies by."""
        k, b = int(self.is_stacked), self.scale * self.b[...]
        owners = self.owners(b.shape[k + 1 :])
        by_part = jnp.concatenate([jnp.where(owners == part, b, 0) for part in self.parts], k)
        b = jax.lax.collapse(self.split.outputs.local_slice(by_part, -1), k + 1)
        return self.split.inputs.local_slice(self.a[...], k).astype(dtype), b.astype(dtype)

    def owners(self, outputs: tuple[int, ...]) -> np.ndarray:
        """Returns the part that each of the kernel's outputs, which have this shape, belongs to."""
        return np.resize(np.repeat(np.arange(len(self.widths)), self.widths), outputs)

    def sharded_variables(self) -> dict[str, tuple[Axis, ...]]:
        """Each expert's adapter lies with that expert. FSDP shards and gathers a dense one as it does any matrix."""
        if not self.is_stacked:
            return {}
        return {name: (self.split.experts, *[NO_AXIS] * (getattr(self, name).ndim - 1)) for name in ("a", "b")}
