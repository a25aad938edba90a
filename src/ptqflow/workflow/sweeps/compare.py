"""Show a sweep as a table and a plot.

A point is one combination of settings. To promote a point is to make its settings the project's.
"""

import json
from pathlib import Path
from typing import Any

from ptqflow.data.files.text import read_yaml
from ptqflow.tasks.metrics import main_score
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import write_csv
from ptqflow.utils.overrides import experiment_command
from ptqflow.workflow.config import flatten, read_params, with_defaults
from ptqflow.workflow.sweeps.ranking import SQNR, Ranking
from ptqflow.workflow.sweeps.sweep import Point, Sweep, differences, point_name

TITLES = {
    "sqnr_db": "SQNR (dB)",
    "latency_ms": "Latency (ms)",
    "speedup": "Speed-up",
    "size_mb": "Size (MB)",
}
# If a sweep has more points than this, the plot's legend names only those on the Pareto front.
MAX_NAMED = 24


def describe_sweep(sweep: Sweep, chosen: int | None = None) -> str:
    """The sweep as text, with the command to promote point `chosen`, or else the best point."""
    points = sweep.points()
    keys, ranking = differences(points), Ranking(points)
    best = max(ranking.front() or ranking.points, key=ranking.accuracy)
    if chosen is not None:
        numbered = {point.number: point for point in ranking.points}
        if chosen not in numbered:
            raise InputError(f"Point {chosen} has no result.\nChoose from {listing(numbered, 50)}.")
        best = numbered[chosen]
    lines = [
        f"Sweep {sweep.folder.name}\n{_aligned(_rows(ranking, best, keys))}\n",
        "* The Pareto front of accuracy, latency and size, among points timed on this kind of CPU.",
        f"~ Within the noise of point {best.number}: by a paired 95% interval, or for latency "
        f"within {ranking.latency_noise:.0%}.",
        "  Each latency is the float model's, divided by the point's measured speed-up.",
    ]
    if ranking.metric.is_main and not (best.samples["hits"] or best.samples.get("draws")):
        lines.append(f"  {ranking.metric.title} has no interval: let the SQNR settle near ties.")
    failed = (point for point in points if point.error)
    lines += [f"Point {p.number} ({point_name(p, keys)}) failed: {p.error}" for p in failed]
    return "\n".join([*lines, f"\nTo promote point {best.number}:\n  {promotion_command(best)}"])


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


def write_table(sweep: Sweep, path: Path) -> None:
    points = sweep.points()
    keys, front = differences(points), Ranking(points).front()
    main_keys = (score.metric.key for p in points if (score := main_score(p.figures)))
    wanted = dict.fromkeys([*main_keys, *TITLES, "host"])
    columns = [key for key in wanted if any(key in point.figures for point in points)]
    header = ["point", *keys, *columns, "pareto", "model_sha256", "error", "promote"]
    rows: list[list[Any]] = [header]
    for point in points:
        settings, figures = map(flatten(point.values).get, keys), map(point.figures.get, columns)
        outcome = point in front, point.hashes.get("quantized_model"), point.error
        rows.append([point.number, *settings, *figures, *outcome, promotion_command(point)])
    write_csv(path, rows)


def promotion_command(point: Point) -> str:
    """The `dvc exp run` that turns the current params.yaml into the point's settings."""
    # An older release's point may lack newer settings, so fill those in with their defaults.
    # The round trip through JSON turns tuples into lists, so that equal values compare equal.
    both = json.dumps([read_params(Path()), with_defaults(point.values)])
    current, wanted = map(flatten, json.loads(both))
    written = flatten(read_yaml(Path("params.yaml")) or {})
    # `dvc exp run -S` resolves every ${...} in params.yaml, so set such values again, escaped.
    changes = {k: v for k, v in wanted.items() if v != current.get(k) or "${" in str(v)}
    # The prefix ++ lets DVC add a key that the file lacks.
    return experiment_command({k if k in written else f"++{k}": v for k, v in changes.items()})


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _timing_note(point: Point, ranking: Ranking) -> str:
    if point not in ranking.local:
        return f"timed on {point.figures['host']}"
    if point.figures["latency_is_host_only"]:
        return "not the target's time"
    return "noisy timing" if point.figures.get("latency_is_noisy") else ""


def plot_sweep(sweep: Sweep, path: Path) -> None:
    """Plot the points that were timed on this kind of machine."""
    from matplotlib.figure import Figure  # Importing this would slow every other command.

    keys, ranking = differences(sweep.points()), Ranking(sweep.points())
    metrics, front = list(dict.fromkeys([ranking.metric, SQNR])), ranking.front()
    figure = Figure(figsize=(4.5 * len(metrics) + 3, 4.5), layout="constrained")
    widths = [4.5] * len(metrics) + [0.1]
    *panels, legend_panel = figure.subplots(1, len(widths), width_ratios=widths)
    for panel, metric in zip(panels, metrics, strict=True):
        panel.set(xlabel=TITLES["latency_ms"], ylabel=metric.heading)
        for point in ranking.local:
            xy = ranking.latency(point), point.figures[metric.key]
            panel.scatter(*xy, color="tab:blue" if point in front else "silver")
            panel.annotate(str(point.number), xy, (4, 3), textcoords="offset points", fontsize=8)
        for score in {point.figures.get(f"float_{metric.key}") for point in ranking.local} - {None}:
            panel.axhline(score, color="black", linestyle=":", linewidth=1)
    shown = ranking.local if len(ranking.local) <= MAX_NAMED else front
    names = [f"{point.number}: {point_name(point, keys)}"[:70] for point in shown]
    legend_panel.axis("off")
    legend = "\n".join(["Blue: the Pareto front. Dotted: float.", "", *names])
    legend_panel.text(0, 1, legend, va="top", fontsize=8, parse_math=False)
    figure.savefig(path, dpi=110)
