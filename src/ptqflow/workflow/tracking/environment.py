"""Set MLflow's environment variables for the duration of our calls, and restore them after."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# Short, so that a server that is down does not hold up the pipeline for long.
REQUEST_SECONDS = 20
# A server answers an upload only once it has passed the file on to its own storage.
UPLOAD_SECONDS, MIN_BYTES_PER_SECOND = 120, 500_000
# MLflow would otherwise print the server's URL, which may hold a password.
FORCED = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
DEFAULTS = {
    TIMEOUT: str(REQUEST_SECONDS),
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}

# The variables that currently hold our default, because the user did not set them.
_defaulted: set[str] = set()


@contextlib.contextmanager
def mlflow_settings() -> Iterator[None]:
    """Import MLflow with its telemetry off, its logging quiet and its timeouts short."""
    defaults = {name: value for name, value in DEFAULTS.items() if name not in os.environ}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment(defaults | FORCED))
        _defaulted.update(defaults)
        stack.callback(_defaulted.clear)
        # Importing MLflow starts its telemetry and sets its log levels, so the order matters.
        import mlflow  # noqa: F401

        if "MLFLOW_LOGGING_LEVEL" not in os.environ:
            for logger in map(logging.getLogger, ("mlflow", "alembic")):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
        yield


def uploading(files: Iterable[Path]) -> contextlib.AbstractContextManager[None]:
    """Raise the timeout to fit the size of `files`, unless the user has set one."""
    size = sum(file.stat().st_size for file in files)
    seconds = UPLOAD_SECONDS + size // MIN_BYTES_PER_SECOND
    return _environment({TIMEOUT: str(seconds)} if TIMEOUT in _defaulted else {})


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    former = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - former.keys():
            os.environ.pop(name, None)
        os.environ.update(former)
