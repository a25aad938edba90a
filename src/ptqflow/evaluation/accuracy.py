"""Score quantized models against one float model on one set of samples, a batch at a time."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from ptqflow.base.errors import InputError
from ptqflow.data.samples import Arrays, Samples
from ptqflow.evaluation.baseline import Baseline
from ptqflow.evaluation.fidelity import Fidelity
from ptqflow.evaluation.task import Task
from ptqflow.runtime.observe import accumulate, predict
from ptqflow.runtime.session import Arithmetic


class Comparison(NamedTuple):
    figures: dict[str, Any]
    # The task's predictions for each sample, by the float and by the quantized model.
    wanted: list[Any]
    got: list[Any]
    # For each batch, the squared error of the output, or its part, that `sqnr_db` describes.
    errors: list[float]
    # The batches in which the quantized model alone gives NaN or infinity.
    non_finite: list[int]
    # How many values `sqnr_db` is taken over.
    values: int


class Reference:
    """A float model's outputs and predictions."""

    def __init__(
        self, model: ir.Model | Path | Baseline, samples: Samples, task: Task | None = None
    ) -> None:
        self.samples, self.task = samples, task
        self._baseline = model if isinstance(model, Baseline) else Baseline(model, samples)

    def reusable(self) -> "Reference":
        """Itself, ready to be compared with several models."""
        self._baseline.keep()
        return self

    @functools.cached_property
    def predictions(self) -> list[Any]:
        runs = zip((outputs for outputs, _ in self._baseline), self.samples, strict=True)
        return [p for run in runs for p in self.task.predict(*run)] if self.task else []

    def compare(self, model: ir.Model | Path, arithmetic: Arithmetic = "native") -> dict[str, Any]:
        """The task's figures, and each output's fidelity. `sqnr_db` is the worst float output's."""
        return self.compare_in_detail(model, arithmetic).figures

    def compare_in_detail(self, model: ir.Model | Path, arithmetic: Arithmetic) -> Comparison:
        return self.compare_runs(predict(model, self.samples, arithmetic, "Quantized model"))

    def compare_runs(self, runs: Iterable[Arrays]) -> Comparison:
        batches: list[dict[str, Fidelity]] = []
        before, after, floats, changed = [], [], dict[str, None](), set()
        # The float model goes first, so that a sample which it cannot take is not blamed on ours.
        for (wanted, origins), got, batch in zip(self._baseline, runs, self.samples, strict=True):
            if {n: a.shape for n, a in wanted.items()} != {n: a.shape for n, a in got.items()}:
                changed.add(len(batches))
            batches.append(self._fidelities(wanted, got, origins, len(batch.names)))
            floats |= {name: None for name, array in wanted.items() if array.dtype.kind == "f"}
            if self.task:
                before += self.task.predict(wanted, batch)
                after += self.task.predict(got, batch)
        if not (totals := accumulate(batches)):
            raise InputError(
                "The model gives no numbers to compare.\nExport it with its scores as an output."
            )
        figures: dict[str, Any] = {}
        if self.task:
            figures |= self.task.compare(before, after, self.samples.labels, self.samples.names)
        worst = min(floats or totals, key=lambda name: totals[name].sqnr_db)
        spoiled = [n for n, b in enumerate(batches) if not all(f.is_finite for f in b.values())]
        figures |= {
            "sqnr_db": totals[worst].sqnr_db,
            "outputs": {name: self._describe(name, total) for name, total in totals.items()},
            "samples": len(self.samples.names),
            "changed_length": len(self.samples.select(changed).names),
            "non_finite": len(self.samples.select(spoiled).names),
        }
        if changed and (alike := accumulate(b for n, b in enumerate(batches) if n not in changed)):
            judged = [name for name in floats if name in alike] or alike
            figures["same_length_sqnr_db"] = min(alike[name].sqnr_db for name in judged)
        part = totals[worst].worst_part
        errors = [float(b[worst].noise[part].sum()) if worst in b else 0.0 for b in batches]
        return Comparison(figures, before, after, errors, spoiled, totals[worst].count(part))

    def _fidelities(
        self, outputs: Arrays, got: Arrays, origins: Arrays, rows: int
    ) -> dict[str, Fidelity]:
        found = {}
        for name, wanted in outputs.items():
            # An element of a sequence that is missing counts as zeros.
            given = got[name] if name in got else wanted.reshape(-1)[:0]
            count = self._baseline.origins.count(name)
            found[name] = Fidelity.of(wanted, given, rows, origins.get(name), count)
        return found

    def _describe(self, name: str, total: Fidelity) -> dict[str, Any]:
        entry: dict[str, Any] = {"sqnr_db": total.sqnr_db, "cosine": total.cosine}
        if len(parts := total.parts) > 1:
            origins = self._baseline.origins.names[name]
            entry["parts"] = {
                str(number): {
                    "sqnr_db": total.sqnr_db_of(part),
                    "origin": origins[part[total.signal[part].argmax()]],
                }
                for number, part in enumerate(parts, 1)
            }
        return entry
