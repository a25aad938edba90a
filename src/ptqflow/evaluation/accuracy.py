"""Compare quantized models with one float model on the same samples, a batch at a time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.core.goal import FLOOR_DB
from ptqflow.core.variation import MIN_DIFFERENT_SAMPLES, Variation
from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.evaluation.baseline import Baseline, PipelineBaseline, baseline_of
from ptqflow.evaluation.fidelity import LIMIT_DB, Agreement, Fidelity, Overlap
from ptqflow.evaluation.pipeline import Judged, Pipeline
from ptqflow.runtime.observe import accumulate, predict
from ptqflow.runtime.session import Arithmetic
from ptqflow.tasks.metrics import Score, as_figures
from ptqflow.tasks.reading import readings
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError

# The measurements of a model, under the keys of metrics.json.
Figures = dict[str, Any]

# The report shows this many batches with the lowest SQNR, since that fills one row of images.
WORST_BATCHES = 6
# Offsets are measured on enough samples of a population to see this many values of each output,
# which puts a variance within about 1 dB. The values of one sample may be alike, so take several.
OFFSET_VALUES, MIN_OFFSET_SAMPLES = 128, 8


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
    # The number of values that the judged SQNR was measured on, over all batches.
    values: int
    # The worst output's SQNR in each batch.
    sqnrs_db: list[float]
    # The same for the judged SQNR (see `fidelity.py`).
    judged_sqnrs_db: list[float]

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


class _Part(NamedTuple):
    """A part of an output, as indices of origins, and its SQNRs."""

    output: str
    origins: np.ndarray
    sqnr_db: float
    # None if the offset, or what the task reads, is not known.
    varying_db: float | None
    read_db: float | None
    judged_db: float
    judged_share: float


class Reference:
    """A float model and samples to compare other models with. A `task` adds its metrics.

    A few samples could be alike by chance. So if they were taken from a larger `population`, that
    shows how much the outputs vary.
    """

    def __init__(
        self,
        model: ir.Model | Judged | Baseline,
        samples: Samples,
        task: Task[Any] | None = None,
        population: Samples | None = None,
    ) -> None:
        self.samples, self.task, self._population = samples, task, population
        self._variations: dict[str, Variation] | None = None
        self.baseline = model if isinstance(model, Baseline) else baseline_of(model, samples)

    def reusable(self) -> "Reference":
        """Cache the float outputs for repeated comparisons, and return this reference."""
        self.baseline.keep()
        return self

    def against_itself(self) -> Comparison:
        """Compare the float model with itself, to get its task scores."""
        return self.compare_runs(outputs for outputs, _ in self.baseline)

    def compare(self, model: ir.Model | Judged, arithmetic: Arithmetic = "native") -> Figures:
        return self.compare_in_detail(model, arithmetic).figures

    def compare_in_detail(
        self, model: ir.Model | Judged, arithmetic: Arithmetic, resamples: int = 0
    ) -> Comparison:
        if not isinstance(model, Pipeline):
            runs = predict(model, self.samples, arithmetic, "Quantized model")
            return self.compare_runs(runs, resamples)
        baseline, guide = itertools.tee(self.baseline)
        along = (outputs for outputs, _ in guide)
        runs = model.predict(self.samples, arithmetic, "Quantized model", along)
        return self.compare_runs(runs, resamples, baseline)

    def compare_runs(
        self,
        runs: Iterable[Arrays],
        resamples: int = 0,
        baseline: Iterable[tuple[Arrays, Arrays]] | None = None,
    ) -> Comparison:
        """Compare `runs`, a model's outputs for each batch, with the float model's.

        `resamples` is the number of bootstrap resamples for the scores' confidence intervals.
        """
        samples, task, index_outputs = self.samples, self.task, self.baseline.index_outputs
        batches, records, changed_length, non_finite = list[dict[str, Fidelity]](), [], set(), []
        float_names, task_reads_all = set[str](), True
        variations: dict[str, Variation] = {}
        # The float model runs first, so that a bad sample is not blamed on the quantized model.
        aligned = zip(baseline or self.baseline, runs, samples, strict=True)
        for index, ((all_expected, origins), all_actual, batch) in enumerate(aligned):
            expected, actual = map(self.baseline.scored, (all_expected, all_actual))
            batches.append(self._fidelities(expected, actual, origins, batch))
            if self._variations is None and self._population is None:
                self.baseline.add_variations(variations, expected, origins, len(batch.names))
            if _shapes(expected) != _shapes(actual):
                changed_length.add(index)
            if not all(np.isfinite(fidelity.noise).all() for fidelity in batches[-1].values()):
                non_finite.append(index)
            floats = {n: a for n, a in expected.items() if a.dtype.kind == "f"}
            floats = {n: a for n, a in floats.items() if n not in index_outputs}
            float_names.update(floats)
            if task and expected:
                records += task.observe(all_expected, all_actual, batch)
                task_reads_all = task.reads_all(floats)
        if not (totals := accumulate(batches)):
            raise InputError("The model gives no numbers to compare.\nExport it with its scores.")

        scores = task.scores(records, samples.labels, resamples) if task else []
        if self._variations is None:
            self._variations = self._final_variations(variations, totals)
        counted = self._counted_parts(totals, float_names)
        figures = as_figures(scores) | _sqnrs(counted)
        figures |= {
            "outputs": {name: self._describe(name, total) for name, total in totals.items()},
            "samples": len(samples.names),
            "changed_length": len(samples.select(changed_length).names),
            "non_finite": len(samples.select(non_finite).names),
        }
        if not task_reads_all and any(score.metric.is_main for score in scores):
            figures["has_unscored_outputs"] = True
        same_length = (b for index, b in enumerate(batches) if index not in changed_length)
        if changed_length and (rest := accumulate(same_length)):
            parts = self._counted_parts(rest, float_names)
            figures["same_length_sqnr_db"] = min(part.sqnr_db for part in parts)

        worst = min(counted, key=lambda part: part.sqnr_db)
        judged = min(counted, key=lambda part: part.judged_db)
        # An ONNX sequence output may vary in length, so it can be missing from a batch.
        name = worst.output
        errors = [float(b[name].noise[worst.origins].sum()) if name in b else 0.0 for b in batches]
        values = totals[judged.output].value_count(judged.origins)
        each = _in_each(batches, worst, is_judged=False), _in_each(batches, judged, is_judged=True)
        return Comparison(
            figures, samples, task, records, scores, errors, non_finite, values, *each
        )

    def _final_variations(
        self, variations: dict[str, Variation], totals: dict[str, Fidelity]
    ) -> dict[str, Variation]:
        """Measure the population, if there is one. Too few different samples give no variations."""
        seen = self.samples
        if self._population is not None:
            values = min(total.sums[1].sum() for total in totals.values()) / len(seen.names)
            count = max(OFFSET_VALUES / max(values, 1), MIN_OFFSET_SAMPLES)
            seen = self._population.at_most(int(count))
            for (outputs, origins), batch in zip(self.baseline.on(seen), seen, strict=True):
                self.baseline.add_variations(variations, outputs, origins, len(batch.names))
        return variations if len(set(seen.digests)) >= MIN_DIFFERENT_SAMPLES else {}

    def _counted_parts(self, totals: dict[str, Fidelity], float_names: set[str]) -> list[_Part]:
        """The parts that decide the SQNR. Index outputs count only if no output is float."""
        names = [name for name in totals if name in float_names] or list(totals)
        return [part for name in names for part in self._parts(name, totals[name])]

    def _parts(self, name: str, total: Fidelity) -> Iterator[_Part]:
        variation = (self._variations or {}).get(name)
        read_db = total.read_db
        for part in total.parts:
            varying_db = total.sqnr_db_of(part, variation.share(part)) if variation else None
            is_poor = varying_db is not None and varying_db < FLOOR_DB
            share = variation.judged_share(part, is_poor) if variation else 1.0
            judged_db = total.sqnr_db_of(part, share) if read_db is None else read_db
            yield _Part(name, part, total.sqnr_db_of(part), varying_db, read_db, judged_db, share)

    def _fidelities(
        self, expected: Arrays, actual: Arrays, origins: Arrays, batch: Batch
    ) -> dict[str, Fidelity]:
        fidelities, rows, read = dict[str, Fidelity](), len(batch.names), readings(expected, batch)
        for name, reference in expected.items():
            # If an ONNX sequence output came out shorter, compare its missing tensor as empty.
            output = actual[name] if name in actual else reference.reshape(-1)[:0]
            if name in self.baseline.index_outputs:
                fidelities[name] = Agreement.between(reference, output)
            elif isinstance(self.baseline, PipelineBaseline):
                fidelities[name] = Overlap.between(reference, output)
            else:
                count = self.baseline.origins.count(name)
                fidelities[name] = Fidelity.of(reference, output, rows, origins.get(name), count)
            if name in read:
                fidelities[name] = fidelities[name].with_reading(read[name], reference, output)
        return fidelities

    def _describe(self, name: str, total: Fidelity) -> Figures:
        """Return one output's figures, also by part (see `fidelity.py`) if it has several.

        Each part is labelled with the source tensor that gives it the most signal power.
        """
        parts = list(self._parts(name, total))
        figures = _sqnrs(parts) | {"cosine": total.cosine}
        if isinstance(total, Agreement):
            figures["agreement"] = 100 * total.cosine
        if isinstance(total, Overlap):
            figures["moved_probability"] = 100 * (1 - figures.pop("cosine"))
        if len(parts) > 1:
            origins = self.baseline.origins.names[name]
            strongest = [origins[p.origins[total.signal[p.origins].argmax()]] for p in parts]
            figures["parts"] = {
                str(index + 1): _sqnrs([part]) | {"origin": strongest[index]}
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


def _sqnrs(parts: list[_Part]) -> Figures:
    """The lowest of each kind of SQNR among these parts."""
    figures = {"sqnr_db": min(part.sqnr_db for part in parts)}
    if varying := [part.varying_db for part in parts if part.varying_db is not None]:
        figures["varying_sqnr_db"] = min(varying)
    if read := [part.read_db for part in parts if part.read_db is not None]:
        figures["read_sqnr_db"] = min(read)
    if (judged := min(part.judged_db for part in parts)) != figures["sqnr_db"]:
        figures["judged_sqnr_db"] = judged
    return figures


def _in_each(batches: list[dict[str, Fidelity]], part: _Part, is_judged: bool) -> list[float]:
    name, share = part.output, part.judged_share if is_judged else 1.0
    if is_judged and part.read_db is not None:
        return [batch[name].read_db or 0.0 for batch in batches]
    return [b[name].sqnr_db_of(part.origins, share) if name in b else LIMIT_DB for b in batches]
