"""Compare quantized models with one float model on the same samples, a batch at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Arrays, Samples
from ptqflow.evaluation.baseline import Baseline
from ptqflow.evaluation.fidelity import LIMIT_DB, Agreement, Fidelity
from ptqflow.runtime.observe import accumulate, predict
from ptqflow.runtime.session import Arithmetic
from ptqflow.tasks.metrics import Score, as_figures
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError

# The measurements of a model, under the keys of metrics.json.
Figures = dict[str, Any]

# The report shows this many batches with the lowest SQNR, since that fills one row of images.
WORST_BATCHES = 6


class Comparison(NamedTuple):
    """How a quantized model differs from the float one. The worst output decides the SQNR."""

    figures: Figures
    samples: Samples
    task: Task[Any] | None
    # `records` has both models' predictions for each sample. The task computes `scores` from them.
    records: list[Any]
    scores: list[Score]
    # The worst output's squared error in each batch.
    errors: list[float]
    # The indices of the batches on which only the quantized model gives NaN or infinity.
    non_finite: list[int]
    # The number of values that the SQNR was measured on, over all batches.
    values: int
    # The worst output's SQNR in each batch.
    sqnrs_db: list[float]

    @property
    def main_score(self) -> Score | None:
        """The score that the export gate and accuracy budgets use."""
        return next((score for score in self.scores if score.metric.is_main), None)

    @property
    def worst_batches(self) -> list[int]:
        """The indices of the batches with the lowest SQNR, the worst first."""
        return list(np.argsort(self.sqnrs_db, kind="stable")[:WORST_BATCHES].tolist())

    def is_near_chance(self) -> bool:
        """Whether the float model scores so low that a broken model could match it."""
        task, score = self.task, self.main_score
        if task is None or score is None or score.of_float is None:
            return False
        return bool(task.is_near_chance(self.records, self.samples.labels, score.of_float))


class Reference:
    """A float model and samples to compare other models with. A `task` adds its metrics."""

    def __init__(
        self, model: ir.Model | Path | Baseline, samples: Samples, task: Task[Any] | None = None
    ) -> None:
        self.samples, self.task = samples, task
        self.baseline = model if isinstance(model, Baseline) else Baseline(model, samples)

    def reusable(self) -> "Reference":
        """Cache the float outputs for repeated comparisons, and return this reference."""
        self.baseline.keep()
        return self

    def against_itself(self) -> Comparison:
        """Compare the float model with itself, to get its task scores."""
        return self.compare_runs(outputs for outputs, _ in self.baseline)

    def compare(self, model: ir.Model | Path, arithmetic: Arithmetic = "native") -> Figures:
        return self.compare_in_detail(model, arithmetic).figures

    def compare_in_detail(
        self, model: ir.Model | Path, arithmetic: Arithmetic, resamples: int = 0
    ) -> Comparison:
        runs = predict(model, self.samples, arithmetic, "Quantized model")
        return self.compare_runs(runs, resamples)

    def compare_runs(self, runs: Iterable[Arrays], resamples: int = 0) -> Comparison:
        """Compare `runs`, a model's outputs for each batch, with the float model's.

        `resamples` is the number of bootstrap resamples for the scores' confidence intervals.
        """
        samples, task, index_outputs = self.samples, self.task, self.baseline.index_outputs
        batches, records, changed_length, non_finite = list[dict[str, Fidelity]](), [], set(), []
        float_names, task_reads_all = set[str](), True
        # The float model runs first, so that a bad sample is not blamed on the quantized model.
        aligned = zip(self.baseline, runs, samples, strict=True)
        for index, ((expected, origins), actual, batch) in enumerate(aligned):
            batches.append(self._fidelities(expected, actual, origins, len(batch.names)))
            if _shapes(expected) != _shapes(actual):
                changed_length.add(index)
            if not all(np.isfinite(fidelity.noise).all() for fidelity in batches[-1].values()):
                non_finite.append(index)
            floats = {n: a for n, a in expected.items() if a.dtype.kind == "f"}
            floats = {n: a for n, a in floats.items() if n not in index_outputs}
            float_names.update(floats)
            if task and expected:
                records += task.observe(expected, actual, batch)
                task_reads_all = task.reads_all(floats)
        if not (totals := accumulate(batches)):
            raise InputError("The model gives no numbers to compare.\nExport it with its scores.")

        scores = task.scores(records, samples.labels, resamples) if task else []
        worst = _worst_output(totals, float_names)
        figures = as_figures(scores) | {
            "sqnr_db": totals[worst].sqnr_db,
            "outputs": {name: self._describe(name, total) for name, total in totals.items()},
            "samples": len(samples.names),
            "changed_length": len(samples.select(changed_length).names),
            "non_finite": len(samples.select(non_finite).names),
        }
        if not task_reads_all and any(score.metric.is_main for score in scores):
            figures["has_unscored_outputs"] = True
        same_length = (b for index, b in enumerate(batches) if index not in changed_length)
        if changed_length and (rest := accumulate(same_length)):
            figures["same_length_sqnr_db"] = rest[_worst_output(rest, float_names)].sqnr_db

        part = totals[worst].worst_part
        # An ONNX sequence output may vary in length, so `worst` can be missing from a batch.
        errors = [float(b[worst].noise[part].sum()) if worst in b else 0.0 for b in batches]
        sqnrs_db = [b[worst].sqnr_db_of(part) if worst in b else LIMIT_DB for b in batches]
        values = totals[worst].value_count(part)
        return Comparison(
            figures, samples, task, records, scores, errors, non_finite, values, sqnrs_db
        )

    def _fidelities(
        self, expected: Arrays, actual: Arrays, origins: Arrays, rows: int
    ) -> dict[str, Fidelity]:
        fidelities: dict[str, Fidelity] = {}
        for name, reference in expected.items():
            # If an ONNX sequence output came out shorter, compare its missing tensor as empty.
            output = actual[name] if name in actual else reference.reshape(-1)[:0]
            if name in self.baseline.index_outputs:
                fidelities[name] = Agreement.between(reference, output)
            else:
                count = self.baseline.origins.count(name)
                fidelities[name] = Fidelity.of(reference, output, rows, origins.get(name), count)
        return fidelities

    def _describe(self, name: str, total: Fidelity) -> Figures:
        """Return one output's figures, also by part (see `fidelity.py`) if it has several.

        Each part is labelled with the source tensor that gives it the most signal power.
        """
        figures: Figures = {"sqnr_db": total.sqnr_db, "cosine": total.cosine}
        if isinstance(total, Agreement):
            figures["agreement"] = 100 * total.cosine
        if len(parts := total.parts) > 1:
            origins = self.baseline.origins.names[name]
            strongest = [origins[part[total.signal[part].argmax()]] for part in parts]
            figures["parts"] = {
                str(index + 1): {"sqnr_db": total.sqnr_db_of(part), "origin": strongest[index]}
                for index, part in enumerate(parts)
            }
        return figures


def rounded(figures: Figures) -> Figures:
    """Round every float to six significant digits."""
    floats = {key: float(f"{x:.6g}") for key, x in figures.items() if isinstance(x, float)}
    sections = {key: rounded(x) for key, x in figures.items() if isinstance(x, dict)}
    return figures | floats | sections


def _shapes(outputs: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in outputs.items()}


def _worst_output(totals: dict[str, Fidelity], float_names: set[str]) -> str:
    """Name the output with the lowest SQNR. Index outputs count only if no output is float."""
    candidates = [name for name in totals if name in float_names] or list(totals)
    return min(candidates, key=lambda name: totals[name].sqnr_db)
