import logging
import os

import pytest

os.environ.update(ORT_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true", DVC_NO_ANALYTICS="1")
os.environ.pop("MLFLOW_TRACKING_URI", None)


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
