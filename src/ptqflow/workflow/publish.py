"""Which results go to MLflow, and how a sweep's runs hang together."""

import json
import logging
import os
from pathlib import Path
from urllib.parse import urlencode

from ptqflow.base.errors import InputError
from ptqflow.base.files import hash_json, read_json
from ptqflow.workflow.config import Config, build_config, flatten
from ptqflow.workflow.mlflow_names import LONGEST_VALUE, shortened
from ptqflow.workflow.stale import is_marked
from ptqflow.workflow.store import RECORD, key_of
from ptqflow.workflow.sweep import Folders, Point, Sweep, differences, point_name
from ptqflow.workflow.tracking import Tracker, track

log = logging.getLogger(__name__)

PARENT_TAG = "mlflow.parentRunId"
# Where `make ui` serves the embedded store.
UI = "http://127.0.0.1:5000"


def publish(config: Config, folders: Folders) -> Tracker | None:
    """An evaluation, and with it an export that is to be registered."""

    def work(tracker: Tracker) -> None:
        run = tracker.add_result(config, folders["evaluate"], folders["quantize"])
        if config.export.register and "export" in folders:
            tracker.register(config.export.register, run, folders["export"])

    return track(config.tracking.experiment, work)


def publish_sweep(sweep: Sweep) -> list[Tracker | None]:
    everything, by_experiment = sweep.points(), dict[str, list[Point]]()
    for point in everything:
        if point.figures and point.values["tracking"]["enabled"]:
            by_experiment.setdefault(point.values["tracking"]["experiment"], []).append(point)

    def in_experiment(name: str, points: list[Point]) -> Tracker | None:
        return track(name, lambda tracker: _add_family(tracker, points, differences(everything)))

    return [in_experiment(*entry) for entry in by_experiment.items()]


def sync(config: Config, outs: Folders) -> int:
    """Log the workspace's result and all sweeps. Returns how many runs were new."""
    present = {name: folder for name, folder in outs.items() if key_of(folder)}
    trackers = [tracker for sweep in Sweep.all() for tracker in publish_sweep(sweep)]
    if {"evaluate", "quantize"} <= present.keys():
        stages = {name: read_json(folder / RECORD)["stages"] for name, folder in present.items()}
        if not stages["quantize"].items() <= stages["evaluate"].items():
            raise InputError("The report is not the quantized model's.\nRun `dvc repro` first.")
        if not stages["evaluate"].items() <= stages.get("export", {}).items():
            present.pop("export", None)
        if is_marked(outs["export"]):
            present.pop("export", None)
        trackers.append(publish(config, present))
    if not trackers:
        raise InputError("There is no result to log.\nRun `dvc repro` or `dvc pull` first.")
    if None in trackers:
        raise InputError("Not all results were logged.\nCheck MLFLOW_TRACKING_URI and the server.")
    return sum(tracker.created for tracker in trackers if tracker)


def _add_family(tracker: Tracker, points: list[Point], keys: list[str]) -> None:
    """A result that was logged before is not logged again, but moves to this parent."""
    runs = {point.key: (point, run) for point in points if (run := _run_of(tracker, point))}
    if not runs:
        return
    family = hash_json(sorted({point.key for point in points}))
    title = f"sweep of {', '.join(key.rpartition('.')[2] for key in keys) or 'params.yaml'}"
    parent, children = tracker.add(family, title, {}, {}, []), [run for _, run in runs.values()]
    for point, run in runs.values():
        tracker.client.set_tag(run, PARENT_TAG, parent)
        tracker.client.update_run(run, name=shortened(point_name(point, keys)))
    for subject, point in {point.subject: point for point in points}.items():
        figures = {
            key.removeprefix("float_"): value
            for key, value in point.figures.items()
            if key.startswith("float_") or key in ("host", "cpu")
        }
        # The point's own parameters, so that MLflow's views still find the swept ones to differ.
        shared = tracker.client.get_run(children[0]).data.params
        parameters = shared | {key: "float" for key in keys if key != "model.path"}
        parameters["model.path"] = flatten(point.values)["model.path"]
        name = f"float {Path(parameters['model.path']).stem}"
        figures |= {"speedup": 1.0, PARENT_TAG: parent}
        children.append(tracker.add(hash_json([family, subject]), name, figures, parameters, []))
    lists = {"runs": children, "experiments": [tracker.experiment]}
    link = "/#/compare-runs?" + urlencode(
        {k: json.dumps(v, separators=(",", ":")) for k, v in lists.items()}
    )
    # Cut short, the link would lead nowhere.
    if len(note := f"[Compare the points]({link})") <= LONGEST_VALUE:
        tracker.client.set_tag(parent, "mlflow.note.content", note)
    # A server's address may hold a password, so it is never shown.
    log.info("In MLflow: %s%s", "" if os.environ.get("MLFLOW_TRACKING_URI") else UI, link)


def _run_of(tracker: Tracker, point: Point) -> str | None:
    """None if it was never logged, and its files are gone."""
    report, quantized = (Path(point.folders[name]) for name in ("evaluate", "quantize"))
    if key_of(report) == point.key:
        return tracker.add_result(
            build_config(point.values, Path("conf/recipe")), report, quantized
        )
    return tracker.find(point.key)
