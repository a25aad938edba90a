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
    """Whether `figures` were timed on this kind of machine. Release 0.1.0 stored only the host."""
    key, here = ("machine", host.kind()) if "machine" in figures else ("host", host.name())
    return bool(figures[key] == here)


def _lock() -> ReadWriteLock:
    """The lock file is in the temporary folder, so each machine that shares a project has one."""
    name = hash_json([str(Path.cwd()), str(Path.home())])[:16]
    return ReadWriteLock(Path(tempfile.gettempdir(), f"ptqflow-{name}.lock"), is_singleton=False)
