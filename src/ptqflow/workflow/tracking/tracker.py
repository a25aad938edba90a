"""Write runs and registered models to MLflow. Each result is logged once, by its key."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from ptqflow.export.privacy import public_figures, public_settings
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import hash_json, read_json
from ptqflow.utils.redaction import redacted_brief, redacted_logs
from ptqflow.utils.temporary import temporary_folder
from ptqflow.workflow.dvc_context import original_project
from ptqflow.workflow.layout import RECORD
from ptqflow.workflow.tracking.artifacts import Sharing, export_files, result_files
from ptqflow.workflow.tracking.environment import mlflow_settings, uploading
from ptqflow.workflow.tracking.names import as_text, flat_names, shortened

log = logging.getLogger(__name__)

KEY_TAG = "ptqflow.key"
# This tag makes MLflow's UI open an experiment on its runs, instead of on LLM traces.
RUNS_FIRST = {"mlflow.experimentKind": "custom_model_development"}
# The cures for a failed upload. `ptqflow sync` finds only DVC's results and those of sweeps.
SYNC_AGAIN, RUN_AGAIN = "`ptqflow sync` tries again", "Run the same again to retry"
# A run stays open only while its files are uploaded, so one that is a day old was abandoned.
ABANDONED_AFTER_SECONDS = 24 * 3600


class Tracker:
    """Writes to one MLflow experiment. Get one through `track`, which holds the project's lock."""

    def __init__(self, root: Path, experiment: str) -> None:
        # Importing MLflow takes seconds.
        from mlflow import MlflowClient

        remote = os.environ.get("MLFLOW_TRACKING_URI")
        uri = remote or f"sqlite:///{quote((root / 'mlflow.db').as_posix(), safe='/:')}"
        # The registry's URI is left to MLflow: on Databricks it is not the tracking server's.
        self.client = MlflowClient(uri)
        self.experiment = self._open(experiment, None if remote else (root / "mlruns").as_uri())
        self.created = 0
        # An empty file for each run that this project has opened and not finished.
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

    def add(
        self,
        key: str,
        name: str,
        figures: Mapping[str, Any],
        parameters: Mapping[str, Any],
        files: list[Path],
    ) -> str:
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
            with uploading([file]):
                self.client.log_artifact(run, str(file))
        self.client.set_terminated(run)
        (self._unfinished / run).unlink()
        self.created += 1
        return run

    def add_result(
        self, report: Path, quantized: Path, recipe: str | None, sharing: Sharing
    ) -> str:
        figures, evaluation = (read_json(report / n) for n in ("metrics.json", "evaluation.json"))
        parameters = evaluation["parameters"] | {"recipe": recipe}
        settings = (parameters[key] for key in ("target", "quantize.effort", "quantize.method"))
        with temporary_folder() as scratch:
            return self.add(
                read_json(report / RECORD)["key"],
                " ".join([Path(parameters["model.path"]).stem, *settings]),
                figures | {"hash": evaluation["hashes"], "version": evaluation["versions"]},
                parameters,
                result_files(report, quantized, sharing, scratch),
            )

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
        version = next(
            (version for version in known if version.source.endswith(artifact_path)), None
        )
        if version is None:
            source = f"{self.client.get_run(run).info.artifact_uri}/{artifact_path}"
            with temporary_folder() as scratch:
                files = export_files(folder, with_samples, scratch)
                with uploading(files.values()):
                    for inner, file in files.items():
                        parent = PurePosixPath(artifact_path, inner).parent
                        self.client.log_artifact(run, str(file), str(parent))
                    version = self.client.create_model_version(name, source, run, {KEY_TAG: key})
        log.info("Registered as models:/%s/%s.", name, version.version)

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
            log.warning(
                'The MLflow experiment "%s" was deleted, so a new one takes its name. '
                'The old one can still be restored, as "%s".',
                name,
                former,
            )
        # A writer on another machine may have just created it.
        with _ignoring("RESOURCE_ALREADY_EXISTS"):
            return str(self.client.create_experiment(name, artifacts, RUNS_FIRST))
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            raise InputError(f'The name "{name}" is taken.\nSet another tracking.experiment.')
        return str(experiment.experiment_id)

    def _is_abandoned(self, run: Any) -> bool:
        """Under the lock, this project's open runs have no writer. Others are judged by age."""
        return (
            run.status in ("FAILED", "KILLED")
            or (self._unfinished / run.run_id).exists()
            or time.time() - run.start_time / 1000 > ABANDONED_AFTER_SECONDS
        )

    def _versions(self, name: str, key: str) -> Iterator[Any]:
        """Yield candidate versions, by name if a filter can hold it, and otherwise by the key.

        The name is preferred, since Unity Catalog cannot search by tag.
        """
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
    root = original_project()
    try:
        (root / ".ptqflow").mkdir(exist_ok=True)
        with FileLock(root / ".ptqflow/mlflow.lock"), redacted_logs(), mlflow_settings():
            tracker = Tracker(root, experiment)
            work(tracker)
    except Exception as error:
        log.warning(
            "%s (%s). The result on disk is complete. %s.", failure, redacted_brief(error), cure
        )
        return None
    return tracker


def log_figures(experiment: str, figures: dict[str, Any], summary: dict[str, Any]) -> None:
    """Log an evaluation made through the Python API, which has no report folder."""
    parameters = {key: summary[key] for key in ("target", "variant")}
    name = " ".join(parameters.values())
    track(
        experiment,
        lambda tracker: tracker.add(hash_json(figures), name, figures, parameters, []),
        cure=RUN_AGAIN,
    )


@contextlib.contextmanager
def _ignoring(error_code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise
