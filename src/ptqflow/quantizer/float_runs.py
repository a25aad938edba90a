"""The passes over the float model that come after calibration: shared, and made only once."""

from collections.abc import Callable
from typing import Any, TypeVar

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
from ptqflow.quantizer.refinement.references import References
from ptqflow.transforms.rescale import Entry

T = TypeVar("T")


class FloatRuns:
    """Keeps the last result of each kind, for whoever quantizes one calibration several times."""

    def __init__(self, calibration: Calibration, samples: Samples) -> None:
        self.calibration, self.samples = with_sensitivities(calibration, samples), samples
        self._last: dict[str, tuple[Any, Any]] = {}

    @classmethod
    def calibrating(
        cls, model: ir.Model, samples: Samples, options: CalibrateOptions, fitting: Samples | None
    ) -> "FloatRuns":
        """Calibration's own pass also reads the `fitting` references."""
        kept = {}

        def make_observer(rescaled: ir.Model) -> References:
            assert fitting is not None
            observer = References(rescaled, fitting)
            kept["references"] = (rescaled, fitting.fingerprint(), False), observer
            return observer

        runs = cls(calibrate(model, samples, options, make_observer if fitting else None), samples)
        runs._last |= kept
        return runs

    def outputs(self, held_out: Samples) -> Reference:
        model, key = self.calibration.model, (held_out.fingerprint(), held_out.names)
        return self._once("outputs", key, lambda: Reference(model, held_out).reusable())

    def rescaled(
        self, start: Calibration, entries: list[Entry], fitting: Samples | None
    ) -> Calibration:
        """The pass that measures what the rescales change also reads the `fitting` references."""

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
        key = model, fitting.fingerprint(), thorough
        return self._once("references", key, lambda: References(model, fitting, thorough).read())

    def _once(self, kind: str, key: Any, make: Callable[[], T]) -> T:
        if kind not in self._last or self._last[kind][0] != key:
            self._last.pop(kind, None)
            self._last[kind] = key, make()
        result: T = self._last[kind][1]
        return result
