"""`ptqflow quantize`: all the steps in one go, with no project."""

import argparse
import logging
from pathlib import Path

import onnx_ir as ir
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ptqflow import engine
from ptqflow.base.errors import FaultyResultError, InputError
from ptqflow.base.files import scratch_beside
from ptqflow.datasets.splits import choose_entries, store_splits
from ptqflow.evaluation.choose import choose_task
from ptqflow.evaluation.fidelity import FLOOR_DB
from ptqflow.evaluation.report import Figures
from ptqflow.evaluation.runtimes import installed_version
from ptqflow.evaluation.table import format_table
from ptqflow.export import gate
from ptqflow.export.options import ExportOptions, Shapes
from ptqflow.graph.feeding import fed_ports
from ptqflow.graph.files import (
    check_destination,
    locate_model,
    model_files,
    save_model,
    stamp,
)
from ptqflow.graph.shapes import with_input_shapes
from ptqflow.normalize.passes import refuse_if_quantized
from ptqflow.report.alone import Made, Wanted, check_report, evaluate
from ptqflow.runtime.observe import float_runner
from ptqflow.targets import TARGETS
from ptqflow.tasks.metrics import judged_score
from ptqflow.workflow.config import Config, build_config, check_key, nested

log = logging.getLogger(__name__)

# Flags that stand for a key of params.yaml.
SHORTCUTS = {
    "recipe": ("recipe", "auto, a recipe's name or a YAML file (default: auto)"),
    "evaluation": ("data.evaluation", "data to score on (default: half of DATA)"),
    "classes": ("data.classes", "the model's class names, one a line"),
    "target": ("target", f"{', '.join(TARGETS)} (default: x86)"),
    "effort": ("quantize.effort", "fast, standard or best"),
}
# The gate's limits. Unlike the pipeline, the command applies only those that it is given.
LIMITS = {
    "max-drop": (
        "export.max_drop",
        "refuse a model that loses more than this in its task's metric",
    ),
    "min-sqnr-db": ("export.min_sqnr_db", "refuse a model with a lower output SQNR"),
}
PIPELINE_ONLY = ("export", "tracking")
EXPORT_KEYS = ("export.max_runtime_gap_db", "export.input_shapes")


def _config(args: argparse.Namespace) -> Config:
    flat = {"model.path": args.model, "data.calibration": args.data}
    flat |= {
        key: getattr(args, flag) for flag, (key, _) in SHORTCUTS.items() if getattr(args, flag)
    }
    flat |= {key: getattr(args, flag.replace("-", "_")) for flag, (key, _) in LIMITS.items()}
    for setting in args.set:
        key, equals, text = setting.partition("=")
        check_key(key)
        applies = key in EXPORT_KEYS or any(key == limit for limit, _ in LIMITS.values())
        if not equals or (key.startswith(PIPELINE_ONLY) and not applies):
            raise InputError(
                f"-S {setting} does not apply here.\n"
                "Write KEY=VALUE; export and tracking are the pipeline's."
            )
        try:
            flat[key] = YAML(typ="safe", pure=True).load(text)
        except YAMLError:
            flat[key] = text
    return build_config(nested(flat))


def run(args: argparse.Namespace) -> None:
    config = _config(args)
    config.quantize.check_profile()
    source = locate_model(config.model.path)
    wanted = args.report and Wanted(args.report.expanduser(), source.name, "command")
    if wanted:
        check_report(wanted.path)
    check_destination(args.output, source, args.force)
    original = config.model.load()
    refuse_if_quantized(original)
    # Neither may fail after the work is done.
    installed_version(TARGETS[config.target], config.evaluate)
    if shapes := config.export.input_shapes:
        with_input_shapes(original, shapes)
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
    model, tuning = engine.prepare(original, fitting), samples.get("tuning")
    runs = engine.calibrate_for(config.quantize, model, fitting, tuning, config.calibrate)
    result = engine.quantize_measured(runs, tuning, config.target, config.quantize, task)
    with scratch_beside(args.output) as scratch:
        save_model(result.model, draft := scratch / args.output.name)
        if config.model.pin:
            save_model(original, source := scratch / f"pinned-{args.output.name}")
        try:
            made = Made(result, runs.calibration, config.quantize, config.calibrate)
            figures = evaluate((source, draft), made, evaluation, task, config.evaluate, wanted)
        except InputError as error:
            # Wrong labels must not cost a model that passed its checks, and has no limit to meet.
            limits = config.export.max_drop, config.export.min_sqnr_db
            if limits == (None, None) and not isinstance(error, FaultyResultError):
                _hand_out(result.model, draft, args.output, shapes)
            raise
        print(format_table(figures), flush=True)
        _check_limits(figures, config.export)
        _hand_out(result.model, draft, args.output, shapes)


def _check_limits(figures: Figures, limits: ExportOptions) -> None:
    gate.check_finite(figures)
    gate.check_runtime(figures, limits.max_runtime_gap_db)
    gate.check_drop(figures, limits.max_drop, "--max-drop")
    gate.check_floor(figures, limits.min_sqnr_db, "--min-sqnr-db")
    if limits.max_drop is not None and limits.min_sqnr_db is None:
        if judged_score(figures) is None:
            raise InputError(
                "--max-drop needs labels, and the evaluation data has none: nothing was written.\n"
                "Give labelled data, or --min-sqnr-db."
            )
        if not gate.labels_decide(figures):
            gate.check_floor(figures, FLOOR_DB, "the default of --min-sqnr-db")


def _hand_out(model: ir.Model, draft: Path, output: Path, shapes: Shapes) -> None:
    """The model file goes last, so that it never lacks its external data."""
    if shapes:
        save_model(stamp(with_input_shapes(model, shapes)), draft)
    for file in reversed(model_files(draft)):
        file.replace(output.with_name(file.name))
    log.info("Wrote %s.", output)
