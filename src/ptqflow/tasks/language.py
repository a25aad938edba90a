"""The next token of a text: perplexity, and how far the two models' distributions lie apart."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy

from ptqflow.data.samples import Arrays, Batch
from ptqflow.data.texts.source import MASKS
from ptqflow.graph.feeding import TOKENS
from ptqflow.graph.signature import describe
from ptqflow.tasks.intervals import bootstrapped, countings, ratio
from ptqflow.tasks.metrics import Metric, Score
from ptqflow.tasks.task import NEAR_CHANCE, Task
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

PERPLEXITY = Metric("perplexity", "Perplexity", "", "", lower_is_better=True, judges=True)
DIVERGENCE = Metric("divergence", "KL divergence", lower_is_better=True, style=".4f")
AGREEMENT = Metric("token_agreement", "Next-token agreement", "%")
# A token that a model rules out counts as this unlikely, in nats, so that sums stay finite.
MIN_LOG = -100.0
CHUNK = 32


class Passage(NamedTuple):
    # Equal for the pieces of one text that went through a cache. None for a whole one.
    text: tuple[int, int] | None
    vocabulary: int
    # The float and the quantized model's surprise, and the tokens that they predicted. Then the
    # divergence, the agreeing places, and all places.
    sums: np.ndarray


@dataclass(frozen=True)
class Language(Task[Passage]):
    reads_running_text: ClassVar[bool] = True
    ignores_labels: ClassVar[bool] = True

    def observe(self, wanted: Arrays, got: Arrays, batch: Batch) -> list[Passage]:
        tokens = batch.feed.get(TOKENS, next(iter(batch.feed.values())))
        name = next((name for name, array in wanted.items() if array.ndim == 3), None)
        if name is None or tokens.ndim != 2 or tokens.max() >= wanted[name].shape[2]:
            shapes = listing((describe(a.shape, a.dtype) for a in wanted.values()), 3)
            raise InputError(
                f"The task is language, and no output has a score for each token: {shapes}.\n"
                "Set the recipe's task to this model's, such as embedding."
            )
        mask = next((batch.feed[own] for own in MASKS if own in batch.feed), np.ones_like(tokens))
        real, frame, seen = mask[:, -tokens.shape[1] :] != 0, batch.frame, []
        for row, logits in enumerate(zip(wanted[name], got[name], strict=True)):
            last = frame.next_tokens[row] if frame and frame.next_tokens else -1
            following = np.append(np.where(real[row, 1:], tokens[row, 1:], -1), last)
            # Some exports give only the last place's scores.
            places = slice(-len(logits[0]), None)
            sums = _sums(*logits, following[places], np.flatnonzero(real[row, places]))
            seen.append(Passage(frame and (frame.sequence, row), logits[0].shape[1], sums))
        return seen

    def reads_all(self, outputs: Arrays) -> bool:
        """The other outputs are the cache, whose error shows in the later tokens."""
        return True

    def scores(self, seen: Sequence[Passage], labels: Sequence[Any], resamples: int) -> list[Score]:
        texts: dict[object, Any] = {}
        for number, passage in enumerate(seen):
            key = passage.text or number
            texts[key] = texts.get(key, 0) + passage.sums
        before, after, tokens, divergence, agreeing, places = np.array(list(texts.values())).T
        counts = countings(len(texts), resamples)
        scores = [
            bootstrapped(DIVERGENCE, ratio(counts, divergence, places)),
            bootstrapped(AGREEMENT, 100 * ratio(counts, agreeing, places)),
        ]
        sides = (np.exp(ratio(counts, surprise, tokens)) for surprise in (after, before))
        return [bootstrapped(PERPLEXITY, *sides), *scores] if tokens.any() else scores

    def is_near_chance(self, seen: Sequence[Passage], labels: Sequence[Any], score: float) -> bool:
        if is_near := score >= NEAR_CHANCE * seen[0].vocabulary:
            log.warning(
                "The float model's perplexity is %.0f, and guessing would give %d. Most likely "
                "the tokenizer is not this model's.",
                score,
                seen[0].vocabulary,
            )
        return is_near


def _sums(
    before: np.ndarray, after: np.ndarray, following: np.ndarray, places: np.ndarray
) -> np.ndarray:
    sums = np.zeros(6)
    for start in range(0, len(places), CHUNK):
        at = places[start : start + CHUNK]
        p, q = (scipy.special.log_softmax(own[at].astype(np.float32), 1) for own in (before, after))
        p, q = np.fmax(p, MIN_LOG), np.fmax(q, MIN_LOG)
        known = np.flatnonzero(following[at] >= 0)
        surprises = [-own[known, following[at][known]].sum(dtype=np.float64) for own in (p, q)]
        divergence = (np.exp(p) * (p - q)).sum(dtype=np.float64)
        sums += *surprises, len(known), divergence, (p.argmax(1) == q.argmax(1)).sum(), len(at)
    return sums
