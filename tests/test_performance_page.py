"""The manual stays true: its figures are the measured ones, its commands work in one folder, and its paths exist."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from nybble.train.commands.cli import app

ROOT = Path(__file__).parent.parent


def test_the_pages_show_the_figures_in_the_results_files():
    pages = runpy.run_path(str(ROOT / "benchmarks/performance_page.py"))["pages"]()
    assert {path.name for path in pages} == {"performance.md", "README.md"}
    for path, text in pages.items():
        assert path.read_text() == text, f"{path.name} is stale: run `make docs`"


def manual():
    """Returns the README, followed by the pages in the order in which its last section lists them."""
    readme = (ROOT / "README.md").read_text()
    listed = re.findall(r"\]\((docs/\w+\.md)\)", readme.partition("\n## Docs\n")[2])
    assert sorted(listed) == sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))
    return "\n".join([readme, *((ROOT / page).read_text() for page in listed)])


def commands(text):
    """Yields each `nybble` command's name and parsed arguments, unless it has placeholders such as CONFIG."""
    subcommands = typer.main.get_command(app).commands
    for block, inline in re.findall(r"```(?:sh\n(.*?)|.*?)```|`([^`]+)`", text, re.DOTALL):
        for line in [*block.replace("\\\n", " ").splitlines(), inline]:
            if found := re.match(r"make train\b(?:.*CONFIG=(\w+))?(?!.*ARGS)", line):
                line = f"nybble train {found[1] or 'quickstart'}"
            if found := re.match(r"nybble (\w+) ([^>]+)", line):
                name, arguments = found[1], shlex.split(found[2], comments=True)
                if not any(re.fullmatch("[A-Z_]+", argument) for argument in arguments):
                    yield name, subcommands[name].make_context(name, arguments).params


def folders_written(name, arguments):
    """Yields each folder that a command writes, with the config and settings that it trains there, if any."""
    if name == "export":
        yield str(arguments["out_dir"]), None
    elif name in ("train", "launch", "compare"):
        config, *overrides = arguments.get("sources") or (arguments["config"], *arguments["overrides"])
        if config.startswith("runs/"):
            return  # This comparison only reads runs.
        settings = dict(override.split("=", 1) for override in overrides) | {"config": config}
        folder = settings.pop("run.dir", f"runs/{Path(config).stem}")
        yield (f"{folder}/compare" if name == "compare" else folder), settings


def collisions(text):
    """Returns the folders that would refuse a command. A run may only be repeated, or given more steps."""
    written, refused = {}, []
    for name, arguments in commands(text):
        for folder, settings in folders_written(name, arguments):
            # A run that leaves its length to its config counts as shorter than one that sets it.
            steps = int(settings.pop("run.steps", 0)) if settings and name != "compare" else 0
            if folder in written and (settings is None or written[folder][0] != settings or written[folder][1] > steps):
                refused.append(folder)
            written[folder] = settings, steps
    return refused


def test_the_commands_in_the_manual_work_in_one_folder():
    text = manual()
    assert {"train", "compare", "export", "eval", "plan"} <= {name for name, _ in commands(text)}
    assert collisions(text) == []


@pytest.mark.parametrize(
    ("first", "second", "refused"),
    [
        ("make train", "nybble train quickstart run.steps=500", []),
        ("nybble train quickstart run.steps=500", "make train  # again", ["runs/quickstart"]),
        ("nybble train finetune data.train=a", "nybble train finetune \\\n data.train=b", ["runs/finetune"]),
        ("nybble train finetune data.train=a", "nybble train finetune data.train=b run.dir=runs/b", []),
        ("nybble train quickstart", "nybble launch -n 2 other/quickstart.yaml", ["runs/quickstart"]),
        ("nybble compare quickstart", "nybble compare quickstart run.steps=9", ["runs/quickstart/compare"]),
        ("nybble export runs/a my-model", "nybble export --dtype bfloat16 runs/b my-model", ["my-model"]),
    ],
)
def test_commands_that_would_be_refused_are_found(first, second, refused):
    assert collisions(f"Run `{first}`, and then:\n\n```sh\n{second}\n```\n") == refused


def test_the_paths_on_the_architecture_page_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    folders = [ROOT / name for name in ("nybble", "tests", "benchmarks", "configs")]
    existing = [path.as_posix() for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".yaml")]
    assert len(paths) > 50
    assert [path for path in paths if not any(f"/{path}" in file[len(str(ROOT)) :] for file in existing)] == []
