"""A model of stock NNX layers, trained in NVFP4 after one added line."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import nybble

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(32, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, 32, rngs=rngs))
model = nybble.convert(model, "nvfp4")
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


@nnx.jit
def step(model: nnx.Sequential, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x[:, ::-1]) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


losses = [float(step(model, optimizer, rngs.normal((128, 32)))) for _ in range(100)]
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
