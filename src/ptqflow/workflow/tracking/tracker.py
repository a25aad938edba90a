"""Write runs and registered models to MLflow. Each cache key is logged only once."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from ptqflow.export.privacy import public_figures, public_settings
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import hash_json, read_json
from ptqflow.utils.redaction import redacted_brief, redacted_logs
from ptqflow.utils.temporary import temporary_folder
from ptqflow.workflow.layout import RECORD, original_project
from ptqflow.workflow.sweeps.sweep import Folders
from ptqflow.workflow.tracking.payload import (
    Sharing,
    Tree,
    as_text,
    export_files,
    flat_names,
    result_files,
    shortened,
)

log = logging.getLogger(__name__)

KEY_TAG = "ptqflow.key"
# This tag makes MLflow's UI open an experiment on its runs, instead of on LLM traces.
RUNS_FIRST = {"mlflow.experimentKind": "custom_model_development"}
# Advice after a failed upload. `ptqflow sync` cannot find the result of a stage run by hand.
SYNC_AGAIN, RUN_AGAIN = "`ptqflow sync` tries again", "Run the same again to retry"
# An unfinished run of this age counts as abandoned. A run is open only while it is uploaded.
ABANDONED_AFTER_SECONDS = 24 * 3600
TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# Uploads get a longer timeout, since a server replies only after it has stored the whole file.
UPLOAD_SECONDS, MIN_BYTES_PER_SECOND = 120, 500_000
# MLflow would otherwise print the server's URL, which may hold a password.
FORCED_ENV = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
DEFAULT_ENV = {
    TIMEOUT: "20",  # Seconds. A server that is down must not hold up the pipeline for long.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}


class Tracker:
    """Writes to one MLflow experiment. Get one through `track`, which holds the project's lock."""

    def __init__(self, root: Path, experiment: str, has_user_timeout: bool) -> None:
        from mlflow import MlflowClient  # Importing MLflow takes seconds.

        remote = os.environ.get("MLFLOW_TRACKING_URI")
        uri = remote or f"sqlite:///{quote((root / 'mlflow.db').as_posix(), safe='/:')}"
        # Let MLflow choose the registry's URI, since on Databricks it differs from `uri`.
        self.client = MlflowClient(uri)
        self.experiment = self._open(experiment, None if remote else (root / "mlruns").as_uri())
        self.created, self._has_user_timeout = 0, has_user_timeout
        # This folder holds an empty file for each run that this project has not yet finished.
        self._unfinished = root / ".ptqflow/mlflow-unfinished"

    def find(self, key: str) -> str | None:
        """The id of the key's finished run, if any. Abandoned runs of that key are deleted."""
        finished = None
        for run in self.client.search_runs([self.experiment], f"tags.`{KEY_TAG}` = '{key}'"):
            if run.info.status == "FINISHED":
                finished = run.info.run_id
            elif self._is_abandoned(run.info):
                with _ignoring("PERMISSION_DENIED"):
                    self.client.delete_run(run.info.run_id)
                (self._unfinished / run.info.run_id).unlink(missing_ok=True)
        return finished

    def add(self, key: str, name: str, figures: Tree, parameters: Tree, files: list[Path]) -> str:
        """Log a run unless `key` has one. Numeric figures become metrics, and the others tags."""
        from mlflow.entities import Metric, Param, RunTag

        if existing := self.find(key):
            return existing
        flat, now = flat_names(public_figures(figures)), int(time.time() * 1000)
        settings = flat_names(public_settings(parameters))
        numbers = {k: v for k, v in flat.items() if type(v) in (int, float)}
        opened = self.client.create_run(self.experiment, None, {KEY_TAG: key}, shortened(name))
        run: str = opened.info.run_id
        self._unfinished.mkdir(parents=True, exist_ok=True)
        (self._unfinished / run).touch()
        # The client cuts these into batches of the size that servers take.
        self.client.log_batch(
            run,
            metrics=[Metric(k, v, now, 0) for k, v in numbers.items()],
            params=[Param(k, as_text(v)) for k, v in settings.items()],
            tags=[RunTag(k, as_text(v)) for k, v in flat.items() if k not in numbers],
            synchronous=True,
        )
        for file in files:
            with self._uploading([file]):
                self.client.log_artifact(run, str(file))
        self.client.set_terminated(run)
        (self._unfinished / run).unlink()
        self.created += 1
        return run

    def add_result(self, folders: Folders, recipe: str | None, sharing: Sharing) -> str:
        report, quantized = folders["evaluate"], folders["quantize"]
        figures, evaluation = (read_json(report / n) for n in ("metrics.json", "evaluation.json"))
        parameters = evaluation["parameters"] | {"recipe": recipe}
        settings = (parameters[key] for key in ("target", "quantize.effort", "quantize.method"))
        name = " ".join([Path(parameters["model.path"]).stem, *settings])
        figures |= {"hash": evaluation["hashes"], "version": evaluation["versions"]}
        with temporary_folder() as scratch:
            files = result_files(report, quantized, sharing, scratch)
            return self.add(read_json(report / RECORD)["key"], name, figures, parameters, files)

    def register(self, name: str, run: str, folder: Path, with_samples: bool = False) -> None:
        """Register an export folder as a version of the model `name`, unless it already is one."""
        from mlflow.exceptions import MlflowException

        key = hash_json(read_json(folder / "manifest.json")["files"])
        artifact_path = f"export-{key[:12]}"
        try:
            self.client.get_registered_model(name)
        except MlflowException:
            with _ignoring("RESOURCE_ALREADY_EXISTS"):
                self.client.create_registered_model(name)
        known = (v for v in self._versions(name, key) if v.name == name and v.status == "READY")
        version = next((v for v in known if v.source.endswith(artifact_path)), None)
        if version is None:
            source = f"{self.client.get_run(run).info.artifact_uri}/{artifact_path}"
            with temporary_folder() as scratch:
                files = export_files(folder, with_samples, scratch)
                with self._uploading(files.values()):
                    for inner, file in files.items():
                        parent = PurePosixPath(artifact_path, inner).parent
                        self.client.log_artifact(run, str(file), str(parent))
                    version = self.client.create_model_version(name, source, run, {KEY_TAG: key})
        log.info("Registered as models:/%s/%s.", name, version.version)

    def _uploading(self, files: Iterable[Path]) -> contextlib.AbstractContextManager[None]:
        """Raise the timeout to fit the size of `files`, unless the user has set one."""
        seconds = UPLOAD_SECONDS + sum(f.stat().st_size for f in files) // MIN_BYTES_PER_SECOND
        return _environment({} if self._has_user_timeout else {TIMEOUT: str(seconds)})

    def _open(self, name: str, artifacts: str | None) -> str:
        """The id of the experiment, which is made if it is missing or was deleted."""
        experiment = self.client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage == "active":
            return str(experiment.experiment_id)
        if experiment:
            # A deleted experiment still holds its name, and only an active one can be renamed.
            former = shortened(f"{name} (deleted {experiment.experiment_id})")
            self.client.restore_experiment(experiment.experiment_id)
            self.client.rename_experiment(experiment.experiment_id, former)
            self.client.delete_experiment(experiment.experiment_id)
            cure = f'The old one can still be restored, as "{former}".'
            log.warning('The MLflow experiment "%s" was deleted, so it starts anew. %s', name, cure)
        # A writer on another machine may have just created it.
        with _ignoring("RESOURCE_ALREADY_EXISTS"):
            return str(self.client.create_experiment(name, artifacts, RUNS_FIRST))
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            raise InputError(f'The name "{name}" is taken.\nSet another tracking.experiment.')
        return str(experiment.experiment_id)

    def _is_abandoned(self, run: Any) -> bool:
        """Whether an unfinished run was abandoned: it failed, is old, or this project opened it."""
        is_old = time.time() - run.start_time / 1000 > ABANDONED_AFTER_SECONDS
        # We hold the project's lock, so no other process of this project can still be writing.
        is_ours = (self._unfinished / run.run_id).exists()
        return bool(is_old or is_ours or run.status in ("FAILED", "KILLED"))

    def _versions(self, name: str, key: str) -> Iterator[Any]:
        """Yield model versions. Search by name if possible, as Unity Catalog has no tag search."""
        is_plain = re.fullmatch(r"[\w.-]+", name)
        where, token = f"name = '{name}'" if is_plain else f"tags.`{KEY_TAG}` = '{key}'", None
        while True:
            page = self.client.search_model_versions(where, page_token=token)
            yield from page
            if not (token := page.token):
                return


