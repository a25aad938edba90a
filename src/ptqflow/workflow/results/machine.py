"""Let a project's processes on one machine work side by side, but time models alone."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import ReadWriteLock

from ptqflow.runtime import host
from ptqflow.utils.files import hash_json


@contextlib.contextmanager
def working() -> Iterator[None]:
    with contextlib.closing(_lock()) as lock, lock.read_lock():
        yield


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Waits for the others' present steps, and holds back their next ones."""
    with contextlib.closing(_lock()) as lock, lock.write_lock():
        yield


def timed_here(figures: dict[str, Any]) -> bool:
    """Or on a machine of the same kind. Release 0.1.0 noted only the host's name."""
    if "machine" in figures:
        return bool(figures["machine"] == host.kind())
    return bool(figures["host"] == host.name())


def _lock() -> ReadWriteLock:
    """In the temporary folder, which other machines that share the project do not see."""
    name = hash_json([str(Path.cwd()), str(Path.home())])[:16]
    return ReadWriteLock(Path(tempfile.gettempdir(), f"ptqflow-{name}.lock"), is_singleton=False)
