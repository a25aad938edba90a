"""Temporary folders that the next run cleans up if their process was killed."""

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
    """Yield a private folder. A lock file beside it shows other runs that it is in use."""
    for earlier in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/"):
        # An OSError means that the folder is still locked, or belongs to another user.
        with contextlib.suppress(OSError), _removing(earlier):
            pass
    folder = Path(tempfile.gettempdir(), PREFIX + uuid.uuid4().hex)
    with _removing(folder):
        folder.mkdir(0o700)
        yield folder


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
