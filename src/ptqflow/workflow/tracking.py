"""Log an evaluated configuration to MLflow. The JSON report is the record; this is a copy."""

import json
import logging
import os
import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from ptqflow.base.errors import brief
from ptqflow.base.files import read_json
from ptqflow.workflow.config import Config, flatten

log = logging.getLogger(__name__)

KEY_TAG = "ptqflow.key"
LARGEST_MODEL_BYTES = 500_000_000
LONGEST_PARAMETER = 6000
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def log_run(config: Config, key: str, report: Path, quantized: Path) -> None:
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Under `dvc exp run --temp`, the working folder is a copy that is about to go.
    root = Path(os.environ.get("DVC_ROOT", ".")).absolute()
    try:
        (root / ".ptqflow").mkdir(exist_ok=True)
        with FileLock(root / ".ptqflow/mlflow.lock"):
            _log(config, key, root, report, quantized)
    except Exception as error:
        log.warning("MLflow did not take this run, whose result is whole: %s", brief(error))


def _log(config: Config, key: str, root: Path, report: Path, quantized: Path) -> None:
    # Importing MLflow takes seconds.
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    remote = os.environ.get("MLFLOW_TRACKING_URI")
    client = MlflowClient(
        remote or f"sqlite:///{quote((root / 'mlflow.db').as_posix(), safe='/:')}"
    )
    name, artifacts = config.tracking.experiment, None if remote else (root / "mlruns").as_uri()
    existing = client.get_experiment_by_name(name)
    experiment = existing.experiment_id if existing else client.create_experiment(name, artifacts)
    if client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{key}' and status = 'FINISHED'"):
        return

    figures, made = (
        flatten(read_json(report / "metrics.json")),
        read_json(report / "evaluation.json"),
    )
    numbers = {k: v for k, v in figures.items() if type(v) in (int, float)}
    tags = {k: v for k, v in figures.items() if k not in numbers} | {KEY_TAG: key}
    tags |= flatten({"hash": made["hashes"], "version": made["versions"]})
    settings = config.target, config.quantize.effort, config.quantize.method
    title = " ".join([Path(config.model.path).stem, *settings])
    run = client.create_run(experiment, tags=tags, run_name=title).info.run_id
    now = int(time.time() * 1000)
    client.log_batch(
        run,
        metrics=[Metric(re.sub(r"[^\w.-]", "_", k), v, now, 0) for k, v in numbers.items()],
        params=[
            Param(k, _text(v)) for k, v in (made["parameters"] | {"recipe": config.recipe}).items()
        ],
    )
    files = [report / "metrics.json", report / "evaluation.json", quantized / "summary.json"]
    if figures["size_mb"] * 1e6 <= LARGEST_MODEL_BYTES:
        files.append(quantized / "model.onnx")
    for file in files:
        client.log_artifact(run, str(file))
    client.set_terminated(run)


def _text(value: Any) -> str:
    """As one would type it in an override."""
    return (value if isinstance(value, str) else json.dumps(value))[:LONGEST_PARAMETER]
