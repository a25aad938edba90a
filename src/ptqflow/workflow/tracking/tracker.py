"""Log results to MLflow. The JSON report is the record; this is a copy, made once."""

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
from ptqflow.workflow.layout import RECORD
from ptqflow.workflow.tracking.artifacts import Sharing, export_files, result_files
from ptqflow.workflow.tracking.environment import mlflow_settings, uploading
from ptqflow.workflow.tracking.names import as_text, flat_names, shortened

log = logging.getLogger(__name__)

KEY_TAG = "ptqflow.key"
# Otherwise the UI opens an experiment on its pages for traces.
RUNS_FIRST = {"mlflow.experimentKind": "custom_model_development"}
# `ptqflow sync` finds DVC's outs and the sweeps, but no other result.
SYNC_AGAIN, RUN_AGAIN = "`ptqflow sync` tries again", "Run the same again to retry"
# A run is opened when its result is ready, so it stays open only for the upload.
ABANDONED_AFTER_SECONDS = 24 * 3600


class Tracker:
    """One experiment, in which each key has one run. For use under the project's lock."""

    def __init__(self, root: Path, experiment: str) -> None:
        # Importing MLflow takes seconds.
        from mlflow import MlflowClient

        remote = os.environ.get("MLFLOW_TRACKING_URI")
        uri = remote or f"sqlite:///{quote((root / 'mlflow.db').as_posix(), safe='/:')}"
        # MLflow chooses the registry, which for Databricks is not the tracking server.
        self.client = MlflowClient(uri)
        self.experiment = self._open(experiment, None if remote else (root / "mlruns").as_uri())
        self.created = 0
        # An empty file for each run that this project has opened and not finished.
        self._unfinished = root / ".ptqflow/mlflow-unfinished"

    def find(self, key: str) -> str | None:
        """The key's first finished run. One that no writer will finish is deleted."""
        found = None
        for run in self.client.search_runs([self.experiment], f"tags.`{KEY_TAG}` = '{key}'"):
            if run.info.status == "FINISHED":
                found = run.info.run_id
            elif self._is_abandoned(run.info):
                with _ignoring("PERMISSION_DENIED"):
                    self.client.delete_run(run.info.run_id)
                (self._unfinished / run.info.run_id).unlink(missing_ok=True)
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
        from mlflow.entities import Metric, Param, RunTag

        if found := self.find(key):
            return found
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
        figures, made = (read_json(report / n) for n in ("metrics.json", "evaluation.json"))
        parameters = made["parameters"] | {"recipe": recipe}
        settings = (parameters[key] for key in ("target", "quantize.effort", "quantize.method"))
        with temporary_folder() as scratch:
            return self.add(
                read_json(report / RECORD)["key"],
                " ".join([Path(parameters["model.path"]).stem, *settings]),
                figures | {"hash": made["hashes"], "version": made["versions"]},
                parameters,
                result_files(report, quantized, sharing, scratch),
            )

    def register(self, name: str, run: str, folder: Path, with_samples: bool = False) -> None:
        """Make an export folder a version of a registered model, unless it is one."""
        from mlflow.exceptions import MlflowException

        key = hash_json(read_json(folder / "manifest.json")["files"])
        place = f"export-{key[:12]}"
        try:
            self.client.get_registered_model(name)
        except MlflowException:
            with _ignoring("RESOURCE_ALREADY_EXISTS"):
                self.client.create_registered_model(name)
        known = (v for v in self._versions(name, key) if v.name == name and v.status == "READY")
        version = next((version for version in known if version.source.endswith(place)), None)
        if version is None:
            source = f"{self.client.get_run(run).info.artifact_uri}/{place}"
            with temporary_folder() as scratch:
                files = export_files(folder, with_samples, scratch)
                with uploading(files.values()):
                    for inner, file in files.items():
                        self.client.log_artifact(
                            run, str(file), str(PurePosixPath(place, inner).parent)
                        )
                    version = self.client.create_model_version(name, source, run, {KEY_TAG: key})
        log.info("Registered as models:/%s/%s.", name, version.version)

    def _open(self, name: str, artifacts: str | None) -> str:
        """The id of the experiment, which is made if it is missing or was deleted."""
        experiment = self.client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage == "active":
            return str(experiment.experiment_id)
        if experiment:
            # It keeps its name in the bin, and only an active experiment can be renamed.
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
        # A writer on another machine may be first.
        with _ignoring("RESOURCE_ALREADY_EXISTS"):
            return str(self.client.create_experiment(name, artifacts, RUNS_FIRST))
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            raise InputError(f'The name "{name}" is taken.\nSet another tracking.experiment.')
        return str(experiment.experiment_id)

    def _is_abandoned(self, run: Any) -> bool:
        """The lock shows that this project's writers are gone. It says nothing of others'."""
        return (
            run.status in ("FAILED", "KILLED")
            or (self._unfinished / run.run_id).exists()
            or time.time() - run.start_time / 1000 > ABANDONED_AFTER_SECONDS
        )

    def _versions(self, name: str, key: str) -> Iterator[Any]:
        """Unity Catalog searches by name alone. Others allow names that no filter can hold."""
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
    """Writers take turns. A store that fails costs a warning, and gives None."""
    root = _project_folder()
    try:
        (root / ".ptqflow").mkdir(exist_ok=True)
        with FileLock(root / ".ptqflow/mlflow.lock"), redacted_logs(), mlflow_settings():
            tracker = Tracker(root, experiment)
            work(tracker)
    except Exception as error:
        log.warning("%s (%s). The result is whole. %s.", failure, redacted_brief(error), cure)
        return None
    return tracker


def log_figures(experiment: str, figures: dict[str, Any], summary: dict[str, Any]) -> None:
    """An evaluation from Python, which has no report folder."""
    parameters = {key: summary[key] for key in ("target", "variant")}
    name = " ".join(parameters.values())
    track(
        experiment,
        lambda tracker: tracker.add(hash_json(figures), name, figures, parameters, []),
        cure=RUN_AGAIN,
    )


def _project_folder() -> Path:
    """Under `dvc exp run --temp`, the working folder is a copy that is about to go."""
    here = Path.cwd()
    top = next((folder for folder in (here, *here.parents) if (folder / ".dvc").is_dir()), here)
    return Path(os.environ.get("DVC_ROOT", top)).absolute() / here.relative_to(top)


@contextlib.contextmanager
def _ignoring(error_code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise
