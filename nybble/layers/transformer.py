"""A Llama-style decoder."""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from nybble.framework.indices import as_int32, known_values
from nybble.framework.names import look_up
from nybble.framework.recipes import Recipe, get_recipe
from nybble.framework.routing import RouterStatistics
from nybble.layers.attention import Attention
from nybble.layers.latent_attention import LatentAttention
from nybble.layers.linear import DEFAULT_INIT, Linear, is_plain_linear, override_recipes, subkey
from nybble.layers.mlp import MLP
from nybble.layers.moe import MoE
from nybble.layers.norm import Branch, RMSNorm, branch_off
from nybble.layers.remat import REMAT_POLICIES, rematerialized
from nybble.layers.sparse import BlockSparseLinear, TwoFourLinear
from nybble.layers.statistics import call_with_statistics
from nybble.parallel.embedding import embed
from nybble.parallel.fused_loss import chunked_cross_entropy, fused_cross_entropy
from nybble.parallel.loss import summed_cross_entropy
from nybble.parallel.matmul import split_matmul
from nybble.parallel.mesh import ONE_DEVICE
from nybble.parallel.weights import Split


class Block(nnx.Module):
    """Pre-norm attention and MLP, each added to the residual stream. Further keywords go to `Attention`.

    Given `moe`, keywords for `MoE`, the MLP is a mixture of experts. They may give it another `ffn`. Given `latent`,
    keywords for `LatentAttention`, attention is that. `sparsity` goes to a dense `MLP`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        ffn: int,
        *,
        moe: Mapping[str, Any] | None = None,
        latent: Mapping[str, Any] | None = None,
        sparsity: int | str | None = None,
        norm_epsilon: float = 1e-6,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
        **attention: Any,
    ) -> None:
        shared: dict[str, Any] = {"recipe": recipe, "backend": backend, "kernel_init": kernel_init, "rngs": rngs}
        self.attention_norm, self.backend = RMSNorm(width, epsilon=norm_epsilon), backend
        kind = Attention if latent is None else LatentAttention
        self.attention = kind(width, heads, norm_epsilon=norm_epsilon, **shared, **attention, **latent or {})
        self.mlp_norm = RMSNorm(width, epsilon=norm_epsilon)
        self.mlp = (
            MLP(width, ffn, sparsity=sparsity, **shared) if moe is None else MoE(width, **{"ffn": ffn, **moe}, **shared)
        )

    def __call__(
        self,
        x: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        return self.with_statistics(x, segment_ids, positions, key)[0]

    def with_statistics(
        self,
        x: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, RouterStatistics | None]:
        """The experts get no token where `mask` is false or, without one, whose segment id is negative."""
        x, branch = branch_off(x, self.attention_norm, self.backend)
        x += self.attention(_input(self.attention, branch), segment_ids, positions, subkey(key, 0))
        x, branch = branch_off(x, self.mlp_norm, self.backend)
        if not isinstance(self.mlp, MoE):
            return x + self.mlp(_input(self.mlp, branch), subkey(key, 1)), None
        if mask is None and segment_ids is not None:
            mask = jnp.asarray(segment_ids) >= 0
        mask = None if mask is None else self.mlp.axes.tensor.local_slice(mask, 1)
        y, statistics = call_with_statistics(self.mlp, MoE, branch.value, subkey(key, 1), mask=mask)
        return x + y, statistics


def _input(layer: nnx.Module, branch: Branch) -> Any:
    """Only these two hand a branch on to their first product. A user's own layer in either place gets an array."""
    first = layer.qkv if type(layer) is Attention else layer.up if type(layer) is MLP else None
    return branch if type(first) in (Linear, BlockSparseLinear, TwoFourLinear) else branch.value


