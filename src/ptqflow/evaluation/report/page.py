"""Write report.html, and the two files beside it that other tools read."""

import functools
import math
from pathlib import Path
from typing import Any

import jinja2

from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison, Figures
from ptqflow.evaluation.report import advice, faster
from ptqflow.evaluation.report.findings import Findings
from ptqflow.evaluation.report.times import Times, summed
from ptqflow.evaluation.table import footnotes, table_rows
from ptqflow.utils.files import write_csv, write_json

# The charts end here, since a layer with no quantization upstream has an infinite SQNR.
MAX_CHART_DB = 60
# Stands for an infinite error, since JSON has no infinity.
MAX_JSON_NUMBER = 1e300
# In page.html, everything that shows or names a sample lies between these two marks.
SAMPLES_START, SAMPLES_END = b"<!-- samples -->", b"<!-- end of samples -->"


def render(
    findings: Findings,
    times: Times,
    figures: Figures,
    parameters: dict[str, Any],
    interface: advice.Interface,
) -> str:
    """The report's HTML. `parameters` are the settings, under the dotted keys of params.yaml."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ptqflow.evaluation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        **vars(findings),
        model=Path(parameters["model.path"]).name,
        parameters=parameters,
        figures=figures,
        verdict=advice.verdict(figures),
        rows=table_rows(figures),
        footnotes=footnotes(figures),
        times=times,
        bottleneck=faster.bottleneck(times),
        speed_suggestions=list(faster.suggestions(times, parameters, findings.summary)),
        suggestions=list(advice.suggestions(figures, parameters, findings.summary)),
        max_db=MAX_CHART_DB,
        title=lambda name: findings.titles.get(name, name),
        format_changes=functools.partial(advice.format_changes, interface),
        summed=summed,
        log1p=math.log1p,
    )


def write_page(
    folder: Path, findings: Findings, times: Times, figures: Figures, parameters: dict[str, Any]
) -> None:
    """Write the pipeline's report.html, and layers.csv for `dvc plots`."""
    curve = (
        (number, row.name, row.precision, round(min(row.sqnr_db, MAX_CHART_DB), 2))
        for number, row in enumerate(findings.layers, 1)
    )
    write_csv(folder / "layers.csv", [("layer", "name", "precision", "sqnr_db"), *curve])
    html = render(findings, times, figures, parameters, "pipeline")
    (folder / "report.html").write_text(html, encoding="utf-8", newline="\n")


def write_samples(folder: Path, comparison: Comparison, samples: Samples) -> None:
    """Write samples.json: the per-sample results for a paired test of two quantized models."""
    content: dict[str, Any] = {"hits": None}
    if comparison.task and (score := comparison.judged):
        if hits := comparison.task.hits(comparison.seen, samples.labels):
            content["hits"] = "".join(str(int(hit)) for hit in hits)
        else:
            content["draws"] = [
                float(f"{draw:.7g}") if math.isfinite(draw) else None for draw in score.draws
            ]
    errors = [float(f"{min(error, MAX_JSON_NUMBER):.4g}") for error in comparison.errors]
    write_json(folder / "samples.json", content | {"errors": errors})


def without_samples(page: bytes) -> bytes | None:
    """Cut the user's samples out of a report, so that it can be shared.

    Returns None if the page lacks the marks, as one that an older release stored does.
    """
    before, _, rest = page.partition(SAMPLES_START)
    _, end_mark, after = rest.partition(SAMPLES_END)
    note = b'<p class="note">Single samples are shown only in the report on disk.</p>'
    return before + note + after if end_mark else None
