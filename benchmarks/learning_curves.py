"""Trains a config under several recipes and seeds, and reports each recipe's loss gap to bf16, or else the first.

Usage: python benchmarks/learning_curves.py train [--vary precision.attention] OUT.json CONFIG [key=value ...]
       python benchmarks/learning_curves.py report OUT.json [FIGURE.svg]
"""

import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(add_completion=False)


@app.command()
def train(
    out: Path,
    config: Annotated[list[str], typer.Argument(help="As for nybble train.")],
    runs: Path = Path("runs/learning_curves"),
    vary: Annotated[str, typer.Option(help="The key that takes each recipe's name.")] = "precision.recipe",
    recipes: str = "bf16,mxfp8,nvfp4",
    seeds: int = 3,
    jobs: Annotated[int, typer.Option(help="Runs that share the GPU at a time.")] = 1,
) -> None:
    def run(recipe: str, seed: int) -> dict[str, Any]:
        folder = runs / f"{recipe}-{seed}"
        settings = [f"{vary}={recipe}", f"run.seed={seed}", f"run.dir={folder}"]
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        subprocess.run([sys.executable, "-m", "nybble", "train", *config, *settings], check=True, env=environment)
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        curves = {
            key: {row["step"]: round(row[key], 4) for row in rows if key in row} for key in ("loss", "valid_loss")
        }
        loads = [load for row in rows[len(rows) // 2 :] for load in row.get("moe_load", ())]
        idlest = {"idlest_expert": round(min(min(load) / statistics.mean(load) for load in loads), 3)} if loads else {}
        return {"recipe": recipe, "seed": seed, **idlest, **curves}

    with ThreadPoolExecutor(jobs) as pool:
        results = [pool.submit(run, recipe, seed) for seed in range(seeds) for recipe in recipes.split(",")]
    out.write_text("[\n" + ",\n".join(json.dumps(result.result()) for result in results) + "\n]\n")


@app.command()
def report(results: Path, figure: Annotated[Path | None, typer.Argument()] = None) -> None:
    import matplotlib.pyplot as plt

    runs = json.loads(results.read_text())
    names = sorted(dict.fromkeys(run["recipe"] for run in runs), key=lambda name: name != "bf16")
    baseline = {run["seed"]: run["valid_loss"] for run in runs if run["recipe"] == names[0]}
    plt.rcParams["svg.fonttype"] = "none"
    _, (losses, gaps) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for recipe in names:
        mine = [run for run in runs if run["recipe"] == recipe]
        steps = list(mine[0]["loss"])
        mean_loss = [statistics.mean(run["loss"][step] for run in mine) for step in steps]
        (line,) = losses.plot(list(map(int, steps)), mean_loss, label=recipe, linewidth=1)
        percents = [
            [100 * (loss / baseline[run["seed"]][at] - 1) for at, loss in run["valid_loss"].items()] for run in mine
        ]
        checked = list(map(int, mine[0]["valid_loss"]))
        gaps.plot(checked, list(map(statistics.mean, zip(*percents, strict=True))), color=line.get_color())
        for percent in percents:
            gaps.plot(checked, percent, ".", color=line.get_color(), alpha=0.5)
        final = [run["valid_loss"][str(checked[-1])] for run in mine]
        print(
            f"{recipe:6} {final} mean {statistics.mean(final):.3f} gap {statistics.mean(p[-1] for p in percents):+.2f}%"
        )
    losses.set(xlabel="step", ylabel="training loss, mean of seeds", ylim=(None, 7))
    losses.legend()
    gaps.set(xlabel="step", ylabel=f"validation loss above {names[0]}, %")
    if figure is not None:
        plt.savefig(figure)


if __name__ == "__main__":
    app()
