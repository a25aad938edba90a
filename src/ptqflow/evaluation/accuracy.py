"""Score quantized models against one float model on one set of samples, a batch at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from ptqflow.data.samples import Arrays, Samples
from ptqflow.evaluation.baseline import Baseline
from ptqflow.evaluation.fidelity import LIMIT_DB, Agreement, Fidelity
from ptqflow.runtime.observe import accumulate, predict
from ptqflow.runtime.session import Arithmetic
from ptqflow.tasks.metrics import Score, as_figures
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError


class Comparison(NamedTuple):
    figures: dict[str, Any]
    task: Task[Any] | None
    # What the task kept of each sample, and what it made of that.
    seen: list[Any]
    scores: list[Score]
    # For each batch, the squared error of the output, or its part, that `sqnr_db` describes.
    errors: list[float]
    # The batches in which the quantized model alone gives NaN or infinity.
    non_finite: list[int]
    # How many values `sqnr_db` is taken over.
    values: int
    # For each batch, the SQNR of that output.
    sqnrs_db: list[float]

    @property
    def judged(self) -> Score | None:
        return next((score for score in self.scores if score.metric.judges), None)

    def is_near_chance(self, samples: Samples) -> bool:
        if self.task is None or self.judged is None or self.judged.of_float is None:
            return False
        return bool(self.task.is_near_chance(self.seen, samples.labels, self.judged.of_float))


class Reference:
    """A float model's outputs."""

    def __init__(
        self, model: ir.Model | Path | Baseline, samples: Samples, task: Task[Any] | None = None
    ) -> None:
        self.samples, self.task = samples, task
        self._baseline = model if isinstance(model, Baseline) else Baseline(model, samples)

    def reusable(self) -> "Reference":
        """Itself, ready to be compared with several models."""
        self._baseline.keep()
        return self

    def unscored(self) -> "Reference":
        return Reference(self._baseline, self.samples)

    def against_itself(self) -> Comparison:
        return self.compare_runs(outputs for outputs, _ in self._baseline)

    def compare(self, model: ir.Model | Path, arithmetic: Arithmetic = "native") -> dict[str, Any]:
        """The task's figures, and each output's fidelity. `sqnr_db` is the worst float output's."""
        return self.compare_in_detail(model, arithmetic).figures

    def compare_in_detail(
        self, model: ir.Model | Path, arithmetic: Arithmetic, resamples: int = 0
    ) -> Comparison:
        runs = predict(model, self.samples, arithmetic, "Quantized model")
        return self.compare_runs(runs, resamples)

    def compare_runs(self, runs: Iterable[Arrays], resamples: int = 0) -> Comparison:
        batches: list[dict[str, Fidelity]] = []
        seen, floats, changed = [], dict[str, None](), set()
        is_covered = True
        # The float model goes first, so that a sample which it cannot take is not blamed on ours.
        for (wanted, origins), got, batch in zip(self._baseline, runs, self.samples, strict=True):
            if {n: a.shape for n, a in wanted.items()} != {n: a.shape for n, a in got.items()}:
                changed.add(len(batches))
            batches.append(self._fidelities(wanted, got, origins, len(batch.names)))
            amounts = (name for name in wanted if name not in self._baseline.index_outputs)
            floats |= {name: None for name in amounts if wanted[name].dtype.kind == "f"}
            if self.task and wanted:
                seen += self.task.observe(wanted, got, batch)
                is_covered = self.task.reads_all({n: wanted[n] for n in floats if n in wanted})
        if not (totals := accumulate(batches)):
            raise InputError(
                "The model gives no numbers to compare.\nExport it with its scores as an output."
            )
        scores = self.task.scores(seen, self.samples.labels, resamples) if self.task else []
        figures = as_figures(scores)
        worst = min(floats or totals, key=lambda name: totals[name].sqnr_db)
        spoiled = [n for n, b in enumerate(batches) if not all(f.is_finite for f in b.values())]
        figures |= {
            "sqnr_db": totals[worst].sqnr_db,
            "outputs": {name: self._describe(name, total) for name, total in totals.items()},
            "samples": len(self.samples.names),
            "changed_length": len(self.samples.select(changed).names),
            "non_finite": len(self.samples.select(spoiled).names),
        }
        if not is_covered and any(score.metric.judges for score in scores):
            figures["has_unscored_outputs"] = True
        if changed and (alike := accumulate(b for n, b in enumerate(batches) if n not in changed)):
            judged = [name for name in floats if name in alike] or alike
            figures["same_length_sqnr_db"] = min(alike[name].sqnr_db for name in judged)
        part = totals[worst].worst_part
        errors = [float(b[worst].noise[part].sum()) if worst in b else 0.0 for b in batches]
        each = [b[worst].sqnr_db_of(part) if worst in b else LIMIT_DB for b in batches]
        count = totals[worst].count(part)
        return Comparison(figures, self.task, seen, scores, errors, spoiled, count, each)

    def _fidelities(
        self, outputs: Arrays, got: Arrays, origins: Arrays, rows: int
    ) -> dict[str, Fidelity]:
        found: dict[str, Fidelity] = {}
        for name, wanted in outputs.items():
            # An element of a sequence that is missing counts as zeros.
            given = got[name] if name in got else wanted.reshape(-1)[:0]
            if name in self._baseline.index_outputs:
                found[name] = Agreement.between(wanted, given)
            else:
                count = self._baseline.origins.count(name)
                found[name] = Fidelity.of(wanted, given, rows, origins.get(name), count)
        return found

    def _describe(self, name: str, total: Fidelity) -> dict[str, Any]:
        entry: dict[str, Any] = {"sqnr_db": total.sqnr_db, "cosine": total.cosine}
        if isinstance(total, Agreement):
            entry["agreement"] = 100 * total.cosine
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
