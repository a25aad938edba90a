"""Log an evaluation as a run, with the gate's verdict and the model that may be shipped."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ptqflow.evaluation.accuracy import Figures
from ptqflow.evaluation.report.page import with_verdict
from ptqflow.export.gate import judge
from ptqflow.export.options import ExportOptions
from ptqflow.export.privacy import public_figures, public_settings
from ptqflow.utils.files import hash_file, hash_json, read_json, write_json
from ptqflow.utils.overrides import override_value
from ptqflow.utils.temporary import temporary_folder
from ptqflow.workflow.config import default_values, flatten
from ptqflow.workflow.results.stale import PAGE_NAME
from ptqflow.workflow.results.store import key_of
from ptqflow.workflow.sweeps.sweep import Folders, model_name
from ptqflow.workflow.tracking.columns import chosen_first
from ptqflow.workflow.tracking.outcome import (
    EXPORT_TAG,
    REFUSAL_TAG,
    REGISTERED_TAG,
    set_outcome,
    show_verdict,
)
from ptqflow.workflow.tracking.payload import Sharing, as_text, export_place, result_files
from ptqflow.workflow.tracking.tracker import FIGURES_TAG, Run, Tracker

# Hashes of the run's metrics.json, of what its verdict was made from, and of its model.onnx.
TIMING_TAG, JUDGED_TAG, MODEL_TAG = "ptqflow.timing", "ptqflow.judged", "ptqflow.model"
MODEL = "model.onnx"
MODEL_ARTIFACT = re.compile(r"model\.onnx|export-[0-9a-f]{12}")
# A larger model is not uploaded to MLflow, since every run of a sweep would upload a copy.
MAX_MODEL_BYTES = 500_000_000


class Result:
    """An evaluation on disk. It can have several runs: its own, and one in each of its sweeps."""

    def __init__(self, folders: Folders, sharing: Sharing, figures: Figures | None = None) -> None:
        self.folders, self.sharing, report = folders, sharing, folders["evaluate"]
        self.key, self.evaluation = key_of(report) or "", read_json(report / "evaluation.json")
        self.figures = public_figures(figures or read_json(report / "metrics.json"))
        self._may_upload = sharing.model and self.figures["size_mb"] * 1e6 <= MAX_MODEL_BYTES
        self._model = {"hash.quantized_model": self.evaluation["hashes"]["quantized_model"]}

    def runs(self, tracker: Tracker) -> list[Run]:
        """The runs of this very model. Another kind of CPU can give other bytes for one key."""
        return [r for r in tracker.find(self.key) if self._model.items() <= r.data.tags.items()]

    def own_run(self, tracker: Tracker, recipe: str | None) -> str:
        """The run that shows this timing, which for a promoted point is the one in its sweep."""
        for run in self.runs(tracker):
            if run.data.tags.get(TIMING_TAG) == hash_json(self.figures):
                return str(run.info.run_id)
        # Times from another kind of machine get a run of their own.
        machine = {"machine": self.figures.get("machine", "")}
        return self.add(tracker, self._name(), recipe, self.figures, self._model | machine)

    def add(
        self,
        tracker: Tracker,
        name: str,
        recipe: str | None,
        figures: Figures,
        scope: Mapping[str, str],
    ) -> str:
        logged = chosen_first(figures)
        logged |= {"hash": self.evaluation["hashes"], "version": self.evaluation["versions"]}
        logged[TIMING_TAG] = hash_json(self.figures)
        parameters = self.evaluation["parameters"] | {"recipe": recipe}
        with temporary_folder() as scratch:
            report, with_samples = self.folders["evaluate"], self.sharing.samples
            files = result_files(report, self.figures, with_samples, scratch)
            files += self.folders["quantize"].glob("summary.json")
            for summary in sorted(self.folders["quantize"].glob("*/summary.json")):
                copy = scratch / f"summary-{summary.parent.name}.json"
                files.append(shutil.copyfile(summary, copy))
            return tracker.add(self.key, name, logged, parameters, files, scope)

    def _name(self) -> str:
        """Such as `resnet INT8 x86 method=minmax`, with the choices that are not the defaults."""
        values, defaults = public_settings(self.evaluation["parameters"]), flatten(default_values())
        words = [model_name(values["model.path"]), self.figures["variant"], values["target"]]
        for key, value in values.items():
            section, _, name = key.partition(".")
            if section in ("quantize", "calibrate") and as_text(value) != as_text(
                defaults.get(key)
            ):
                words.append(f"{name}={override_value(value)}")
        return " ".join(words)

    def settle(
        self, tracker: Tracker, run_id: str, options: ExportOptions, mark: str | None
    ) -> None:
        """Judge a run by the limits in `options`, and give it the right model or none.

        `mark` is the value for EXPORT_TAG if the result was exported, and otherwise None.
        """
        self._judge(tracker, tracker.client.get_run(run_id), options)
        run, export = tracker.client.get_run(run_id), self.folders.get("export")
        if REFUSAL_TAG in run.data.tags:
            _keep_only(tracker, run, set())
        elif export and mark:
            if self._may_upload:
                tracker.upload_export(run_id, export, self.sharing.samples)
                _upload_model(tracker, run, export / MODEL)
            set_outcome(tracker, run_id, {EXPORT_TAG: mark})
            _keep_only(tracker, run, {export_place(export), *([MODEL] if self._may_upload else [])})
        elif self._may_upload and not options.alters_model and MODEL_TAG not in run.data.tags:
            _upload_model(tracker, run, self.folders["quantize"] / MODEL)

    def inherit_export(self, tracker: Tracker, run_id: str) -> None:
        """If this model was exported before the run was made, give the run that export too."""
        run, twins = tracker.client.get_run(run_id), self.runs(tracker)
        twin = next((twin for twin in twins if EXPORT_TAG in twin.data.tags), None)
        if twin is None or run.data.tags.keys() & {EXPORT_TAG, REFUSAL_TAG}:
            return
        if self._may_upload and MODEL in tracker.artifacts(twin.info.run_id):
            with temporary_folder() as scratch:
                tracker.client.download_artifacts(twin.info.run_id, MODEL, str(scratch))
                _upload_model(tracker, run, scratch / MODEL)
        set_outcome(
            tracker, run_id, {t: twin.data.tags.get(t) for t in (EXPORT_TAG, REGISTERED_TAG)}
        )

    def _judge(self, tracker: Tracker, run: Run, options: ExportOptions) -> None:
        """Judge a run by its own files, since a sweep's run may hold an earlier timing."""
        run_id = run.info.run_id
        grounds = hash_json([run.data.tags.get(FIGURES_TAG), options.limits])
        if run.data.tags.get(JUDGED_TAG) == grounds:
            return
        with temporary_folder() as scratch:
            write_json(scratch / "metrics.json", self.figures)  # In case the run has lost its own.
            for name in {"metrics.json", PAGE_NAME} & tracker.artifacts(run_id):
                tracker.client.download_artifacts(run_id, name, str(scratch))
            verdict = judge(read_json(scratch / "metrics.json"), options)
            if (page := scratch / PAGE_NAME).is_file():
                page.write_bytes(with_verdict(scratch, verdict))
                tracker.upload(run_id, {PAGE_NAME: page})
        show_verdict(tracker, run_id, verdict)
        tracker.retag(run, {JUDGED_TAG: grounds})


def _upload_model(tracker: Tracker, run: Run, model: Path) -> None:
    if model.is_file() and run.data.tags.get(MODEL_TAG) != (digest := hash_file(model)):
        tracker.upload(run.info.run_id, {MODEL: model})
        tracker.retag(run, {MODEL_TAG: digest})


def _keep_only(tracker: Tracker, run: Run, kept: set[str]) -> None:
    """Delete the run's other models and exports, so that nobody ships one by mistake."""
    if MODEL not in kept:
        tracker.retag(run, {MODEL_TAG: None})
    if others := set(filter(MODEL_ARTIFACT.fullmatch, tracker.artifacts(run.info.run_id))) - kept:
        tracker.delete_unregistered(run, others)
