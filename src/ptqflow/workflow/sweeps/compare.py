"""Show a sweep as a table. The terminal and MLflow get the same one.

A point is one combination of settings. To promote a point is to make its settings the project's.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

from ptqflow.data.files.text import read_yaml
from ptqflow.export.gate import judge
from ptqflow.export.privacy import public_figures, public_settings
from ptqflow.tasks.metrics import main_score
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import write_csv
from ptqflow.utils.overrides import experiment_command
from ptqflow.workflow.config import flatten, with_defaults
from ptqflow.workflow.sweeps.ranking import Ranking
from ptqflow.workflow.sweeps.sweep import Point, Sweep, differences, model_name, point_name

TITLES = {
    "sqnr_db": "SQNR (dB)",
    "latency_ms": "Latency (ms)",
    "speedup": "Speed-up",
    "size_mb": "Size (MB)",
}


class Comparison:
    """A sweep's points beside the best one, or beside point `chosen`.

    A public comparison names no folder or host, and quotes no error, since that may quote data.
    """

    def __init__(self, sweep: Sweep, chosen: int | None = None, is_public: bool = False) -> None:
        self.sweep, self.points, self.is_public = sweep, sweep.points(), is_public
        self.keys, self._params = differences(self.points), read_yaml(Path("params.yaml")) or {}
        evaluated = [point for point in self.points if point.figures]
        verdicts = {p.number: judge(public_figures(p.figures), p.export) for p in evaluated}
        self.refusals = {n: verdict.reason for n, verdict in verdicts.items() if not verdict.ships}
        self.ranking = Ranking(self.points, self.refusals)
        self.front, self.winner = self.ranking.front(), self.ranking.best()
        self.best = self.winner
        if chosen is not None:
            if chosen not in verdicts:
                cure = f"Choose from {listing(verdicts, 50)}."
                raise InputError(f"Point {chosen} has no result.\n{cure}")
            self.best = next(point for point in self.points if point.number == chosen)
        self.columns = {self.ranking.metric.key: self.ranking.metric.title} | TITLES
        # One point for each float model, and the points from the most accurate down.
        self.baselines = list({p.baseline_id: p for p in self.ranking.points}.values())
        self.ordered = sorted(self.ranking.points, key=self._order, reverse=True)

    def _order(self, point: Point) -> tuple[bool, tuple[float, float]]:
        return point in self.ranking.local, self.ranking.accuracy(point)

    def _shown(self, point: Point) -> Point:
        values = public_settings(point.values) if self.is_public else point.values
        return dataclasses.replace(point, values=values)

    def rank(self, point: Point) -> str | None:
        if point not in self.front:
            return None
        return "best" if point == self.winner else "front"

    def name(self, point: Point) -> str:
        return point_name(self._shown(point), self.keys)

    def float_name(self, point: Point) -> str:
        return f"float {model_name(point.values['model']['path'])}"

    def cells(self, point: Point) -> list[str]:
        noise = [] if point is self.best else self.ranking.within_noise(point, self.best)
        figures = self.ranking.figures(point)
        return [self._cell(key, figures[key]) + "~" * (key in noise) for key in self.columns]

    def float_cells(self, point: Point) -> list[str]:
        figures = self.ranking.figures(point)
        return [self._cell(key, figures.get(f"float_{key}")) for key in self.columns]

    def _cell(self, key: str, value: float | None) -> str:
        style = self.ranking.metric.style if key == self.ranking.metric.key else ".2f"
        return "" if value is None else format(value, style)

    def timing_note(self, point: Point) -> str:
        if point not in self.ranking.local:
            return f"timed on {'another machine' if self.is_public else point.figures['host']}"
        if point.figures["latency_is_host_only"]:
            return "not the target's time"
        return "noisy timing" if point.figures.get("latency_is_noisy") else ""

    def legend(self) -> list[str]:
        metric, best = self.ranking.metric, self.best
        lines = [
            "* The Pareto front of accuracy, latency and size, among points that pass the gate and "
            "were timed on this kind of CPU.",
            f"~ Within the noise of point {best.number}: by a paired 95% interval, or for latency "
            f"within {self.ranking.latency_noise:.0%}.",
            "  Each latency is the float model's, divided by the point's measured speed-up.",
        ]
        if metric.is_main and not (best.samples["hits"] or best.samples.get("draws")):
            lines.append(f"  {metric.title} has no interval: let the SQNR settle near ties.")
        return lines

    def command(self, point: Point) -> str:
        """The `dvc exp run` that turns the current params.yaml into the point's settings."""
        changes = promotion_changes(point, self._params, self.keys)
        if self.is_public and public_settings(changes) != changes:
            # The command holds a private path, so name the one that prints it.
            return f"ptqflow compare {self.sweep.folder.name} --point {point.number}"
        return experiment_command(changes)

    def text(self) -> str:
        rows = [["", "Point", "Settings", *self.columns.values(), ""]]
        for p in self.baselines:
            rows.append(["", "", self.float_name(p), *self.float_cells(p), self.timing_note(p)])
        for p in self.ordered:
            notes = filter(None, ["refused" * (p.number in self.refusals), self.timing_note(p)])
            start = ["*" * (p in self.front), str(p.number), self.name(p)]
            rows.append([*start, *self.cells(p), ", ".join(notes)])
        lines = [f"Sweep {self.sweep.folder.name}\n{_aligned(rows)}\n", *self.legend()]
        lines += [f"Point {p.number} ({self.name(p)}) failed: {p.error}" for p in self.failed()]
        if reason := self.refusals.get(self.best.number):
            lines.append(f"\nThe gate refuses point {self.best.number}. {reason}")
        promotion = f"\nTo promote point {self.best.number}:\n  {self.command(self.best)}"
        return "\n".join([*lines, promotion])

    def failed(self) -> list[Point]:
        return [point for point in self.points if point.error]

    def write_table(self, path: Path) -> None:
        main_keys = (score.metric.key for p in self.points if (score := main_score(p.figures)))
        wanted = dict.fromkeys([*main_keys, *TITLES, *([] if self.is_public else ["host"])])
        columns = [key for key in wanted if any(key in point.figures for point in self.points)]
        last = "pareto", "model_sha256", "error", "promote", "refusal"
        rows: list[list[Any]] = [["point", *self.keys, *columns, *last]]
        for point in self.points:
            settings = map(flatten(self._shown(point).values).get, self.keys)
            figures = map((point.figures and self.ranking.figures(point)).get, columns)
            error = point.error and ("failed" if self.is_public else point.error)
            outcome = point in self.front, point.hashes.get("quantized_model"), error
            advice = self.command(point), self.refusals.get(point.number)
            rows.append([point.number, *settings, *figures, *outcome, *advice])
        write_csv(path, rows)


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def promotion_changes(point: Point, params: dict[str, Any], swept: list[str]) -> dict[str, Any]:
    """The settings to change in params.yaml, whose content is `params`, to get the point's."""
    # An older release's point may lack newer settings, so fill those in with their defaults.
    # The round trip through JSON turns tuples into lists, so that equal values compare equal.
    both = json.dumps([with_defaults(params), with_defaults(point.values)])
    current, wanted = map(flatten, json.loads(both))
    # Always set the swept keys, so that the command holds after another point was promoted.
    # `dvc exp run -S` resolves every ${...} in params.yaml, so set such values again, escaped.
    # The prefix ++ lets DVC add a key that the file lacks.
    written = flatten(params)
    return {
        key if key in written else f"++{key}": value
        for key, value in wanted.items()
        if key in swept or value != current.get(key) or "${" in str(value)
    }
