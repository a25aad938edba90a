"""The work of each stage. Users' scripts call these, so a new parameter needs a default."""

import dataclasses
from pathlib import Path
from typing import Any

from ptqflow.backends.targets import TARGETS
from ptqflow.calibration import collect
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.data.facts import DataFacts
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.choose import TaskOptions, choose_task
from ptqflow.evaluation.evaluate import (
    EvaluateOptions,
    compare_models,
    judged_samples,
    measure_speed,
    score_on_tuning,
    whole_summary,
)
from ptqflow.evaluation.pipeline import graph_samples, judged_pair
from ptqflow.evaluation.ranges import measure_overshoot
from ptqflow.evaluation.report import page
from ptqflow.export import bundle, context, horizon, package, tensorrt
from ptqflow.export.gate import check_gate
from ptqflow.export.options import ExportOptions
from ptqflow.folders.source import config_location, graph_folder
from ptqflow.graph.files import load_model, locate_model, save_model
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.graphs import Graph
from ptqflow.quantizer.main import quantize_model
from ptqflow.quantizer.preparation import normalize_checked
from ptqflow.quantizer.several import calibrating
from ptqflow.tasks.datasets.splits import DataOptions, choose_entries, open_tuning, store_splits
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import read_json, write_json
from ptqflow.utils.options import parse
from ptqflow.utils.progress import step
from ptqflow.utils.redaction import redact
from ptqflow.workflow.config import ModelOptions, PreprocessOptions, flatten, nested
from ptqflow.workflow.layout import RECORD
from ptqflow.workflow.results import machine
from ptqflow.workflow.results.graphs import MODEL, graph_folders, graph_inputs, recorded
from ptqflow.workflow.results.inputs import hash_float_model
from ptqflow.workflow.results.store import baseline

PINNED = "pinned.onnx"
# The keys in a stage's entry in stage.json that are hashes or versions, and not settings.
NOT_PARAMETERS = ("inputs", "functions", "times", "runtime", "interpreter", "code", "versions")


def preprocess(
    model: ModelOptions, data: DataOptions, preprocess: PreprocessOptions, out: Path
) -> None:
    """Decode, resize and split the data, and normalize the float model's graph."""
    original = model.open()
    loader = original.adapt(preprocess.loader(original.entry, data))
    listed, facts = choose_entries(data, loader)
    samples = store_splits(listed, loader, out)
    original.inputs(samples.get("tuning"), recorded(out, "tuning"))
    inputs = original.inputs(samples["calibration"], recorded(out, "calibration"))
    for name, graph in original.graphs.items():
        save_model(normalize_checked(graph, inputs[name]), graph_folder(out, name) / MODEL)
    facts.save(out)
    if model.pin:
        save_model(original.entry, out / PINNED)


def _float_model(model: ModelOptions, prepared: Path) -> Path:
    """The user's float model or, with model.pin, the copy whose pinned inputs are constants."""
    return prepared / PINNED if model.pin else locate_model(model.path)


def calibrate(calibrate: CalibrateOptions, prepared: Path, out: Path) -> None:
    """Rescale the float model's channels, and collect statistics of every activation."""
    for name, folder in graph_folders(prepared).items():
        model, samples = load_model(folder / MODEL), graph_inputs(prepared, "calibration", name)
        calibration = collect.calibrate(model, samples, calibrating(name, calibrate))
        calibration.save(graph_folder(out, name))


def quantize(
    target: str,
    quantize: QuantizeOptions,
    task: TaskOptions,
    prepared: Path,
    calibrated: Path,
    out: Path,
) -> None:
    """Choose each node's precision, fit scales and weights, and write the quantized model."""
    graphs, has_tuning = {}, (prepared / "tuning").exists()
    for name, folder in graph_folders(calibrated).items():
        calibration, samples = Calibration.load(folder), graph_inputs(prepared, "calibration", name)
        tuning = graph_inputs(prepared, "tuning", name) if has_tuning else None
        runs = FloatRuns(calibration, samples)
        graphs[name] = Graph(calibration.model, quantize, samples, tuning, runs=runs)
    scoring = choose_task(task, DataFacts.load(prepared))
    for name, result in quantize_model(graphs, target, scoring).items():
        result.save(graph_folder(out, name))


