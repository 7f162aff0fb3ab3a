"""What the backward pass recomputes rather than keeps."""

import contextvars
from collections.abc import Callable

import jax

from nybble.parallel.attention import ATTENTION_OUTPUT_NAME
from nybble.parallel.matmul.passes import OPERANDS_NAME, OUTPUT_NAME

REMAT_POLICIES: dict[str, Callable[..., bool] | None] = {
    "none": None,
    "matmuls": jax.checkpoint_policies.save_only_these_names(OUTPUT_NAME),
    "operands": jax.checkpoint_policies.save_only_these_names(ATTENTION_OUTPUT_NAME, OPERANDS_NAME),
    "attention": jax.checkpoint_policies.save_only_these_names(ATTENTION_OUTPUT_NAME),
    "offload": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[OUTPUT_NAME],
        offload_src="device",
        offload_dst="pinned_host",
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}
_KEEPS_OUTPUTS = contextvars.ContextVar("keeps_outputs", default=False)


def rematerialized[**P, R](function: Callable[P, R], remat: str, in_loop: bool) -> Callable[P, R]:
    policy = REMAT_POLICIES[remat]

    def traced(*arguments: P.args, **keywords: P.kwargs) -> R:
        token = _KEEPS_OUTPUTS.set(remat in ("matmuls", "offload"))
        try:
            return function(*arguments, **keywords)
        finally:
            _KEEPS_OUTPUTS.reset(token)

    return function if policy is None else jax.checkpoint(traced, policy=policy, prevent_cse=not in_loop)


def keeps_matmul_outputs() -> bool:
    """Whether the caller runs under a policy that keeps all that GEMMs write, so that writing more takes memory."""
    return _KEEPS_OUTPUTS.get()


def keeps_only_inputs[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Recomputes a cheap function in the backward pass instead of keeping its wide intermediates.

    XLA drops those by itself, but not across a loop over layers.
    """
    return jax.checkpoint(function, prevent_cse=False)
