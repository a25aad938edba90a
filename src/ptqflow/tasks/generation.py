"""The text that an encoder-decoder writes: transcripts of speech, translations and summaries."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks import speech
from ptqflow.tasks.labelling import LabelContext, Split
from ptqflow.tasks.language import FOLLOWING, LOGITS, TEXT, token_scores, token_sums
from ptqflow.tasks.metrics import Draws, Metric, Score, bootstrapped, proportion, resample_counts
from ptqflow.tasks.task import NEAR_CHANCE, Change, Task

CHRF = Metric("chrf", "chrF", is_main=True)
CHRF_TO_FLOAT = Metric("chrf_to_float", "chrF against float")
WER_TO_FLOAT = Metric("wer_to_float", "Word error rate against float", "%", lower_is_better=True)
AGREEMENT = Metric("text_agreement", "Text agreement", "%")
# chrF (Popović, 2015) as sacreBLEU has it: n-grams of up to 6 characters, recall counting double.
MAX_ORDER, BETA = 6, 2


class Written(NamedTuple):
    before: str
    after: str
    # See `language.token_sums`.
    sums: np.ndarray


class TextToText(Task[Written]):
    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Written]:
        sums = token_sums(reference[LOGITS][0], quantized[LOGITS][0], reference[FOLLOWING][0])
        return [Written(str(reference[TEXT][0]), str(quantized[TEXT][0]), sums)]

    def scores(self, records: list[Written], labels: list[Any], resamples: int) -> list[Score]:
        before, after, sums = zip(*records, strict=True)
        tokens = token_scores(np.array(sums), resample_counts(len(records), resamples))
        return [
            *self._text_scores(list(zip(before, after, strict=True)), labels, resamples),
            *tokens,
        ]

    def _text_scores(
        self, texts: list[tuple[str, str]], labels: list[Any], resamples: int
    ) -> list[Score]:
        before, after = zip(*texts, strict=True)
        scores = [
            bootstrapped(CHRF_TO_FLOAT, chrf(before, after, resamples)),
            proportion(AGREEMENT, [a == b for a, b in texts]),
        ]
        if rows := [
            (x, *pair) for x, pair in zip(labels, texts, strict=True) if isinstance(x, str)
        ]:
            truths, before, after = zip(*rows, strict=True)
            sides = (chrf(truths, side, resamples) for side in (after, before))
            scores.insert(0, bootstrapped(CHRF, *sides))
        return scores

    def is_near_chance(self, records: list[Written], labels: list[Any], score: float) -> bool:
        if is_near := score <= 100 * NEAR_CHANCE:
            CHRF.warn_of_chance(score, "unrelated text scores as much", "the labels and the prefix")
        return is_near

    def difference(self, record: Written) -> float:
        return float(speech.word_errors(record.before, record.after))

    def describe(self, record: Written, label: Any) -> Change:
        return Change(record.before, record.after, label if isinstance(label, str) else None)


class Transcription(TextToText):
    @classmethod
    def read_labels(cls, entries: Split, path: Path | None, context: LabelContext) -> Split:
        return speech.Speech.read_labels(entries, path, context)

    def _text_scores(
        self, texts: list[tuple[str, str]], labels: list[Any], resamples: int
    ) -> list[Score]:
        spoken = [(speech.plain(before), speech.plain(after)) for before, after in texts]
        scores = speech.transcript_scores(spoken, labels, resamples)
        before, after = zip(*spoken, strict=True)
        if any(before):
            rates = speech.word_error_rate(before, after, resamples)
            scores.insert(-1, bootstrapped(WER_TO_FLOAT, rates))
        return scores

    def is_near_chance(self, records: list[Written], labels: list[Any], score: float) -> bool:
        return speech.Speech().is_near_chance([], labels, score)


def chrf(truths: Sequence[str], texts: Sequence[str], resamples: int) -> Draws:
    """The F-score of character n-grams, counted over all the texts, on each bootstrap resample."""
    counts = resample_counts(len(truths), resamples).astype(np.float64)
    totals = np.tensordot(counts, np.array(list(map(_ngram_counts, truths, texts))), 1)
    shared, written, wanted = totals.transpose(2, 0, 1)
    # Precision and recall are averaged over the orders that both sides are long enough to have.
    orders = np.maximum(((written > 0) & (wanted > 0)).sum(1), 1)
    precision, recall = ((shared / np.maximum(n, 1)).sum(1) / orders for n in (written, wanted))
    denominator = np.maximum(BETA**2 * precision + recall, np.finfo(float).tiny)
    return np.asarray(100 * (1 + BETA**2) * precision * recall / denominator)


def _ngram_counts(truth: str, text: str) -> list[tuple[int, int, int]]:
    """For each order, the n-grams in both, in `text` and in `truth`. Spaces do not count."""
    sides, counts = ["".join(side.split()) for side in (truth, text)], []
    for n in range(1, MAX_ORDER + 1):
        wanted, written = (Counter(s[i : i + n] for i in range(len(s) - n + 1)) for s in sides)
        counts.append(
            ((wanted & written).total(), written.total() if wanted else 0, wanted.total())
        )
    return counts
