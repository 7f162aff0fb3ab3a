"""A process holds its GPU memory until it exits, so each measurement has its own."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable


def in_new_process[**P, R](function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()
