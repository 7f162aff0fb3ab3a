"""A model's adapters in the layout that the PEFT library loads, with a pair of matrices for each of its tensors."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from nybble.layers import Transformer
from nybble.layers.layer import Path as ArrayPath
from nybble.layers.layer import modules_of, name_of
from nybble.layers.linear.adapter import Adapter
from nybble.train.config.lora import LoraConfig
from nybble.train.errors import UserError
from nybble.train.hugging_face.files import save_tensors, write_json
from nybble.train.models.links import Link, Links

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

type _Pair = tuple[np.ndarray, np.ndarray]
"""PEFT's A and B."""


@dataclasses.dataclass(frozen=True)
class Adapters:
    model: Transformer
    links: Links
    arrays: Mapping[ArrayPath, np.ndarray]
    lora: LoraConfig

    def write(self, folder: Path, dtype: DTypeLike, base: str | None) -> None:
        """`base` names the model that the adapters belong to, if it has a name."""
        pairs, adapted, stacks = dict[str, _Pair](), set[str](), dict[str, tuple[ArrayPath, Adapter]]()
        for path, adapter in modules_of(self.model, Adapter).items():
            if (link := self.links[*path[:-1], "kernel"]).is_sliced:
                stacks[link.names[0].removesuffix("[{}]")] = path, adapter
                continue
            for module, template, pair in self._pairs(path, adapter):
                adapted.add(template)
                pairs[module] = pair
        pairs |= self._stacked_pairs(stacks)
        tensors = {
            f"base_model.model.{module}.lora_{letter}.weight": np.ascontiguousarray(matrix, dtype)
            for module, pair in pairs.items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        alpha = self.lora.effective_alpha
        config: dict[str, object] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.lora.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": self._targets(adapted),
            "inference_mode": True,
        }
        if stacks:  # Gates and values share a tensor there, so their adapters make one of twice the rank.
            parts = {name: len(adapter.parts) for name, (_, adapter) in stacks.items() if len(adapter.parts) > 1}
            config["target_parameters"] = sorted(stacks)
            config["rank_pattern"] = {name: count * self.lora.rank for name, count in parts.items()}
            config["alpha_pattern"] = {name: count * alpha for name, count in parts.items()}
        write_json(folder / CONFIG, config)
        save_tensors(folder / WEIGHTS, tensors)

    def _pairs(self, path: ArrayPath, adapter: Adapter) -> Iterator[tuple[str, str, _Pair]]:
        """Yields each adapted module's name, that name with `{}` for an expert's number, and its A and B."""
        link, (a, b) = self.links[*path[:-1], "kernel"], (np.asarray(self.arrays[*path, name]) for name in "ab")
        owners = [np.unique(rows) for _, rows in link.split(adapter.owners(b.shape[1 + link.is_stacked :])[None])]
        if any(len(each) > 1 for each in owners):
            raise UserError(f"{name_of(path[:-1])} has an adapter for each of its parts, and PEFT only one for all")
        for expert, (own_a, own_b) in enumerate(zip(a, b, strict=True) if link.is_stacked else [(a, b)]):
            by_part = dict(zip(adapter.parts, np.split(own_a, len(adapter.parts), 1), strict=True))
            for module, (part,), (_, rows) in zip(_modules(link), owners, link.split(own_b), strict=True):
                if part in by_part:
                    yield module.format(expert), module, (by_part[part].T, rows)

    def _stacked_pairs(self, stacks: Mapping[str, tuple[ArrayPath, Adapter]]) -> dict[str, _Pair]:
        """The adapters of tensors that hold all of a layer's experts, which PEFT calls target parameters.

        PEFT wraps their module once for each, in the order of the tensors, and its A and B hold all the experts' ranks.
        """
        order, pairs = [link.names[0].removesuffix("[{}]") for link in self.links.values()], dict[str, _Pair]()
        for name in sorted(stacks, key=order.index, reverse=True):
            (path, adapter), module = stacks[name], name.rpartition(".")[0]
            while module in pairs:
                module += ".base_layer"
            link, (a, b) = self.links[*path[:-1], "kernel"], (np.asarray(self.arrays[*path, each]) for each in "ab")
            by_part = np.concatenate([np.where(adapter.owners(b.shape[2:]) == part, b, 0) for part in adapter.parts], 1)
            split = dataclasses.replace(link, inputs_first=False).split
            of_outputs = np.stack([rows for own in by_part for _, rows in split(own)], -1)
            pairs[module] = a.swapaxes(1, 2).reshape(-1, a.shape[1]), of_outputs.reshape(len(of_outputs), -1)
        return pairs

    def _targets(self, adapted: set[str]) -> list[str]:
        """Names modules by their last word, such as `q_proj`, where all that share the word are adapted."""
        namesakes = collections.defaultdict(set)
        for module in (module for link in self.links.values() for module in _modules(link)):
            namesakes[module.rpartition(".")[2]].add(module)
        targets = set[str]()
        for word, modules in namesakes.items():
            targets |= {word} if modules <= adapted else modules & adapted
        if any("{}" in target for target in targets):
            raise UserError(
                "PEFT loads the experts' adapters only if every MLP of the model has them; export without --adapter"
            )
        return sorted(targets)


def _modules(link: Link) -> list[str]:
    return [name.removesuffix(".weight") for name in link.names]
