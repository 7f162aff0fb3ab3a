"""The `model` section of a config."""

import dataclasses
from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nybble.framework.routing import Router
from nybble.train.section import Section


class MoEConfig(Section):
    """Mixtures of experts in place of the blocks' MLPs."""

    experts: NonNegativeInt = 0
    """Routed experts in each mixture; 0 keeps the model dense."""
    top_k: PositiveInt = 2
    """The experts that each token takes."""
    ffn: PositiveInt | None = None
    """Hidden size of one expert; null takes `model.ffn`."""
    shared_experts: NonNegativeInt = 0
    """Experts of the same size that every token takes as well."""
    dense_layers: NonNegativeInt = 0
    """This many of the first blocks keep a dense MLP."""
    every: PositiveInt = 1
    """Of the blocks after those, the last of every so many is a mixture."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    """What turns the router's logits into scores."""
    normalize: bool = True
    """Divide a token's chosen scores by their sum, to give its weights."""
    scale: PositiveFloat = 1.0
    """Multiplies the weights."""
    groups: PositiveInt = 1
    """Equal groups that the experts are split into, for `top_groups`."""
    top_groups: PositiveInt | None = None
    """A token chooses within this many groups, its best; null sets no limit."""
    group_best: PositiveInt | None = None
    """A group is ranked by the sum of so many of its best scores; null takes `top_k / top_groups`, rounded up."""
    capacity_factor: PositiveFloat | None = None
    """An expert takes at most this many times its even share of a row, and in training drops the later tokens; null
    drops none."""
    token_rounding: bool = False
    """In training, each expert drops or adds tokens to reach the nearest multiple of 128 on each device."""
    balance_loss: NonNegativeFloat = 0.01
    """Coefficient of each mixture's per-sequence balance loss."""
    z_loss: NonNegativeFloat = 0.0
    """Coefficient of the squared log-sum-exp of each router's logits."""
    bias: bool = False
    """Give each router a bias on the choice of each expert, even at a `bias_rate` of 0, which then freezes it."""
    bias_rate: NonNegativeFloat = 0.0
    """Each step moves the routers' biases this far, towards an even load. A positive rate implies `bias`."""

    @property
    def has_bias(self) -> bool:
        return self.bias or self.bias_rate > 0

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.experts:
            Router(**self.model_dump(include={field.name for field in dataclasses.fields(Router)}))
        return self


class LatentConfig(Section):
    """DeepSeek's multi-head latent attention, in place of grouped heads."""

    kv_rank: NonNegativeInt = 0
    """Size of the vector that a token's keys and values are expanded from; 0 keeps grouped heads."""
    q_rank: PositiveInt | None = 1536
    """The same for queries; null projects them directly."""
    rope_dim: PositiveInt = 64
    """The rotary numbers that a query or key has besides its `model.head_dim`, which is 128 unless given."""
    value_dim: PositiveInt = 128
    """Size of a value."""
    scale: PositiveFloat | None = None
    """Multiplies attention's logits; null takes one over the root of a query's size."""
    epsilon: PositiveFloat | None = None
    """Added to the mean square in the norms of the two latent vectors; null takes `model.norm_epsilon`."""


class RopeScalingConfig(Section):
    """Slower rotary positions, for rows longer than a model first had."""

    kind: Literal["none", "linear", "llama3", "yarn"] = "none"
    """`linear` slows every pair of a head, and the others only those that turn seldom."""
    factor: PositiveFloat = 1.0
    """How many times slower."""
    original_length: PositiveInt = 8192
    """The length within which turns are counted."""
    slow_turns: PositiveFloat = 1.0
    """A pair that turns less often than this is slowed in full."""
    fast_turns: PositiveFloat = 4.0
    """One that turns more often is left alone. YaRN's usual value is 32."""
    magnitude: PositiveFloat = 1.0
    """Multiplies the rotary parts of queries and keys."""


GROUPED_HEADS_KEYS = ("kv_heads", "qk_norm", "qkv_bias", "window", "soft_cap", "sinks")


class ModelConfig(Section):
    """A Llama-style decoder."""

    init_from: str | None = None
    """A [Hugging Face model](hugging_face.md), by its name or folder, whose weights the run starts from. It also sets
    the model's keys and `data.tokenizer`, over those of any `base`."""
    architecture: Literal["llama", "ngpt"] = "llama"
    """[`ngpt`](precision.md#ngpt) keeps the residual stream and the weights on the unit sphere, with no RMSNorm."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding; null takes the tokenizer's size."""
    width: PositiveInt = 512
    """Size of the residual stream."""
    layers: PositiveInt = 8
    """Number of blocks."""
    heads: PositiveInt = 4
    """Query heads."""
    kv_heads: PositiveInt | None = None
    """Key and value heads, each shared by a group of query heads; null takes `heads`."""
    head_dim: PositiveInt | None = None
    """Size of one head; null takes `width // heads`."""
    ffn: PositiveInt = 1536
    """Hidden size of the SwiGLU feed-forward layer."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """The type of activations. Master weights and optimizer moments are always float32."""
    tie_embeddings: bool = False
    """Use the embedding as the output head too."""
    qk_norm: bool = False
    """Apply RMSNorm to each head's queries and keys."""
    qkv_bias: bool = False
    """Add a learned bias to queries, keys and values."""
    window: PositiveInt | None = None
    """A query sees only this many keys, its own included; null sees the whole row or document."""
    soft_cap: PositiveFloat | None = None
    """Attention's logits become `soft_cap * tanh(logits / soft_cap)`."""
    sinks: bool = False
    """Give each head's softmax a learned logit that has no value."""
    rope_base: PositiveFloat = 10_000.0
    """Base of the rotary position embedding's wavelengths."""
    norm_epsilon: PositiveFloat = 1e-6
    """Added to the mean square in RMSNorm."""
    init_std: PositiveFloat = 0.02
    """Standard deviation of the initial weight matrices."""
    scan: bool = False
    """Loop over the blocks instead of unrolling them, so that a deep model compiles quickly."""
    remat: Literal["none", "matmuls", "offload", "full"] = "none"
    """What the backward pass recomputes: nothing, all but the linear layers' outputs, or each whole block. `offload`
    is `matmuls` with those outputs in host memory."""
    loss_chunk: PositiveInt | None = None
    """[Fuse the head with the loss](training.md#memory), and hold the logits of at most this many tokens at a time;
    null holds a whole microbatch's."""
    rope_scaling: RopeScalingConfig = RopeScalingConfig()
    moe: MoEConfig = MoEConfig()
    latent: LatentConfig = LatentConfig()

    @model_validator(mode="after")
    def _suits_latent_attention(self) -> Self:
        if self.latent.kv_rank and (unsupported := [key for key in GROUPED_HEADS_KEYS if getattr(self, key)]):
            raise ValueError(f"latent attention has no {' and no '.join(unsupported)}")
        return self
