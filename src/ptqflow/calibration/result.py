"""What calibration leaves behind, in memory and on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.base.errors import InputError
from ptqflow.base.files import parsing, read_arrays, read_document, write_document
from ptqflow.graph.files import fingerprint, load_model, save_model
from ptqflow.numerics.histogram import Histogram
from ptqflow.numerics.statistics import TensorStatistics

Statistics = dict[str, TensorStatistics]


@dataclass(frozen=True)
class Calibration:
    """The rescaled float model, and the statistics of each of its float32 activations."""

    model: ir.Model
    statistics: Statistics
    # One entry for each equalized or smoothed set of channels.
    rescales: list[dict[str, Any]]

    def save(self, folder: Path) -> None:
        save_model(self.model, folder / "model.onnx")
        counts = np.stack([entry.histogram.counts for entry in self.statistics.values()])
        np.savez_compressed(folder / "histograms.npz", counts=counts)
        tensors = {name: _tensor_to_json(entry) for name, entry in self.statistics.items()}
        content = {"model": fingerprint(self.model), "rescales": self.rescales, "tensors": tensors}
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
            return cls(model, statistics, list(map(rescale_from_json, content["rescales"])))


def rescale_from_json(entry: dict[str, Any]) -> dict[str, Any]:
    """Check the fields that a replay reads. The others only describe the rewrite."""
    factors = [float(factor) for factor in entry["factors"]]
    if not factors or not all(0 < factor < np.inf for factor in factors):
        raise ValueError("a rescale needs positive factors")
    layers = [str(name) for name in entry["layers"]]
    return entry | {"technique": str(entry["technique"]), "layers": layers, "factors": factors}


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
