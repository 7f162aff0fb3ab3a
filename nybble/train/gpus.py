"""Counts this machine's GPUs without JAX, whose backend would fix the settings that depend on the count."""

import itertools
import os
import shutil
import subprocess

from nybble.train.errors import UserError


def visible_count() -> int:
    """How many GPUs a process with this environment can use."""
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return 0
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA stops at the first invalid entry, which is how "-1" hides every GPU.
        return len(list(itertools.takewhile(lambda entry: entry and not entry.startswith("-"), listed.split(","))))
    if shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def share(index: int, processes: int) -> list[int] | None:
    """The visible GPUs that fall to process `index` of those on this machine; None if there are none."""
    if not (count := visible_count()):
        return None
    if count % processes:
        raise UserError(
            f"{processes} processes on this machine cannot share its {count} visible GPUs evenly; "
            "change their number, or choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    each = count // processes
    return list(range(index * each, (index + 1) * each))
