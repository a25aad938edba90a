"""How the commands talk: log lines on standard error, and short errors."""

import contextlib
import errno
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator

from ptqflow.utils.errors import InputError


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


@contextlib.contextmanager
def console(level: int = logging.INFO) -> Iterator[None]:
    """Show ptqflow's log, and end with a message and status 1 on an error that a user can mend."""
    logger, handler = logging.getLogger("ptqflow"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    former = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
    try:
        with _unwinding_on_sigterm():
            yield
    except (InputError, OSError, MemoryError) as error:
        if os.environ.get("PTQFLOW_TRACEBACK"):
            raise
        print(f"error: {wording(error)}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        logger.handlers, logger.propagate = former[0], former[2]
        logger.setLevel(former[1])


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default the process would end at once, and leave its unfinished files behind."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def wording(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory.\nUse smaller samples, or a machine with more memory."
    if isinstance(error, OSError) and not isinstance(error, InputError):
        full = error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
        cure = (
            f"Free space here and in {tempfile.gettempdir()}, which TMPDIR moves"
            if full
            else "Check the path and the disk"
        )
        return f"{error}.\n{cure}, then run it again. No finished result was changed."
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
