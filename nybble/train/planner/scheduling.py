"""XLA's schedule of a step, without the code generation that is most of the time to compile it.

A child process compiles the step with its Pallas kernels left empty, which changes neither the schedule nor the
buffers. XLA dumps both before it generates any code, and has no option to stop there, so the child is then ended.
cuDNN's attention is left empty too, and so lacks its workspace.
"""

import hashlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from jax.interpreters import mlir

from nybble.pallas_kernels.mosaic.private_jax import lower_cudnn_attention_opaquely
from nybble.train.config import Config
from nybble.train.distributed import xla_flags
from nybble.train.errors import UserError
from nybble.train.planner.offline import imaginary_gpus
from nybble.train.planner.replay.memory import Memory
from nybble.train.schedule.cluster import Cluster
from nybble.train.step.program import STEP_NAME, Program

_POLL_SECONDS = 0.1


class Scheduled(NamedTuple):
    hlo: str
    memory: Memory


def schedule_step(
    config: Config, vocab_size: int, cluster: Cluster, options: Mapping[str, Any] | None = None
) -> Scheduled:
    """`options` are XLA's. They are added to those that a run on this many GPUs would have."""
    with tempfile.TemporaryDirectory(prefix="nybble-") as name:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps((config, vocab_size, cluster, dict(options or {}))))
        command = [sys.executable, "-m", __name__, name]
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}  # It must leave any real GPU alone.
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log) as child,
        ):
            try:
                while True:
                    has_ended = _ends_soon(child)
                    if scheduled := _read_dump(folder):
                        return scheduled
                    if has_ended:
                        break
            finally:
                child.kill()
        if (refusal := folder / "refusal").exists():
            raise UserError(refusal.read_text())
        raise RuntimeError(f"Compiling ended with status {child.returncode}:\n{(folder / 'log').read_text()[-6000:]}")


def _ends_soon(child: subprocess.Popen[bytes]) -> bool:
    try:
        child.wait(_POLL_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True


def _read_dump(folder: Path) -> Scheduled | None:
    """Returns the step once XLA has written all of it. The buffers are written first."""
    for path in folder.glob(f"*.{STEP_NAME}.*_gpu_after_optimizations.txt"):
        hlo = path.read_text()
        if re.search(r"^\}", hlo.partition("\nENTRY ")[2], re.MULTILINE):
            buffers = (
                path.with_stem(f"{path.stem}-{name}").read_text() for name in ("buffer-assignment", "live-range")
            )
            return Scheduled(hlo, Memory.read(*buffers))
    return None


def _compile(folder: Path, config: Config, vocab_size: int, cluster: Cluster, options: dict[str, Any]) -> None:
    kernel = jax.make_jaxpr(plgpu.kernel(lambda _: None, out_type=jax.ShapeDtypeStruct((1,), float)))().jaxpr
    mlir.register_lowering(_innermost_call(kernel), _lower_without_body, platform="cuda")
    lower_cudnn_attention_opaquely()
    # A flag in XLA_FLAGS takes the place of a default, as it does in a run.
    defaults = {name: value for name, value in xla_flags.OVERLAP.items() if f"--{name}=" not in xla_flags.current()}
    # The pass that chooses each fusion's tiling compiles every one of them.
    dump = {"xla_dump_to": str(folder), "xla_dump_hlo_as_text": True, "xla_disable_hlo_passes": "autotuner"}
    gpus = imaginary_gpus(cluster)
    with jax.default_device(gpus[0]):
        Program(config, vocab_size, gpus).compile((defaults if cluster.count > 1 else {}) | options | dump)


def _innermost_call(jaxpr: Jaxpr) -> Primitive:
    """Finds the primitive that Pallas launches a kernel with, inside the calls that it wraps around that."""
    call = jaxpr.eqns[-1]
    return call.primitive if "jaxprs" in call.params else _innermost_call(next(jaxprs_in_params(call.params)))


def _lower_without_body(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    """The digest stands for the body, so that XLA merges two calls only if they are of the same kernel."""
    lower = jax.ffi.ffi_lowering("mosaic_gpu_v2", operand_output_aliases=dict(params["input_output_aliases"]))
    return lower(context, *operands, digest=hashlib.sha256(str(params["jaxprs"]).encode()).hexdigest())


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # The parent writes nothing, and the pipe closes however it ends.
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    given = Path(sys.argv[1])
    try:
        _compile(given, *pickle.loads((given / "request").read_bytes()))
    except UserError as error:
        (given / "refusal").write_text(str(error))
