"""Write report.html, and the tables that tools read."""

import functools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from ptqflow.calibration.collect import with_rescales
from ptqflow.calibration.result import Calibration
from ptqflow.core.plan import STATIC, Plan
from ptqflow.data.facts import DataFacts
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison
from ptqflow.evaluation.evaluate import Figures, rounded
from ptqflow.evaluation.ranges import Overshoot, measure_overshoot
from ptqflow.evaluation.report import advice, faster
from ptqflow.evaluation.report.changes import changed_samples, worst_batches, worst_samples
from ptqflow.evaluation.report.layers import MAX_SAMPLES, measure_layers, worst_distributions
from ptqflow.evaluation.report.times import summed
from ptqflow.evaluation.table import footnotes, table_rows
from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED
from ptqflow.graph.metadata import titles
from ptqflow.utils.files import read_json, write_json
from ptqflow.utils.tables import write_csv

# A layer that nothing has rounded yet is drawn at the top.
HIGHEST_DRAWN_DB = 60
MAX_JSON_NUMBER = 1e300
# In page.html, all that shows or names a sample lies between these.
SAMPLES_START, SAMPLES_END = b"<!-- samples -->", b"<!-- end of samples -->"


def gather(
    comparison: Comparison, samples: Samples, facts: DataFacts, calibrated: Path, quantized: Path
) -> dict[str, Any]:
    """What the page shows, but for the figures and the times."""
    calibration, plan = Calibration.load(calibrated), Plan.load(quantized)
    further = plan.rescales[len(calibration.rescales) :]
    planned = with_rescales(calibration, further, samples.at_most(MAX_SAMPLES))
    findings = examine(comparison, samples, facts, (calibration, planned), plan)
    return findings | {"summary": read_json(quantized / "summary.json")}


def overshoot_of(
    comparison: Comparison, samples: Samples, calibration: Calibration, plan: Plan
) -> Overshoot:
    worst = worst_batches(comparison)
    return measure_overshoot(calibration, plan.tensor_qparams, samples, comparison.sqnrs_db, worst)


def examine(
    comparison: Comparison,
    samples: Samples,
    facts: DataFacts,
    calibrations: tuple[Calibration | None, Calibration],
    plan: Plan,
) -> dict[str, Any]:
    """The calibrations are as it was measured, and after the plan's further rescales."""
    measured, planned = calibrations
    rows = measure_layers(planned, plan, samples)
    overshoot = Overshoot({}, {})
    if measured:
        overshoot = overshoot_of(comparison, samples, measured, plan)
    floats = defaultdict(list)
    assignment = {
        name: own for part in plan.with_subgraphs() for name, own in part.assignment.items()
    }
    for node in (node for node in planned.model.graph.all_nodes() if node.name in assignment):
        precision, reason = assignment[edit.name(node)]
        if precision not in (*STATIC, "dynamic") and not reason.startswith("the bias of"):
            floats[edit.kind(node) not in WEIGHTED, precision, reason].append(node)
    return {
        "layers": rows,
        "distributions": worst_distributions(planned, plan, rows),
        "floats": [(*key[1:], floats[key]) for key in sorted(floats)],
        "changes": changed_samples(comparison, samples, facts),
        "worst": worst_samples(comparison, samples, facts, overshoot.shares),
        "ranges": rounded(overshoot.figures),
        "titles": titles(planned.model.graph),
        "times": None,
    }


def write_page(
    folder: Path, findings: dict[str, Any], figures: Figures, parameters: dict[str, Any]
) -> None:
    curve = (
        (number, row.name, row.precision, round(min(row.sqnr_db, HIGHEST_DRAWN_DB), 2))
        for number, row in enumerate(findings["layers"], 1)
    )
    write_csv(folder / "layers.csv", [("layer", "name", "precision", "sqnr_db"), *curve])
    render(folder / "report.html", findings, figures, parameters, "pipeline")


def render(
    path: Path,
    findings: dict[str, Any],
    figures: Figures,
    parameters: dict[str, Any],
    spelling: advice.Spelling,
) -> None:
    summary, times, figures = findings["summary"], findings["times"], figures | findings["ranges"]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ptqflow.evaluation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        **findings,
        model=Path(parameters["model.path"]).name,
        parameters=parameters,
        figures=figures,
        verdict=advice.verdict(figures),
        rows=table_rows(figures),
        footnotes=footnotes(figures),
        drawn=[min(max(row.sqnr_db, 0), HIGHEST_DRAWN_DB) for row in findings["layers"]],
        title=lambda name: findings["titles"].get(name, name),
        summed=summed,
        time_note=times and faster.bottleneck(times),
        faster=list(faster.suggestions(times, parameters, summary)),
        top=HIGHEST_DRAWN_DB,
        suggestions=list(advice.suggestions(figures, parameters, summary)),
        command=functools.partial(advice.spelled, spelling),
        log1p=math.log1p,
    )
    path.write_text(page, encoding="utf-8", newline="\n")


def without_samples(page: bytes) -> bytes | None:
    """None for a page that does not mark its samples, as an older release's."""
    before, _, rest = page.partition(SAMPLES_START)
    _, found, after = rest.partition(SAMPLES_END)
    note = b'<p class="note">Single samples are shown only in the report on disk.</p>'
    return before + note + after if found else None


def write_samples(folder: Path, comparison: Comparison, samples: Samples) -> None:
    """What a paired test between two quantized models needs."""
    content: dict[str, Any] = {"hits": None}
    if comparison.task and (score := comparison.judged):
        if hits := comparison.task.hits(comparison.seen, samples.labels):
            content["hits"] = "".join(str(int(hit)) for hit in hits)
        else:
            content["draws"] = [
                float(f"{d:.7g}") if math.isfinite(d) else None for d in score.draws
            ]
    errors = [float(f"{min(error, MAX_JSON_NUMBER):.4g}") for error in comparison.errors]
    write_json(folder / "samples.json", content | {"errors": errors})
