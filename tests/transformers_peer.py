"""What transformers makes of small models. It runs as a program, in an environment that has PyTorch.

PyTorch is slow to start, so the program takes many commands, each a JSON list on a line of its input. It answers each
with a line that holds null or a traceback.

`make FOLDER...` writes a random model of the family that each folder is named after, with its logits, the tokens that
it generates and, as a second model, its gradients. It also writes the family's default config.
`see FOLDER` writes a random multimodal Gemma 3, with its logits for a text.
`read FOLDER...` writes each model's logits beside it, and what its tokenizer makes of a text.
`chat FOLDER` writes the tokens with which the model answers a long message.
`unpack FOLDER...` writes the weights that compressed-tensors unpacks from each quantised model, and its global scales.
It checks that transformers computes with those weights, whether or not it is asked to dequantise them.
`multiply FOLDER...` writes what the linear layers of each quantised model's first block make of `ROWS`.
`adapt FOLDER...` loads each adapter with PEFT, and writes its logits, its next-token loss and that loss's gradients.
`prefer FOLDER...` writes the loss, the metrics and the gradients of TRL's DPO trainer on each folder's `pairs.jsonl`,
for the model `base` with `adapter` or, if there is none, for the model `policy` with `base` as its reference.
"""

import collections
import json
import sys
import traceback
from pathlib import Path

import numpy as np

IDS = np.random.default_rng(0).integers(0, 256, (2, 24))
PROMPT, GENERATED = 5, 8
TEXT = "Grüße, world"
BETA = 0.3
ROWS = np.float32([np.eye(32), 3 * np.random.default_rng(0).normal(size=(32, 32))])
_SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "eos_token_id": 255}
_SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
_NARROW = {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
_LOCAL = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": None}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_conv_kernel_dim": 3}
_HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
_HYBRID_MOE = _HYBRID | _NARROW | {"num_experts": 4, "shared_expert_intermediate_size": 20}


def _two_ropes(scaled):
    local = {"rope_type": "default", "rope_theta": 30.0}
    return {"rope_parameters": {"full_attention": scaled, "sliding_attention": local}}


