"""Keeps compiled programs from one start to the next."""

import logging
import os
from pathlib import Path

import jax

from nybble.train import processes
from nybble.train.errors import UserError
from nybble.train.storage import is_url

_log = logging.getLogger(__name__)


def use_compile_cache(folder: Path | None) -> None:
    """`folder` is `run.compile_cache`."""
    if folder is None:
        chosen = jax.config.jax_compilation_cache_dir or ""
        if is_url(chosen) or not jax.config.jax_enable_compilation_cache:
            return
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "nybble" / "compiled"
        folder = Path(chosen or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        shared = processes.all_share(folder)
    except OSError as error:
        raise UserError(f"cannot use {folder} as run.compile_cache: {error.strerror}") from error
    if shared:
        jax.config.update("jax_compilation_cache_dir", str(folder.resolve()))
    else:
        # Only process 0 writes the cache, and GPU processes divide a compilation's tuning: those that missed the
        # cache would wait for those that hit it.
        jax.config.update("jax_enable_compilation_cache", False)
        _log.warning("The compile cache is off, since not every process sees %s; run.compile_cache moves it", folder)
