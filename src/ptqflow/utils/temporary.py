"""Temporary folders that outlive no process, however it ends."""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

PREFIX = "ptqflow-scratch-"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder. A lock beside it tells other runs that its owner still lives."""
    remove_abandoned()
    folder = Path(tempfile.gettempdir(), PREFIX + uuid.uuid4().hex)
    with _removing(folder):
        folder.mkdir(0o700)
        yield folder


def remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/"):
        # Its owner holds the lock, or it is another user's.
        with contextlib.suppress(OSError), _removing(folder):
            pass


@contextlib.contextmanager
def _removing(folder: Path) -> Iterator[None]:
    lock = folder.with_suffix(".lock")
    with FileLock(lock, blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                lock.unlink()
