"""The last two steps of the main path: write the quantized model, and verify it."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.backends.targets import TARGETS
from ptqflow.backends.writer.compact import compact
from ptqflow.backends.writer.write import write_qdq
from ptqflow.calibration.result import Calibration
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.fidelity import judged_db
from ptqflow.evaluation.verify import verify
from ptqflow.graph.feeding import feeding_of
from ptqflow.graph.files import FILE_BYTES, file_bytes, save_model
from ptqflow.graph.fingerprint import fingerprint, stamp
from ptqflow.quantizer.costs.size_budget import check_size
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.graphs import Graph, Planned
from ptqflow.quantizer.selection.goal import NO_LABELS
from ptqflow.quantizer.splits import few_of
from ptqflow.quantizer.summary import summarize
from ptqflow.runtime.session import Session
from ptqflow.tasks.metrics import main_score
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import FaultyResultError, InputError
from ptqflow.utils.files import write_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized:
    planned: Planned
    model: ir.Model
    # The final plan, which includes the subgraphs' plans.
    plan: Plan
    summary: dict[str, Any]
    # The calibration and its cached float runs. None if the model was quantized without samples.
    runs: FloatRuns | None = None

    @property
    def float_model(self) -> ir.Model:
        return self.planned.model

    @property
    def calibration(self) -> Calibration | None:
        return self.runs.calibration if self.runs else None

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        save_model(self.model, folder / "model.onnx")
        self.plan.save(folder)
        write_json(folder / "summary.json", self.summary)


def write_result(planned: Planned, subgraphs: Mapping[str, Quantized]) -> Quantized:
    """Write the plan into a copy of the graph, with the quantized subgraphs in their places."""
    children = sorted(subgraphs.items())
    plan = dataclasses.replace(
        planned.plan,
        model=fingerprint(planned.model),
        subgraphs={name: dataclasses.replace(c.plan, emitted=c.model) for name, c in children},
    )
    model = planned.written if planned.written and not children else write_qdq(planned.model, plan)
    inner = {name: child.planned for name, child in children}
    return Quantized(dataclasses.replace(planned, subgraphs=inner, written=None), model, plan, {})


def verify_result(
    result: Quantized, graph: Graph, target: Target, task: Task[Any] | None
) -> Quantized:
    """Summarize a whole model, and refuse it if it does not run or is over its size budget."""
    if graph.runs is None:
        return _loadable(_summarized(result))
    held_out = graph.runs.outputs(graph.splits.held_out)
    result = _checked(_summarized(result), held_out, graph.runs.samples)
    check_size(result.model, graph.options.budget_mb)
    if result.plan.subgraphs and graph.options.has_budget:
        is_met = _meets_budget_as_a_whole(result, graph, target, task)
        if "tuning" in result.summary:
            result.summary["tuning"]["meets_budget"] = is_met
    return dataclasses.replace(result, runs=graph.runs)


def finish(planned: Planned) -> Quantized:
    """Write and summarize a model whose plans exist already, and check only that it loads."""

    def written(graph: Planned) -> Quantized:
        return write_result(graph, {n: written(inner) for n, inner in graph.subgraphs.items()})

    return _loadable(_summarized(written(planned)))


def checked_on(result: Quantized, samples: Samples) -> Quantized:
    """Verify a result on `samples`, and add the figures to the result's summary."""
    held_out = Reference(result.float_model, few_of(samples), population=samples)
    return _checked(result, held_out, samples)


def _summarized(result: Quantized) -> Quantized:
    plan = dataclasses.replace(result.plan, feeding=feeding_of(result.float_model))
    summary = summarize(result.planned, plan.variant)
    target = TARGETS[plan.target]
    if _growth(stamp(result.model), result.float_model) and not target.backend.ships_package:
        compact(result.model, result.float_model, target)
        if growth := _growth(stamp(result.model), result.float_model):
            summary["growth_bytes"] = growth
            log.warning(
                "The quantized file is %d bytes larger than the float one: what quantizing adds "
                "outweighs what the weights save. On a CPU, quantize.mode=weights adds less.",
                growth,
            )
    return Quantized(result.planned, result.model, plan, summary)


def _growth(quantized: ir.Model, float_model: ir.Model) -> int:
    """Count the bytes by which a model is larger than the file that it was made from."""
    before = float_model.graph.metadata_props.get(FILE_BYTES)
    return max(file_bytes(quantized) - int(before), 0) if before else 0


def _loadable(result: Quantized) -> Quantized:
    """Check that ONNX Runtime loads the model with its default settings, as a user will."""
    try:
        Session(result.model)
    except FaultyResultError:
        # If the float model does not load either, that is the error to report.
        Session(result.float_model)
        raise
    return result


def _checked(result: Quantized, held_out: Reference, further: Samples) -> Quantized:
    figures = verify(result.float_model, result.model, result.plan, held_out, further)
    return dataclasses.replace(result, summary=result.summary | {"check": figures})


def _meets_budget_as_a_whole(
    result: Quantized, graph: Graph, target: Target, task: Task[Any] | None
) -> bool:
    """Check the whole model's accuracy budget, since each of its graphs was tuned separately."""
    min_db, max_drop = graph.options.budget_sqnr_db, graph.options.budget_drop
    scoring = None if max_drop is None else task
    reference = Reference(graph.model, graph.splits.tuning, scoring, graph.samples)
    figures, missed = reference.compare(result.model, target.backend.runtime().arithmetic), []
    if min_db is not None and (sqnr_db := judged_db(figures, min_db)) < min_db:
        missed.append(f"has {sqnr_db:.1f} dB")
    if max_drop is not None:
        if (score := main_score(figures)) is None:
            raise InputError(NO_LABELS)
        if score.loss > max_drop:
            missed.append(f"loses {score.metric.amount(score.loss)}")
    if missed:
        log.warning(
            "The budget is not met: with its If, Loop and Scan subgraphs quantized, the model %s. "
            "Raise quantize.budget_sqnr_db, or keep a subgraph float with quantize.exclude.",
            " and ".join(missed),
        )
    return not missed