class Transformer(nnx.Module):
    """Token ids to logits. Further keywords go to each `Block`.

    `recipe` applies to the blocks; the embedding and the head are not quantised. `overrides` maps path patterns to
    other recipes. `scan` and `remat` trade speed for compile time and memory, and leave the parameter tree as it is.
    Given `moe`, every `moe_every`-th block after the first `dense_layers` is a mixture of experts. Given
    `loss_chunk`, `summed_loss` holds the logits of only so many tokens at a time.
    """

    block_type = Block

    def __init__(
        self,
        *,
        vocab_size: int,
        width: int,
        layers: int,
        heads: int,
        ffn: int,
        moe: Mapping[str, Any] | None = None,
        dense_layers: int = 0,
        moe_every: int = 1,
        tie_embeddings: bool = False,
        norm_epsilon: float = 1e-6,
        init_std: float = 0.02,
        dtype: DTypeLike = jnp.bfloat16,
        recipe: str | Recipe = "bf16",
        overrides: Mapping[str, str | Recipe] | None = None,
        backend: str = "auto",
        scan: bool = False,
        remat: str = "none",
        loss_chunk: int | None = None,
        rngs: nnx.Rngs,
        **block: Any,
    ) -> None:
        look_up("remat policy", remat, REMAT_POLICIES)
        self.dtype, self.scan, self.remat = jnp.dtype(dtype), scan, remat
        self.vocab_size, self.loss_chunk, self.axes = vocab_size, loss_chunk, ONE_DEVICE
        init = nnx.initializers.normal(init_std)
        shared: dict[str, Any] = {"backend": backend, "kernel_init": init, "rngs": rngs}
        self.embedding = nnx.Param(init(rngs.params(), (vocab_size, width), jnp.float32))
        mixtures = range(dense_layers + moe_every - 1, layers, moe_every)
        if moe is not None and not mixtures:
            raise ValueError(f"After {dense_layers} dense layers, one in {moe_every} leaves no mixture among {layers}.")
        block |= {"norm_epsilon": norm_epsilon, "recipe": recipe, **shared}
        self.blocks = nnx.List(
            self.block_type(width, heads, ffn, moe=moe if index in mixtures else None, **block)
            for index in range(layers)
        )
        self.norm = RMSNorm(width, epsilon=norm_epsilon)
        self.head = None if tie_embeddings else Linear(width, vocab_size, **shared)
        override_recipes(self, overrides or {})
        if loss_chunk is not None and loss_chunk < 1:
            raise ValueError(f"loss_chunk must be at least 1, not {loss_chunk}.")
        if loss_chunk and self.head is not None and self.head.recipe.products:
            raise ValueError(
                f"loss_chunk needs a head that is not quantised, but its recipe is {self.head.recipe.name}."
            )

    def __call__(
        self,
        token_ids: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """[batch, seq] to [batch, seq, vocab_size], in the model's dtype. `key` seeds stochastic rounding."""
        return self.with_statistics(token_ids, segment_ids, positions, key)[0]

    def with_statistics(
        self,
        token_ids: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, dict[int, RouterStatistics]]:
        """The logits, and each mixture's statistics by the number of its block. `mask` is as in `Block`."""
        x, statistics = self.features(token_ids, segment_ids, positions, key, mask=mask)
        return self.logits(x, subkey(key, len(self.blocks))), statistics

    def features(
        self,
        token_ids: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, dict[int, RouterStatistics]]:
        """As `with_statistics`, with the last block's output in place of the logits."""

        def run_block(block: Block, index: jax.Array, x: jax.Array) -> tuple[jax.Array, Any]:
            return call_with_statistics(block, Block, x, segment_ids, positions, subkey(key, index), mask=mask)

        x, of_blocks = self._run_blocks(run_block, self.embed(token_ids))
        return x, {index: each for index, each in enumerate(of_blocks) if each is not None}

    def embed(self, token_ids: jax.Array) -> jax.Array:
        return embed(self.embedding[...], as_int32("Token ids", token_ids), self.vocab_size, self.dtype, self.axes)

    def logits(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """From the last block's output."""
        if self.head is not None:
            return self.head(self.norm(x), key)
        table = self.embedding[...].astype(self.dtype).T
        return split_matmul(self.norm(x), table, get_recipe("bf16"), None, "auto", Split.by_columns(self.axes))[0]

    def summed_loss(self, x: jax.Array, targets: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """The cross-entropy from the last block's output, summed over the positions whose target is not negative."""
        known, targets, split = known_values(targets), as_int32("Targets", targets), Split.by_columns(self.axes)
        if known is not None and (known >= self.vocab_size).any():
            raise ValueError(f"Target {known.max()} lies beyond the vocabulary of {self.vocab_size}.")
        if self.loss_chunk is None:
            return summed_cross_entropy(self.logits(x, key), targets, self.vocab_size, self.axes.tensor)
        if self._can_fuse_head:
            return fused_cross_entropy(*self._factors(x), targets, self.vocab_size, split, self.loss_chunk)
        return chunked_cross_entropy(lambda x: self.logits(x, key), x, targets, self.vocab_size, split, self.loss_chunk)

    @property
    def _can_fuse_head(self) -> bool:
        """Whether `_factors` says all that `logits` does, which a subclass, a bias or a recipe may have changed."""
        author = next(kind for kind in type(self).__mro__ if "logits" in vars(kind))
        head = self.head
        is_plain = head is None or (is_plain_linear(head) and head.dtype is None and not head.active_recipe.products)
        return is_plain and "_factors" in vars(author)

    def _factors(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the normed hidden states and the head's matrix, for the fused loss."""
        return self.norm(x), self.embedding[...].T if self.head is None else self.head.kernel[...]

    def constrain(self) -> None:
        """For after each update. These weights may take any values, so there is nothing to do."""

    def _run_blocks(self, run_block: Callable[..., tuple[jax.Array, Any]], x: jax.Array) -> tuple[jax.Array, list[Any]]:
        """Neighbours of one kind, with the same recipes, share one traced function and, with `scan`, one loop."""
        split, statistics = [(index, *nnx.split(block)) for index, block in enumerate(self.blocks)], []
        for graph, run in itertools.groupby(split, lambda entry: entry[1]):

            def apply(x: jax.Array, block: tuple[Any, Any], graph: Any = graph) -> tuple[jax.Array, Any]:
                index, state = block
                return run_block(nnx.merge(graph, state, copy=True), index, x)

            apply = rematerialized(apply, self.remat, in_loop=self.scan)
            blocks = [(jnp.int32(index), state) for index, _, state in run]
            if self.scan:
                blocks = [(index, cast_matrices(state, self.dtype)) for index, state in blocks]
                x, stacked = jax.lax.scan(apply, x, jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks))
                statistics += [jax.tree.map(operator.itemgetter(index), stacked) for index in range(len(blocks))]
            else:
                traced_once = jax.jit(apply)
                for block in blocks:
                    x, of_block = traced_once(x, block)
                    statistics.append(of_block)
        return x, statistics


def cast_matrices(state: nnx.State, dtype: DTypeLike) -> nnx.State:
    """Linear layers would do this themselves, but only after a copy in float32 had been stacked.

    A router is used in float32, whatever the model's dtype.
    """
    parameters, rest = nnx.split_state(state, nnx.All(nnx.Param, nnx.Not(nnx.PathContains("router"))), ...)
    return nnx.merge_state(jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.ndim > 1 else leaf, parameters), rest)
