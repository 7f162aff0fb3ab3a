"""Which of transformers' tensors make up one of our arrays. The same link serves import and export."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Self

import numpy as np
from flax import nnx

from nybble.layers.layer import Path, modules_of, name_of
from nybble.layers.linear.adapter import Adapter
from nybble.layers.linear.packed import PackedKernel
from nybble.train.errors import UserError

type Links = dict[Path, Link]
"""Links by the path of their array, such as `("up", "kernel")`, from the module that they describe."""


@dataclasses.dataclass(frozen=True)
class Link:
    """Our array is these tensors one below another, with the rows put in `order`, and for a kernel then transposed."""

    names: tuple[str, ...]
    """The tensors' names. For experts, each has `{}` in place of the expert's number. A name that ends in `[{}]`
    stands for that expert's slice of one tensor which holds them all."""
    rows: tuple[int, ...] | None = None
    """How many rows each tensor has, if they are not all alike."""
    order: np.ndarray | None = None
    """For each of our rows, its index among the tensors' rows."""
    is_kernel: bool = True
    """Whether a matrix is [inputs, outputs] here and [outputs, inputs] in transformers. It does not affect a vector."""
    keeps_float32: bool = False
    """Whether it is exported in float32, whatever type the other weights take."""
    offset: float = 0
    """Ours is theirs plus this, as for a norm that multiplies by 1 + w."""
    inputs_first: bool = False
    """Whether transformers too holds a kernel as [inputs, outputs]. Its columns then count as the rows."""
    otherwise: "Link | None" = None
    """Another form, which is read if the files lack this one. An export does not write it."""

    @classmethod
    def weights(cls, prefix: str, *modules: str) -> Self:
        """A link to the tensor `PREFIX.MODULE.weight` of each of the modules."""
        return cls(tuple(f"{prefix}.{module}.weight" for module in modules))

    @property
    def is_stacked(self) -> bool:
        """Whether our array's first axis counts experts."""
        return "{}" in self.names[0]

    @property
    def is_sliced(self) -> bool:
        """Whether one tensor holds all the experts."""
        return self.names[0].endswith("[{}]")

    def shapes(self, ours: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The tensors' shapes, given that of our array, or of one expert's part of it."""
        total, *rest = (int(np.prod(ours[1:])), ours[0]) if self.is_kernel and len(ours) > 1 else ours
        return [(*rest, rows) if self.inputs_first else (rows, *rest) for rows in self._rows(total)]

    def join(self, read: Callable[[str], np.ndarray], shape: tuple[int, ...], expert: int = 0) -> np.ndarray:
        """Our array, or one expert's part of it. `read` gives a tensor by its name."""
        whole = np.concatenate([self._turned(read(name.format(expert))) for name in self.names])
        whole = whole if self.order is None else whole[self.order]
        whole = whole.astype(np.float32) + self.offset if self.offset else whole
        return (whole.T if self.is_kernel else whole).reshape(shape)

    def split(self, ours: np.ndarray, expert: int = 0) -> Iterator[tuple[str, np.ndarray]]:
        """The inverse of `join`: each tensor with its name."""
        whole = ours.reshape(len(ours), -1).T if self.is_kernel and ours.ndim > 1 else ours
        whole = whole if self.order is None else whole[np.argsort(self.order)]
        whole = whole.astype(np.float32) - self.offset if self.offset else whole
        parts = map(self._turned, np.split(whole, np.cumsum(self._rows(len(whole)))[:-1]))
        return zip((name.format(expert) for name in self.names), parts, strict=True)

    def _rows(self, total: int) -> tuple[int, ...]:
        return self.rows or (total // len(self.names),) * len(self.names)

    def _turned(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.T if self.inputs_first else tensor


def check_links(links: Links, model: nnx.Module, owner: str) -> None:
    """Raises unless each parameter has a link and each link a variable. Errors call the links' source `owner`."""
    packed, adapters = modules_of(model, PackedKernel), modules_of(model, Adapter)
    state = nnx.to_flat_state(nnx.state(model))
    variables = {path[:-1] if path[:-1] in packed else path: each for path, each in state if path[:-1] not in adapters}
    if unlinked := [path for path, each in variables.items() if isinstance(each, nnx.Param) and path not in links]:
        raise UserError(f"{owner} has nothing for the parameter {name_of(unlinked[0])}")
    if stray := [path for path in links if path not in variables]:
        raise UserError(f"{owner} has a tensor for {name_of(stray[0])}, which this model does not have")


def within(links: Links, *path: Hashable) -> Links:
    """The links of a module, as seen from the module that holds it at `path`."""
    return {(*path, *rest): link for rest, link in links.items()}


def swiglu_links(prefix: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Links:
    """The links of a `layers.MLP`, or of a `layers.MoE`'s experts. Both hold the gates and the values in one kernel."""
    return {("up", "kernel"): Link.weights(prefix, gate, up), ("down", "kernel"): Link.weights(prefix, down)}


def moe_links(prefix: str, *projections: str) -> Links:
    """The links of a `layers.MoE`'s router and routed experts. `projections` are as in `swiglu_links`."""
    return swiglu_links(f"{prefix}.experts.{{}}", *projections) | {("router",): Link.weights(prefix, "gate")}
