"""Speech recognition with greedy CTC decoding: the word error rate."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptqflow.data.labels.attach import with_texts_beside
from ptqflow.data.model_config import tokenizer_config
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.labelling import LabelContext, Resolved, Split, Splits
from ptqflow.tasks.metrics import (
    Draws,
    Metric,
    Score,
    bootstrapped,
    proportion,
    ratio,
    resample_counts,
)
from ptqflow.tasks.task import NEAR_CHANCE, Change, Clues, Task, sample_pairs, wrong_outputs
from ptqflow.utils.errors import InputError

WER = Metric("wer", "Word error rate", "%", lower_is_better=True, is_main=True)
AGREEMENT = Metric("transcript_agreement", "Transcript agreement", "%")
VOCABULARY = "vocab.json"
# The CTC blank and other tokens that stand for no text.
SPECIAL = re.compile(r"<.+>|\[.+\]|_")
WORD_BREAKS = str.maketrans("|\N{LOWER ONE EIGHTH BLOCK}\N{RIGHT SINGLE QUOTATION MARK}", "  '")


class Transcripts(NamedTuple):
    # The best token of each frame, with repeats merged.
    before: list[int]
    after: list[int]
    vocabulary_size: int


class Speech(Task[Transcripts]):
    @classmethod
    def recognizes(cls, clues: Clues) -> bool:
        has_frames = len(clues.config.outputs[0].shape or ()) == 3
        return clues.kind == "sounds" and has_frames and bool(clues.config.find(VOCABULARY))

    @classmethod
    def read_labels(cls, entries: Split, path: Path | None, context: LabelContext) -> Split:
        """Look for transcripts. Subfolder names are not labels here: they often name speakers."""
        if path or any(entry.origin for entry in entries):
            return super().read_labels(entries, path, context)
        if not context.loader.has_custom_scoring and (beside := with_texts_beside(entries)):
            return beside
        if (labelled := context.from_tables(entries)) is None:
            context.warn_of_files_above(entries)
        return labelled or entries

    @classmethod
    def resolve_labels(cls, splits: Splits, context: LabelContext) -> Resolved:
        """Return the model's tokens as its class names."""
        listed = context.classes
        tokens = listed.names if listed else _vocabulary(context.loader.model_config)
        return super().resolve_labels(splits, context)[0], tokens

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Transcripts]:
        if (name := next((name for name, a in reference.items() if a.ndim == 3), None)) is None:
            raise wrong_outputs("speech", "scores for each frame", reference)
        records = []
        for *outputs, _ in sample_pairs(reference, quantized, batch):
            paths = (side[name].argmax(2).ravel().tolist() for side in outputs)
            before, after = ([token for token, _ in itertools.groupby(path)] for path in paths)
            records.append(Transcripts(before, after, reference[name].shape[2]))
        return records

    def scores(self, records: list[Transcripts], labels: list[Any], resamples: int) -> list[Score]:
        tokens, size = self.facts.classes, records[0].vocabulary_size
        # The model may have two more tokens than the list: a CTC blank, or start and end tokens.
        if not tokens or not 0 <= size - len(tokens) <= 2:
            if not any(isinstance(label, str) for label in labels):
                return []
            cause = f"The model scores {size} tokens, and {len(tokens or ())} are known"
            raise InputError(f"{cause}.\nPut its {VOCABULARY} beside it, or set data.classes.")
        texts = [(self._text(record.before), self._text(record.after)) for record in records]
        return transcript_scores(texts, labels, resamples)

    def is_near_chance(self, records: list[Transcripts], labels: list[Any], score: float) -> bool:
        if is_near := score >= 100 * (1 - NEAR_CHANCE):
            suspects = "the transcripts, the sample rate, the tokens and the language"
            WER.warn_of_chance(score, "silence would give 100%", suspects)
        return is_near

    def difference(self, record: Transcripts) -> float:
        return float(word_errors(self._text(record.before), self._text(record.after)))

    def describe(self, record: Transcripts, label: Any) -> Change:
        truth = label if isinstance(label, str) else None
        return Change(self._text(record.before), self._text(record.after), truth)

    def _text(self, path: list[int]) -> str:
        tokens = self.facts.classes or []
        known = (tokens[index] for index in path if index < len(tokens))
        return plain("".join(" " if t == "<space>" else SPECIAL.sub("", t) for t in known))


def transcript_scores(
    texts: list[tuple[str, str]], labels: list[Any], resamples: int
) -> list[Score]:
    """Score each sample's float and quantized transcript, both `plain` already."""
    agreement = proportion(AGREEMENT, [before == after for before, after in texts])
    # A truncated recording no longer matches its transcript, so it has no label to score.
    rows = [(plain(x), *pair) for x, pair in zip(labels, texts, strict=True) if isinstance(x, str)]
    if not any(truth for truth, _, _ in rows):
        return [agreement]
    truths, before, after = zip(*rows, strict=True)
    sides = (word_error_rate(truths, side, resamples) for side in (after, before))
    return [bootstrapped(WER, *sides), agreement]


def word_error_rate(truths: Sequence[str], texts: Sequence[str], resamples: int) -> Draws:
    errors, words = list(map(word_errors, truths, texts)), [len(t.split()) for t in truths]
    return np.asarray(100 * ratio(resample_counts(len(truths), resamples), errors, words))


def _vocabulary(config: ModelConfig) -> list[str] | None:
    indices, settings = config.read(VOCABULARY), tokenizer_config.read_settings(config, None)
    # Meta's multilingual MMS models have a vocabulary for each language.
    if isinstance(table := indices.get(str(settings.get("target_lang"))), dict):
        indices = table
    if not all(isinstance(index, int) for index in indices.values()):
        cure = "Keep one language in it, or list the tokens in data.classes."
        raise InputError(f"The {VOCABULARY} of {config} is not one table of tokens.\n{cure}")
    # Rename the CTC blank and the word delimiter to "<pad>" and "|", which `_text` expects.
    named = tokenizer_config.special_tokens(settings)
    usual = {named.get("pad_token"): "<pad>", named.get("word_delimiter_token"): "|"}
    tokens = {index: usual.get(token, token) for token, index in indices.items()}
    return [tokens.get(index, "<unk>") for index in range(len(tokens))] or None


def plain(text: str) -> str:
    """Drop letter case and punctuation, which are not spoken. Apostrophes stay in their words."""
    folded = unicodedata.normalize("NFKC", text).casefold().translate(WORD_BREAKS)
    kept = (" " if unicodedata.category(c)[0] == "P" and c != "'" else c for c in folded)
    return " ".join("".join(kept).split())


def word_errors(truth: str, transcript: str) -> int:
    """Count substituted, deleted and inserted words: the Levenshtein distance."""
    words = np.array(transcript.split(), str)
    distances = positions = np.arange(len(words) + 1)
    for expected in truth.split():
        row = distances + 1
        row[1:] = np.minimum(row[1:], distances[:-1] + (words != expected))
        # An insertion costs 1 for each step to the right, which a running minimum accounts for.
        distances = np.minimum.accumulate(row - positions) + positions
    return int(distances[-1])
