"""A transcript of a recording, by greedy CTC decoding: the word error rate."""

import itertools
import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.entries import Entry
from ptqflow.data.labels.attach import with_texts_beside
from ptqflow.data.model_config import tokenizer_config
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.samples import Arrays, Batch
from ptqflow.graph.signature import describe
from ptqflow.tasks.intervals import bootstrapped, countings, ratio, share
from ptqflow.tasks.metrics import Metric, Score
from ptqflow.tasks.task import NEAR_CHANCE, Change, LabelContext, Splits, Task, sample_pairs
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

WER = Metric("wer", "Word error rate", "%", lower_is_better=True, judges=True)
AGREEMENT = Metric("transcript_agreement", "Transcript agreement", "%")
VOCABULARY = "vocab.json"
# The blank, and other tokens that are no text.
SPECIAL = re.compile(r"<.+>|\[.+\]|_")
WORD_BREAKS = str.maketrans("|\N{LOWER ONE EIGHTH BLOCK}\N{RIGHT SINGLE QUOTATION MARK}", "  '")


class Transcripts(NamedTuple):
    # The best token of each frame, without repeats.
    before: list[int]
    after: list[int]
    width: int


@dataclass(frozen=True)
class Speech(Task[Transcripts]):
    @classmethod
    def read_labels(
        cls, entries: list[Entry], path: Path | None, labelling: LabelContext
    ) -> list[Entry]:
        """Folders are speakers, and no transcripts."""
        if path or any(entry.origin for entry in entries):
            return super().read_labels(entries, path, labelling)
        if not labelling.loader.has_custom_scoring and (beside := with_texts_beside(entries)):
            return beside
        if (labelled := labelling.from_tables(entries)) is None:
            labelling.warn_of_files_above(entries)
        return labelled or entries

    @classmethod
    def settle_labels(
        cls, splits: Splits, labelling: LabelContext
    ) -> tuple[Splits, list[str] | None]:
        """The classes are the model's tokens."""
        tokens = (
            labelling.classes.names
            if labelling.classes
            else _vocabulary(labelling.loader.model_config)
        )
        return super().settle_labels(splits, labelling)[0], tokens

    def observe(self, wanted: Arrays, got: Arrays, batch: Batch) -> list[Transcripts]:
        if (name := next((name for name, a in wanted.items() if a.ndim == 3), None)) is None:
            shapes = listing(describe(array.shape, array.dtype) for array in wanted.values())
            raise InputError(
                f"The task is speech, and no output has scores for each frame: {shapes}.\n"
                "Set the recipe's task to this model's, such as classification."
            )
        seen = []
        for *outputs, _ in sample_pairs(wanted, got, batch):
            paths = (own[name].argmax(2).ravel().tolist() for own in outputs)
            before, after = ([token for token, _ in itertools.groupby(path)] for path in paths)
            seen.append(Transcripts(before, after, wanted[name].shape[2]))
        return seen

    def scores(
        self, seen: Sequence[Transcripts], labels: Sequence[Any], resamples: int
    ) -> list[Score]:
        # A recording that was cut has lost its transcript.
        labelled = [number for number, label in enumerate(labels) if isinstance(label, str)]
        tokens = self.facts.classes
        # Exports add a blank, or marks for a text's start and end, behind the listed tokens.
        if not tokens or not 0 <= seen[0].width - len(tokens) <= 2:
            if not labelled:
                return []
            raise InputError(
                f"The model scores {seen[0].width} tokens, and {len(tokens or ())} are known.\n"
                f"Put its {VOCABULARY} beside it, or list them in data.classes, one a line."
            )
        texts = [(self._text(own.before), self._text(own.after)) for own in seen]
        agreement = share(AGREEMENT, [before == after for before, after in texts])
        truths = [_plain(labels[number]) for number in labelled]
        if not any(truths):
            return [agreement]
        counts, words = countings(len(truths), resamples), [len(own.split()) for own in truths]
        before, after = (
            100 * ratio(counts, list(map(_word_errors, truths, side)), words)
            for side in zip(*(texts[number] for number in labelled), strict=True)
        )
        return [bootstrapped(WER, after, before), agreement]

    def is_near_chance(
        self, seen: Sequence[Transcripts], labels: Sequence[Any], score: float
    ) -> bool:
        if is_near := score >= 100 * (1 - NEAR_CHANCE):
            log.warning(
                "The float model's word error rate is %.0f%%. Check that the labels are "
                "transcripts, and that the sample rate, tokens and language are this model's.",
                score,
            )
        return is_near

    def difference(self, seen: Transcripts) -> float:
        return float(_word_errors(self._text(seen.before), self._text(seen.after)))

    def describe(self, seen: Transcripts, label: Any) -> Change:
        truth = label if isinstance(label, str) else None
        return Change(self._text(seen.before), self._text(seen.after), truth)

    def _text(self, path: list[int]) -> str:
        tokens = self.facts.classes or []
        known = (tokens[index] for index in path if index < len(tokens))
        return _plain("".join(" " if t == "<space>" else SPECIAL.sub("", t) for t in known))


def _vocabulary(model_config: ModelConfig) -> list[str] | None:
    indices, settings = (
        model_config.read(VOCABULARY),
        tokenizer_config.read_settings(model_config, None),
    )
    # MMS has a table for each language.
    if isinstance(table := indices.get(str(settings.get("target_lang"))), dict):
        indices = table
    if not all(isinstance(index, int) for index in indices.values()):
        raise InputError(
            f"The {VOCABULARY} of {model_config} is not one table of tokens.\n"
            "Keep one language in it, or list the tokens in data.classes."
        )
    # The blank and the mark between words, under the names that they usually have.
    named = tokenizer_config.special_tokens(settings)
    usual = {named.get("pad_token"): "<pad>", named.get("word_delimiter_token"): "|"}
    tokens = {index: usual.get(token, token) for token, index in indices.items()}
    return [tokens.get(index, "<unk>") for index in range(len(tokens))] or None


def _plain(text: str) -> str:
    """Letter case and punctuation are not spoken. An apostrophe is part of its word."""
    folded = unicodedata.normalize("NFKC", text).casefold().translate(WORD_BREAKS)
    kept = (" " if unicodedata.category(c)[0] == "P" and c != "'" else c for c in folded)
    return " ".join("".join(kept).split())


def _word_errors(truth: str, transcript: str) -> int:
    import jiwer

    found = jiwer.process_words(truth, transcript)
    return int(found.substitutions + found.deletions + found.insertions)
