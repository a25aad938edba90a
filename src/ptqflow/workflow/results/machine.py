"""A lock that keeps a project's other processes idle while one of them measures latency."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import ReadWriteLock

from ptqflow.runtime import host
from ptqflow.utils.files import hash_json


@contextlib.contextmanager
def shared() -> Iterator[None]:
    """Hold the lock during heavy work. Any number of processes can do so at once."""
    with contextlib.closing(_lock()) as lock, lock.read_lock():
        yield


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Hold the lock alone, for timing. This waits until no process is inside `shared`."""
    with contextlib.closing(_lock()) as lock, lock.write_lock():
        yield


def timed_here(figures: dict[str, Any]) -> bool:
    """Whether the latencies in `figures` were measured on the same type of CPU as this one."""
    # "machine" holds the CPU type. Results of release 0.1.0 lack it, so compare host names there.
    key, here = ("machine", host.kind()) if "machine" in figures else ("host", host.name())
    return bool(figures[key] == here)


def _lock() -> ReadWriteLock:
    """The project's lock. Its file is in the temporary folder, so it blocks no other computer."""
    name = hash_json([str(Path.cwd()), str(Path.home())])[:16]
    return ReadWriteLock(Path(tempfile.gettempdir(), f"ptqflow-{name}.lock"), is_singleton=False)
