"""`ptqflow quantize`: all the steps in one go, with no project."""

import argparse
import logging
from collections.abc import Container
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ptqflow.api.evaluation import Evaluation, check_report_path
from ptqflow.backends.targets import TARGETS
from ptqflow.evaluation.accuracy import Figures
from ptqflow.evaluation.choose import choose_task
from ptqflow.evaluation.runtimes import installed_version
from ptqflow.evaluation.table import format_table
from ptqflow.export import gate
from ptqflow.export.options import ExportOptions
from ptqflow.export.shapes import with_fixed_shapes
from ptqflow.graph.feeding import fed_ports
from ptqflow.graph.files import check_destination, locate_model, save_model
from ptqflow.quantizer import main as engine
from ptqflow.runtime.observe import float_runner
from ptqflow.tasks.datasets.splits import choose_entries, store_splits
from ptqflow.tasks.metrics import judged_score
from ptqflow.transforms.normalize import refuse_if_quantized
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import scratch_beside
from ptqflow.workflow.config import build_config, check_key, nested

log = logging.getLogger(__name__)

# Flags that stand for a key of params.yaml.
SHORTCUTS = {
    "recipe": ("recipe", "auto, a recipe's name or a YAML file (default: auto)"),
    "evaluation": ("data.evaluation", "data to score on (default: half of DATA)"),
    "classes": ("data.classes", "the model's class names, one a line"),
    "target": ("target", f"{', '.join(TARGETS)} (default: x86)"),
    "effort": ("quantize.effort", "fast, standard or best"),
}
# The gate's limits.
LIMITS = {
    "max-drop": (
        "export.max_drop",
        "refuse a model that loses more than this in its task's metric (default: 2)",
    ),
    "min-sqnr-db": (
        "export.min_sqnr_db",
        "refuse a model with a lower SQNR (default: 15, if no labels)",
    ),
}
PIPELINE_ONLY = ("export", "tracking")
EXPORT_KEYS = ("export.max_runtime_gap_db", "export.input_shapes")


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """What the user gave, by the dotted keys of params.yaml."""
    flat = {"model.path": args.model, "data.calibration": args.data}
    flat |= {
        key: getattr(args, flag) for flag, (key, _) in SHORTCUTS.items() if getattr(args, flag)
    }
    limits = {key: getattr(args, flag.replace("-", "_")) for flag, (key, _) in LIMITS.items()}
    flat |= {key: limit for key, limit in limits.items() if limit is not None}
    for setting in args.set:
        key, equals, text = setting.partition("=")
        check_key(key)
        applies = key in EXPORT_KEYS or key in limits
        if not equals or (key.startswith(PIPELINE_ONLY) and not applies):
            raise InputError(
                f"-S {setting} does not apply here.\n"
                "Write KEY=VALUE; export and tracking are the pipeline's."
            )
        try:
            flat[key] = YAML(typ="safe", pure=True).load(text)
        except YAMLError:
            flat[key] = text
    return flat


def run(args: argparse.Namespace) -> None:
    config = build_config(nested(given := _settings(args)))
    config.quantize.check_profile()
    source = locate_model(config.model.path)
    if report := args.report and args.report.expanduser():
        check_report_path(report)
    check_destination(args.output, source, args.force)
    original = config.model.load()
    refuse_if_quantized(original)
    # So that it does not fail after the work is done.
    installed_version(TARGETS[config.target], config.evaluate)
    ports, preprocess = fed_ports(original), config.preprocess
    loader = preprocess.loader(ports, config.data, float_runner(original), original)
    loader.looks_for_labels = not (config.task.metric or config.task.postprocess)
    if preprocess.named:
        loader.recipe_origin = "argument"
    elif loader.is_auto:
        log.info("Preparing the data as %s says.", preprocess.auto.origin)
    listed, facts = choose_entries(config.data, loader)
    task, samples = choose_task(config.task, facts), store_splits(listed, loader)
    fitting, evaluation = samples["calibration"], samples["evaluation"]
    if shapes := config.export.input_shapes:
        with_fixed_shapes(original, shapes, fitting)
    model, tuning = engine.prepare(original, fitting), samples.get("tuning")
    runs = engine.calibrate_for(config.quantize, model, fitting, tuning, config.calibrate)
    result = engine.quantize_measured(runs, tuning, config.target, config.quantize, task)

    with scratch_beside(args.output) as scratch:
        save_model(result.model, draft := scratch / args.output.name)
        float_file = source
        if config.model.pin:
            save_model(original, float_file := scratch / f"pinned-{args.output.name}")
        files = float_file, draft
        measured = Evaluation(files, result, runs.calibration, evaluation, task, config.evaluate)
        print(format_table(measured.figures), flush=True)
        try:
            _check_gate(measured.figures, config.export, given)
        except gate.DropError as error:
            # The labels may be ones that were found beside the data, and never named.
            origin = listed["evaluation"][0].origin or "the data's own files"
            raise InputError(
                f"{error} The labels are from {origin.partition(', line ')[0]}: to judge by the "
                "SQNR alone, set data.evaluation_labels to none."
            ) from error
        if report:
            measured.write_report(report, source.name, config.calibrate, config.quantize, "command")
    shipped = with_fixed_shapes(result.model, shapes, fitting) if shapes else result.model
    save_model(shipped, args.output)
    log.info("Wrote %s.", args.output)


def _check_gate(figures: Figures, limits: ExportOptions, given: Container[str]) -> None:
    """The pipeline's gate. A limit that is `given` holds whatever the labels are."""
    gate.check_gate(figures, limits, ("--max-drop", "--min-sqnr-db"))
    if "export.min_sqnr_db" in given:
        gate.check_floor(figures, limits.min_sqnr_db, "--min-sqnr-db")
    elif "export.max_drop" in given and limits.max_drop is not None and not judged_score(figures):
        raise InputError(
            "--max-drop needs labels, and the evaluation data has none: nothing was written.\n"
            "Give labelled data, or --min-sqnr-db."
        )
