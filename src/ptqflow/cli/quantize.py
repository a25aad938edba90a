"""`ptqflow quantize`: all the steps in one go, with no project."""

import argparse
import logging
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ptqflow.api.evaluation import Evaluation, check_report_path
from ptqflow.backends.targets import TARGETS
from ptqflow.evaluation.choose import choose_task
from ptqflow.evaluation.runtimes import installed_version
from ptqflow.evaluation.table import format_ending
from ptqflow.export import gate
from ptqflow.export.inputs import with_fixed_shapes
from ptqflow.graph.files import check_destination, locate_model, save_model
from ptqflow.quantizer.graphs import Graph
from ptqflow.quantizer.main import quantize_one
from ptqflow.runtime.observe import float_runner
from ptqflow.tasks.datasets.splits import choose_entries, store_splits
from ptqflow.transforms.normalize import refuse_if_quantized
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import scratch_beside
from ptqflow.utils.progress import running
from ptqflow.workflow.config import build_config, check_key, nested

log = logging.getLogger(__name__)

# For each flag: the key of params.yaml that it sets, and its help text.
SHORTCUTS = {
    "recipe": ("recipe", "preprocessing: auto, a recipe's name or a YAML file (default: auto)"),
    "evaluation": ("data.evaluation", "data to evaluate on (default: half of DATA)"),
    "classes": ("data.classes", "a file of the model's class names, one per line"),
    "target": ("target", f"the hardware: {', '.join(TARGETS)} (default: x86)"),
    "effort": ("quantize.effort", "fast, standard or best (default: standard)"),
}
# Flags for the accuracy gate, the check that refuses to write a model that has lost too much.
LIMITS = {
    "max-drop": ("export.max_drop", "the largest allowed loss in the task's metric (default: 2)"),
    "min-sqnr-db": ("export.min_sqnr_db", "the lowest allowed SQNR (default: 15, if no labels)"),
}
GATE_FLAGS = "--max-drop", "--min-sqnr-db"
# These sections of params.yaml need a project, so -S refuses their keys, apart from EXPORT_KEYS.
PIPELINE_ONLY = ("export", "tracking")
EXPORT_KEYS = ("max_drop", "min_sqnr_db", "max_runtime_gap_db", "max_slowdown", "input_shapes")


@running(last="Writing the report")
def run(args: argparse.Namespace) -> None:
    settings = _settings(args)
    config = build_config(nested(settings))
    config.quantize.check_profile()
    source = locate_model(config.model.path)
    if report := args.report and args.report.expanduser():
        check_report_path(report)
    check_destination(args.output, source, args.force)
    original = config.model.load()
    refuse_if_quantized(original)
    # Fail before the slow work if the evaluation needs a vendor runtime that is not installed.
    installed_version(TARGETS[config.target], config.evaluate)

    loader = config.preprocess.loader(original, config.data, float_runner(original))
    loader.looks_for_labels = not config.preprocess.has_custom_scoring
    if config.preprocess.named:
        loader.recipe_origin = "argument"
    elif loader.is_auto:
        log.info("Preparing the data as %s says.", config.preprocess.auto.origin)
    listed, facts = choose_entries(config.data, loader)
    task, samples = choose_task(config.task, facts), store_splits(listed, loader)
    calibration, evaluation = samples["calibration"], samples["evaluation"]
    if shapes := config.export.input_shapes:
        with_fixed_shapes(original, shapes, calibration)  # Fail early if the shapes do not fit.

    graph = Graph(original, config.quantize, calibration, samples.get("tuning"), config.calibrate)
    result = quantize_one(graph, config.target, task)

    # Evaluate a draft, so that no model is written unless it passes the gate.
    with scratch_beside(args.output) as scratch:
        save_model(result.model, draft := scratch / args.output.name)
        float_file = source
        if config.model.pin:
            save_model(original, float_file := scratch / f"pinned-{args.output.name}")
        parts = {"model": draft}, {"model": result}, {"model": result.calibration}
        measured = Evaluation(float_file, *parts, evaluation, task, config.evaluate)
        verdict = gate.judge(measured.figures, config.export, GATE_FLAGS, settings)
        if report:
            # A refused model has a report too, since that shows where its error comes from.
            used = {"calibrate": config.calibrate, "quantize": config.quantize}
            measured.write_report(report, source, used, verdict, "command")
        places = {"Report": report or "add --report FILE.html, to see each layer and what to try"}
        print(format_ending(measured.figures, verdict, places, not verdict.ships), flush=True)
        try:
            gate.check_gate(measured.figures, config.export, GATE_FLAGS, settings)
        except gate.DropError as error:
            # The labels may have been found automatically, so tell the user where they came from.
            origin = listed["evaluation"][0].origin or "the data's own files"
            raise InputError(
                f"{error} The labels are from {origin.partition(', line ')[0]}: to judge by the "
                "SQNR alone, set data.evaluation_labels to none."
            ) from error
    shipped = with_fixed_shapes(result.model, shapes, calibration) if shapes else result.model
    save_model(shipped, args.output)
    log.info("Wrote %s.", args.output)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """The command's arguments, as settings under the dotted keys of params.yaml."""
    flat = {"model.path": args.model, "data.calibration": args.data}
    for flag, (key, _) in (SHORTCUTS | LIMITS).items():
        if (value := getattr(args, flag.replace("-", "_"))) not in (None, ""):
            flat[key] = value
    for setting in args.set:
        key, equals, text = setting.partition("=")
        check_key(key)
        applies = key.removeprefix("export.") in EXPORT_KEYS
        if not equals or (key.startswith(PIPELINE_ONLY) and not applies):
            cure = "Write KEY=VALUE; the sections export and tracking need a project."
            raise InputError(f"-S {setting} does not apply here.\n{cure}")
        try:
            flat[key] = YAML(typ="safe", pure=True).load(text)
        except YAMLError:
            flat[key] = text
    return flat
