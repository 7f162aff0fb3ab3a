"""Training and evaluation, which differ wherever training lets one token affect another."""

from flax import nnx


class HasMode(nnx.Module):
    """A module that follows Flax's `eval()`, `train()` and `nnx.view`. It starts in training."""

    def __init__(self) -> None:
        self.deterministic = False

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by `nnx.view`.

        Args:
            deterministic: Whether the module is in evaluation.
        """
        if deterministic is not None:
            self.deterministic = deterministic
