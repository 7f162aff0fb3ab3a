"""Splits a function into a forward and a backward pass, with only its activations saved between them.

The residuals of `jax.vjp` include the weights. A pipeline would store those for every microbatch in flight, so whatever
does not depend on the input activation is left out here, and derived again in the backward pass.
"""

from collections.abc import Callable

import jax
from jax.extend import core

from nybble.framework.types import PyTree


class TwoPasses:
    """The two passes of `function(weights, fixed, x) -> (outputs, extras)`, differentiated by `weights` and `x`.

    The constructor's arguments are examples, of which only the types matter.
    """

    def __init__(
        self, function: Callable[..., PyTree], weights: PyTree, fixed: PyTree, x: jax.Array | jax.ShapeDtypeStruct
    ) -> None:
        def with_pull_back(weights: PyTree, fixed: PyTree, x: jax.Array) -> PyTree:
            outputs, pull_back, extras = jax.vjp(
                lambda weights, x: function(weights, fixed, x), weights, x, has_aux=True
            )
            return (outputs, extras), pull_back

        self._traced, (self.results, pull_back) = jax.make_jaxpr(with_pull_back, return_shape=True)(weights, fixed, x)
        jaxpr, self._first = self._traced.jaxpr, len(jax.tree.leaves(self.results))
        tainted, clean = {jaxpr.invars[-1]}, []
        for equation in jaxpr.eqns:
            if tainted.isdisjoint(each for each in equation.invars if isinstance(each, core.Var)):
                clean.append(equation)
            else:
                tainted.update(equation.outvars)
        residuals = jaxpr.outvars[self._first :]
        self._is_kept = [isinstance(each, core.Var) and each in tainted for each in residuals]
        derived = [each for each, is_kept in zip(residuals, self._is_kept, strict=True) if not is_kept]
        debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        self._derive = jaxpr.replace(invars=jaxpr.invars[:-1], outvars=derived, eqns=clean, debug_info=debug_info)
        self._pull_back = jax.tree.structure(pull_back)
        self.activations = self._kept(self._traced.out_avals)
        """The types of what `forward` leaves for `backward`."""

    def forward(self, weights: PyTree, fixed: PyTree, x: jax.Array) -> tuple[PyTree, list[jax.Array]]:
        """Returns the function's results, and the activations to save."""
        found = core.jaxpr_as_fun(self._traced)(*jax.tree.leaves((weights, fixed, x)))
        return jax.tree.unflatten(jax.tree.structure(self.results), found[: self._first]), self._kept(found)

    def backward(
        self, weights: PyTree, fixed: PyTree, activations: list[jax.Array], cotangents: PyTree
    ) -> tuple[PyTree, PyTree]:
        derived = jax.core.eval_jaxpr(self._derive, self._traced.consts, *jax.tree.leaves((weights, fixed)))
        sources = iter(derived), iter(activations)
        return jax.tree.unflatten(self._pull_back, [next(sources[is_kept]) for is_kept in self._is_kept])(cotangents)

    def _kept(self, results: PyTree) -> list[PyTree]:
        return [each for each, is_kept in zip(results[self._first :], self._is_kept, strict=True) if is_kept]
