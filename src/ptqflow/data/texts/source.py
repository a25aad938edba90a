"""Texts, through the model's own tokenizer."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ptqflow.base.errors import InputError, brief, listing
from ptqflow.data.checks import report_broken
from ptqflow.data.entries import Entry
from ptqflow.data.feeding.supply import takes_one_token
from ptqflow.data.samples import Batch, Samples
from ptqflow.data.source import Intake, Source
from ptqflow.data.text import read_text
from ptqflow.data.texts.files import Text, is_table, read_texts, read_whole
from ptqflow.graph.signature import Port

if TYPE_CHECKING:
    from tokenizers import Tokenizer

log = logging.getLogger(__name__)

TOKENIZER = "tokenizer.json"
# As PyTorch's and TensorFlow's exports name them.
MASKS, SEGMENTS = (
    ("attention_mask", "input_mask"),
    ("token_type_ids", "segment_ids", "input_type_ids"),
)
PASSAGE_TOKENS, USUAL_MOST_TOKENS = 128, 512
# A tokenizer takes memory by the length of what it is given, so long texts go in by pieces.
PIECE = re.compile(r".{1,65536}\Z|.{1,65536}(?<=\S)(?= \S)|.{1,65536}", re.DOTALL)
NAMED_CHARACTERS = 120


def text_port(ports: list[Port]) -> Port | None:
    """The input that takes token ids, or text itself."""
    main = [port for port in ports if not port.role and port.name not in (*MASKS, *SEGMENTS)]
    if len(main) != 1:
        return None
    is_ids = main[0].dtype in ("int32", "int64") and len(main[0].shape or "??") == 2
    return main[0] if is_ids or main[0].dtype == "str" else None


class TextSource(Source):
    def __init__(self, intake: Intake) -> None:
        super().__init__(intake)
        port, card, recipe = text_port(intake.ports), intake.card, intake.recipe
        assert port is not None
        self._port, self._cut = port, list[str]()
        length = None if takes_one_token(intake.ports) else (port.shape or ("?",))[-1]
        self._fixed = length if isinstance(length, int) else None
        self._chosen = recipe.max_tokens if recipe else None
        if port.dtype == "str":
            return
        if (file := card.find(TOKENIZER, recipe.tokenizer if recipe else None)) is None:
            raise InputError(
                f"Texts need the model's {TOKENIZER}, and there is none beside {card}.\n"
                "Put it there, or give its path as the recipe's tokenizer."
            )
        self._file, self._settings = file, card.read("tokenizer_config.json")
        self._config = card.config

    def expand(self, entries: list[Entry], as_running_text: bool) -> list[Entry]:
        expanded, broken = list[Entry](), []
        for entry in entries:
            try:
                texts = self._texts(entry, as_running_text or len(entries) > 1)
            except InputError as error:
                broken.append(error)
                continue
            expanded += (self._passages if as_running_text else _rows)(entry, texts)
        report_broken(broken, len(entries), self.intake.skip_broken)
        if not expanded:
            length = f"{self._fixed} tokens" if as_running_text and self._fixed else "text"
            raise InputError(f"{entries[0].path} holds no {length}.\nGive a file with more in it.")
        return expanded

    def load(self, entry: Entry) -> Batch:
        if isinstance(entry.content, np.ndarray):
            name, ids, segments = entry.origin, entry.content, np.zeros_like(entry.content)
        else:
            name = f"{entry.origin}: {' / '.join(entry.content)[:NAMED_CHARACTERS]}"
            if self._port.dtype == "str":
                text = np.full([1] * len(self._port.shape or "?"), " ".join(entry.content))
                return self.intake.checked({self._port.name: text}, None, name, entry.label)
            encoded = self._truncating.encode(*entry.content)
            ids, segments = np.array(encoded.ids, np.int64), np.array(encoded.type_ids, np.int64)
            self._cut += [entry.origin] if encoded.overflowing else []
        if not len(ids):
            raise InputError(f"{name} gives no tokens.\nRemove that text.")
        gap = (0, (self._fixed or len(ids)) - len(ids))
        feed = {self._port.name: np.pad(ids, gap, constant_values=self._padding_id)[None]}
        feed |= dict.fromkeys(MASKS, np.pad(np.ones_like(ids), gap)[None])
        feed |= dict.fromkeys(SEGMENTS, np.pad(segments, gap)[None])
        return self.intake.checked(feed, None, name, entry.label)

    def conclude(self, samples: Samples) -> None:
        if self._cut:
            log.warning(
                "%d texts are cut to their first %d tokens: %s.",
                len(self._cut),
                (self._truncating.truncation or {})["max_length"],
                listing(self._cut, 3),
            )

    def _texts(self, entry: Entry, is_document: bool) -> list[Text]:
        if entry.content:
            return [Text(0, entry.content)]
        if is_document and not is_table(entry.path):
            return [Text(0, (text,))] if (text := read_whole(entry.path)).strip() else []
        return read_texts(entry.path)

    def _passages(self, entry: Entry, texts: list[Text]) -> Iterator[Entry]:
        """Consecutive runs of each text's tokens, which do not overlap."""
        length, row = self._fixed or self._chosen or PASSAGE_TOKENS, 0
        for text in texts:
            pieces = enumerate(PIECE.findall(" ".join(text.parts)))
            encoded = (
                self._tokenizer.encode(piece, add_special_tokens=not n) for n, piece in pieces
            )
            ids = np.concatenate([np.array(piece.ids, np.int32) for piece in encoded])
            for start in range(0, len(ids) - (self._fixed or 2) + 1, length):
                origin = f"{_place(entry, text)}, token {start}"
                content = ids[start : start + length]
                yield Entry(entry.path, entry.name, row, origin=origin, content=content)
                row += 1

    @functools.cached_property
    def _tokenizer(self) -> "Tokenizer":
        tokenizer = self._load()
        tokenizer.no_truncation()
        return tokenizer

    @functools.cached_property
    def _truncating(self) -> "Tokenizer":
        tokenizer = self._load()
        stated = (
            (tokenizer.truncation or {}).get("max_length"),
            self._settings.get("model_max_length"),
            self._config.get("max_position_embeddings"),
        )
        # transformers writes 1e30 where it knows of no limit.
        known = [limit for limit in stated if isinstance(limit, int) and 0 < limit < 1e9]
        asked = [limit for limit in (self._fixed, self._chosen) if limit]
        tokenizer.enable_truncation(min(asked or known or [USUAL_MOST_TOKENS]))
        return tokenizer

    @property
    def _padding_id(self) -> int:
        found = self._config.get("pad_token_id")
        return found if isinstance(found, int) else 0

    def _load(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        content = read_text(self._file)
        try:
            tokenizer = Tokenizer.from_str(content)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(
                f"{self._file} is no tokenizer: {brief(error, 120)}\n"
                f"Save one with save_pretrained, which writes {TOKENIZER}."
            ) from error
        tokenizer.no_padding()
        return tokenizer


def _rows(entry: Entry, texts: list[Text]) -> Iterator[Entry]:
    for row, text in enumerate(texts):
        label = entry.label if text.label is None else text.label
        origin = _place(entry, text)
        yield dataclasses.replace(entry, row=row, label=label, origin=origin, content=text.parts)


def _place(entry: Entry, text: Text) -> str:
    return f"{entry.name}, line {text.line}" if text.line else entry.name
