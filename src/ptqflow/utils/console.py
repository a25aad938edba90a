"""Console output of the commands and stage scripts: log lines, and errors without tracebacks."""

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
def console() -> Iterator[None]:
    """Print ptqflow's log, and turn an error that the user can fix into a message and status 1."""
    logger, handler = logging.getLogger("ptqflow"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    # Make SIGTERM raise SystemExit, so that `finally` blocks remove unfinished files.
    is_main = threading.current_thread() is threading.main_thread()
    if traps_sigterm := is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (InputError, OSError, MemoryError) as error:
        if os.environ.get("PTQFLOW_TRACEBACK"):
            raise
        print(f"error: {error_message(error)}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)  # Shells report a signal as status 128 + its number.
    finally:
        if traps_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def error_message(error: Exception) -> str:
    """The cause of an error and, if a remedy is known, that advice on a second line."""
    if isinstance(error, MemoryError):
        return "Out of memory.\nUse smaller samples, or a machine with more memory."
    if isinstance(error, InputError):
        return str(error)
    if not isinstance(error, OSError):
        return f"{type(error).__name__}: {error}"
    cure = "Check the path and the disk"
    if error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
        cure = f"Free space here and in {tempfile.gettempdir()} (or set TMPDIR)"
    return f"{error}.\n{cure}, then run it again. No finished result was changed."
