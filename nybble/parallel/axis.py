"""A logical axis of the mesh, and the collectives along it. They run inside a `shard_map` over the whole mesh.

An axis of one device has no names, and its collectives return their argument. So one program serves every mesh.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Axis:
    parts: tuple[tuple[str, int], ...] = ()
    """The name and size of each of its mesh axes, the outermost first."""

    @classmethod
    def of(cls, names: Iterable[str], sizes: Mapping[str, int]) -> "Axis":
        return cls(tuple((name, sizes[name]) for name in names))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.parts)

    @property
    def size(self) -> int:
        return math.prod(size for _, size in self.parts)

    def __bool__(self) -> bool:
        return bool(self.parts)

    def __add__(self, inner: "Axis") -> "Axis":
        return Axis(self.parts + inner.parts)

    def __sub__(self, other: "Axis") -> "Axis":
        return Axis(tuple(part for part in self.parts if part not in other.parts))

    def index(self) -> jax.Array | int:
        return lax.axis_index(self.names) if self else 0

    def sum[T](self, tree: T) -> T:
        return lax.psum(tree, self.names) if self else tree

    def mean(self, x: jax.Array) -> jax.Array:
        """Averages floats over the axis. Integers, such as counters, take their maximum instead."""
        return self.sum(x) / self.size if jnp.issubdtype(x.dtype, jnp.floating) else self.max(x)

    def max[T](self, tree: T) -> T:
        return lax.pmax(tree, self.names) if self else tree

    def local_slice(self, x: jax.Array, along: int) -> jax.Array:
        """Returns this device's slice of an array that every device has whole."""
        length = x.shape[along] // self.size
        return lax.dynamic_slice_in_dim(x, self.index() * length, length, along % x.ndim) if self else x

    def gather(self, x: jax.Array, along: int) -> jax.Array:
        return self.send(lambda x: lax.all_gather(x, self.names, axis=along % x.ndim, tiled=True), x)

    def reduce_scatter(self, x: jax.Array, along: int) -> jax.Array:
        """Returns this device's slice of the sum over the axis."""
        return lax.psum_scatter(x, self.names, scatter_dimension=along % x.ndim, tiled=True) if self else x

    def all_to_all(self, x: jax.Array, split: int, join: int) -> jax.Array:
        """Turns an array that is split along dimension `join` into one that is split along dimension `split`."""
        return self.send(lambda x: lax.all_to_all(x, self.names, split % x.ndim, join % x.ndim, tiled=True), x)

    def ppermute[T](self, tree: T, by: int = 1) -> T:
        """Returns the value of the device `by` places before this one, around the ring."""
        pairs = [(index, (index + by) % self.size) for index in range(self.size)]
        return jax.tree.map(lambda x: self.send(lambda x: lax.ppermute(x, self.names, pairs), x), tree)

    def ppermute_by_gathering[T](self, tree: T, by: int = 1) -> T:
        """Does `ppermute` on a CPU, where the real one waits for every device of the mesh, not just this ring's."""
        return jax.tree.map(lambda x: self.gather(x[None], 0)[(self.index() - by) % self.size], tree)

    def send(self, collective: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """Runs a collective. 8-bit floats are sent as bytes, because XLA would widen them on the wire."""
        dtype = arrays[0].dtype
        if not self:
            return arrays[0]
        if dtype.itemsize > 1 or not jnp.issubdtype(dtype, jnp.floating):
            return collective(*arrays)
        return lax.bitcast_convert_type(collective(*(lax.bitcast_convert_type(x, jnp.uint8) for x in arrays)), dtype)


NO_AXIS = Axis()