def track(
    experiment: str,
    work: Callable[[Tracker], object],
    failure: str = "MLflow did not take this run",
    cure: str = SYNC_AGAIN,
) -> Tracker | None:
    """Call `work` under the project's MLflow lock. If it fails, warn and return None."""
    root, has_user_timeout = original_project(), TIMEOUT in os.environ
    try:
        (root / ".ptqflow").mkdir(exist_ok=True)
        with FileLock(root / ".ptqflow/mlflow.lock"), redacted_logs(), _mlflow_settings():
            tracker = Tracker(root, experiment, has_user_timeout)
            work(tracker)
    except Exception as error:
        cause = redacted_brief(error)
        log.warning("%s (%s). The result on disk is complete. %s.", failure, cause, cure)
        return None
    return tracker


def log_figures(experiment: str, figures: dict[str, Any], summary: dict[str, Any]) -> None:
    """Log an evaluation made through the Python API, which has no report folder."""
    parameters = {key: summary[key] for key in ("target", "variant")}
    run = hash_json(figures), " ".join(parameters.values()), figures, parameters
    track(experiment, lambda tracker: tracker.add(*run, files=[]), cure=RUN_AGAIN)


@contextlib.contextmanager
def _ignoring(error_code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise


@contextlib.contextmanager
def _mlflow_settings() -> Iterator[None]:
    """Import MLflow with its telemetry off, its logging quiet and its timeouts short."""
    defaults = {name: value for name, value in DEFAULT_ENV.items() if name not in os.environ}
    with _environment(defaults | FORCED_ENV), contextlib.ExitStack() as stack:
        # The order matters. Importing MLflow starts its telemetry, so the environment comes first.
        # The import also resets the log levels, so they are set after it.
        import mlflow  # noqa: F401

        if "MLFLOW_LOGGING_LEVEL" not in os.environ:
            for logger in map(logging.getLogger, ("mlflow", "alembic")):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
        yield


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
