"""Keeps compiled programs from one start to the next."""

import logging
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from nybble.train.distributed import processes
from nybble.train.errors import UserError
from nybble.train.storage.remote import is_url

_log = logging.getLogger(__name__)


def use_compile_cache(folder: Path | None) -> Path | None:
    """`folder` is `run.compile_cache`. Gives the folder in which whole steps may be kept too, if there is one."""
    if folder is None:
        chosen = jax.config.jax_compilation_cache_dir or ""
        if is_url(chosen) or not jax.config.jax_enable_compilation_cache:
            return None
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "nybble" / "compiled"
        folder = Path(chosen or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        shared = processes.all_share(folder)
    except OSError as error:
        raise UserError(f"cannot use {folder} as run.compile_cache: {error.strerror}") from error
    # Only process 0 writes the cache, so the others may miss what it hits.
    if not shared:
        # GPU processes divide a compilation's tuning: those that missed would wait for those that hit.
        _turn_off(f"not every process sees {folder}; run.compile_cache moves it")
    elif jax.process_count() > 1 and jax.default_backend() == "cpu":
        _turn_off("CPU processes deadlock in their collectives when one loads a step that another compiles")
    else:
        if jax.config.jax_compilation_cache_dir != str(folder.resolve()):
            compilation_cache.reset_cache()  # JAX opens its cache once, and an earlier run may have had another.
        jax.config.update("jax_compilation_cache_dir", str(folder.resolve()))
    # A CPU's step has no kernels to lower, and the processes of a job must all compile or none.
    is_of_use = jax.default_backend() != "cpu" and jax.process_count() == 1
    return folder if is_of_use and jax.config.jax_enable_compilation_cache else None


def _turn_off(reason: str) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    _log.warning("The compile cache is off, since %s", reason)
