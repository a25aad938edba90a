"""`ptqflow quantize`: all the steps in one go, with no project."""

import argparse
import logging
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ptqflow.api.evaluation import Evaluation, check_report_path, drafts
from ptqflow.backends.targets import TARGETS
from ptqflow.data.facts import DataFacts
from ptqflow.data.images.video import spread
from ptqflow.data.samples import Samples
from ptqflow.evaluation.choose import choose_task
from ptqflow.evaluation.runtimes import installed_version
from ptqflow.evaluation.table import format_ending
from ptqflow.export import gate, package
from ptqflow.export.inputs import with_fixed_shapes
from ptqflow.export.integer_io import SCALES_KEY, with_integer_io
from ptqflow.export.output import check_folder_export, check_output, save_folder
from ptqflow.folders.source import ONLY, FloatModel
from ptqflow.graph.files import save_model
from ptqflow.quantizer.graphs import Graph
from ptqflow.quantizer.main import quantize_model
from ptqflow.quantizer.result import Quantized
from ptqflow.quantizer.several import check_divisible
from ptqflow.tasks.datasets.splits import choose_entries, choose_split, store_splits
from ptqflow.tasks.labelling import Splits
from ptqflow.tasks.task import Task
from ptqflow.transforms.normalize import refuse_if_quantized
from ptqflow.utils.errors import InputError
from ptqflow.utils.progress import running
from ptqflow.workflow.config import Config, build_config, check_key, nested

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
EXPORT_KEYS = "max_drop min_sqnr_db max_runtime_gap_db max_slowdown input_shapes integer_io".split()
WITHOUT_DATA = "the modes dynamic, weights and float"


@running(last="Writing the report")
def run(args: argparse.Namespace) -> None:
    settings, output = _settings(args), args.output.expanduser()
    if named := package.target_named_by(output):
        settings.setdefault("target", named)
    config = build_config(nested(settings))
    target = TARGETS[config.target]
    model = _open_checked(config, output, args)
    listed, facts, samples = _read_data(model, config)
    calibration, task = samples.get("calibration"), choose_task(config.task, facts)
    if shapes := config.export.input_shapes:
        with_fixed_shapes(model.entry, shapes, calibration)  # Fail early if the shapes do not fit.
    elif target.backend.ships_package and calibration:
        package.check_one_size(target, calibration)

    inputs, tuning = model.inputs(calibration), model.inputs(samples.get("tuning"))
    graphs = {
        name: Graph(graph, config.quantize, inputs.get(name), tuning.get(name), config.calibrate)
        for name, graph in model.graphs.items()
    }
    results = quantize_model(graphs, config.target, task)

    if "evaluation" in samples:
        try:
            _judge(model, results, samples["evaluation"], task, config, settings, args)
        except gate.DropError as error:
            # The labels may have been found automatically, so tell the user where they came from.
            origin = listed["evaluation"][0].origin or "the data's own files"
            raise InputError(
                f"{error} The labels are from {origin.partition(', line ')[0]}: to judge by the "
                "SQNR alone, set data.evaluation_labels to none."
            ) from error
    else:
        log.warning("Unchecked: with no data, the model was checked only for whether it loads.")
    models = {name: result.model for name, result in results.items()}
    if model.folder:
        plans = [result.plan for result in results.values()]
        save_folder(model.folder, models, plans, output, args.force)
    elif target.backend.ships_package:
        print(f"\n{package.save_package(models[ONLY], output, target, calibration, shapes)}")
    else:
        shipped = with_fixed_shapes(models[ONLY], shapes, calibration) if shapes else models[ONLY]
        if config.export.integer_io:
            shipped = with_integer_io(shipped)
            log.info("Its inputs and outputs are integers: %s", shipped.metadata_props[SCALES_KEY])
        save_model(shipped, output)
    log.info("Wrote %s.", output)


def _open_checked(config: Config, output: Path, args: argparse.Namespace) -> FloatModel:
    """Open the model, and refuse now whatever would otherwise fail after the slow work."""
    target, options = TARGETS[config.target], config.quantize
    options.check_profile()
    if args.report:
        check_report_path(args.report.expanduser())
    if not config.data.calibration:
        _check_without_data(config, args)
    model = config.model.open()
    if target.backend.ships_package:
        package.check_package(model, target, config.export)
    check_output(model, output, args.force, target, options)
    check_divisible(options, len(model.graphs))
    if model.folder:
        check_folder_export(config.export)
    for graph in model.graphs.values():
        refuse_if_quantized(graph)
    installed_version(target, config.evaluate)
    return model


def _check_without_data(config: Config, args: argparse.Namespace) -> None:
    options = config.quantize
    if options.needs_ranges or options.uses_tuning_data or options.budget_mb or config.data.tuning:
        cure = f"Give DATA, or with -S quantize.mode=MODE take one of {WITHOUT_DATA}."
        raise InputError(f"These settings need calibration data.\n{cure}")
    asks_for_figures = args.report or args.max_drop is not None or args.min_sqnr_db is not None
    if asks_for_figures and not config.data.evaluation:
        raise InputError("With no data there is nothing to measure.\nGive DATA or --evaluation.")


def _read_data(model: FloatModel, config: Config) -> tuple[Splits, DataFacts, dict[str, Samples]]:
    data = config.data
    if not (data.calibration or data.evaluation):
        return {}, DataFacts(), {}
    loader = model.adapt(config.preprocess.loader(model.entry, data))
    loader.looks_for_labels = not config.preprocess.has_custom_scoring
    if config.preprocess.named:
        loader.recipe_origin = "argument"
    elif loader.is_auto:
        log.info("Preparing the data as %s says.", config.preprocess.auto.origin)
    if data.calibration:
        listed, facts = choose_entries(data, loader)
    else:
        entries, facts = choose_split(data, loader, "evaluation")
        listed = {"evaluation": entries}
    entries, limit = listed["evaluation"], config.evaluate.decoded_samples
    if model.folder and model.folder.kind != "encoder" and len(entries) > limit:
        # Read only the samples that will be decoded: each of Whisper's takes 1 MB of disk.
        log.info("Decoding %d of %d samples (evaluate.decoded_samples).", limit, len(entries))
        listed["evaluation"] = spread(entries, limit)
    if data.calibration:
        return listed, facts, store_splits(listed, loader)
    return listed, facts, {"evaluation": loader.store_entries(listed["evaluation"])}


def _judge(
    model: FloatModel,
    results: dict[str, Quantized],
    samples: Samples,
    task: Task[Any],
    config: Config,
    settings: dict[str, Any],
    args: argparse.Namespace,
) -> None:
    """Evaluate a draft and print the verdict. Raise if the gate refuses the model."""
    report = args.report and args.report.expanduser()
    calibrations = {name: result.calibration for name, result in results.items()}
    with drafts(model, results, is_as_stored=not config.model.pin) as files:
        measured = Evaluation(*files, results, calibrations, samples, task, config.evaluate)
        verdict = gate.judge(measured.figures, config.export, GATE_FLAGS, settings)
        if report:
            # A refused model has a report too, since that shows where its error comes from.
            used = {"calibrate": config.calibrate, "quantize": config.quantize}
            measured.write_report(report, model.path, used, verdict, "command")
    places = {"Report": report or "add --report FILE.html, to see each layer and what to try"}
    print(format_ending(measured.figures, verdict, places, not verdict.ships), flush=True)
    gate.check_gate(measured.figures, config.export, GATE_FLAGS, settings)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """The command's arguments, as settings under the dotted keys of params.yaml."""
    flat = {"model.path": args.model, "data.calibration": args.data or ""}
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
