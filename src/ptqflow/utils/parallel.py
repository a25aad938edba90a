"""Multithreading that gives the same bytes with any number of threads.

Work is cut into the same pieces on every machine, each piece runs on one thread, and the results
are combined in order. BLAS is limited to one thread, since its thread count changes the order of
its sums, and so their rounding.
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

# Each thread holds its own arrays, so this cap limits the memory used on machines with many cores.
MAX_WORKERS = 16
# A matrix product is cut into strips of STRIP rows or columns, one job each. `matmul_by_columns`
# uses NARROW_STRIP instead. `matmul` widens its strips to keep to about MAX_STRIPS jobs.
# Changing these numbers can change float rounding, and so a quantized model's bytes.
STRIP, NARROW_STRIP, MAX_STRIPS = 384, 256, 16

_blas_lock = threading.Lock()
# One entry for each caller now inside `single_threaded_blas`. All entries are the same object.
_blas_limits: list[threadpool_limits] = []


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MAX_WORKERS)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread in the whole process, until the last caller has left the block."""
    # SciPy has a separate BLAS library. Load it now, as only loaded libraries can be limited.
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
    """Like `map`, on threads. Only a few results are computed ahead, which bounds the memory."""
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
    """Run the jobs in parallel, and return their results in order.

    The calling thread runs jobs too and never waits for a pool thread to start, so nested calls
    cannot deadlock.
    """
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

    futures = [_pool(os.getpid()).submit(work) for _ in range(min(cores(), len(jobs)) - 1)]
    try:
        work()
    finally:
        waiting.clear()
        for future in futures:
            if not future.cancel():
                future.result()
    if errors:
        raise errors[min(errors)]
    return results


def each(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """An eager `ordered_map`. It is faster, but holds all the results in memory."""
    return together(*(functools.partial(work, item) for item in items))


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """The shared thread pool. It is cached by process id, since threads do not survive a fork."""
    return ThreadPoolExecutor(max(cores() - 1, 1))


def in_strips(work: Callable[[slice], object], length: int, width: int = STRIP) -> None:
    """Call `work` on consecutive slices of range(length)."""
    each(work, (slice(start, start + width) for start in range(0, length, width)))


def strip_width(rows: int) -> int:
    return max(STRIP, rows // MAX_STRIPS)


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` for stacks of matrices, split among threads by the rows of `left`."""
    product = np.empty((*left.shape[:-1], right.shape[-1]), np.result_type(left, right))
    rows, width = left.shape[-2], strip_width(left.shape[-2])
    in_strips(lambda s: np.matmul(left[..., s, :], right, out=product[..., s, :]), rows, width)
    return product


def matmul_by_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` for a `left` with few rows, split among threads by the columns of `right`."""
    product = np.empty((*left.shape[:-1], right.shape[-1]), np.result_type(left, right))
    columns = right.shape[-1]
    in_strips(lambda s: np.matmul(left, right[..., s], out=product[..., s]), columns, NARROW_STRIP)
    return product


def gram(rows: np.ndarray) -> np.ndarray:
    """`rows.T @ rows` for a stack of matrices. The upper triangle is computed, and mirrored."""
    size = rows.shape[-1]
    product = np.empty((*rows.shape[:-2], size, size), rows.dtype)

    def fill(strip: slice) -> None:
        block = rows[..., strip].swapaxes(-1, -2) @ rows[..., strip.start :]
        product[..., strip, strip.start :] = block
        product[..., strip.start :, strip] = block.swapaxes(-1, -2)

    in_strips(fill, size)
    return product
