"""What `nybble train` costs besides its steps: a cold start, a cached one, and real data with a checkpoint.

Usage: python benchmarks/start_and_save.py TEXT CONFIG [key=value ...]

CONFIG trains on random tokens, and TEXT replaces them in the last run. The checkpoint goes to a temporary folder.
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

WARM, SAVED = 10, 70
"""Rates count from the first of these steps, and the checkpoint is of the second."""


def steps(config: list[str], folder: Path) -> Iterator[tuple[int, float]]:
    """Each step of a new run, and the seconds until it was logged. The run is killed when they are no longer read."""
    settings = [f"run.dir={folder}", f"run.compile_cache={folder.parent / 'compiled'}", "log.every=1", "run.steps=1000"]
    command, start = [sys.executable, "-u", "-m", "nybble", "train", *config, *settings], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        try:
            for line in run.stdout:
                if found := re.match(r"step +(\d+)/", line):
                    yield int(found[1]), time.perf_counter() - start
        finally:
            run.kill()
    raise SystemExit(f"{' '.join(command)} ended early")


def until(is_last: Callable[[int], bool], config: list[str], folder: Path) -> dict[int, float]:
    times = {}
    for step, times[step] in steps(config, folder):
        if is_last(step):
            break
    return times


def main(text: str, *config: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"Cold start: {until(bool, [*config], folder / 'cold')[1]:.1f} s", flush=True)
        times = until(lambda step: step == SAVED, [*config], folder / "cached")
        synthetic = (times[SAVED] - times[WARM]) / (SAVED - WARM)
        print(f"Cached start: {times[1]:.1f} s\nA step on random tokens: {1e3 * synthetic:.1f} ms", flush=True)

        saving = [f"data.train={text}", "data.tokenizer=bytes", "checkpoint.enabled=true", f"checkpoint.every={SAVED}"]
        checkpoint = folder / "real" / "checkpoints" / str(SAVED)
        times = until(lambda step: step > SAVED + WARM and checkpoint.exists(), [*config, *saving], folder / "real")
    last = max(times)  # If a second save has begun by then, its cost is counted too.
    real = (times[SAVED] - times[WARM]) / (SAVED - WARM)
    save = times[last] - times[SAVED] - real * (last - SAVED)
    print(f"Cached start with checkpoints on: {times[1]:.1f} s")
    print(f"A step on text: {1e3 * real:.1f} ms\nThe save: {save:.1f} s, written by step {last}")
    print(f"With one save in 1,000 steps: {synthetic / (real + save / 1000):.3f} of the rate on random tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
