import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import hostile, normal, relative_error

from nybble.framework.activations import ClampedSwiglu, activate_with_derivatives, geglu, swiglu


@jax.jit
def through_slopes(x, gradient):
    activation, derivatives = activate_with_derivatives(x)
    return activation, derivatives.chain(gradient)


@pytest.mark.parametrize("x", [3 * normal(50, 300), hostile(50, 300)], ids=["normal", "hostile"])
def test_the_activation_is_exact_and_the_gradient_is_within_a_step_of_e4m3(x):
    gradient = normal(50, 150, seed=1)
    activation, ours = through_slopes(x, gradient)
    expected, pull_back = jax.vjp(swiglu, x)
    (theirs,) = pull_back(gradient)
    np.testing.assert_allclose(activation, expected, rtol=1e-6)
    floor = 2.0**-14 * np.abs(theirs).max(1, keepdims=True)
    assert (np.abs(ours - theirs) <= 2.0**-4 * np.abs(theirs) + floor).all()
    assert 0 < relative_error(ours, theirs) < 0.03


def test_zeros_stay_zeros_and_a_nan_reaches_the_gradient():
    x = jnp.zeros((2, 16)).at[1, 3].set(jnp.nan)
    _, gradient = through_slopes(x, jnp.ones((2, 8)))
    assert not gradient[0].any() and jnp.isnan(gradient[1, [3, 11]]).all()


def clamped(gate, value):
    gate = jnp.minimum(gate, 2.0)
    return (jnp.clip(value, -2.0, 2.0) + 1) * gate * jax.nn.sigmoid(1.5 * gate)


@pytest.mark.parametrize(
    ("activation", "definition"),
    [(geglu, lambda gate, value: jax.nn.gelu(gate) * value), (ClampedSwiglu(1.5, 2.0), clamped)],
    ids=["geglu", "clamped"],
)
def test_the_derivatives_that_the_kernels_compute_are_the_definitions(activation, definition):
    @jax.jit
    def both(gate, value):
        expected, pull_back = jax.vjp(definition, gate, value)
        return activation.with_derivatives(gate, value, jax.nn.sigmoid), (expected, *pull_back(jnp.ones_like(gate)))

    gate = np.append(3 * normal(500), [0, -1e9, 1e9, -40])
    np.testing.assert_allclose(*both(gate, 3 * normal(504, seed=1)), rtol=1e-5, atol=2e-5)
