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
    """Yield a private temporary folder, after deleting those that killed processes left behind."""
    for earlier in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/"):
        # Locking raises an OSError for a folder that is in use or is another user's. Skip those.
        with contextlib.suppress(OSError), _removing(earlier):
            pass
    folder = Path(tempfile.gettempdir(), PREFIX + uuid.uuid4().hex)
    with _removing(folder):
        folder.mkdir(0o700)
        yield folder


@contextlib.contextmanager
def _removing(folder: Path) -> Iterator[None]:
    """Lock `folder` during the block, and then delete it. Raise if it is already locked."""
    lock = folder.with_suffix(".lock")
    with FileLock(lock, blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                lock.unlink()
