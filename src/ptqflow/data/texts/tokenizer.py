"""A model's tokenizer, set up as transformers and sentence-transformers would set it up."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers

from ptqflow.data.files.text import read_text
from ptqflow.data.model_config import genai, sentence, tokenizer_config
from ptqflow.data.model_config.config import ModelConfig, typed, unsupported
from ptqflow.data.model_config.tokenizer_config import FILE as CONFIG_FILE
from ptqflow.utils.errors import InputError, brief

TOKENIZER = "tokenizer.json"
# These models number positions from 2, so they take two tokens fewer than max_position_embeddings.
OFFSET_POSITIONS = "roberta xlm-roberta xlm-roberta-xl camembert mpnet longformer".split()
# XLNet's tokenizer gives padding this segment id (token type). Other tokenizers give it 0.
XLNET_PADDING_SEGMENT = 3
# Marks where a text's tokens go between the special tokens. No real token has this id.
PLACEHOLDER_ID = 2**32 - 1
# A tokenizer's memory grows with its input, so long texts are split, at a space if possible.
PIECE = re.compile(r".{1,65536}\Z|.{1,65536}(?<=\S)(?= \S)|.{1,65536}", re.DOTALL)
# How many characters of a long text to tokenize first. This doubles until there are enough tokens.
MIN_WINDOW = 4096
# A text that needs more characters per token, such as a long run of blanks, is refused.
MAX_CHARACTERS_PER_TOKEN = 128
# The spaces that transformers' clean_up_tokenization_spaces removes from a decoded text.
SPARE_SPACE = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")


class Tokens(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray
    is_truncated: bool = False


class ModelTokenizer:
    def __init__(self, config: ModelConfig, path: str | None = None) -> None:
        """`path` names a tokenizer.json to use instead of the one beside the model."""
        self._tokenizer = tokenizer = _load(config, path)
        self._config_json = genai.text_config(config) | config.json
        self._sentence = sentence.read_text_settings(config)
        self.settings = tokenizer_config.read_settings(config, path)
        self._class = tokenizer_config.class_name(self.settings, self._config_json)
        self.settings |= self._sentence.tokenizer_arguments
        tokenizer_config.check_keys(self.settings, self._class)
        # The settings that tokenizer.json was saved with.
        self._saved = {"truncation": tokenizer.truncation or {}, "padding": tokenizer.padding or {}}
        model_type = self._config_json.get("model_type")
        tokenizer_config.configure(tokenizer, self.settings, self._class, model_type)
        if self._sentence.lowercase:
            others = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])

    @property
    def max_tokens(self) -> int | None:
        """The length to which the model's library truncates texts, if its files state one."""
        if self._sentence.max_tokens:
            return self._sentence.max_tokens
        config = self._config_json
        positions = config.get("max_position_embeddings", config.get("n_positions"))
        if isinstance(positions, int) and config.get("model_type") in OFFSET_POSITIONS:
            positions -= 2
        key = "model_max_length" if "model_max_length" in self.settings else "max_len"
        stated = typed(CONFIG_FILE, self.settings, key, int | float), positions
        # transformers writes 1e30 where it knows of no limit.
        known = [int(n) for n in stated if isinstance(n, int | float) and 0 < n < 1e9]
        # As in transformers, tokenizer.json's max_length counts only without a tokenizer config.
        saved = None if self.settings else self._saved["truncation"].get("max_length")
        return min(known, default=saved)

    @property
    def padded_length(self) -> int | None:
        """The length that tokenizer.json pads to, or None if a tokenizer config overrides it."""
        return None if self.settings else self._saved["padding"].get("length")

    def side(self, step: str) -> str:
        """Return the side, left or right, on which "padding" or "truncation" happens."""
        is_left = step == "padding" and self._class in tokenizer_config.PADS_LEFT
        default = self._saved[step].get("direction", "left" if is_left else "right")
        side = self.settings.get(f"{step}_side") or default
        if side not in ("left", "right"):
            raise unsupported(CONFIG_FILE, f"{step}_side", side, "Valid values: left, right.")
        return str(side)

    def encode(self, parts: Sequence[str], limit: int, is_rendered: bool = False) -> Tokens:
        # Truncate by hand, since `tokenizers` would keep all the cut-off tokens in memory.
        side, room = self.side("truncation"), limit
        if not is_rendered:
            parts = [self._sentence.prompt + parts[0], *parts[1:]]
            room -= self._tokenizer.num_special_tokens_to_add(len(parts) > 1)
        if room < len(parts):
            raise InputError(f"{limit} tokens leave no room for text.\nRaise max_tokens.")
        encoded, lengths = zip(*(self._enough_ids(part, room, side) for part in parts), strict=True)
        kept = [
            ids[max(len(ids) - count, 0) :] if side == "left" else ids[:count]
            for ids, count in zip(encoded, _token_budgets(lengths, room), strict=True)
        ]
        ids, segments = np.array([n for part in kept for n in part], np.int64), None
        if not is_rendered:
            framed, segments = self._layout([len(part) for part in kept])
            framed[framed == PLACEHOLDER_ID] = ids
            ids = framed
        names = typed(CONFIG_FILE, self.settings, "model_input_names", list, ["token_type_ids"])
        if segments is None or "token_type_ids" not in names:
            segments = np.zeros_like(ids)
        return Tokens(ids, segments, sum(lengths) > room)

    def encode_whole(self, text: str) -> np.ndarray:
        """Tokenize a text of any length, without special tokens."""
        pieces = []
        for match in PIECE.finditer(text):
            # Some tokenizers treat a text's start specially, by adding a space marker. To prevent
            # that in later pieces, prepend a dummy word and then drop its tokens.
            word = "a" if match.start() and match[0].startswith(" ") else ""
            pieces.append(np.array(self._ids(word + match[0])[len(self._ids(word)) :], np.int32))
        return np.concatenate(pieces)

    def pad(self, tokens: Tokens, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pad to `length`, and return the ids, the attention mask and the segment ids."""
        missing = max(length - len(tokens.ids), 0)
        gap = (missing, 0) if self.side("padding") == "left" else (0, missing)
        segment = XLNET_PADDING_SEGMENT if self._class == "xlnet" else 0
        ids = np.pad(tokens.ids, gap, constant_values=self._padding_id)
        segments = np.pad(tokens.segments, gap, constant_values=segment)
        return ids, np.pad(np.ones_like(tokens.ids), gap), segments

    @functools.cached_property
    def special_ids(self) -> tuple[list[int], list[int]]:
        """The ids of the special tokens that go before a text, and of those that go after it."""
        ids = self._layout([1])[0].tolist()
        start = ids.index(PLACEHOLDER_ID)
        return ids[:start], ids[start + 1 :]

    def check_special_ids(self) -> None:
        """Refuse a config that contradicts tokenizer.json on adding BOS or EOS.

        transformers 4 and 5 resolve such a conflict differently, so neither choice is safe.
        """
        if self._class in tokenizer_config.FIXED_SPECIAL_TOKENS:
            return
        named = tokenizer_config.special_tokens(self.settings)
        for name, added in zip(("bos_token", "eos_token"), self.special_ids, strict=True):
            wanted = typed(CONFIG_FILE, self.settings, f"add_{name}", bool)
            if name in named:
                is_added = self._tokenizer.token_to_id(named[name]) in added
            else:
                is_added = bool(wanted and added)
            if wanted not in (None, is_added):
                key = f"add_{name}, unlike {TOKENIZER},"
                raise unsupported(CONFIG_FILE, key, wanted, tokenizer_config.SAVE_AGAIN)

    def prompt_length(self) -> int:
        if not self._sentence.prompt:
            return 0
        return len(self.special_ids[0]) + len(self.encode_whole(self._sentence.prompt))

    def _layout(self, lengths: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Add special tokens to dummy texts of these lengths. Return the ids and segment ids."""
        blanks = [Encoding() for _ in lengths]
        for segment, (blank, length) in enumerate(zip(blanks, lengths, strict=True)):
            blank.pad(length, pad_id=PLACEHOLDER_ID, pad_type_id=segment)
        framed = self._tokenizer.post_process(blanks[0], blanks[1] if blanks[1:] else None)
        return np.array(framed.ids, np.int64), np.array(framed.type_ids, np.int64)

    def _enough_ids(self, text: str, count: int, side: str) -> tuple[list[int], int]:
        """Tokenize only as much text as truncating to `count` tokens needs.

        Return those ids, and an estimate of the whole text's token count.
        """

        def ids_of(size: int) -> list[int]:
            return self._ids(text[-size:] if side == "left" else text[:size])

        size = max(MIN_WINDOW, count)
        while 2 * size < len(text):
            if len(ids_of(size)) > count:
                # Read twice as much, since the tokens near the cut may be wrong.
                ids = ids_of(2 * size)
                return ids, len(ids) * len(text) // (2 * size)
            if size > count * MAX_CHARACTERS_PER_TOKEN:
                cause = f"{size:,} characters of this text give under {count} tokens"
                raise InputError(f"{cause}.\nRemove what is not words from it.")
            size *= 2
        ids = self._ids(text)
        return ids, len(ids)

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @functools.cached_property
    def _padding_id(self) -> int:
        find = self._tokenizer.token_to_id
        candidates = (
            find(tokenizer_config.special_tokens(self.settings).get("pad_token", "")),
            self._saved["padding"].get("pad_id"),
            *map(find, ("<pad>", "[PAD]")),
            self._config_json.get("pad_token_id"),
        )
        return next((n for n in candidates if isinstance(n, int) and n >= 0), 0)


def text_decoder(config: ModelConfig) -> Callable[[list[int]], str]:
    """Return a function from token ids to text, which leaves out the special tokens."""
    tokenizer = _load(config, None)
    cleans_up = tokenizer_config.read_settings(config, None).get("clean_up_tokenization_spaces")

    def decode(ids: list[int]) -> str:
        text: str = tokenizer.decode(ids, skip_special_tokens=True)
        return SPARE_SPACE.sub("", text).replace(" ' ", "'") if cleans_up else text

    return decode


def _load(config: ModelConfig, path: str | None) -> Tokenizer:
    if (file := config.find(TOKENIZER, path)) is None:
        cause = f"Texts need the model's {TOKENIZER}, and there is none beside {config}"
        raise InputError(f"{cause}.\nPut it there, or give its path as the recipe's tokenizer.")
    content = read_text(file)
    try:
        return Tokenizer.from_str(content)
    except Exception as error:  # The library raises nothing narrower.
        cure = f"Save one with save_pretrained, which writes {TOKENIZER}."
        raise InputError(f"{file} is not a tokenizer: {brief(error, 120)}\n{cure}") from error


def _token_budgets(lengths: Sequence[int], room: int) -> list[int]:
    """Divide `room` tokens among the texts. In a pair, the longer one is truncated first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
