"""`nybble bench --cluster`: a config's gradients, collectives and step on the devices of a job, beside the plan."""

import collections
import dataclasses
import json
import shlex
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from nybble.train.commands.bench.cluster.batches import random_batch
from nybble.train.commands.bench.cluster.collectives import measure_axes, measure_links, slowest_seconds
from nybble.train.commands.bench.cluster.gradients import check_gradients
from nybble.train.config import Config, load_config
from nybble.train.config.phases import phase_configs
from nybble.train.distributed import gpus, processes, xla_flags
from nybble.train.distributed.output import refuse_to_replace
from nybble.train.errors import UserError
from nybble.train.planner import WITHOUT_DATA
from nybble.train.planner.search import Search
from nybble.train.run.run_folder import versions
from nybble.train.schedule.cluster import Cluster, nearest_gpu
from nybble.train.section import with_keys
from nybble.train.step import exhaustion
from nybble.train.step.layout import choose_axes
from nybble.train.step.program import Program


def bench_cluster(name: str, overrides: Sequence[str], out: Path, per_node: int | None, gradients: bool) -> None:
    """Every process calls this. Process 0 rewrites `out` after each part, so a later failure loses nothing."""

    def record(**parts: Any) -> None:
        report.update(parts)
        if processes.is_leader():
            out.parent.mkdir(parents=True, exist_ok=True)
            out.write_text(json.dumps(report, indent=2) + "\n")

    config = load_config(name, [*WITHOUT_DATA, *overrides])
    config = with_keys(next(iter(phase_configs(config).values())), {"model.init_from": None})
    xla_flags.apply_defaults(config.mesh)
    gpus.refuse_cpu_fallback()
    if processes.is_leader():
        refuse_to_replace(
            out, "a report of `nybble bench --cluster`", lambda head: head.startswith(b'{\n  "cluster": ')
        )
    kind, cluster = jax.devices()[0].device_kind, _this_cluster(per_node)
    model = Search(config, cluster).model
    if (axes := choose_axes(config, model, cluster.count)).all.size != cluster.count:
        raise UserError(f"The mesh takes {axes.all.size} of the {cluster.count} devices. Set mesh.data=null.")
    config = with_keys(config, {"model.vocab_size": model.vocab_size})
    report: dict[str, Any] = {"cluster": {"device": kind, "count": cluster.count, "per_node": cluster.per_node}}
    record(config=[name, *overrides], mesh=axes.sizes, versions=versions(), xla_flags=xla_flags.current())
    print(f"{cluster.count} × {kind}, {cluster.per_node} to a node. Plans are for {cluster.gpu.kind}.", flush=True)

    if gradients:
        check = check_gradients(config, model.vocab_size, axes, cluster)
        record(gradients=dataclasses.asdict(check) | {"passed": check.passed})
        if not check.passed:
            raise UserError(f"The mesh's gradients are not one device's, so nothing was timed: {check}.")
        print(f"Gradients equal one device's. At worst, {check}.", flush=True)

    rates = measure_links(cluster)
    record(links={link: rate and rate / 1e9 for link, rate in rates.items()})
    for link, rate in rates.items():
        if rate:
            print(f"Links {link} nodes: {rate / 1e9:.3g} GB/s, where plans assume {getattr(cluster, link) / 1e9:g}.")
    inside, between = rates["inside"] or cluster.inside, rates["between"] or cluster.between
    cluster = dataclasses.replace(cluster, inside=inside, between=between)
    timings = list(measure_axes(axes, cluster))
    record(collectives=list(map(dataclasses.asdict, timings)))
    for each in timings:
        times = f"{each.milliseconds:.3g} ms, planned {each.planned_milliseconds:.3g}"
        print(f"{each.collective} of {each.bytes / 1e6:.3g} MB on {each.axis}: {times}.", flush=True)

    with exhaustion.explained(config):
        seconds, planned = _time_step(config, model.vocab_size), Search(config, cluster).own().estimate

    speed = config.data.batch_size * config.data.seq_len / cluster.count / seconds
    step = {"seconds": seconds, "planned_seconds": planned.seconds, "tokens_per_s_per_device": speed}
    record(step=step)
    print(f"Step: {seconds:.3g} s, planned {planned.seconds:.3g}. That is {speed:,.0f} tokens/s a device.")
    command = ["nybble", "plan", name, *overrides, "--gpus", str(cluster.count), "--links", str(out), "--compile"]
    print(f"The report is {out}. To plan with its links:\n{shlex.join(command)}")


def _this_cluster(per_node: int | None) -> Cluster:
    """By default a node is a host. Devices that the planner does not know are planned as H100s."""
    count, kind = jax.device_count(), jax.devices()[0].device_kind
    if per_node is None:
        hosts = processes.gather(socket.gethostname())
        per_node = min(collections.Counter(hosts[each.process_index] for each in jax.devices()).values())
    if count % per_node:
        raise UserError(f"The {count} devices do not form nodes of {per_node}. Give --per-node.")
    return Cluster.of(nearest_gpu(kind), count, per_node)


def _time_step(config: Config, vocab_size: int) -> float:
    program = Program(config, vocab_size)
    state, batch = program.initial_state(), random_batch(program, vocab_size)

    def step() -> jax.Array:
        nonlocal state
        state, metrics = program.train_step(state, batch)
        return metrics["loss"]

    return slowest_seconds(step, calls=2, bursts=3)
