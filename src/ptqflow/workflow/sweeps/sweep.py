"""The record of a sweep: a file for each point, which outlives the store."""

import datetime
import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptqflow.tasks.metrics import judged_score
from ptqflow.utils.console import wording
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import read_document, read_json, write_document
from ptqflow.utils.overrides import override_value
from ptqflow.workflow.config import Config, build_config, flatten
from ptqflow.workflow.results.store import key_of

log = logging.getLogger(__name__)

SWEEPS = Path(".ptqflow/sweeps")

# By stage.
Folders = dict[str, Path]


@dataclass(frozen=True)
class Point:
    number: int
    # All the settings, and those that the command line gave.
    values: dict[str, Any]
    overrides: list[str]
    error: str | None = None
    folders: dict[str, str] = field(default_factory=dict)
    # The rest is known once it is evaluated.
    key: str = ""
    hashes: dict[str, str] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Version 1 of the stored record."""
        return {
            "number": self.number,
            "values": self.values,
            "overrides": self.overrides,
            "error": self.error,
            "folders": self.folders,
            "key": self.key,
            "hashes": self.hashes,
            "figures": self.figures,
            "samples": self.samples,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Point":
        return cls(
            number=content["number"],
            values=content["values"],
            overrides=content["overrides"],
            error=content["error"],
            folders=content["folders"],
            key=content["key"],
            hashes=content["hashes"],
            figures=content["figures"],
            samples=content["samples"],
        )

    @property
    def subject(self) -> tuple[str, ...]:
        """Equal for points that share a float model and its score."""
        score = judged_score(self.figures)
        return self.hashes["float_model"], self.hashes["evaluation"], str(score and score.of_float)


@dataclass(frozen=True)
class Sweep:
    folder: Path

    @classmethod
    def new(cls, root: Path) -> "Sweep":
        return cls(root / SWEEPS / f"{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}_{os.getpid()}")

    @classmethod
    def all(cls) -> list["Sweep"]:
        """Those with an evaluated point, the oldest first."""
        found = map(cls, sorted(SWEEPS.glob("*")))
        return [sweep for sweep in found if any(point.figures for point in sweep.points())]

    @classmethod
    def find(cls, name: str | None) -> "Sweep":
        """By its folder or the start of its name, or else the latest."""
        known = cls.all()
        fitting = [sweep for sweep in known if sweep.folder.name.startswith(Path(name or "").name)]
        if not fitting:
            names = listing(sweep.folder.name for sweep in reversed(known))
            cure = (
                f"There are: {names}."
                if known
                else "Try `python stages/evaluate.py sweep=methods`."
            )
            raise InputError(f"There is no sweep {name or 'yet'}.\n{cure}")
        return fitting[-1]

    def points(self) -> list[Point]:
        contents = (read_document(p.parent, "point") for p in self.folder.glob("*/point.json"))
        points = (Point.from_json(content["point"]) for content in contents)
        return sorted(points, key=lambda point: point.number)

    def run_point(
        self,
        number: int,
        values: dict[str, Any],
        overrides: list[str],
        run: Callable[[Config], Folders],
    ) -> float:
        """The point's score on the tuning data. A failure is noted, and scores lowest."""
        log.info("Point %d: %s", number, " ".join(overrides))
        try:
            point = Point(
                number,
                values,
                overrides,
                **_results(run(build_config(values, Path("conf/recipe")))),
            )
        except Exception as error:
            if os.environ.get("PTQFLOW_TRACEBACK"):
                log.exception("Point %d failed.", number)
            point = Point(number, values, overrides, " ".join(wording(error).split("\n")))
            log.warning("Point %d failed: %s", number, point.error)
        write_document(self.folder / str(number), "point", {"point": point.to_json()})
        return float(point.figures.get("tuning_score", -math.inf))


def differences(points: list[Point]) -> list[str]:
    """The keys that tell the points apart. For a lone point, those that were overridden."""
    flat = [flatten(point.values) for point in points]
    keys = [key for key in flat[0] if any(other.get(key) != flat[0][key] for other in flat)]
    given = (override.lstrip("+").partition("=")[0] for override in points[0].overrides)
    return keys or [key for key in given if key in flat[0]]


def point_name(point: Point, keys: list[str]) -> str:
    flat, ends = flatten(point.values), [key.rpartition(".")[2] for key in keys]
    short = keys if len(set(ends)) < len(ends) else ends
    parts = (f"{s}={override_value(flat.get(k))}" for s, k in zip(short, keys, strict=True))
    return " ".join(parts) or "params.yaml"


def _results(folders: Folders) -> dict[str, Any]:
    results: dict[str, Any] = {"folders": {name: f.as_posix() for name, f in folders.items()}}
    if report := folders.get("evaluate"):
        results |= {
            "key": key_of(report),
            "hashes": read_json(report / "evaluation.json")["hashes"],
            "figures": read_json(report / "metrics.json"),
            "samples": read_json(report / "samples.json"),
        }
    return results
