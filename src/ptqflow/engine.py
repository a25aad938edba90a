"""The one sequence of steps that the stages, the command line and ONNXModule all call."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.base.errors import InputError, listing
from ptqflow.base.files import write_json
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.emit.qdq import emit
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.task import Task
from ptqflow.graph import edit
from ptqflow.graph.files import fingerprint, save_model
from ptqflow.graph.layer import WEIGHTED, layers_of
from ptqflow.normalize.passes import normalize
from ptqflow.planning.fit import fit
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.placement import place
from ptqflow.planning.plan import Plan
from ptqflow.planning.targets import TARGETS
from ptqflow.search.choose import Search

log = logging.getLogger(__name__)

# Exact rewrites keep 100 dB or more, and a float16 model computed in float32 about 50.
LEAST_NORMALIZED_DB = 35.0
WORDING = {
    "integer": "static INT8",
    "dynamic": "dynamic INT8",
    "weights": "8-bit weights only",
    "float": "float",
}


@dataclass(frozen=True)
class Quantized:
    float_model: ir.Model
    model: ir.Model
    plan: Plan
    # JSON: each layer's precision and reason, the rescales, and what any search found.
    summary: dict[str, Any]

    def save(self, folder: Path) -> None:
        save_model(self.model, folder / "model.onnx")
        self.plan.save(folder, fingerprint(self.float_model))
        write_json(folder / "summary.json", self.summary)


def prepare(original: ir.Model, samples: Samples) -> ir.Model:
    """Normalize a model, and check on a sample that it still computes the same."""
    model = normalize(original)
    reference = Reference(original, samples.select([0]))

    def is_faithful(candidate: ir.Model) -> bool:
        return bool(reference.compare(candidate, exact=False)["sqnr_db"] >= LEAST_NORMALIZED_DB)

    # A model that draws random numbers does not even agree with itself.
    if not is_faithful(model) and is_faithful(original):
        raise InputError(
            "The model gives other outputs once its opset is raised and its constants are folded.\n"
            "Export it again in float32, with opset 13 or later."
        )
    return model


def quantize_calibrated(
    calibration: Calibration,
    samples: Samples,
    tuning: Samples | None,
    target: str,
    options: QuantizeOptions,
    task: Task,
) -> Quantized:
    search = Search(calibration, samples, tuning, TARGETS[target], options, task)
    plan = search.run()
    return _finish(calibration.model, plan, {"rescales": calibration.rescales} | search.findings)


def quantize_without_data(model: ir.Model, target: str, options: QuantizeOptions) -> Quantized:
    """Dynamic quantization, with weights rounded to the nearest code."""
    if options.uses_tuning_data or options.sensitivity:
        raise InputError("Budgets, sensitivity and effort best need data.\nCalibrate first.")
    placement = place(model, TARGETS[target], options)
    return _finish(model, fit(model, placement, {}, TARGETS[target], options), {})


def count_precisions(summary: dict[str, Any]) -> Counter[str]:
    return Counter(entry["precision"] for entry in summary["layers"].values())


def _finish(model: ir.Model, plan: Plan, findings: dict[str, Any]) -> Quantized:
    if not plan.layers:
        reasons = Counter(
            plan.placement[edit.name(n)].reason for n in model.graph if edit.kind(n) in WEIGHTED
        )
        found = listing(f"{count} x {reason}" for reason, count in reasons.items())
        found = found or "there is no Conv, Gemm or MatMul outside If and Loop"
        raise InputError(
            f"No layer can be quantized: {found}.\n"
            "`ptqflow inspect MODEL` gives each node's reason. Check quantize.include and exclude."
        )
    layers = {layer.name: plan.placement[layer.name]._asdict() for layer in layers_of(model.graph)}
    summary = {"target": plan.target, "layers": layers} | findings
    counts = count_precisions(summary)
    log.info(
        "Layers: %s.",
        listing(f"{counts[key]} {text}" for key, text in WORDING.items() if counts[key]),
    )
    return Quantized(model, emit(model, plan), plan, summary)
