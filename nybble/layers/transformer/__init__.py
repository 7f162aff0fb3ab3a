"""A Llama-style decoder."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from nybble.framework.activations import Activation, swiglu
from nybble.framework.arguments import as_int32, known_values, look_up
from nybble.framework.recipes import Recipe, get_recipe
from nybble.framework.routing import RouterStatistics
from nybble.layers.attention import Attention
from nybble.layers.attention.latent import LatentAttention
from nybble.layers.delta_net import GatedDeltaNet
from nybble.layers.layer import Division, HasMode, Layer, call_with, collect, lacks_token_mask, modules_of, name_of
from nybble.layers.linear import DEFAULT_INIT, Linear, is_plain_linear, override_recipes, subkey
from nybble.layers.linear.epilogues import add_projection
from nybble.layers.linear.sparse import BlockSparseLinear, TwoFourLinear
from nybble.layers.mlp import MLP
from nybble.layers.moe import MoE
from nybble.layers.norm import Branch, Input, RMSNorm, Stream, add_normalized, branch_off
from nybble.layers.operations import Matmul, Operation, Work
from nybble.layers.remat import REMAT_POLICIES
from nybble.layers.transformer.stack import Stack, Tokens
from nybble.layers.variables import is_trained
from nybble.parallel.axis import Axis
from nybble.parallel.matmul import MatmulOptions, split_matmul
from nybble.parallel.matmul.weights import Split
from nybble.parallel.mesh import Axes
from nybble.parallel.regions import is_on_one_device
from nybble.parallel.vocabulary import loss
from nybble.parallel.vocabulary.embedding import embed
from nybble.parallel.vocabulary.head import Head


class Block(Layer):
    """Pre-norm attention and MLP, each added to the residual stream. Further keywords go to `Attention`.

    Given `moe`, keywords for `MoE`, the MLP is an MoE layer. They may give it another `ffn`. Given `latent`,
    keywords for `LatentAttention`, attention is that. Given `delta_net`, keywords for `GatedDeltaNet`, it is that,
    and the keywords of softmax attention have no effect. `sparsity` and `activation` go to a dense `MLP`.
    `norms` says whether a sublayer's input is normalised ("before"), its output ("after"), or "both".

    Either sublayer may be replaced by any module. `attention` is called with `(x, segment_ids, positions, key)`.
    `mlp` must treat each token by itself, and is called with `x`, and with `key` if it takes one.
    """

    splits_sequences = True
    forward_order: ClassVar[Mapping[str, tuple[str, ...]]] = {
        name: (f"{name}_norm", name, f"{name}_post_norm") for name in ("attention", "mlp")
    }

    def __init__(
        self,
        width: int,
        heads: int,
        ffn: int,
        *,
        moe: Mapping[str, Any] | None = None,
        latent: Mapping[str, Any] | None = None,
        delta_net: Mapping[str, Any] | None = None,
        sparsity: int | str | None = None,
        activation: Activation = swiglu,
        norms: Literal["before", "after", "both"] = "before",
        norm_epsilon: float = 1e-6,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
        **attention: Any,
    ) -> None:
        shared: dict[str, Any] = {"recipe": recipe, "backend": backend, "kernel_init": kernel_init, "rngs": rngs}
        self.backend, self.width = backend, width
        before, after = look_up("place for the norms", norms, {"before": (1, 0), "after": (0, 1), "both": (1, 1)})
        self.attention_norm, self.mlp_norm, self.attention_post_norm, self.mlp_post_norm = (
            RMSNorm(width, epsilon=norm_epsilon) if has else nnx.data(None) for has in (before, before, after, after)
        )
        if delta_net is None:
            kind, own = Attention if latent is None else LatentAttention, {**attention, **(latent or {})}
            self.attention: Any = kind(width, heads, norm_epsilon=norm_epsilon, **shared, **own)
        else:
            self.attention = GatedDeltaNet(
                width, **{"heads": heads, "norm_epsilon": norm_epsilon, **delta_net}, **shared
            )
        self.mlp = (
            MLP(width, ffn, sparsity=sparsity, activation=activation, **shared)
            if moe is None
            else MoE(width, **{"ffn": ffn, **moe}, **shared)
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
        """The output, and the statistics of an MLP that has any.

        The experts get no token where `mask` is false or, without one, whose segment id is negative.
        """
        mask = is_token(segment_ids) if mask is None and lacks_token_mask(self) else mask
        y, found = collect(self, lambda block: block._forward(x, segment_ids, positions, key), mask)
        return y, found.get(("mlp",))

    def _forward(
        self, x: jax.Array, segment_ids: jax.Array | None, positions: jax.Array | None, key: jax.Array | None
    ) -> jax.Array:
        value, branch = branch_off(x if isinstance(x, Stream) else Stream(x), self.attention_norm, self.backend)
        attention, arguments = self.attention, (_input(self.attention, branch), segment_ids, positions, subkey(key, 0))
        if type(attention) in (Attention, GatedDeltaNet):
            (mixed, of_out), is_kept = attention.arguments_of_out(*arguments), type(attention) is Attention
            stream = self._add_projection(value, self.attention_post_norm, attention.out, mixed, of_out, is_kept)
        else:
            stream = self._add(value, self.attention_post_norm, Stream(attention(*arguments)))
        value, branch = branch_off(stream, self.mlp_norm, self.backend)
        mlp, own, key = self.mlp, _input(self.mlp, branch), subkey(key, 1)
        if type(mlp) is MLP:
            stream = self._add_projection(value, self.mlp_post_norm, mlp.down, *mlp.arguments_of_down(own, key))
        else:
            stream = self._add(value, self.mlp_post_norm, Stream(call_with(mlp, own, key=key)))
        return stream.measured() if isinstance(x, Stream) else stream.value

    def _add(self, residual: jax.Array, norm: RMSNorm | None, output: Stream) -> Stream:
        """Adds a sublayer's output to the residual stream, after any norm that follows it."""
        return Stream(residual + output.value) if norm is None else add_normalized(residual, output, norm, self.backend)

    def _add_projection(
        self,
        residual: jax.Array,
        norm: RMSNorm | None,
        layer: nnx.Module,
        x: Input,
        key: jax.Array | None,
        follows_attention: bool = False,
    ) -> Stream:
        """The same for a sublayer's last projection, whose GEMM adds the stream or else sums the norm's squares."""
        output = add_projection(residual if norm is None else None, layer, x, key, follows_attention=follows_attention)
        return output if norm is None else self._add(residual, norm, output)

    @property
    def takes_streams(self) -> bool:
        """Whether the block may be called with a `Stream`, for which it returns one. A subclass expects an array."""
        return type(self) is Block and self.attention_norm is not None

    def unsupported(self, axes: Axes) -> str | None:
        return _cannot_split("attention", self.attention) if axes.sequence else None

    def operations(self) -> Iterable[Operation]:
        """Each norm keeps its input."""
        has_both = all(getattr(self, name, None) is not None for name in ("mlp_norm", "mlp_post_norm"))
        return [Work(saved=(4 if has_both else 2) * self.width)]

    def start_cache(self, batch: int, length: int, dtype: DTypeLike) -> None:
        _require_cache(self.attention)


