"""Plot a sweep's accuracy against its latency."""

from pathlib import Path

from matplotlib.figure import Figure

from ptqflow.workflow.sweeps.compare import TITLES
from ptqflow.workflow.sweeps.ranking import SQNR, Ranking
from ptqflow.workflow.sweeps.sweep import Sweep, differences, point_name

# With more points than the legend has room for, it names only the Pareto front.
MAX_NAMED = 24


def plot_sweep(sweep: Sweep, path: Path) -> None:
    """Plot the points that were timed on this kind of machine."""
    keys, ranking = differences(sweep.points()), Ranking([p for p in sweep.points() if p.figures])
    metrics, front = list(dict.fromkeys([ranking.metric, SQNR])), ranking.front()
    figure = Figure(figsize=(4.5 * len(metrics) + 3, 4.5), layout="constrained")
    *panels, legend_panel = figure.subplots(
        1, len(metrics) + 1, width_ratios=[*[4.5] * len(metrics), 0.1]
    )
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
