"""What calibration leaves behind, in memory and on disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.options import RescaleOptions
from ptqflow.calibration.rescaling.proposals import Proposal
from ptqflow.core.histogram import Histogram
from ptqflow.core.plan import rescale_from_json
from ptqflow.core.sensitivity import Sensitivities
from ptqflow.core.statistics import TensorStatistics
from ptqflow.graph.files import load_model, save_model
from ptqflow.graph.fingerprint import fingerprint
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import parsing, read_arrays, read_document, write_document
from ptqflow.utils.options import parse

Statistics = dict[str, TensorStatistics]


def sizes_of(statistics: Statistics | None) -> Callable[[ir.Value], float]:
    """A tensor's elements in a run: as calibration saw them, or else by its fixed lengths."""

    def size(value: ir.Value) -> float:
        if statistics and (seen := statistics.get(value.name or "")):
            return seen.size
        return math.prod(n for n in value.shape or () if isinstance(n, int) and n > 0)

    return size


@dataclass(frozen=True)
class Calibration:
    """The rescaled float model, and the statistics of each of its float32 activations."""

    model: ir.Model
    statistics: Statistics
    # One entry for each equalized or smoothed set of channels.
    rescales: list[dict[str, Any]]
    # Statistics of release 0.1.0 have neither of these.
    sensitivities: Sensitivities | None = None
    proposals: list[Proposal] = field(default_factory=list)
    # Bodies are calibrated as they are quantized, with the same settings.
    rescaling: RescaleOptions = field(default_factory=RescaleOptions)

    @property
    def sizes(self) -> dict[str, float]:
        return {name: seen.size for name, seen in self.statistics.items()}

    def save(self, folder: Path) -> None:
        save_model(self.model, folder / "model.onnx")
        counts = np.stack([entry.histogram.counts for entry in self.statistics.values()])
        np.savez_compressed(folder / "histograms.npz", counts=counts)
        tensors = {name: _tensor_to_json(entry) for name, entry in self.statistics.items()}
        content: dict[str, Any] = {
            "model": fingerprint(self.model),
            "rescales": self.rescales,
            "tensors": tensors,
        }
        if self.rescaling != RescaleOptions():
            content["rescaling"] = vars(self.rescaling)
        if self.sensitivities:
            self.sensitivities.save(folder / "sensitivities.npz")
            content["proposals"] = [proposal.to_json() for proposal in self.proposals]
        write_document(folder, "statistics", content)

    @classmethod
    def load(cls, folder: Path) -> "Calibration":
        content, model = read_document(folder, "statistics"), load_model(folder / "model.onnx")
        with parsing(path := folder / "histograms.npz"):
            counts = read_arrays(path)["counts"]
        with parsing(folder / "statistics.json"):
            if content["model"] != fingerprint(model) or len(counts) != len(content["tensors"]):
                raise InputError(
                    f"The statistics in {folder} were measured on another model.\nCalibrate again."
                )
            statistics = {
                name: _tensor_from_json(entry, row)
                for (name, entry), row in zip(content["tensors"].items(), counts, strict=True)
            }
            rescales = list(map(rescale_from_json, content["rescales"]))
            if "proposals" not in content:
                return cls(model, statistics, rescales)
            rescaling = parse(RescaleOptions, content.get("rescaling", {}))
            proposals = list(map(Proposal.from_json, content["proposals"]))
        sensitivities = Sensitivities.load(folder / "sensitivities.npz")
        return cls(model, statistics, rescales, sensitivities, proposals, rescaling)


def _tensor_to_json(entry: TensorStatistics) -> dict[str, float]:
    return {
        "runs": entry.runs,
        "minimum": entry.minimum,
        "maximum": entry.maximum,
        "sum_of_minima": entry.sum_of_minima,
        "sum_of_maxima": entry.sum_of_maxima,
        "sum_of_squared_spans": entry.sum_of_squared_spans,
        "zeros": entry.zeros,
        "non_finite": entry.non_finite,
        "histogram": entry.histogram.exponent,
    }


def _tensor_from_json(entry: dict[str, Any], counts: np.ndarray) -> TensorStatistics:
    return TensorStatistics(
        runs=int(entry["runs"]),
        minimum=float(entry["minimum"]),
        maximum=float(entry["maximum"]),
        sum_of_minima=float(entry["sum_of_minima"]),
        sum_of_maxima=float(entry["sum_of_maxima"]),
        sum_of_squared_spans=float(entry["sum_of_squared_spans"]),
        zeros=int(entry["zeros"]),
        non_finite=int(entry["non_finite"]),
        histogram=Histogram(int(entry["histogram"]), counts),
    )
