"""What to tell a user whose devices or disk are full."""

import contextlib
import errno
from collections.abc import Iterator

import jax

from nybble.train.config import Config
from nybble.train.errors import UserError

_LOSS_CHUNK = 2048


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


@contextlib.contextmanager
def explained(config: Config) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        remedies = "".join(f"\n- {remedy}" for remedy in _remedies(config))
        raise UserError(
            f"a device ran out of memory: {str(error).splitlines()[0]}\nThese take less, and train the same model:"
            f"{remedies}\n`nybble plan` estimates the memory of each layout."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"cannot write to {error.filename or config.run.dir}: {error.strerror}\n"
            "Make room, and the same command resumes from the newest checkpoint."
        ) from error


def _remedies(config: Config) -> Iterator[str]:
    data, mesh, devices = config.data, config.mesh, jax.device_count()
    row_takers = mesh.fsdp * (mesh.data or max(devices // (mesh.fsdp * mesh.tensor * mesh.context * mesh.pipeline), 1))
    rows = data.batch_size // row_takers
    if more := next((count for count in range(data.microbatches + 1, rows + 1) if rows % count == 0), None):
        yield f"data.microbatches={more}, up to {rows}: fewer rows at a time"
    if config.model.remat != "full":
        policy = "matmuls" if config.model.remat == "none" else "full"
        yield f"model.remat={policy}: recomputes activations in the backward pass"
    if config.model.loss_chunk is None and rows // data.microbatches * data.seq_len > _LOSS_CHUNK:
        yield f"model.loss_chunk={_LOSS_CHUNK}: holds the logits of only so many tokens at a time"
    if row_takers > mesh.fsdp:
        yield f"mesh.fsdp={row_takers} with mesh.data=1: divides the weights and the optimizer's state"
    if not mesh.offload_optimizer:
        yield "mesh.offload_optimizer=true: keeps the optimizer's state in host memory"
    yield "more devices, on mesh.fsdp, mesh.tensor or mesh.pipeline for the weights, or mesh.context for long rows"
