"""Writes docs/performance.md, and the README's table of results, from benchmarks/results and benchmarks/templates.

Usage: python benchmarks/performance_page.py

Among the results, h200.json and h100.json hold rows of `nybble bench`. The second is of the previous release's kernels,
and the page takes from it only what the first lacks. final_losses.json holds losses from learning_curves.py.
other.json holds every other figure, each with its device and command.
"""

import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import jinja2

FOLDER = Path(__file__).parent
ROOT = FOLDER.parent
_README_TABLE = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.DOTALL)


def _gaps(losses: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Returns the relative difference between the two runs of each seed."""
    return [loss / base - 1 for loss, base in zip(losses, baseline, strict=True)]


def _environment() -> jinja2.Environment:
    results = {path.stem: json.loads(path.read_text()) for path in (FOLDER / "results").glob("*.json")}
    runs = {(run["preset"], run["settings"]): run for run in results["final_losses"]}
    bench = {row["name"]: row for row in results["h200"]["results"]}

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDER / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        results["other"],
        report=results["h200"],
        bench=bench,
        h100={row["name"]: row for row in results["h100"]["results"]},
        run=lambda preset, recipe, settings="": runs[preset, f"precision.recipe={recipe} {settings}".strip()],
        gaps=_gaps,
    )
    environment.filters.update(
        mean=statistics.mean,
        geometric_mean=statistics.geometric_mean,
        fixed=lambda value, places: f"{value:,.{places}f}",
        percent=lambda value: f"{value:+.2%}".replace("-", "−"),
        scientific=lambda value: f"{value:.1e}".replace("e-0", "e-"),
    )
    return environment


def pages() -> dict[Path, str]:
    """Returns the text that each file should have."""
    environment, readme = _environment(), ROOT / "README.md"
    table = environment.get_template("headlines.md.jinja").render()
    before, after = _README_TABLE.split(readme.read_text())
    return {
        ROOT / "docs/performance.md": environment.get_template("performance.md.jinja").render(),
        readme: before + table + after,
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
