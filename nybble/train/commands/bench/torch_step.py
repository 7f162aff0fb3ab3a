"""The peers' steps in PyTorch: compiled blocks, fused AdamW, and for MoE layers its grouped GEMM in BF16.

They share no code with nybble. The MoE layers have no auxiliary loss, and drop no token. Blocks other than Llama's are
in `torch_families.py`.
"""

import gc
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from nybble.train.config import Config
from nybble.train.models.registry import families_of

type Step = Callable[[], Any]
"""Takes one step on random tokens, and returns the loss."""


def prepare(config: Config, fp8: bool = False, device: str = "cuda") -> tuple[Callable[[], Step], Callable[[], int]]:
    """Compiles a block and the loss. Returns a function that builds the whole model, and one for the peak of memory.

    With `fp8`, torchao runs the blocks' linear layers with a scale per tensor. Under `lora`, the weights are frozen in
    BF16, and each projection of a dense block has a float32 adapter.
    """
    torch = importlib.import_module("torch")
    functional, model, moe = torch.nn.functional, config.model, config.model.moe
    microbatches, length, width, heads = config.data.microbatches, config.data.seq_len, model.width, model.heads
    batch, ffn, rank = config.data.batch_size // microbatches, model.ffn, config.lora.rank
    kv_heads, size, parameters = model.kv_heads or heads, model.head_dim or width // heads, []

    def parameter(*shape: Any) -> Any:
        values = 0.02 * torch.randn(shape, device=device) if len(shape) > 1 else torch.ones(shape, device=device)
        if rank:
            return values.bfloat16() if len(shape) > 1 else values
        parameters.append(values.requires_grad_())
        return values

    def linear(inputs: int, *outputs: int) -> Any:
        if rank:
            return adapted(inputs, outputs)
        layer = torch.nn.Linear(inputs, sum(outputs), bias=False, device=device)
        if fp8:
            layer = importlib.import_module("torchao.float8").convert_to_float8_training(layer)
        parameters.append(torch.nn.init.normal_(layer.weight, std=0.02))
        return layer

    def adapted(inputs: int, outputs: tuple[int, ...]) -> Any:
        """One matmul serves the first matrices of all the parts, and another their second ones."""
        weight = parameter(sum(outputs), inputs)
        first = (2 * torch.rand(len(outputs) * rank, inputs, device=device) - 1) * inputs**-0.5
        seconds = [torch.zeros(rank, width, device=device) for width in outputs]
        parameters.extend(each.requires_grad_() for each in (first, *seconds))
        return weight, first, seconds

    def project(layer: Any, x: Any) -> Any:
        if not rank:
            return layer(x)
        (weight, first, seconds), rows = layer, x.flatten(0, -2)
        second = torch.block_diag(*seconds) * (config.lora.effective_alpha / rank)
        y = torch.addmm(functional.linear(rows, weight), functional.linear(rows, first), second)
        return y.view(*x.shape[:-1], -1)

    def family_half(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        half = {name: parameter(*shape) for name, shape in shapes.items()}
        for name, each in half.items():
            if "bias" in name:
                each.data.zero_()
        return half

    def family_blocks(layers: int, is_warm_up: bool) -> list[Any]:
        """To compile, one block of each kind is enough, and they can share their experts."""
        pattern = family.options.layer_types
        kinds = [pattern[index % len(pattern)] for index in range(layers)]
        if is_warm_up:
            of_moe = family_half(family.moe_shapes())
            return [(kind, family_half(family.mixer_shapes(kind)), of_moe) for kind in dict.fromkeys(pattern)]
        return [(kind, family_half(family.mixer_shapes(kind)), family_half(family.moe_shapes())) for kind in kinds]

    def new_block() -> dict[str, Any]:
        block = {"first_gain": parameter(width), "second_gain": parameter(width)}
        block |= {"qkv": linear(width, heads * size, *[kv_heads * size] * 2), "out": linear(heads * size, width)}
        if model.qk_norm:
            block |= {"q_gain": parameter(size), "k_gain": parameter(size)}
        if not moe.experts:
            return block | {"up": linear(width, ffn, ffn), "down": linear(ffn, width)}
        shapes = {"router": (width,), "up": (2 * ffn, width), "down": (width, ffn)}
        return block | {name: parameter(moe.experts, *shape) for name, shape in shapes.items()}

    def normalize(x: Any, gain: Any) -> Any:
        return (functional.rms_norm(x.float(), gain.shape) * gain).bfloat16()

    def rope(x: Any) -> Any:
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).bfloat16()

    def dense(x: Any, block: Any) -> Any:
        gate, value = project(block["up"], x).chunk(2, -1)
        return project(block["down"], functional.silu(gate) * value)

    def experts(x: Any, block: Any) -> Any:
        logits, choices = functional.linear(x, block["router"]).float().topk(moe.top_k)
        owners, order = choices.flatten().sort()
        ends = torch.searchsorted(owners, torch.arange(moe.experts, device=device), right=True).int()
        gate, value = torch._grouped_mm(x[order // moe.top_k], block["up"].bfloat16().mT, ends).chunk(2, -1)
        rows = torch._grouped_mm(functional.silu(gate) * value, block["down"].bfloat16().mT, ends)
        return (rows[order.argsort()].view(len(x), moe.top_k, width) * logits.softmax(-1)[..., None]).sum(1).bfloat16()

    @torch.compile
    def run_block(x: Any, block: Any) -> Any:
        qkv = project(block["qkv"], normalize(x, block["first_gain"])).view(batch, length, -1, size)
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 2)
        if model.qk_norm:
            q, k = normalize(q, block["q_gain"]), normalize(k, block["k_gain"])
        by_head = (each.transpose(1, 2) for each in (rope(q), rope(k), v))
        attended = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        x = x + project(block["out"], attended.transpose(1, 2).flatten(2))
        return x + mlp(normalize(x, block["second_gain"]).flatten(0, 1), block).view_as(x)

    @torch.compile
    def loss_of(x: Any, targets: Any, last_gain: Any, head: Any) -> Any:
        logits = functional.linear(normalize(x, last_gain), head)
        return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    def build(layers: int, is_warm_up: bool = False) -> Step:
        """Returns a function for the forward and backward passes of a new model, and lists its `parameters`."""
        blocks = family_blocks(layers, is_warm_up) if family else [new_block() for _ in range(layers)]
        embedding, gain = parameter(model.vocab_size, width), parameter(width)
        head = embedding if model.tie_embeddings else parameter(model.vocab_size, width)

        def passes() -> Any:
            for tokens in torch.randint(model.vocab_size, (microbatches, batch, length + 1), device=device):
                with torch.autocast(device, torch.bfloat16):
                    x = functional.embedding(tokens[:, :-1], embedding).bfloat16()
                    for block in blocks:
                        x = (family or run_block)(x, block)
                    loss = loss_of(x, tokens[:, 1:], gain, head)
                (loss / microbatches).backward()
            return loss.detach()

        return passes

    def start() -> Step:
        passes, optimizer = build(model.layers), torch.optim.AdamW(parameters, lr=config.optimizer.lr, fused=True)

        def step() -> Any:
            loss = passes()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step

    mlp = experts if moe.experts else dense
    pairs = int(size * model.rotary_fraction) // 2
    angles = torch.arange(length)[:, None, None] * model.rope_base ** -torch.linspace(0, 1, pairs)
    cos, sin = angles.cos().to(device), angles.sin().to(device)
    family: Any = None
    if model.architecture != "llama":
        options = SimpleNamespace(**dict(families_of(model.architecture)[0].Options.model_validate(model.options)))
        kinds = importlib.import_module("nybble.train.commands.bench.torch_families").FAMILIES
        family = kinds[model.architecture](model, options, (cos, sin))
    # Under LoRA, the first block differs from the rest, since its input has no gradient.
    build(2 if rank else 1, is_warm_up=True)()
    parameters.clear()
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return start, torch.cuda.max_memory_allocated
