"""Starts the nybble command from a fork server, which has done the imports, and signals it at a chosen moment."""

import dataclasses
import multiprocessing
import os
import signal
import sys
import threading

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["nybble.train.commands.cli", "nybble.train.trainer", "nybble.train.distributed.job"])
_MOST_SAVES = 3


@dataclasses.dataclass
class Fault:
    """A signal that comes `delay` seconds after the operation on files that is number `count` of its `phase`."""

    number: signal.Signals
    phase: str
    """One of "launch" (which has one operation), "records", "save" and "prune"."""
    count: int
    delay: float

    def __post_init__(self):
        self._seen, self._saves, self._is_sent = 0, set(), False

    def observe(self, phase, pid, step=None):
        """Whatever the plan, the signal comes within a few saves, so that it always finds the run unfinished."""
        self._seen += phase == self.phase
        self._saves |= {step} if phase == "save" else set()
        if len(self._saves) > _MOST_SAVES:
            self._send(pid)
        elif phase == self.phase and self._seen == self.count:
            if self.delay:
                (timer := threading.Timer(self.delay, self._send, [pid])).daemon = True
                timer.start()
            else:
                self._send(pid)

    def _send(self, pid):
        is_sent, self._is_sent = self._is_sent, True
        if not is_sent:
            os.kill(pid, self.number)


def start(arguments, folder, cache, fault=None):
    """The output goes to `log` in the folder. The process watches its own files for the fault's moment."""
    (folder / "log").write_text("")
    process = _SERVER.Process(target=_run, args=(arguments, folder, cache, dict(os.environ), fault), daemon=True)
    process.start()
    return process


def _run(arguments, folder, cache, environment, fault):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    log = os.open("log", os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
        stream.reconfigure(line_buffering=True)

    import jax

    from nybble.train.commands import cli
    from nybble.train.storage import lease

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    lease.LAPSE_SECONDS = 2
    if fault:
        sys.addaudithook(lambda event, details: _watch(fault, event, details))
        fault.observe("launch", os.getpid())
    sys.argv = ["nybble", *arguments, f"run.compile_cache={cache}/compiled", f"data.cache_dir={cache}/tokens"]
    cli.main()


def _watch(fault, event, details):
    if event in ("os.remove", "os.rmdir") and details[1] not in (None, -1):  # As shutil.rmtree calls them.
        fault.observe("prune", os.getpid())
    elif event in ("os.mkdir", "os.rename") or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
        _, in_run, name = f"/{details[0]}".partition("/run/")
        if "-tmp" in name:
            fault.observe("save", os.getpid(), step=name.split("/")[1].partition(".")[0])
        elif in_run:
            fault.observe("records", os.getpid())
