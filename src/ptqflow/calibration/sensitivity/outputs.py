"""How much each element of a model's outputs weighs in their noise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ptqflow.calibration.sensitivity.backward import flat
from ptqflow.core.parts import MASK, Origins, part_of_each_origin, sums_by_origin
from ptqflow.graph.origins import SUFFIX

Tensors = Mapping[str, Any]


def signals(tensors: Tensors, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The float tensors among these, with 0 for a mask or what is not finite."""
    arrays = {name: _joined(tensors[name]) for name in names if name in tensors}
    return {
        name: np.where(np.isfinite(array) & (array > MASK), array, 0)
        for name, array in arrays.items()
        if array.dtype.kind == "f"
    }


def with_traces(tensors: Tensors, names: Sequence[str]) -> dict[str, Any]:
    """Those of a run's tensors that `Gains` needs."""
    wanted = (*names, *(name + SUFFIX for name in names))
    return {name: tensors[name] for name in wanted if name in tensors}


class Gains:
    """Each output, or part of one, counts over its own size in all the runs together."""

    def __init__(
        self, names: Sequence[str], joined: dict[str, list[str]], runs: Sequence[Tensors]
    ) -> None:
        outputs = [signals(run, names) for run in runs]
        self._origins, gains = Origins(joined, outputs), {}
        for name in outputs[0]:
            count = self._origins.count(name)
            sums = (
                sums_by_origin(own[name], self._places(name, own[name], run), count)
                for own, run in zip(outputs, runs, strict=True)
            )
            gains[name] = _over_sizes(np.sum(list(sums), 0))
        # The worst part's noise is between the mean and the sum of all: take their geometric mean.
        parts = sum(len(set(gain[gain > 0])) for gain in gains.values())
        self._gains = {name: gain / max(parts, 1) ** 0.25 for name, gain in gains.items()}

    def of(self, tensors: Tensors) -> dict[str, np.ndarray]:
        """For each element of one run's outputs. A mask has none."""
        found = {}
        for name, values in signals(tensors, list(self._gains)).items():
            places = self._places(name, values, tensors)
            counts = values == _joined(tensors[name])
            found[name] = self._gains[name][0 if places is None else places] * counts
        return found

    def _places(self, name: str, values: np.ndarray, tensors: Tensors) -> np.ndarray | None:
        return self._origins.of(name, values, tensors.get(name + SUFFIX))


def _joined(tensor: Any) -> np.ndarray:
    return flat(tensor) if isinstance(tensor, list) else np.asarray(tensor)


def _over_sizes(sums: np.ndarray) -> np.ndarray:
    """For each origin, one over the root of its part's power."""
    parts = part_of_each_origin(sums)
    power = np.bincount(parts, sums[0])[parts]
    return np.where(power > 0, 1 / np.sqrt(np.maximum(power, 1e-60)), 0).astype(np.float32)
