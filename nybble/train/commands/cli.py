"""The `nybble` command. Each subcommand imports what it needs, which takes seconds that `--help` should not."""

import gc
import logging
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nybble.train.distributed.output import survive_lost_output
from nybble.train.errors import INTERRUPTED, UserError, outcome

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset such as quickstart.")]
Source = Annotated[str, typer.Argument(metavar="RUN[:STEP]|MODEL", help="A run's folder, or a Hugging Face model.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys to override, such as run.steps=100.")
]


@app.callback()
def _commands() -> None:
    """Train language models in MXFP8 and NVFP4."""


@app.command()
def train(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the config, the data and the memory, and stop.")
    ] = False,
) -> None:
    """Train a model. A second start resumes from the newest checkpoint."""
    from nybble.train.distributed import job
    from nybble.train.distributed.signals import keeping_interrupts
    from nybble.train.trainer import Trainer

    survive_lost_output()
    try:
        # The job is joined first, so that only one of its processes reports a mistake in the config.
        with job.joined(), keeping_interrupts():
            if dry_run:
                from nybble.train.commands.dry_run import describe_start

                describe_start(config, overrides or [])
            else:
                Trainer(config, overrides or ()).fit()
    except KeyboardInterrupt:
        print(INTERRUPTED, file=sys.stderr)
        raise


@app.command()
def launch(
    processes: Annotated[int, typer.Option("--processes", "-n", min=1, help="How many; they divide the GPUs.")],
    config: ConfigName,
    overrides: Overrides = None,
    restarts: Annotated[int, typer.Option(min=0, help="How often to start again after a crash or a hang.")] = 3,
    bench: Annotated[bool, typer.Option("--bench", help="Run bench --cluster on the config, and not train.")] = False,
) -> None:
    """Train in several processes on this machine."""
    from nybble.train.distributed.launch import launch

    survive_lost_output()
    command = [sys.executable, "-m", "nybble", *(["bench", "--cluster"] if bench else ["train"]), config]
    raise typer.Exit(launch([*command, *(overrides or ())], processes, 0 if bench else restarts))


@app.command()
def prepare(
    config: ConfigName,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, help="Print this many examples, with the learnt tokens marked.")] = 0,
) -> None:
    """Tokenise a config's data into the cache, as train otherwise does when it starts."""
    from nybble.train import data
    from nybble.train.config import load_config

    settings = load_config(config, overrides or ()).data
    for summary in data.prepare(settings):
        print(summary)
    for example in data.show(settings, show) if show else ():
        print(example)


@app.command("eval")
def evaluate(
    source: Source,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")] = False,
) -> None:
    """Give the loss and perplexity on data.valid, under any precision.recipe."""
    from nybble.train.commands.evaluate import evaluate

    evaluate(source, overrides or [], as_json)


