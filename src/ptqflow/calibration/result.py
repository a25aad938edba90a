"""What calibration leaves behind, in memory and on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.base.errors import InputError
from ptqflow.base.files import read_arrays, read_document, write_document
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
        tensors = {
            name: vars(entry) | {"histogram": entry.histogram.exponent}
            for name, entry in self.statistics.items()
        }
        content = {"model": fingerprint(self.model), "rescales": self.rescales, "tensors": tensors}
        write_document(folder, "statistics", content)

    @classmethod
    def load(cls, folder: Path) -> "Calibration":
        content, model = read_document(folder, "statistics"), load_model(folder / "model.onnx")
        counts = read_arrays(folder / "histograms.npz")["counts"]
        if content["model"] != fingerprint(model) or len(counts) != len(content["tensors"]):
            raise InputError(
                f"The statistics in {folder} were measured on another model.\nCalibrate again."
            )
        statistics = {
            name: TensorStatistics(**entry | {"histogram": Histogram(entry["histogram"], row)})
            for (name, entry), row in zip(content["tensors"].items(), counts, strict=True)
        }
        return cls(model, statistics, content["rescales"])
