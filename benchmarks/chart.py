"""The README's chart: the dense training step under each recipe, beside its peers.

Usage: python benchmarks/chart.py benchmarks/results/h100.json docs/images/steps.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PREFIX, RECIPES = "Training step, dense, ", ("bf16", "mxfp8", "quartet", "nvfp4")

if __name__ == "__main__":
    rows = {row["name"]: row for row in json.loads(Path(sys.argv[1]).read_text())["results"]}
    ours = {f"nybble, {recipe}": rows[PREFIX + recipe]["milliseconds"] for recipe in RECIPES}
    times = dict(sorted((ours | rows[PREFIX + "mxfp8"]["peers"]).items(), key=lambda item: -item[1]))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "steps"})
    _, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    bars = axes.barh(times.keys(), times.values(), color=["#1f6feb" if name in ours else "#a0a7b0" for name in times])
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set_xlabel("ms a step: eight blocks of Llama-3-8B, 16,384 tokens, one H100")
    axes.spines[["top", "right"]].set_visible(False)
    plt.savefig(sys.argv[2], metadata={"Date": None})
