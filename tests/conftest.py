import logging
import os
import shutil

import pytest
from filelock import FileLock

os.environ.update(ORT_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true", DVC_NO_ANALYTICS="1")
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Idle BLAS threads sleep at once, and do not spin on a core that another worker needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


# The slowest of the full tests start first, so that no worker is left alone with one at the end.
SLOWEST = ("tests/real/", "tests/workflow/", "tests/backends/vendors/")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not ("full" in item.keywords and item.nodeid.startswith(SLOWEST)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test that `make test-full` asks for must run."""
    report = yield
    if report.skipped and any(map(item.get_closest_marker, ("full", "rknn"))):
        report.outcome = "failed"
    return report


@pytest.fixture
def warnings_of(caplog):
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """Let one of xdist's workers fill a folder with `build`, and give each worker a copy of it."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def copy_of(name, build):
        original, done = shared / name, shared / f"{name}.done"
        with FileLock(shared / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(
                    original, ignore_errors=True
                )  # Another worker's build may have failed.
                original.mkdir()
                build(original)
                done.touch()
        return shutil.copytree(original, base / f"copy of {name}")

    return copy_of


@pytest.fixture(scope="session")
def mlflow_db(built_once):
    """An empty MLflow database to copy, since making its tables takes seconds."""

    def build(folder):
        from mlflow import MlflowClient

        MlflowClient(f"sqlite:///{folder / 'mlflow.db'}").search_experiments()

    return built_once("mlflow", build) / "mlflow.db"
