"""Run and record a sweep. Each point (one combination of settings) is saved as a point.json."""

import datetime
import logging
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ptqflow.export.options import ExportOptions
from ptqflow.tasks.metrics import main_score
from ptqflow.utils.console import error_message
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import read_document, read_json, write_document
from ptqflow.utils.options import parse
from ptqflow.utils.overrides import override_value
from ptqflow.workflow.config import Config, build_config, flatten, with_defaults
from ptqflow.workflow.results.store import key_of

log = logging.getLogger(__name__)

SWEEPS = Path(".ptqflow/sweeps")
# Each stage's result folder, by the stage's name.
Folders = dict[str, Path]
RunPoint = Callable[[Config], Folders]


@dataclass(frozen=True)
class Point:
    number: int
    values: dict[str, Any]  # All the settings.
    overrides: list[str]  # The settings that the command line gave.
    error: str | None = None
    folders: dict[str, str] = field(default_factory=dict)
    # The remaining fields are filled in only if the point was evaluated.
    key: str = ""
    hashes: dict[str, str] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """The point as stored in point.json. Renaming a field would make old sweeps unreadable."""
        return dict(vars(self))

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Point":
        return cls(**{key.name: content[key.name] for key in fields(cls)})

    @property
    def export(self) -> ExportOptions:
        """The point's export settings, with the gate's limits. Promoting it sets these too."""
        return parse(ExportOptions, with_defaults(self.values)["export"])

    @property
    def baseline_id(self) -> tuple[str, ...]:
        """A key that is equal for points with the same float model, data and float score."""
        score = main_score(self.figures)
        return self.hashes["float_model"], self.hashes["evaluation"], str(score and score.of_float)


@dataclass(frozen=True)
class Sweep:
    folder: Path

    @classmethod
    def new(cls, root: Path) -> "Sweep":
        return cls(root / SWEEPS / f"{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}_{os.getpid()}")

    @classmethod
    def all(cls) -> list["Sweep"]:
        """The sweeps that have an evaluated point, the oldest first."""
        sweeps = map(cls, sorted(SWEEPS.glob("*")))
        return [sweep for sweep in sweeps if any(point.figures for point in sweep.points())]

    @classmethod
    def find(cls, name: str | None) -> "Sweep":
        """The latest sweep whose name starts with `name`. A path to a sweep's folder works too."""
        known = cls.all()
        matching = [sweep for sweep in known if sweep.folder.name.startswith(Path(name or "").name)]
        if not matching:
            names = listing(sweep.folder.name for sweep in reversed(known))
            example = "Try `python stages/evaluate.py sweep=methods`."
            cure = f"There are: {names}." if known else example
            raise InputError(f"There is no sweep {name or 'yet'}.\n{cure}")
        return matching[-1]

    def points(self) -> list[Point]:
        contents = (read_document(p.parent, "point") for p in self.folder.glob("*/point.json"))
        points = (Point.from_json(content["point"]) for content in contents)
        return sorted(points, key=lambda point: point.number)

    def run_point(
        self, number: int, values: dict[str, Any], overrides: list[str], run: RunPoint
    ) -> float:
        """Run and record a point, and return its tuning score. A failed point scores -inf."""
        log.info("Point %d: %s", number, " ".join(overrides))
        try:
            folders = run(build_config(values, Path("conf/recipe")))
            point = Point(number, values, overrides, **_results(folders))
        except Exception as error:
            if os.environ.get("PTQFLOW_TRACEBACK"):
                log.exception("Point %d failed.", number)
            point = Point(number, values, overrides, " ".join(error_message(error).split("\n")))
            log.warning("Point %d failed: %s", number, point.error)
        write_document(self.folder / str(number), "point", {"point": point.to_json()})
        return float(point.figures.get("tuning_score", -math.inf))


def differences(points: list[Point]) -> list[str]:
    """The settings that differ between the points. For a single point, the overridden ones."""
    flat = [flatten(point.values) for point in points]
    keys = [key for key in flat[0] if any(other.get(key) != flat[0][key] for other in flat)]
    overridden = (override.lstrip("+").partition("=")[0] for override in points[0].overrides)
    return keys or [key for key in overridden if key in flat[0]]


def model_name(path: str) -> str:
    """A file's name without its suffix, or a folder's whole name, such as Qwen2.5-0.5B."""
    return re.sub(r"\.[A-Za-z]+$", "", Path(path).name)


def point_name(point: Point, keys: list[str]) -> str:
    """A label such as `method=mse effort=best`. Keys keep their sections if two would clash."""
    flat, short = flatten(point.values), [key.rpartition(".")[2] for key in keys]
    names = short if len(set(short)) == len(short) else keys
    values = (override_value(flat.get(key)) for key in keys)
    return " ".join(map("=".join, zip(names, values, strict=True))) or "params.yaml"


def _results(folders: Folders) -> dict[str, Any]:
    results: dict[str, Any] = {"folders": {name: f.as_posix() for name, f in folders.items()}}
    if report := folders.get("evaluate"):
        results["key"] = key_of(report)
        results["hashes"] = read_json(report / "evaluation.json")["hashes"]
        results["figures"] = read_json(report / "metrics.json")
        results["samples"] = read_json(report / "samples.json")
    return results
