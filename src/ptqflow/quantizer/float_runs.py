"""A calibration, with a cache of the further passes over the float model that quantizing needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.collect import (
    apply_rescales,
    calibrate,
    complete_statistics,
    with_sensitivities,
)
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.quantizer.refinement.importance import measure_importance
from ptqflow.quantizer.refinement.references import References
from ptqflow.tasks.task import Task
from ptqflow.transforms.rescale import Rescale

T = TypeVar("T")


class FloatRuns:
    """Keeps the latest result of each kind of pass, so that trials and later calls reuse it."""

    def __init__(self, calibration: Calibration, samples: Samples) -> None:
        self.calibration, self.samples = with_sensitivities(calibration, samples), samples
        self._last: dict[str, tuple[Any, Any]] = {}

    @classmethod
    def calibrating(
        cls, model: ir.Model, samples: Samples, options: CalibrateOptions, fitting: Samples | None
    ) -> "FloatRuns":
        """Calibrate, and in the same pass record the layers' float outputs on `fitting`."""
        kept = {}

        def make_observer(rescaled: ir.Model) -> References:
            assert fitting is not None
            observer = References(rescaled, fitting)
            kept["references"] = (rescaled, fitting.fingerprint(), False), observer
            return observer

        runs = cls(calibrate(model, samples, options, make_observer if fitting else None), samples)
        runs._last |= kept
        return runs

    def outputs(self, samples: Samples, task: Task[Any] | None = None) -> Reference:
        """Return the float model's outputs, to compare quantized models with."""

        def run() -> Reference:
            return Reference(self.calibration.model, samples, task, self.samples).reusable()

        # The cache key ignores labels, so outputs that a task scores against labels are not cached.
        return run() if task else self._once("outputs", (samples.fingerprint(), samples.names), run)

    def rescaled(
        self, start: Calibration, entries: list[Rescale], fitting: Samples | None
    ) -> Calibration:
        """Apply rescales and measure the changed tensors. The same pass records `references`."""

        def run() -> Calibration:
            changed = apply_rescales(start, entries)
            if not fitting:
                return complete_statistics(changed, self.samples)
            observer = References(changed.model, fitting)
            measured = complete_statistics(changed, self.samples, observer)
            self._last["references"] = (changed.model, fitting.fingerprint(), False), observer
            return measured

        key = start.rescales, entries, fitting and fitting.fingerprint()
        return self._once("rescaled", key, run) if entries else start

    def references(self, model: ir.Model, fitting: Samples, thorough: bool) -> References:
        """Return the layers' float outputs, which refinement fits the quantized layers to."""
        key = model, fitting.fingerprint(), thorough
        return self._once("references", key, lambda: References(model, fitting, thorough).read())

    def importances(self, model: ir.Model, references: References) -> dict[str, np.ndarray]:
        return self._once("importances", references, lambda: measure_importance(model, references))

    def _once(self, kind: str, key: Any, make: Callable[[], T]) -> T:
        if kind not in self._last or self._last[kind][0] != key:
            self._last.pop(kind, None)
            self._last[kind] = key, make()
        result: T = self._last[kind][1]
        return result