def is_token(segment_ids: jax.Array | None) -> jax.Array | None:
    """False for padding."""
    return None if segment_ids is None else jnp.asarray(segment_ids) >= 0


def _require_cache(mixer: nnx.Module) -> None:
    if not isinstance(mixer, Layer) or type(mixer).start_cache is Layer.start_cache:
        raise ValueError(f"To generate text, {type(mixer).__name__} must be a Layer with a `start_cache`.")


def _cannot_split(name: str, mixer: nnx.Module) -> str | None:
    if getattr(mixer, "splits_sequences", False):
        return None
    return (
        f"context and tensor parallelism give each device a part of each sequence, and its {name}, a "
        f"{type(mixer).__name__}, is not a Layer that `splits_sequences`."
    )


def _input(layer: nnx.Module, branch: Branch) -> Any:
    """Returns the input for a sublayer: the `Branch` if its first matmul can fuse the norm, and otherwise a plain
    array."""
    first = layer.qkv if type(layer) is Attention else layer.up if type(layer) is MLP else None
    return branch if type(first) in (Linear, BlockSparseLinear, TwoFourLinear) else branch.value


class Transformer(HasMode):
    """Token ids to logits. Further keywords go to each `Block`.

    `recipe` applies to the blocks; the embedding and the head are not quantised. `overrides` maps path patterns to
    other recipes. A tied head takes one only under its own name, "head". `scan` and `remat` trade speed for compile
    time and memory, and leave the parameter tree as it is. Given `moe`, every `moe_every`-th block after the first
    `dense_layers` has an MoE layer. `per_block` has a mapping for each block, of keywords that win over the others.

    `summed_loss` holds the logits of at most `loss_chunk` tokens at a time: all of them for None, and for "auto" as
    many as fit in 2 GiB. Its gradients include those of `z_loss` times the logits' squared log-sum-exp, and its
    value does not.

    The blocks may be replaced by any modules that take `(x, segment_ids, positions, key)`, and may all differ. `scan`
    loops over each repeating pattern of them.
    """

    block_type = Block
    forward_order = {"embedding": ("embedding",), "blocks": ("blocks",), "head": ("norm", "head", "gain")}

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
        per_block: Sequence[Mapping[str, Any]] | None = None,
        tie_embeddings: bool = False,
        norm_epsilon: float = 1e-6,
        init_std: float = 0.02,
        dtype: DTypeLike = jnp.bfloat16,
        recipe: str | Recipe = "bf16",
        overrides: Mapping[str, str | Recipe] | None = None,
        backend: str = "auto",
        scan: bool = False,
        remat: str = "none",
        loss_chunk: int | Literal["auto"] | None = "auto",
        z_loss: float = 0.0,
        rngs: nnx.Rngs,
        **block: Any,
    ) -> None:
        super().__init__()
        look_up("remat policy", remat, REMAT_POLICIES)
        if loss_chunk not in (None, "auto") and (isinstance(loss_chunk, str) or loss_chunk < 1):  # type: ignore[operator]
            raise ValueError(f"loss_chunk must be 'auto', None or at least 1, not {loss_chunk!r}.")
        self.dtype, self.scan, self.remat = jnp.dtype(dtype), scan, remat
        self.vocab_size, self.loss_chunk, self.z_loss = vocab_size, loss_chunk, z_loss
        init = nnx.initializers.normal(init_std)
        shared: dict[str, Any] = {"backend": backend, "kernel_init": init, "rngs": rngs}
        self.embedding = nnx.Param(init(rngs.params(), (vocab_size, width), jnp.float32))
        moe_layers = range(dense_layers + moe_every - 1, layers, moe_every)
        if moe is not None and not moe_layers:
            raise ValueError(
                f"After {dense_layers} dense layers, one in {moe_every} leaves no MoE layer among {layers}."
            )
        if len(per_block := [{}] * layers if per_block is None else per_block) != layers:
            raise ValueError(f"per_block needs a mapping for each of the {layers} blocks, and has {len(per_block)}.")
        block |= {"norm_epsilon": norm_epsilon, "recipe": recipe, **shared}
        self.blocks = nnx.List(
            self.block_type(width, heads, ffn, **{"moe": moe if index in moe_layers else None, **block, **own})
            for index, own in enumerate(per_block)
        )
        self.norm = RMSNorm(width, epsilon=norm_epsilon)
        self.head = None if tie_embeddings else Linear(width, vocab_size, **shared)
        if self.head is not None:
            self.head.pads_outputs = True
            self.head.kernel.set_metadata(muon=False)
        self.tied_recipe, self.backend = get_recipe("bf16"), backend
        override_recipes(self, self.override_tied_head(overrides or {}))

    def override_tied_head[R: str | Recipe](self, overrides: Mapping[str, R]) -> dict[str, R]:
        """Applies any override of a tied head, which is no linear layer, and returns the others."""
        if self.head is not None or "head" not in overrides:
            return dict(overrides)
        self.tied_recipe = get_recipe(overrides["head"])
        return {pattern: recipe for pattern, recipe in overrides.items() if pattern != "head"}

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
        """Returns the logits, and each MoE layer's statistics by the index of its block. `mask` is as in `Block`."""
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
        tokens = Tokens(segment_ids, positions, is_token(segment_ids) if mask is None else mask)
        x, of_blocks = Stack(self.blocks, self.dtype, self.scan, self.remat)(self.embed(token_ids), tokens, key)
        return x, {index: found["mlp",] for index, found in enumerate(of_blocks) if ("mlp",) in found}

    def embed(self, token_ids: jax.Array) -> jax.Array:
        return embed(self.embedding[...], as_int32("Token ids", token_ids), self.vocab_size, self.dtype, self.axes)

    def logits(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Returns the logits, given the last block's output."""
        if self.head is not None:
            return self.head(self.norm(x), key)
        return split_matmul(self.norm(x), self.embedding[...].astype(self.dtype).T, self._head_options, key)[0]

    def summed_loss(self, x: jax.Array, targets: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """The cross-entropy from the last block's output, summed over the positions whose target is not negative."""
        known, targets, split = known_values(targets), as_int32("Targets", targets), Split.by_vocabulary(self.axes)
        if known is not None and (known >= self.vocab_size).any():
            raise ValueError(f"Target {known.max()} lies beyond the vocabulary of {self.vocab_size}.")
        chunk = self.tokens_in_a_chunk(targets.size)
        pays = self._given_chunk or chunk < targets.size or loss.has_softmax_kernel(x, self._head_options)
        if pays and x.ndim == 3 and (fused := self.fused_head(x, key)):
            return loss.fused_cross_entropy(*fused, targets, self.vocab_size, chunk, self.z_loss)
        if self._given_chunk:
            settings = self.vocab_size, split, chunk, self.z_loss
            return loss.chunked_cross_entropy(lambda x: self.logits(x, key), x, targets, *settings)
        return loss.summed_cross_entropy(self.logits(x, key), targets, self.vocab_size, split.outputs, self.z_loss)

    def log_probabilities(self, x: jax.Array, targets: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Each target's float32 log-probability from the last block's output, or 0 where the target is negative."""
        settings = self.vocab_size, self.axes.tensor, self._given_chunk
        return loss.log_probabilities(lambda x: self.logits(x, key), x, as_int32("Targets", targets), *settings)

    def fused_head(self, x: jax.Array, key: jax.Array | None = None) -> tuple[jax.Array, Head] | None:
        """Returns the head's input and the head, for a fused loss, or None if their product would not be `logits`.

        A subclass, a bias or an adapter may change that. Arrays that JAX shards are fused only if `loss_chunk` asks.
        """
        author, head = next(kind for kind in type(self).__mro__ if "logits" in vars(kind)), self.head
        if "_factors" not in vars(author) or not (head is None or (is_plain_linear(head) and head.dtype is None)):
            return None
        options = self._head_options
        if options.recipe.matmuls and author is not Transformer:  # Its matrix may not be the one that is quantised.
            return None
        x, w = self._factors(x)
        if not is_on_one_device(x, w) and (options.recipe.matmuls or not self._given_chunk):
            return None
        if head is None:
            return x, Head(w, options, key, is_transposed=True)
        head.report_input(x)
        return x, Head(w, options, key, head.prequantized)

    def tokens_in_a_chunk(self, tokens: int) -> int:
        """Returns for how many of a device's `tokens` a fused loss holds the logits at a time."""
        if self.loss_chunk == "auto":
            return loss.automatic_chunk(-(-self.vocab_size // self.axes.tensor.size))
        return self.loss_chunk or max(tokens, 1)

    @property
    def _given_chunk(self) -> int | None:
        """The chunk for a loss that computes its logits again in the backward pass, which "auto" never chooses."""
        return None if self.loss_chunk == "auto" else self.loss_chunk

    @property
    def _head_options(self) -> MatmulOptions:
        split, head = Split.by_vocabulary(self.axes), self.head
        if isinstance(head, Linear):
            return MatmulOptions(
                head.active_recipe, head.backend, split, probe=head.probe_number, amax=head.static_scales
            )
        recipe = self.tied_recipe.for_evaluation() if self.deterministic else self.tied_recipe
        return MatmulOptions(recipe, self.backend, split)

    def _factors(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the normed hidden states and the head's matrix, for the fused loss."""
        return self.norm(x), self.embedding[...].T if self.head is None else self.head.kernel[...]

    def constrain(self) -> None:
        """Runs after each update, for a subclass whose weights are constrained. These are not, so it does nothing."""

    def after_update(self, statistics: None) -> None:
        self.constrain()

    def splits(self, axes: Axes) -> dict[str, Split]:
        return super().splits(axes) | {"head": Split.by_vocabulary(axes)}

    def sharded_variables(self) -> dict[str, tuple[Axis, ...]]:
        return {"embedding": (self.axes.tensor, self.axes.fsdp)}

    def unsupported(self, axes: Axes) -> str | None:
        layers = modules_of(self, Layer) if axes.pipeline else {}
        if outside := [path for path, layer in layers.items() if layer.has_statistics and path[:1] != ("blocks",)]:
            return f"a pipeline collects statistics from the blocks alone, and {name_of(outside[0])} reports some."
        reasons = (_cannot_split(f"block {index}", block) for index, block in enumerate(self.blocks))
        return next(filter(None, reasons), None) if axes.sequence else None

    def divisions(self, axes: Axes, seq_len: int) -> Iterator[Division]:
        yield Division("the width", self.embedding.shape[1], axes.fsdp, self.tied_recipe.forward_run)
        yield Division("a sequence", seq_len, axes.sequence)

    def operations(self) -> Iterator[Operation]:
        if self.head is None:
            bits = None if is_trained((), self.embedding) else 8 * self.embedding.dtype.itemsize
            split = Split.by_vocabulary(self.axes)
            yield Matmul(self.embedding.shape[1], self.vocab_size, self.tied_recipe, split, frozen_bits=bits)

    def start_cache(self, batch: int, length: int, dtype: DTypeLike) -> None:
        for block in self.blocks:
            _require_cache(block)
