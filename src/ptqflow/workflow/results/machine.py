"""Let a project's processes share a machine for work, but give timing the machine to itself."""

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
    """Hold this during heavy work. Any number of processes can hold it at once."""
    with contextlib.closing(_lock()) as lock, lock.read_lock():
        yield


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Hold this while timing. It waits for the others' current work, and blocks their next."""
    with contextlib.closing(_lock()) as lock, lock.write_lock():
        yield


def timed_here(figures: dict[str, Any]) -> bool:
    """Whether `figures` were timed on this kind of machine. Release 0.1.0 stored only the host."""
    key, here = ("machine", host.kind()) if "machine" in figures else ("host", host.name())
    return bool(figures[key] == here)


def _lock() -> ReadWriteLock:
    """The lock lies in the temporary folder, so machines that share the project do not share it."""
    name = hash_json([str(Path.cwd()), str(Path.home())])[:16]
    return ReadWriteLock(Path(tempfile.gettempdir(), f"ptqflow-{name}.lock"), is_singleton=False)
