"""Threads whose number never changes a result.

Work is cut into the same pieces on every machine, each piece runs on one thread, and the results
are taken in order. Libraries that would split sums their own way are held to one thread.
"""

import functools
import importlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

T = TypeVar("T")
R = TypeVar("R")

MAX_WORKERS = 16
STRIP, NARROW_STRIP, MAX_STRIPS = 384, 256, 16

_blas_lock = threading.Lock()
# The one limit, once for each call that is under it.
_blas_limits: list[threadpool_limits] = []


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MAX_WORKERS)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The limit is the process's, so of calls that overlap, the last one to end lifts it."""
    # SciPy loads its own BLAS when it is first used, and only a loaded one can be limited.
    importlib.import_module("scipy.linalg")
    with _blas_lock:
        _blas_limits.append(_blas_limits[0] if _blas_limits else threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _blas_lock:
            limits = _blas_limits.pop()
            if not _blas_limits:
                limits.restore_original_limits()


def ordered_map(
    work: Callable[[T], R], items: Iterable[T], workers: int | None = None
) -> Iterator[R]:
    """Like `map`, on threads, and never far ahead of the caller."""
    workers = workers or cores()
    if workers == 1:
        yield from map(work, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def together(*jobs: Callable[[], Any]) -> list[Any]:
    """Their results. The caller works too and waits for no helper to start, so jobs may nest."""
    waiting, results = deque(enumerate(jobs)), [None] * len(jobs)
    errors: dict[int, Exception] = {}

    def work() -> None:
        while not errors:
            try:
                index, job = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = job()
            except Exception as error:
                errors[index] = error

    helpers = [_helpers(os.getpid()).submit(work) for _ in range(min(cores(), len(jobs)) - 1)]
    try:
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    if errors:
        raise errors[min(errors)]
    return results


def each(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Quicker than `ordered_map`, where all the results fit in memory."""
    return together(*(functools.partial(work, item) for item in items))


@functools.cache
def _helpers(_process: int) -> ThreadPoolExecutor:
    """Kept, since starting threads takes as long as a small job. A forked process has none."""
    return ThreadPoolExecutor(max(cores() - 1, 1))


def in_strips(work: Callable[[slice], object], length: int, width: int = STRIP) -> None:
    """Call `work` on consecutive slices of range(length)."""
    each(work, (slice(start, start + width) for start in range(0, length, width)))


def strip_width(rows: int) -> int:
    return max(STRIP, rows // MAX_STRIPS)


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` for stacks of matrices, shared out by rows of `left`."""
    product = np.empty((*left.shape[:-1], right.shape[-1]), np.result_type(left, right))
    rows = left.shape[-2]
    width = strip_width(rows)
    in_strips(lambda s: np.matmul(left[..., s, :], right, out=product[..., s, :]), rows, width)
    return product


def matmul_by_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The same for a `left` of few rows."""
    product = np.empty((*left.shape[:-1], right.shape[-1]), np.result_type(left, right))
    columns = right.shape[-1]
    in_strips(lambda s: np.matmul(left, right[..., s], out=product[..., s]), columns, NARROW_STRIP)
    return product


def gram(rows: np.ndarray) -> np.ndarray:
    """`rows.T @ rows` for a stack of matrices, computing one triangle only."""
    size = rows.shape[-1]
    product = np.empty((*rows.shape[:-2], size, size), rows.dtype)

    def fill(strip: slice) -> None:
        block = rows[..., strip].swapaxes(-1, -2) @ rows[..., strip.start :]
        product[..., strip, strip.start :] = block
        product[..., strip.start :, strip] = block.swapaxes(-1, -2)

    in_strips(fill, size)
    return product
