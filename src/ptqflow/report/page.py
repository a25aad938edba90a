"""Write report.html, and the tables that tools read."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from ptqflow.base.files import read_json, write_json
from ptqflow.base.overrides import experiment_command
from ptqflow.base.tables import write_csv
from ptqflow.calibration.collect import with_rescales
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.data.splits import DataFacts
from ptqflow.evaluation.accuracy import Comparison
from ptqflow.evaluation.report import Figures, footnotes, table_rows
from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED
from ptqflow.planning.plan import STATIC, Plan
from ptqflow.report import advice
from ptqflow.report.changes import changed_samples
from ptqflow.report.layers import MOST_SAMPLES, measure_layers, worst_distributions

# A layer that nothing has rounded yet is drawn at the top.
HIGHEST_DRAWN_DB = 60
LARGEST_JSON_NUMBER = 1e300


def gather(
    comparison: Comparison, samples: Samples, facts: DataFacts, calibrated: Path, quantized: Path
) -> dict[str, Any]:
    """What the page shows, but for the figures."""
    calibration, plan = Calibration.load(calibrated), Plan.load(quantized)
    further = plan.rescales[len(calibration.rescales) :]
    calibration = with_rescales(calibration, further, samples.at_most(MOST_SAMPLES))
    rows = measure_layers(calibration, plan, samples)
    floats = defaultdict(list)
    placement = {name: own for part in plan.with_bodies() for name, own in part.placement.items()}
    for node in (node for node in calibration.model.graph.all_nodes() if node.name in placement):
        precision, reason = placement[edit.name(node)]
        if precision not in (*STATIC, "dynamic") and not reason.startswith("the bias of"):
            floats[edit.kind(node) not in WEIGHTED, precision, reason].append(node)
    return {
        "layers": rows,
        "distributions": worst_distributions(calibration, plan, rows),
        "floats": [(*key[1:], floats[key]) for key in sorted(floats)],
        "changes": changed_samples(comparison, samples, facts),
        "summary": read_json(quantized / "summary.json"),
    }


def write_page(
    folder: Path, findings: dict[str, Any], figures: Figures, parameters: dict[str, Any]
) -> None:
    drawn = [min(max(row.sqnr_db, 0), HIGHEST_DRAWN_DB) for row in findings["layers"]]
    curve = (
        (number, row.name, row.precision, round(min(row.sqnr_db, HIGHEST_DRAWN_DB), 2))
        for number, row in enumerate(findings["layers"], 1)
    )
    write_csv(folder / "layers.csv", [("layer", "name", "precision", "sqnr_db"), *curve])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ptqflow.report", "."),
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
        drawn=drawn,
        top=HIGHEST_DRAWN_DB,
        suggestions=list(advice.suggestions(figures, parameters, findings["summary"])),
        command=experiment_command,
        log1p=math.log1p,
    )
    (folder / "report.html").write_text(page, encoding="utf-8", newline="\n")


def write_samples(folder: Path, comparison: Comparison, samples: Samples) -> None:
    """What a paired test between two quantized models needs."""
    hits = None
    if "top1" in comparison.figures and "metric" not in comparison.figures:
        pairs = zip(comparison.got, samples.labels, strict=True)
        hits = "".join(str(int(ranking.best[0] == label)) for ranking, label in pairs)
    errors = [float(f"{min(error, LARGEST_JSON_NUMBER):.4g}") for error in comparison.errors]
    write_json(folder / "samples.json", {"hits": hits, "errors": errors})
