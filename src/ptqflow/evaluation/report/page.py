"""Assemble report.html, and write the two files beside it that other tools read."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2
import onnx_ir as ir

from ptqflow.calibration.collect import with_rescales
from ptqflow.calibration.result import Calibration
from ptqflow.core.plan import STATIC, Decision, Plan
from ptqflow.data.facts import DataFacts
from ptqflow.evaluation.accuracy import Comparison, Figures
from ptqflow.evaluation.ranges import Overshoot, measure_overshoot
from ptqflow.evaluation.report import advice
from ptqflow.evaluation.report.advice import Interface, Values
from ptqflow.evaluation.report.layers import MAX_SAMPLES, distributions, measure_layers
from ptqflow.evaluation.report.samples import changed_samples, worst_samples
from ptqflow.evaluation.report.times import Times, summed
from ptqflow.evaluation.table import footnotes, table_rows
from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED
from ptqflow.graph.metadata import titles
from ptqflow.utils.files import read_json, write_bytes, write_csv, write_json

# The charts cap the SQNR here, since a layer with no quantization upstream has no error at all.
MAX_CHART_DB = 60
# Stands for an infinite error, since JSON has no infinity.
MAX_JSON_NUMBER = 1e300
# In page.html, everything that shows or names a sample lies between these two marks.
SAMPLES_START, SAMPLES_END = b"<!-- samples -->", b"<!-- end of samples -->"


class Report:
    """The report's results by layer and by sample. page.html reads each attribute as a variable.

    `rescaled` is the calibration after the plan's rescales (equalization and smoothing), so that
    its float model has the same tensors as the quantized model.
    """

    def __init__(
        self,
        comparison: Comparison,
        facts: DataFacts,
        rescaled: Calibration,
        plan: Plan,
        summary: dict[str, Any],
        overshoot: Overshoot,
    ) -> None:
        self.summary, self.overshoot = summary, overshoot
        self.layers = measure_layers(rescaled, plan, comparison.samples)
        self.distributions = distributions(rescaled, plan, self.layers)
        self.float_nodes = _float_nodes(rescaled.model.graph, plan)
        self.worst_samples = worst_samples(comparison, facts, overshoot)
        self.changed_samples = changed_samples(comparison, facts)
        self.titles = titles(rescaled.model.graph)

    @classmethod
    def of_stages(
        cls, comparison: Comparison, facts: DataFacts, calibrated: Path, quantized: Path
    ) -> "Report":
        """Report on the model in the output folders of the calibrate and quantize stages."""
        calibration, plan = Calibration.load(calibrated), Plan.load(quantized)
        later = plan.rescales[len(calibration.rescales) :]
        rescaled = with_rescales(calibration, later, comparison.samples.at_most(MAX_SAMPLES))
        summary = read_json(quantized / "summary.json")
        overshoot = measure_overshoot(calibration, plan, comparison)
        return cls(comparison, facts, rescaled, plan, summary, overshoot)

    def render(self, times: Times, figures: Figures, settings: Values, interface: Interface) -> str:
        """Return the HTML. `settings` has the dotted keys of params.yaml."""
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        return environment.from_string(template).render(
            **vars(self),
            model=Path(settings["model.path"]).name,
            parameters=settings,
            figures=figures,
            verdict=advice.verdict(figures),
            rows=table_rows(figures),
            footnotes=footnotes(figures),
            times=times,
            bottleneck=advice.bottleneck(times),
            speed_suggestions=list(advice.faster_settings(times, settings, self.summary)),
            suggestions=list(advice.better_settings(figures, settings, self.summary)),
            max_db=MAX_CHART_DB,
            title=lambda name: self.titles.get(name, name),
            format_changes=lambda changes: advice.format_changes(interface, changes),
            summed=summed,
            log1p=math.log1p,
        )


def write_page(out: Path, report: Report, times: Times, figures: Figures, settings: Values) -> None:
    """Write the pipeline's report.html, and layers.csv for `dvc plots`."""
    curve = (
        (number, row.name, row.precision, round(min(row.sqnr_db, MAX_CHART_DB), 2))
        for number, row in enumerate(report.layers, 1)
    )
    write_csv(out / "layers.csv", [("layer", "name", "precision", "sqnr_db"), *curve])
    html = report.render(times, figures, settings, "pipeline")
    write_bytes(out / "report.html", html.encode())


def write_samples(folder: Path, comparison: Comparison) -> None:
    """Write samples.json: the per-sample results for a paired test of two quantized models."""
    content: dict[str, Any] = {"hits": None}
    if comparison.task and (score := comparison.main_score):
        if hits := comparison.task.hits(comparison.records, comparison.samples.labels):
            content["hits"] = "".join(str(int(hit)) for hit in hits)
        else:
            draws = [float(f"{draw:.7g}") if math.isfinite(draw) else None for draw in score.draws]
            content["draws"] = draws
    errors = [float(f"{min(error, MAX_JSON_NUMBER):.4g}") for error in comparison.errors]
    write_json(folder / "samples.json", content | {"errors": errors})


def without_samples(page: bytes) -> bytes | None:
    """Cut the user's samples out of a report. Return None for an old report with no marks."""
    before, _, rest = page.partition(SAMPLES_START)
    _, end_mark, after = rest.partition(SAMPLES_END)
    note = b'<p class="note">Single samples are shown only in the report on disk.</p>'
    return before + note + after if end_mark else None


def _float_nodes(graph: ir.Graph, plan: Plan) -> list[tuple[str, str, list[ir.Node]]]:
    """Group the nodes that compute in float by precision and reason, the weighted layers first."""
    decisions, groups = dict[str, Decision](), defaultdict(list)
    for graph_plan in plan.with_subgraphs():
        decisions |= graph_plan.assignment
    for node in graph.all_nodes():
        if node.name in decisions:
            precision, reason = decisions[edit.name(node)]
            if precision not in (*STATIC, "dynamic") and not reason.startswith("the bias of"):
                groups[edit.kind(node) not in WEIGHTED, precision, reason].append(node)
    return [(precision, reason, nodes) for (_, precision, reason), nodes in sorted(groups.items())]
