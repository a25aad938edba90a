"""Log results to MLflow. The JSON report is the record; this is a copy, made once."""

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from ptqflow.base.errors import brief
from ptqflow.base.files import hash_json, read_json
from ptqflow.workflow.config import Config, flatten
from ptqflow.workflow.store import RECORD

log = logging.getLogger(__name__)

KEY_TAG = "ptqflow.key"
# Otherwise the UI opens an experiment on its pages for traces.
RUNS_FIRST = {"mlflow.experimentKind": "custom_model_development"}
LARGEST_MODEL_BYTES = 500_000_000
LONGEST_PARAMETER = 6000
REPORT_FILES = ("report.html", "metrics.json", "evaluation.json", "layers.csv")
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class Tracker:
    """One experiment, in which each key has one run."""

    def __init__(self, root: Path, experiment: str) -> None:
        # Importing MLflow takes seconds.
        from mlflow import MlflowClient

        remote = os.environ.get("MLFLOW_TRACKING_URI")
        uri = remote or f"sqlite:///{quote((root / 'mlflow.db').as_posix(), safe='/:')}"
        self.client = MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
        existing = self.client.get_experiment_by_name(experiment)
        artifacts = None if remote else (root / "mlruns").as_uri()
        self.experiment: str = (
            existing.experiment_id
            if existing
            else self.client.create_experiment(experiment, artifacts, RUNS_FIRST)
        )
        self.created = 0

    def find(self, key: str) -> str | None:
        """The key's finished run. One that a killed writer left open is deleted."""
        found = None
        for run in self.client.search_runs([self.experiment], f"tags.`{KEY_TAG}` = '{key}'"):
            if run.info.status == "FINISHED":
                found = run.info.run_id
            else:
                self.client.delete_run(run.info.run_id)
        return found

    def add(
        self,
        key: str,
        name: str,
        figures: Mapping[str, Any],
        parameters: Mapping[str, Any],
        files: list[Path],
    ) -> str:
        """Numbers among the figures become metrics, and the rest tags."""
        from mlflow.entities import Metric, Param

        if found := self.find(key):
            return found
        flat, now = flatten(dict(figures)), int(time.time() * 1000)
        numbers = {k: v for k, v in flat.items() if type(v) in (int, float)}
        tags = {_clean(k): _text(v) for k, v in flat.items() if k not in numbers} | {KEY_TAG: key}
        run: str = self.client.create_run(self.experiment, tags=tags, run_name=name).info.run_id
        self.client.log_batch(
            run,
            metrics=[Metric(_clean(k), v, now, 0) for k, v in numbers.items()],
            params=[Param(k, _text(v)) for k, v in parameters.items()],
        )
        for file in files:
            self.client.log_artifact(run, str(file))
        self.client.set_terminated(run)
        self.created += 1
        return run

    def add_result(self, config: Config, report: Path, quantized: Path) -> str:
        figures, made = (read_json(report / n) for n in ("metrics.json", "evaluation.json"))
        parameters = made["parameters"] | {"recipe": config.recipe}
        settings = (parameters[key] for key in ("target", "quantize.effort", "quantize.method"))
        files = [*(report / name for name in REPORT_FILES), quantized / "summary.json"]
        if figures["size_mb"] * 1e6 <= LARGEST_MODEL_BYTES and not config.export.encrypt:
            files.append(quantized / "model.onnx")
        return self.add(
            read_json(report / RECORD)["key"],
            " ".join([Path(parameters["model.path"]).stem, *settings]),
            figures | {"hash": made["hashes"], "version": made["versions"]},
            parameters,
            [file for file in files if file.exists()],
        )

    def register(self, name: str, run: str, folder: Path) -> None:
        """Make an export folder a version of a registered model, unless it is one."""
        from mlflow.exceptions import MlflowException

        key = hash_json(read_json(folder / "manifest.json")["files"])
        with contextlib.suppress(MlflowException):  # It may exist already.
            self.client.create_registered_model(name)
        known = self.client.search_model_versions(f"tags.`{KEY_TAG}` = '{key}'")
        version = next((version for version in known if version.name == name), None)
        if version is None:
            place = f"export-{key[:12]}"
            self.client.log_artifacts(run, str(folder), place)
            source = f"{self.client.get_run(run).info.artifact_uri}/{place}"
            version = self.client.create_model_version(name, source, run, {KEY_TAG: key})
        log.info("Registered as models:/%s/%s.", name, version.version)


def track(experiment: str, work: Callable[[Tracker], object]) -> Tracker | None:
    """Writers take turns. A store that fails costs a warning, and gives None."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    root = _project_folder()
    try:
        (root / ".ptqflow").mkdir(exist_ok=True)
        with FileLock(root / ".ptqflow/mlflow.lock"):
            tracker = Tracker(root, experiment)
            work(tracker)
    except Exception as error:
        log.warning(
            "MLflow did not take this run, whose result is whole (%s). `ptqflow sync` tries again.",
            brief(error),
        )
        return None
    return tracker


def log_figures(experiment: str, figures: dict[str, Any], summary: dict[str, Any]) -> None:
    """An evaluation from Python, which has no report folder."""
    parameters = {key: summary[key] for key in ("target", "variant")}
    name = " ".join(parameters.values())
    track(
        experiment, lambda tracker: tracker.add(hash_json(figures), name, figures, parameters, [])
    )


def _project_folder() -> Path:
    """Under `dvc exp run --temp`, the working folder is a copy that is about to go."""
    here = Path.cwd()
    top = next((folder for folder in (here, *here.parents) if (folder / ".dvc").is_dir()), here)
    return Path(os.environ.get("DVC_ROOT", top)).absolute() / here.relative_to(top)


def _clean(key: str) -> str:
    return re.sub(r"[^\w.-]", "_", key)


def _text(value: Any) -> str:
    """As one would type it in an override."""
    return (value if isinstance(value, str) else json.dumps(value))[:LONGEST_PARAMETER]
