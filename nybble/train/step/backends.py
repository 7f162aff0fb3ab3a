"""What will run each of a model's operations, for a run to print and record."""

import collections

import jax.numpy as jnp
from flax import nnx

from nybble.layers import GatedDeltaNet, SelfAttention
from nybble.layers.conversion import stock_matmuls, unconvertible
from nybble.layers.layer import modules_of
from nybble.layers.linear import linear_layers
from nybble.pallas_kernels import attention, devices
from nybble.parallel.matmul.structure import DENSE


def describe_backends(model: nnx.Module, backend: str) -> dict[str, str]:
    """The layers make the same choices when traced, so a bad one raises here. Converted layers have `backend`."""
    device, dtype = devices.current(), getattr(model, "dtype", None) or jnp.float32
    linear = [
        (each.kind, each.recipe.name, each.choose_backend(dtype, device)) for each in linear_layers(model).values()
    ]
    for _, _, recipe, stock in stock_matmuls(model):
        linear.append(
            ("linear", recipe.name, DENSE.choose_backend(recipe, stock.dtype or stock.param_dtype, device, backend))
        )
    choices: dict[str, object] = {}
    for (kind, name, chosen), count in collections.Counter(linear).items():
        label = f"{kind} {name} x{count}"
        choices[label] = f"{choices[label]}, and as many {chosen}" if label in choices else chosen
    for reason, count in collections.Counter(unconvertible(model).values()).items():
        choices[f"unconverted x{count}"] = reason
    for layer in modules_of(model, SelfAttention).values():
        call = layer.call(dtype)
        label, chosen = f"attention {call.mode.name}", attention.choose_backend(call, device, layer.attention_backend)
        choices[label if choices.get(label, chosen) == chosen else f"{label}, other layers"] = chosen
    if rules := [each.describe_backend(dtype, device) for each in modules_of(model, GatedDeltaNet).values()]:
        choices["delta rule"] = " and ".join(dict.fromkeys(rules))
    return {operation: str(each) for operation, each in choices.items()}