def evaluate(
    model: ModelOptions,
    quantize: QuantizeOptions,
    task: TaskOptions,
    evaluate: EvaluateOptions,
    prepared: Path,
    calibrated: Path,
    quantized: Path,
    out: Path,
) -> None:
    """Score and time the quantized model against the user's float model."""
    folder, places = model.folder(), graph_folders(quantized)
    files = {name: place / MODEL for name, place in places.items()}
    origin = _provenance(out / RECORD, model.path, list(files.values()))
    summaries = {name: read_json(place / "summary.json") for name, place in places.items()}
    models = judged_pair(folder or _float_model(model, prepared), files)
    summary = whole_summary(summaries)
    facts = DataFacts.load(prepared).with_pooling(ModelConfig(config_location(model.path)))
    tuning = open_tuning(prepared, quantize.tuning_share, quantize.tuning_seed)
    splits = Samples.open(prepared / "evaluation"), tuning
    samples, tuning = (judged_samples(models[0], split, evaluate) for split in splits)
    outputs, tuning_outputs = (baseline(models[0], prepared, split) for split in (samples, tuning))
    with machine.shared():
        scoring, target = choose_task(task, facts), summary["target"]
        result = compare_models(Reference(outputs, samples, scoring), *models, target)
        tuned = Reference(tuning_outputs, tuning, scoring if evaluate.score == "metric" else None)
        figures = result.figures | score_on_tuning(tuned, models[1], target, evaluate)
        graphs = {}
        for name, feeds in graph_samples(models[0], samples).items():
            calibration = Calibration.load(graph_folder(calibrated, name))
            plan = Plan.load(places[name])
            graphs[name] = page.GraphReport.of_stages(calibration, plan, summaries[name], feeds)
            if name == next(iter(places)):  # The samples are the inputs of the first graph only.
                overshoot = measure_overshoot(calibration, plan, result)
        report = page.Report(result, facts, graphs, overshoot)
        figures |= overshoot.figures
    with machine.exclusive():
        figures |= measure_speed(*models, samples, summary, evaluate)
        times = report.profile(*models)
    # Keep timings out of evaluation.json: any change to that file reruns the export.
    evidence = {"runtime": figures["runtime"]} if "runtime" in figures else {}
    write_json(out / "evaluation.json", origin | {"metrics": result.figures | evidence})
    write_json(out / "metrics.json", figures)
    page.write_samples(out, result)
    page.write_page(out, report, times, figures, origin["parameters"])


def export(
    model: ModelOptions,
    quantize: QuantizeOptions,
    export: ExportOptions,
    prepared: Path,
    calibrated: Path,
    quantized: Path,
    report: Path,
    out: Path,
) -> None:
    """Refuse a model that has lost too much accuracy, and otherwise write the files to ship."""
    step("Saving")
    evaluation = read_json(report / "evaluation.json")
    check_gate(read_json(report / "metrics.json"), export)
    if folder := model.folder():
        bundle.write_folder(out, folder, graph_folders(quantized), export, evaluation)
        return
    facts, samples = DataFacts.load(prepared), Samples.open(prepared / "calibration")
    target, for_onnx = TARGETS[read_json(quantized / "summary.json")["target"]], export
    if target.backend.ships_package:
        package.write_package(out, quantized / "model.onnx", target, samples, export)
        for_onnx = dataclasses.replace(export, integer_io=False)  # The package has that anyway.
    bundle.write_model(out, quantized / "model.onnx", samples, for_onnx, evaluation)
    if not export.encrypt:
        target.backend.export(out / "model.onnx", out)
    if export.context_binary:
        # Compile for the same chip that the evaluation emulated.
        evaluated = parse(EvaluateOptions, nested(evaluation["parameters"])["evaluate"])
        context.write_context(out / "context", out / "model.onnx", target, evaluated)
    if export.tensorrt_tables:
        measured = tensorrt.with_ranges(Calibration.load(calibrated), quantize)
        tensorrt.write_tables(out / "tensorrt", measured, export.tensorrt_version)
    if export.horizon:
        original, march = _float_model(model, prepared), export.horizon_march
        horizon.write_horizon(out / "horizon", original, samples, facts.recipe, march)
    bundle.write_description(out, facts, export, evaluation)


def _provenance(record: Path, original: str, quantized: list[Path]) -> dict[str, Any]:
    """The hashes, settings and versions of all stages so far, read from a stage.json."""
    stages = read_json(record)["stages"]
    inputs = stages["preprocess"]["inputs"]
    if hash_float_model(original).hashes["model"] != inputs["model"]:
        cause = f"{redact(original)} has changed since it was calibrated."
        raise InputError(f"{cause}\nRun all stages again.")
    sections: dict[str, Any] = {}
    for identity in stages.values():
        sections |= {key: value for key, value in identity.items() if key not in NOT_PARAMETERS}
    hashes = {"float_model" if key == "model" else key: value for key, value in inputs.items()}
    hashes["quantized_model"] = bundle.hash_graphs(quantized)
    flat = flatten(sections).items()
    parameters = {key.replace("preprocess.recipe.", "preprocess."): value for key, value in flat}
    return {"hashes": hashes, "parameters": parameters, "versions": stages["quantize"]["versions"]}
