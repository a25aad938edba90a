"""The result of calibration, and its stored files."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.options import RescaleOptions
from ptqflow.calibration.rescaling.choose import Proposal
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
# The fields of TensorStatistics that statistics.json holds, with their types.
_NUMBERS = {n: kind for n, kind in get_type_hints(TensorStatistics).items() if kind in (int, float)}
_PROPOSAL_KEYS = ("entries", "gain", "per_tensor")


def sizes_of(statistics: Statistics | None) -> Callable[[ir.Value], float]:
    """A function that counts a tensor's elements, from its statistics or else from its shape."""

    def size(value: ir.Value) -> float:
        if statistics and (entry := statistics.get(value.name or "")):
            return entry.size
        return math.prod(n for n in value.shape or () if isinstance(n, int) and n > 0)

    return size


@dataclass(frozen=True)
class Calibration:
    """The rescaled float model, and the statistics of each of its float32 activations."""

    model: ir.Model
    statistics: Statistics
    # The rescales that were applied to `model`, in order.
    rescales: list[dict[str, Any]]
    # None after `apply_rescales`, or if loaded from release 0.1.0. Call `with_sensitivities` then.
    sensitivities: Sensitivities | None = None
    proposals: list[Proposal] = field(default_factory=list)
    # These settings are kept because subgraphs are calibrated later, during quantization.
    rescaling: RescaleOptions = field(default_factory=RescaleOptions)

    def save(self, folder: Path) -> None:
        assert self.sensitivities is not None
        save_model(self.model, folder / "model.onnx")
        self.sensitivities.save(folder / "sensitivities.npz")
        counts = np.stack([entry.histogram.counts for entry in self.statistics.values()])
        np.savez_compressed(folder / "histograms.npz", counts=counts)
        tensors = {
            name: {n: getattr(entry, n) for n in _NUMBERS} | {"histogram": entry.histogram.exponent}
            for name, entry in self.statistics.items()
        }
        content = {
            "model": fingerprint(self.model),
            "rescales": self.rescales,
            "tensors": tensors,
            "rescaling": vars(self.rescaling),
            "proposals": [dict(zip(_PROPOSAL_KEYS, p, strict=True)) for p in self.proposals],
        }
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
            if "proposals" not in content:  # Release 0.1.0 stored none of the fields below.
                return cls(model, statistics, rescales)
            rescaling = parse(RescaleOptions, content.get("rescaling", {}))
            proposals = list(map(_proposal_from_json, content["proposals"]))
        sensitivities = Sensitivities.load(folder / "sensitivities.npz")
        return cls(model, statistics, rescales, sensitivities, proposals, rescaling)


def _tensor_from_json(entry: dict[str, Any], counts: np.ndarray) -> TensorStatistics:
    numbers = {name: kind(entry[name]) for name, kind in _NUMBERS.items()}
    return TensorStatistics(**numbers, histogram=Histogram(int(entry["histogram"]), counts))


def _proposal_from_json(content: dict[str, Any]) -> Proposal:
    entries, gain, per_tensor = (content[key] for key in _PROPOSAL_KEYS)
    return Proposal(list(map(rescale_from_json, entries)), float(gain), bool(per_tensor))
