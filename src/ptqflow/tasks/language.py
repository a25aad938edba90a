"""Language modelling: perplexity, and the KL divergence between the two models' predictions."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from ptqflow.data.model_config.huggingface import architecture
from ptqflow.data.samples import Arrays, Batch
from ptqflow.data.texts.source import MASKS, SEGMENTS
from ptqflow.graph.feeding import TOKENS
from ptqflow.tasks.metrics import Metric, Score, bootstrapped, ratio, resample_counts
from ptqflow.tasks.task import NEAR_CHANCE, Clues, Task, wrong_outputs

PERPLEXITY = Metric("perplexity", "Perplexity", "", "", lower_is_better=True, is_main=True)
DIVERGENCE = Metric("divergence", "KL divergence", lower_is_better=True, style=".4f")
AGREEMENT = Metric("token_agreement", "Next-token agreement", "%")
ACCURACY = Metric("token_accuracy", "Next-token accuracy", "%")
# The outputs of a folder that decodes: its logits, and the token that follows each row of them. An
# encoder-decoder also gives the tokens that it started from, and the text that it wrote.
LOGITS, FOLLOWING, PROMPT, TEXT = "logits", "next_tokens", "prompt", "text"
# Log-probabilities are clipped to this floor, in nats, so that their sums stay finite.
MIN_LOG = -100.0
# The softmax runs on this many positions at once, to bound memory for large vocabularies.
CHUNK = 32
# A model with more logits per token than this is taken for a language model, not for a tagger.
MAX_TAGS = 100


class Sums(NamedTuple):
    # The positions whose next token is known. Over them, each model's negative log-likelihood, and
    # how often its first choice is that token.
    known: Any
    float_loss: Any
    loss: Any
    float_hits: Any
    hits: Any
    # All positions. Over them, the KL divergence, and how often the first choices are the same.
    positions: Any
    divergence: Any
    agreeing: Any


class Passage(NamedTuple):
    # Which text this passage is from, if texts are fed in pieces with a KV cache. Otherwise None.
    text: tuple[int, int] | None
    vocabulary: int
    # The fields of `Sums`, as an array.
    sums: np.ndarray


class Language(Task[Passage]):
    reads_running_text = True
    ignores_labels = True

    @classmethod
    def recognizes(cls, clues: Clues) -> bool:
        """Recognize a language model by its logits, if its config names no architecture."""
        config, output = clues.config, clues.config.outputs[0]
        shape = output.shape or ()
        if clues.kind != "texts" or len(shape) != 3 or "logits" not in output.name:
            return False
        is_encoder = any(port.name in SEGMENTS for port in config.inputs)
        scores_vocabulary = isinstance(shape[2], str) or shape[2] > MAX_TAGS
        return scores_vocabulary and not is_encoder and not architecture(config)

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Passage]:
        tokens = batch.feed.get(TOKENS, next(iter(batch.feed.values())))
        name = next((name for name, array in reference.items() if array.ndim == 3), None)
        if name is None or tokens.ndim != 2 or tokens.max() >= reference[name].shape[2]:
            raise wrong_outputs("language", "a score for each token", reference)
        mask = next((batch.feed[key] for key in MASKS if key in batch.feed), np.ones_like(tokens))
        real, frame, records = mask[:, -tokens.shape[1] :] != 0, batch.frame, []
        for row, logits in enumerate(zip(reference[name], quantized[name], strict=True)):
            last = frame.next_tokens[row] if frame and frame.next_tokens else -1
            following = np.append(np.where(real[row, 1:], tokens[row, 1:], -1), last)
            # Some exports give logits only for the last position.
            positions = slice(-len(logits[0]), None)
            sums = token_sums(*logits, following[positions], np.flatnonzero(real[row, positions]))
            records.append(Passage(frame and (frame.sequence, row), logits[0].shape[1], sums))
        return records

    def reads_all(self, outputs: Arrays) -> bool:
        """Any other output is taken for a state, whose errors show in later tokens' logits."""
        return True

    def scores(self, records: list[Passage], labels: list[Any], resamples: int) -> list[Score]:
        texts: dict[object, Any] = {}
        for number, passage in enumerate(records):
            key = passage.text or number
            texts[key] = texts.get(key, 0) + passage.sums
        sums, counts = np.array(list(texts.values())), resample_counts(len(texts), resamples)
        each, scores = Sums(*sums.T), token_scores(sums, counts)
        if not each.known.any():
            return scores
        losses = (np.exp(ratio(counts, loss, each.known)) for loss in (each.loss, each.float_loss))
        hits = (100 * ratio(counts, hits, each.known) for hits in (each.hits, each.float_hits))
        return [bootstrapped(PERPLEXITY, *losses), bootstrapped(ACCURACY, *hits), *scores]

    def is_near_chance(self, records: list[Passage], labels: list[Any], score: float) -> bool:
        if is_near := score >= NEAR_CHANCE * records[0].vocabulary:
            PERPLEXITY.warn_of_chance(score, f"chance is {records[0].vocabulary}", "the tokenizer")
        return is_near


class Continuation(Language):
    """The task of a decoder's folder, whose pipeline says which token follows each position."""

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Passage]:
        if FOLLOWING not in reference:  # A trial runs the graph by itself.
            return super().observe(reference, quantized, batch)
        sums = token_sums(reference[LOGITS][0], quantized[LOGITS][0], reference[FOLLOWING][0])
        return [Passage(None, reference[LOGITS].shape[2], sums)]


def token_sums(
    before: np.ndarray, after: np.ndarray, following: np.ndarray, rows: np.ndarray | None = None
) -> np.ndarray:
    """Compute `Sums` from these rows of both models' logits. `following` is -1 if not known."""
    sums, rows = np.zeros(len(Sums._fields)), np.arange(len(before)) if rows is None else rows
    for start in range(0, len(rows), CHUNK):
        at = rows[start : start + CHUNK]
        p = np.fmax(scipy.special.log_softmax(before[at].astype(np.float32), 1), MIN_LOG)
        q = np.fmax(scipy.special.log_softmax(after[at].astype(np.float32), 1), MIN_LOG)
        known, picks = np.flatnonzero(following[at] >= 0), (p.argmax(1), q.argmax(1))
        losses = [-side[known, following[at][known]].sum(dtype=np.float64) for side in (p, q)]
        hits = [(side == following[at]).sum() for side in picks]
        divergence = (np.exp(p) * (p - q)).sum(dtype=np.float64)
        sums += len(known), *losses, *hits, len(at), divergence, np.equal(*picks).sum()
    return sums


def token_scores(sums: np.ndarray, counts: np.ndarray) -> list[Score]:
    """Compare the two models' next tokens. `sums` has a row of `Sums` for each text."""
    each = Sums(*sums.T)
    return [
        bootstrapped(DIVERGENCE, ratio(counts, each.divergence, each.positions)),
        bootstrapped(AGREEMENT, 100 * ratio(counts, each.agreeing, each.positions)),
    ]
