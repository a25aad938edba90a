"""Assemble report.html, and write the two files beside it that other tools read."""

import html
import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2
import onnx_ir as ir

from ptqflow.calibration.collect import with_rescales
from ptqflow.calibration.result import Calibration
from ptqflow.core.plan import STATIC, Decision, Plan
from ptqflow.data.facts import DataFacts
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison, Figures
from ptqflow.evaluation.evaluate import Summary, whole_summary
from ptqflow.evaluation.pipeline import Judged, Pipeline, graphs_of
from ptqflow.evaluation.ranges import Overshoot
from ptqflow.evaluation.report.advice import Advice, Interface, Values, advise, choose_advice
from ptqflow.evaluation.report.layers import (
    MAX_SAMPLES,
    distributions,
    measure_branches,
    measure_layers,
)
from ptqflow.evaluation.report.samples import changed_samples, worst_samples
from ptqflow.evaluation.report.times import Times, bottleneck, measure_times, summed
from ptqflow.evaluation.table import footnotes, table_rows
from ptqflow.evaluation.verdict import Verdict
from ptqflow.graph import edit
from ptqflow.graph.feeding import fed_ports
from ptqflow.graph.layer import WEIGHTED
from ptqflow.graph.metadata import titles
from ptqflow.utils.files import write_bytes, write_csv, write_json

# The charts cap the SQNR here, since a layer with no quantization upstream has no error at all.
MAX_CHART_DB = 60
# Stands for an infinite error, since JSON has no infinity.
MAX_JSON_NUMBER = 1e300
# In page.html, everything that shows or names a sample lies between these two marks.
SAMPLES_START, SAMPLES_END = b"<!-- samples -->", b"<!-- end of samples -->"
# The verdict is a section of the page, or a paragraph in the pages of release 0.2.0.
VERDICT = re.compile(rb'<(section|p) id="verdict".*?</\1>', re.DOTALL)
# The page carries all its advice, since which of it is shown depends on the verdict.
ADVICE = re.compile(rb'<meta name="advice" content="(.*?)">')


class GraphReport:
    """One graph's results by layer. `samples` are that graph's own inputs.

    `rescaled` is the calibration after the plan's rescales (equalization and smoothing), so that
    its float model has the same tensors as the quantized model.
    """

    def __init__(
        self, rescaled: Calibration, plan: Plan, summary: Summary, samples: Samples
    ) -> None:
        self.summary, self.samples = summary, samples
        self.layers = measure_layers(rescaled, plan, samples)
        self.distributions = distributions(rescaled, plan, self.layers)
        if any(port.role == "branch" for port in fed_ports(rescaled.model)):
            # A merged decoder's layers are in its branches, and only the first was planned afresh.
            self.layers += measure_branches(rescaled.model, plan, samples.at_most(MAX_SAMPLES))
            bodies = summary.get("bodies", {}).values()
            shares = next((b["outlook"]["error_shares"] for b in bodies if "outlook" in b), None)
            self.summary = summary | {"outlook": {"front": [], "error_shares": shares}}
        self.float_nodes = _float_nodes(rescaled.model.graph, plan)
        self._titles = titles(rescaled.model.graph)

    @classmethod
    def of_stages(
        cls, calibration: Calibration, plan: Plan, summary: Summary, samples: Samples
    ) -> "GraphReport":
        """Start from the calibrate stage's result, which lacks the plan's later rescales."""
        later = plan.rescales[len(calibration.rescales) :]
        rescaled = with_rescales(calibration, later, samples.at_most(MAX_SAMPLES))
        return cls(rescaled, plan, summary, samples)

    def title(self, name: str) -> str:
        return self._titles.get(name, name)


class Report:
    """The report's results by graph and by sample. page.html reads each attribute as a variable."""

    def __init__(
        self,
        comparison: Comparison,
        facts: DataFacts,
        graphs: dict[str, GraphReport],
        overshoot: Overshoot,
    ) -> None:
        self.graphs, self.overshoot = graphs, overshoot
        self.worst_samples = worst_samples(comparison, facts, overshoot)
        self.changed_samples = changed_samples(comparison, facts)

    def profile(self, original: Judged, quantized: Judged) -> dict[str, Times]:
        files, profiles = (graphs_of(original), graphs_of(quantized)), {}
        for name, graph in self.graphs.items():
            # A pipeline's last run of a decoder is a step, and steps take most of its time.
            samples = (
                graph.samples.select([-1]) if isinstance(original, Pipeline) else graph.samples
            )
            profiles[name] = measure_times(files[0][name], files[1][name], samples)
        return profiles

    def render(
        self, times: dict[str, Times], figures: Figures, settings: Values, interface: Interface
    ) -> bytes:
        """Return the page, with a gap for the verdict. `settings` has params.yaml's dotted keys."""
        summary = whole_summary({name: graph.summary for name, graph in self.graphs.items()})
        return _render(
            "page.html",
            **vars(self),
            model=Path(settings["model.path"]).name,
            parameters=settings,
            figures=figures,
            advice=json.dumps(advise(figures, settings, summary, interface)),
            rows=table_rows(figures),
            footnotes=footnotes(figures),
            profiles=times,
            bottleneck=bottleneck,
            max_db=MAX_CHART_DB,
            summed=summed,
            log1p=math.log1p,
        )


def _render(template: str, **variables: Any) -> bytes:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = Path(__file__).with_name(template).read_text(encoding="utf-8")
    return environment.from_string(source).render(variables).encode()


def fill_verdict(page: bytes, verdict: Verdict) -> bytes:
    """Put the verdict and the things to try at the top of the page, in place of any earlier."""
    stored = ADVICE.search(page)
    advice = [Advice(*e) for e in json.loads(html.unescape(stored[1].decode()))] if stored else []
    section = _render("verdict.html", verdict=verdict, advice=choose_advice(advice, verdict))
    return VERDICT.sub(lambda _: section, page, count=1)


def with_verdict(folder: Path, verdict: Verdict) -> bytes:
    """The page in the evaluate stage's folder, under this verdict. The file is not changed."""
    return fill_verdict((folder / "report.html").read_bytes(), verdict)


def write_page(
    out: Path, report: Report, times: dict[str, Times], figures: Figures, settings: Values
) -> None:
    """Write the pipeline's report.html, and layers.csv for `dvc plots`."""
    layers = (
        (f"{name}/" * (len(report.graphs) > 1) + row.name, row)
        for name, graph in report.graphs.items()
        for row in graph.layers
    )
    curve = (
        (number, name, row.precision, round(min(row.sqnr_db, MAX_CHART_DB), 2))
        for number, (name, row) in enumerate(layers, 1)
    )
    write_csv(out / "layers.csv", [("layer", "name", "precision", "sqnr_db"), *curve])
    write_bytes(out / "report.html", report.render(times, figures, settings, "pipeline"))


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