MODELS = {
    "llama": {
        "head_dim": 16,
        "rope_parameters": _SCALED | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0},
    },
    "mistral": {"sliding_window": 7, "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": _SCALED | {"rope_type": "yarn", "beta_fast": 2.0}},
    "qwen3": {"head_dim": 6},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1},
    "qwen3_moe": _NARROW | {"head_dim": 8, "num_experts": 4, "mlp_only_layers": [0], "norm_topk_prob": False},
    "deepseek_v3": _NARROW
    | {"num_key_value_heads": 4, "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
    | {"q_lora_rank": 20, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10}
    | {"rms_norm_eps": 1e-3}  # As in Moonlight, this is not the epsilon of the latent norms.
    | {"rope_parameters": _SCALED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe": _NARROW
    | {"head_dim": 12, "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
    | {"attention_bias": True, "use_qk_norm": True},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7, "pad_token_id": None},
    "olmo3": _LOCAL | _two_ropes(_SCALED | {"rope_type": "yarn", "attention_factor": 1.2}),
    "gemma3_text": _LOCAL
    | _two_ropes({"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0})
    | {"head_dim": 12, "query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0},
    "gpt_oss": _LOCAL
    | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
    | {"rope_parameters": _SCALED | {"rope_type": "yarn", "beta_fast": 2.0, "truncate": False}},
    "qwen3_next": _HYBRID_MOE | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "qwen3_5_text": _HYBRID | {"tie_word_embeddings": True, "rope_parameters": _SCALED | {"rope_type": "yarn"}},
    "qwen3_5_moe_text": _HYBRID_MOE,
}


def make(*folders):
    for folder, family in ((each.parent, each.name) for each in folders):
        settings = MODELS[family]
        AutoConfig.for_model(family).to_json_file(folder / f"{family}-defaults.json", use_diff=False)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_SIZES | settings), dtype=torch.float32)
        biases = [buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
        for tensor in (*model.parameters(), *biases):
            tensor.data += 0.15 * torch.randn_like(tensor)
        model.save_pretrained(folder / family, max_shard_size="40KB")
        prompt = torch.tensor(IDS[:1, :PROMPT])
        tokens = model.eval().generate(prompt, max_new_tokens=GENERATED, do_sample=False, eos_token_id=None)
        np.save(folder / family / "generated.npy", tokens[0, PROMPT:].numpy())
        logits = model(torch.tensor(IDS)).logits
        np.save(folder / family / "logits.npy", logits.detach().numpy())
        logits.logsumexp(-1).sum().backward()
        for parameter in model.parameters():
            parameter.data = parameter.grad
        model.save_pretrained(folder / f"{family}-gradients")


def see(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, text = (
        sizes | {"image_size": 16, "patch_size": 4},
        MODELS["gemma3_text"] | {"final_logit_softcapping": None},
    )
    config = AutoConfig.for_model("gemma3", text_config=_SIZES | text, vision_config=vision, mm_tokens_per_image=4)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for tensor in model.parameters():
        tensor.data += 0.15 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    np.save(folder / "logits.npy", model.eval()(torch.tensor(IDS)).logits.detach().numpy())


def read(*folders):
    for folder in folders:
        model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not any(report.values()), report
        np.save(folder / "logits.npy", model(torch.tensor(IDS)).logits.detach().numpy())
        if (folder / "tokenizer.json").exists():
            tokenizer = AutoTokenizer.from_pretrained(folder)
            ids = tokenizer(TEXT).input_ids
            (folder / "tokens.json").write_text(json.dumps([ids, tokenizer.decode(ids), tokenizer.eos_token_id]))


def chat(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "x" * 400}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    (folder / "answer.json").write_text(json.dumps(answer.tolist()))


def unpack(*folders):
    from compressed_tensors import BaseCompressor, QuantizationConfig

    for folder in folders:
        settings = json.loads((folder / "config.json").read_text())
        groups = QuantizationConfig(**settings.pop("quantization_config")).config_groups.values()
        schemes = {scheme.weights.num_bits: scheme for scheme in groups}
        modules = collections.defaultdict(dict)
        for name, tensor in load_file(folder / "model.safetensors").items():
            module, _, part = name.rpartition(".")
            modules[module][part] = tensor
        weights, scales = {}, {}
        for module, parts in modules.items():
            if "weight_global_scale" in parts:
                scales[module] = parts["weight_global_scale"]
            if "weight_scale" in parts:
                scheme = schemes[4 if "weight_packed" in parts else 8]
                parts = {
                    "weight": BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
                }
            weights |= {f"{module}.{part}": tensor.float() for part, tensor in parts.items()}
        (plain := folder / "unpacked").mkdir()
        (plain / "config.json").write_text(json.dumps(settings))
        save_file(weights, plain / "model.safetensors")
        save_file(scales, folder / "global_scales.safetensors")

        expected = AutoModelForCausalLM.from_pretrained(plain)
        for how in {}, {"quantization_config": CompressedTensorsConfig(dequantize=True)}:
            model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **how)
            assert not any(report.values()), (folder, report)
            assert model(torch.tensor(IDS)).logits.isfinite().all()  # The first call unpacks the weights.
            actual = model.state_dict()
            for name, weight in expected.state_dict().items():
                torch.testing.assert_close(
                    actual[name].float(), weight.float(), atol=0, rtol=1e-2, msg=f"{folder}: {name}"
                )


def multiply(*folders):
    for folder in folders:
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), (folder, report)
        model(torch.tensor(IDS))  # The first call unpacks the weights.
        attention, rows = model.model.layers[0].self_attn.float(), torch.tensor(ROWS)
        np.savez(folder / "peer.npz", q=attention.q_proj(rows).detach(), out=attention.o_proj(rows).detach())


def adapt(*folders):
    from peft import AutoPeftModelForCausalLM

    for folder in folders:
        model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32, is_trainable=True)
        result = model(torch.tensor(IDS), labels=torch.tensor(IDS))
        np.savez(folder / "peer.npz", logits=result.logits.detach().numpy(), loss=result.loss.item())
        _save_gradients(model, result.loss, folder / "gradients")


def prefer(*folders):
    from datasets import Dataset
    from peft import LoraConfig, set_peft_model_state_dict
    from trl import DPOConfig, DPOTrainer

    for folder in folders:
        base, adapter = AutoModelForCausalLM.from_pretrained(folder / "base"), folder / "adapter"
        if adapter.exists():
            models = {"model": base, "peft_config": LoraConfig.from_pretrained(adapter)}
            models["peft_config"].inference_mode = False
        else:
            models = {"model": AutoModelForCausalLM.from_pretrained(folder / "policy"), "ref_model": base}
        pairs = Dataset.from_list([json.loads(line) for line in (folder / "pairs.jsonl").read_text().splitlines()])
        settings = DPOConfig(str(folder / "trl"), beta=BETA, use_cpu=True, bf16=False, report_to="none")
        tokenizer = AutoTokenizer.from_pretrained(folder / "base")
        trainer = DPOTrainer(**models, args=settings, train_dataset=pairs, processing_class=tokenizer)
        if adapter.exists():
            set_peft_model_state_dict(trainer.model, load_file(adapter / "adapter_model.safetensors"))
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
        metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
        (folder / "trl.json").write_text(json.dumps(metrics | {"loss": loss.item()}))
        _save_gradients(trainer.model, loss, folder / "trl-gradients")


def _save_gradients(model, loss, folder):
    """Saves the model with each trained parameter's gradient in its place."""
    loss.backward()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    model.save_pretrained(folder)


if __name__ == "__main__":
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

    commands = make, see, read, chat, unpack, multiply, adapt, prefer
    answers, sys.stdout = sys.stdout, sys.stderr
    for name, *arguments in map(json.loads, sys.stdin):
        try:
            {command.__name__: command for command in commands}[name](*map(Path, arguments))
            print(json.dumps(None), file=answers, flush=True)
        except Exception:
            print(json.dumps(traceback.format_exc()), file=answers, flush=True)
