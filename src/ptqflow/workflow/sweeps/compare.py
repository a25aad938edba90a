"""Show a sweep as a table, with the command that makes one of its points the project's result."""

import json
from pathlib import Path
from typing import Any

from ptqflow.data.files.text import read_yaml
from ptqflow.tasks.metrics import judged_score
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.overrides import experiment_command
from ptqflow.utils.tables import aligned, write_csv
from ptqflow.workflow.config import flatten
from ptqflow.workflow.params import read_params, with_defaults
from ptqflow.workflow.sweeps.ranking import Ranking
from ptqflow.workflow.sweeps.sweep import Point, Sweep, differences, point_name

TITLES = {
    "sqnr_db": "SQNR (dB)",
    "latency_ms": "Latency (ms)",
    "speedup": "Speed-up",
    "size_mb": "Size (MB)",
}


def describe_sweep(sweep: Sweep, chosen: int | None = None) -> str:
    """`chosen` is the point to promote. By default it is the most accurate on the Pareto front."""
    points = sweep.points()
    keys, ranking = differences(points), Ranking([point for point in points if point.figures])
    best = max(ranking.front() or ranking.points, key=ranking.accuracy)
    if chosen is not None:
        numbered = {point.number: point for point in ranking.points}
        if chosen not in numbered:
            raise InputError(
                f"Point {chosen} has no result.\nValid values: {listing(numbered, 50)}."
            )
        best = numbered[chosen]
    lines = [
        f"Sweep {sweep.folder.name}",
        aligned(_rows(ranking, best, keys)),
        "",
        *_legend(ranking, best),
    ]
    for point in points:
        if point.error:
            lines.append(f"Point {point.number} ({point_name(point, keys)}) failed: {point.error}")
    return "\n".join(
        [*lines, "", f"To promote point {best.number}:", f"  {promotion_command(best)}"]
    )


def _rows(ranking: Ranking, best: Point, keys: list[str]) -> list[list[str]]:
    """The header, a row for each float model, and the points from the most accurate down."""
    front = ranking.front()
    columns = {ranking.metric.key: ranking.metric.title} | TITLES
    styles = dict.fromkeys(columns, ".2f") | {ranking.metric.key: ranking.metric.style}
    rows = [["", "Point", "Settings", *columns.values(), ""]]
    for point in {point.baseline_id: point for point in ranking.points}.values():
        figures = point.figures | {"float_latency_ms": ranking.float_latency(point)}
        cells = (_cell(figures.get(f"float_{key}"), styles[key]) for key in columns)
        name = f"float {Path(point.values['model']['path']).name}"
        rows.append(["", "", name, *cells, _timing_note(point, ranking)])
    ordered = sorted(ranking.points, key=lambda p: (p in ranking.local, ranking.accuracy(p)))
    for point in reversed(ordered):
        noise = [] if point is best else ranking.within_noise(point, best)
        figures = point.figures | {"latency_ms": ranking.latency(point)}
        cells = (_cell(figures[key], styles[key]) + "~" * (key in noise) for key in columns)
        start = ["*" * (point in front), str(point.number), point_name(point, keys)]
        rows.append([*start, *cells, _timing_note(point, ranking)])
    return rows


def _legend(ranking: Ranking, best: Point) -> list[str]:
    lines = [
        "* The Pareto front of accuracy, latency and size, among points timed on this kind of CPU.",
        f"~ Within the noise of point {best.number}: by a paired 95% interval, or for latency "
        f"within {ranking.latency_noise:.0%}.",
        "  Each latency is the float model's, divided by the point's measured speed-up.",
    ]
    if ranking.metric.judges and not (best.samples["hits"] or best.samples.get("draws")):
        lines.append(f"  {ranking.metric.title} has no interval: let the SQNR settle near ties.")
    return lines


def write_table(sweep: Sweep, path: Path) -> None:
    points = sweep.points()
    keys, front = differences(points), Ranking([p for p in points if p.figures]).front()
    judged = (score.metric.key for p in points if (score := judged_score(p.figures)))
    columns = [
        key
        for key in dict.fromkeys([*judged, *TITLES, "host"])
        if any(key in point.figures for point in points)
    ]
    rows: list[list[Any]] = [
        ["point", *keys, *columns, "pareto", "model_sha256", "error", "promote"]
    ]
    for point in points:
        settings, figures = map(flatten(point.values).get, keys), map(point.figures.get, columns)
        rest = (
            point in front,
            point.hashes.get("quantized_model"),
            point.error,
            promotion_command(point),
        )
        rows.append([point.number, *settings, *figures, *rest])
    write_csv(path, rows)


def promotion_command(point: Point) -> str:
    """The `dvc exp run` that turns the current params.yaml into the point's settings."""
    # A setting that the point's record lacks was added later, and takes its default.
    # The round trip through JSON turns tuples into lists, as they are in the record.
    current, wanted = (
        flatten(json.loads(json.dumps(values)))
        for values in (read_params(Path()), with_defaults(point.values))
    )
    written = flatten(read_yaml(Path("params.yaml")) or {})
    # When DVC sets any value it resolves every ${...} in the file, so set those again, escaped.
    changes = {k: v for k, v in wanted.items() if v != current.get(k) or "${" in str(v)}
    # The prefix ++ lets DVC add a key that the file lacks.
    return experiment_command({k if k in written else f"++{k}": v for k, v in changes.items()})


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _timing_note(point: Point, ranking: Ranking) -> str:
    if point not in ranking.local:
        return f"timed on {point.figures['host']}"
    if point.figures["latency_is_host_only"]:
        return "not the target's time"
    return "noisy timing" if point.figures.get("latency_is_noisy") else ""
