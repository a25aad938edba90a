"""A model's tokenizer, set up as transformers and sentence-transformers would set it up."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ptqflow.data.files.text import read_text
from ptqflow.data.model_config import genai, sentence, tokenizer_config
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.keys import typed, unsupported
from ptqflow.data.model_config.tokenizer_config import FILE as SETTINGS
from ptqflow.utils.errors import InputError, brief

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER = "tokenizer.json"
# These count positions from the padding token's id on, which takes two of them.
OFFSET_POSITIONS = "roberta xlm-roberta xlm-roberta-xl camembert mpnet longformer".split()
# The token type that XLNet's tokenizer gives to padding. The others give 0.
XLNET_PADDING_SEGMENT = 3
# An id that no token has.
TEXT = 2**32 - 1
# A tokenizer takes memory by the length of what it is given, so long texts go in by pieces.
PIECE = re.compile(r".{1,65536}\Z|.{1,65536}(?<=\S)(?= \S)|.{1,65536}", re.DOTALL)
MIN_WINDOW, MAX_CHARACTERS_PER_TOKEN = 4096, 128


class Tokens(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray
    is_cut: bool = False


class ModelTokenizer:
    def __init__(self, model_config: ModelConfig, chosen: str | None = None) -> None:
        """`chosen` is the user's path of tokenizer.json."""
        if (file := model_config.find(TOKENIZER, chosen)) is None:
            raise InputError(
                f"Texts need the model's {TOKENIZER}, and there is none beside {model_config}.\n"
                "Put it there, or give its path as the recipe's tokenizer."
            )
        self._file, self._config = file, genai.text_config(model_config) | model_config.config
        self._sentence = sentence.read_text_settings(model_config)
        self.settings = tokenizer_config.read_settings(model_config, chosen)
        self._class = tokenizer_config.class_name(self.settings, self._config)
        self.settings |= self._sentence.tokenizer_arguments
        tokenizer_config.check_keys(self.settings, self._class)

    @property
    def max_tokens(self) -> int | None:
        """The length at which the model's library cuts texts, if its files give one."""
        if self._sentence.max_tokens:
            return self._sentence.max_tokens
        positions = self._config.get("max_position_embeddings", self._config.get("n_positions"))
        if isinstance(positions, int) and self._config.get("model_type") in OFFSET_POSITIONS:
            positions -= 2
        key = "model_max_length" if "model_max_length" in self.settings else "max_len"
        stated = typed(SETTINGS, self.settings, key, int | float), positions
        # transformers writes 1e30 where it knows of no limit.
        known = [int(n) for n in stated if isinstance(n, int | float) and 0 < n < 1e9]
        # It never uses the length in tokenizer.json, which is left from some call before saving.
        saved = None if self.settings else self._saved("truncation").get("max_length")
        return min(known, default=saved)

    @property
    def padded_length(self) -> int | None:
        """The length that a tokenizer.json with no other files pads to."""
        return None if self.settings else self._saved("padding").get("length")

    def side(self, step: str) -> str:
        """Where "padding" is added, or "truncation" cuts."""
        is_left = step == "padding" and self._class in tokenizer_config.PADS_LEFT
        default = self._saved(step).get("direction", "left" if is_left else "right")
        side = self.settings.get(f"{step}_side") or default
        if side not in ("left", "right"):
            raise unsupported(SETTINGS, f"{step}_side", side, "Valid values: left, right.")
        return str(side)

    def encode(self, parts: Sequence[str], limit: int, is_rendered: bool = False) -> Tokens:
        """One text or a pair. A rendered conversation has its special tokens already."""
        # The tokenizer's own truncation keeps every pair of the pieces that it cuts off.
        side, room = self.side("truncation"), limit
        if not is_rendered:
            parts = [self._sentence.prompt + parts[0], *parts[1:]]
            room -= self._tokenizer.num_special_tokens_to_add(len(parts) > 1)
        if room < len(parts):
            raise InputError(f"{limit} tokens leave no room for text.\nRaise max_tokens.")
        found, lengths = zip(*(self._enough_ids(part, room, side) for part in parts), strict=True)
        kept = [
            ids[max(len(ids) - count, 0) :] if side == "left" else ids[:count]
            for ids, count in zip(found, _shares(lengths, room), strict=True)
        ]
        ids, segments = np.array([n for part in kept for n in part], np.int64), None
        if not is_rendered:
            framed, segments = self._layout([len(part) for part in kept])
            framed[framed == TEXT] = ids
            ids = framed
        names = typed(SETTINGS, self.settings, "model_input_names", list, ["token_type_ids"])
        if segments is None or "token_type_ids" not in names:
            segments = np.zeros_like(ids)
        return Tokens(ids, segments, sum(lengths) > room)

    def encode_whole(self, text: str) -> np.ndarray:
        """Of any length, and without special tokens."""
        return np.concatenate([np.array(ids, np.int32) for ids in self._pieces(text)])

    def pad(self, tokens: Tokens, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, the attention mask and the segments."""
        missing = max(length - len(tokens.ids), 0)
        gap = (missing, 0) if self.side("padding") == "left" else (0, missing)
        segment = XLNET_PADDING_SEGMENT if self._class == "xlnet" else 0
        return (
            np.pad(tokens.ids, gap, constant_values=self._padding_id),
            np.pad(np.ones_like(tokens.ids), gap),
            np.pad(tokens.segments, gap, constant_values=segment),
        )

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that are put before a text, and after it."""
        ids = self._layout([1])[0].tolist()
        place = ids.index(TEXT)
        return ids[:place], ids[place + 1 :]

    def check_frame(self) -> None:
        """Where the two files differ, transformers 4 follows one, and transformers 5 the other."""
        if self._class in tokenizer_config.FIXED_SPECIAL_TOKENS:
            return
        named = tokenizer_config.special_tokens(self.settings)
        for name, added in zip(("bos_token", "eos_token"), self.frame, strict=True):
            wanted = typed(SETTINGS, self.settings, f"add_{name}", bool)
            if name in named:
                is_added = self._tokenizer.token_to_id(named[name]) in added
            else:
                is_added = bool(wanted and added)
            if wanted not in (None, is_added):
                key = f"add_{name}, unlike {TOKENIZER},"
                raise unsupported(SETTINGS, key, wanted, tokenizer_config.SAVE_AGAIN)

    def prompt_length(self) -> int:
        """How many tokens come before a text's own, if the model has a default prompt."""
        if not self._sentence.prompt:
            return 0
        return len(self.frame[0]) + len(self.encode_whole(self._sentence.prompt))

    def _layout(self, lengths: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The ids and segments of texts so long: special tokens, and TEXT in each other place."""
        from tokenizers import Encoding

        blanks = [Encoding() for _ in lengths]
        for segment, (blank, length) in enumerate(zip(blanks, lengths, strict=True)):
            blank.pad(length, pad_id=TEXT, pad_type_id=segment)
        framed = self._tokenizer.post_process(blanks[0], blanks[1] if blanks[1:] else None)
        return np.array(framed.ids, np.int64), np.array(framed.type_ids, np.int64)

    def _enough_ids(self, text: str, count: int, side: str) -> tuple[list[int], int]:
        """At least `count` of a text's tokens, and about how many it has in all.

        Only as much of it is read, so that memory does not grow with what the model never gets.
        """

        def ids_of(size: int) -> list[int]:
            return self._ids(text[-size:] if side == "left" else text[:size])

        size = max(MIN_WINDOW, count)
        while 2 * size < len(text):
            if len(ids_of(size)) > count:
                # Twice as much, since the tokens near a cut may differ.
                ids = ids_of(2 * size)
                return ids, len(ids) * len(text) // (2 * size)
            if size > count * MAX_CHARACTERS_PER_TOKEN:
                raise InputError(
                    f"{size:,} characters of this text give under {count} tokens.\n"
                    "Remove what is not words from it."
                )
            size *= 2
        ids = self._ids(text)
        return ids, len(ids)

    def _pieces(self, text: str) -> Iterator[list[int]]:
        for match in PIECE.finditer(text):
            # After a word, a piece gets no mark for the start of a text.
            word = "a" if match.start() and match[0].startswith(" ") else ""
            yield self._ids(word + match[0])[len(self._ids(word)) :]

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @functools.cached_property
    def _padding_id(self) -> int:
        find = self._tokenizer.token_to_id
        candidates = (
            find(tokenizer_config.special_tokens(self.settings).get("pad_token", "")),
            self._saved("padding").get("pad_id"),
            *map(find, ("<pad>", "[PAD]")),
            self._config.get("pad_token_id"),
        )
        return next((found for found in candidates if isinstance(found, int) and found >= 0), 0)

    def _saved(self, step: str) -> dict[str, Any]:
        """The truncation or the padding in tokenizer.json."""
        return self._loaded[1][step]

    @property
    def _tokenizer(self) -> "Tokenizer":
        return self._loaded[0]

    @functools.cached_property
    def _loaded(self) -> tuple["Tokenizer", dict[str, dict[str, Any]]]:
        from tokenizers.normalizers import Lowercase, Sequence

        tokenizer = _read_tokenizer(self._file)
        saved = {"truncation": tokenizer.truncation or {}, "padding": tokenizer.padding or {}}
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # BPE's dropout is for training, and would give other tokens on each run.
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        model_type = self._config.get("model_type")
        tokenizer_config.configure(tokenizer, self.settings, self._class, model_type)
        if self._sentence.lowercase:
            others = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = Sequence([Lowercase(), *others])
        return tokenizer, saved


def _shares(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens each text may keep. Of a pair, the longer one loses its tokens first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _read_tokenizer(file: Path) -> "Tokenizer":
    from tokenizers import Tokenizer

    content = read_text(file)
    try:
        return Tokenizer.from_str(content)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(
            f"{file} is no tokenizer: {brief(error, 120)}\n"
            f"Save one with save_pretrained, which writes {TOKENIZER}."
        ) from error