@app.command()
def sample(
    source: Source,
    overrides: Overrides = None,
    prompt: Annotated[str, typer.Option(help="The text to continue or, with --chat, the user's message.")] = "",
    chat: Annotated[bool, typer.Option("--chat", help="Apply the chat template, and print the answer.")] = False,
    system: Annotated[str | None, typer.Option(help="With --chat, a system message.")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="The most to add.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=1, help="How many of the likeliest to draw from.")] = 40,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1)] = 0,
) -> None:
    """Generate text, on one device."""
    from nybble.train import sampling

    how = sampling.Sampling(tokens, temperature, top_k, seed)
    if chat:
        print(sampling.chat(source, overrides or [], prompt, system, how))
    elif system is None:
        print(sampling.sample(source, overrides or [], prompt, how))
    else:
        raise UserError("--system needs --chat")


@app.command()
def export(
    source: Source,
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    overrides: Overrides = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        typer.Option(help="Of unquantised weights.", show_default="float32, or a Hugging Face model's own"),
    ] = None,
    quantize: Annotated[
        Literal["nvfp4_w4a4", "nvfp4", "mxfp4", "mxfp4_w4a16", "mxfp8", "fp8"] | None,
        typer.Option(help="Pack the blocks' weights, as compressed-tensors does."),
    ] = None,
    method: Annotated[
        Literal["rtn", "gptq"] | None,
        typer.Option(help="Round to nearest, or fit to data.train.", show_default="gptq if any text is read"),
    ] = None,
    windows: Annotated[
        int | None, typer.Option(min=1, help="How many sequences of data.train calibrate.", show_default="128")
    ] = None,
    bits: Annotated[
        float | None, typer.Option(help="Protect the most sensitive layers, up to this many bits a weight on average.")
    ] = None,
    protect: Annotated[
        Literal["mxfp8", "bf16"] | None, typer.Option(help="With --bits, what those layers get.", show_default="mxfp8")
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only the LoRA adapters, for PEFT.")] = False,
) -> None:
    """Write a checkpoint or a Hugging Face model, quantised or not, as a folder that transformers and vLLM load."""
    from nybble.train.commands.export import export

    survive_lost_output()
    how: dict[str, Any] = {"method": method, "windows": windows, "bits": bits, "protect": protect}
    export(source, out_dir, dtype, quantize, adapter, overrides=overrides or (), **how)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a config file, for editors."""
    from nybble.train.config.json_schema import render

    print(render(), end="")


@app.command()
def compare(
    sources: Annotated[
        list[str], typer.Argument(metavar="CONFIG [KEY=VALUE]... | RUN_DIR...", help="What to train, or finished runs.")
    ],
    recipes: Annotated[
        str | None, typer.Option(help="For a config, between commas.", show_default="bf16,mxfp8,nvfp4")
    ] = None,
    out: Annotated[Path, typer.Option(help="Where to write the page.")] = Path("compare.html"),
) -> None:
    """Train under several recipes, or read finished runs, and write one HTML page that compares them."""
    from nybble.train.commands import compare

    survive_lost_output()
    compare.compare(sources, _listed(recipes), out)


@app.command()
def plan(
    config: ConfigName,
    gpus: Annotated[int, typer.Option(min=1, help="How many GPUs the job has.")],
    overrides: Overrides = None,
    gpu: Annotated[
        str, typer.Option(help="Their kind: h100 or h200, or from published rates a100, b200 or gb200.")
    ] = "h100",
    per_node: Annotated[
        int | None, typer.Option(min=1, help="How many share an NVLink domain.", show_default="by --gpu")
    ] = None,
    inside: Annotated[
        float | None, typer.Option(min=1, help="A GPU's GB/s each way within its node.", show_default="by --gpu")
    ] = None,
    between: Annotated[
        float | None, typer.Option(min=0.1, help="A GPU's GB/s each way to other nodes.", show_default="by --gpu")
    ] = None,
    links: Annotated[
        Path | None, typer.Option(help="A report of bench --cluster, to take the last three from.")
    ] = None,
    search: Annotated[bool, typer.Option(help="Rank other layouts, or only estimate the config's own.")] = True,
    top: Annotated[int, typer.Option(min=1, help="How many layouts to list.")] = 8,
    compile: Annotated[bool, typer.Option(help="Compile the first, with no GPU, and replay its schedule.")] = False,
    whole: Annotated[bool, typer.Option(help="Compile every layer, where a few would do.")] = False,
    details: Annotated[bool, typer.Option(help="List the replay's kernels and collectives.")] = False,
    hlo: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the scheduled HLO to this file.")] = None,
) -> None:
    """Rank meshes, microbatches and remat policies by estimated step time. An override fixes its key."""
    from nybble.train import planner
    from nybble.train.schedule.cluster import Cluster, measured_network

    given = {"per_node": per_node, "inside": inside and inside * 1e9, "between": between and between * 1e9}
    network: dict[str, Any] = (measured_network(links) if links else {}) | {
        key: value for key, value in given.items() if value
    }
    cluster = Cluster.of(gpu, gpus, **network)
    compiling = planner.Compiling(whole, details, hlo)
    planner.plan(config, overrides or [], cluster, search, top, compiling if compile or any(compiling) else None)


@app.command()
def bench(
    overrides: Overrides = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="CONFIG", help="Check and time this config's mesh instead, on all devices.")
    ] = None,
    per_node: Annotated[
        int | None, typer.Option(min=1, help="With --cluster, the devices in a node.", show_default="those of a host")
    ] = None,
    gradients: Annotated[bool, typer.Option(help="With --cluster, check the gradients first.")] = True,
    out: Annotated[
        Path | None, typer.Option(help="Where to write the report.", show_default="bench.json or cluster.json")
    ] = None,
    kernels: Annotated[bool, typer.Option(help="Measure the linear layer's kernels.")] = True,
    attention: Annotated[bool, typer.Option(help="Measure the attention kernels.")] = True,
    moe: Annotated[bool, typer.Option(help="Measure the grouped GEMM, and the steps with experts.")] = True,
    sparse: Annotated[bool, typer.Option(help="Measure the block-sparse kernels, and bench_sparse.")] = True,
    lora: Annotated[bool, typer.Option(help="Measure bench_lora, also with a base in NVFP4.")] = True,
    delta_rule: Annotated[bool, typer.Option(help="Measure the gated delta rule's kernels.")] = True,
    steps: Annotated[
        str | None, typer.Option(help="Recipes for the training steps, between commas; '' for none.")
    ] = None,
    models: Annotated[
        str | None, typer.Option(help="Time only the steps of these presets or files, between commas.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each step and its peers alternate.")] = 2,
) -> None:
    """Check the kernels and the training step, then time them in turns with their peers."""
    from nybble.train.commands import bench
    from nybble.train.commands.bench.cluster import bench_cluster
    from nybble.train.distributed import job

    if cluster:
        with job.joined():
            bench_cluster(cluster, overrides or [], out or Path("cluster.json"), per_node, gradients)
    elif per_node or not gradients:
        raise UserError("--per-node and --no-gradients need --cluster CONFIG.")
    else:
        parts = kernels, attention, moe, sparse, lora
        choice = bench.Choice(*parts, _listed(steps), _listed(models), overrides or [], delta_rule)
        bench.bench(out or Path("bench.json"), choice, rounds)


def _listed(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def main() -> None:
    """Run the command line, and report the user's own mistakes without a traceback."""
    logging.basicConfig(format="%(message)s")  # Or absl would, in its own format, when Orbax first logs.
    gc.set_threshold(100_000)  # Tracing makes millions of small objects, and collecting them takes a tenth of its time.
    try:
        app(prog_name="nybble")
    except Exception as error:
        status, message = outcome(error)
        print(message, file=sys.stderr)
        sys.exit(status)
