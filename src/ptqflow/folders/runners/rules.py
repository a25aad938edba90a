"""The rules by which transformers' greedy `generate` picks a token, from the folder's configs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ptqflow.data.model_config import genai
from ptqflow.data.model_config.config import ModelConfig, typed, unsupported
from ptqflow.folders.folder import DecodingOptions

FILE = "generation_config.json"
# The default limit on new tokens. It holds a paragraph, and bounds the cost of a decoder's loop.
MAX_NEW_TOKENS = 128
# transformers writes this `max_length` into configs whose authors chose none.
UNCHOSEN_LENGTH = 20
POSITION_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions", "context_length")
# These keys change which token greedy decoding picks, unless they have this value.
UNFOLLOWED = {
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
}


class Rules:
    def __init__(self, config: ModelConfig, options: DecodingOptions) -> None:
        self.options, self._settings = options, dict[str, Any]()
        sections = [genai.section(config, key) for key in ("model", "search")]
        nested = typed("config.json", config.json, "decoder", dict, {})
        for section in nested, config.json, *sections, config.read(FILE):
            self._settings |= {key: value for key, value in section.items() if value is not None}
        for key, neutral in UNFOLLOWED.items():
            if self._settings.get(key, neutral) != neutral:
                cure = "Remove that key from a copy of the folder, and quantize the copy."
                raise unsupported(FILE, key, self._settings[key], cure)
        self.end_tokens = self._ids("eos_token_id")
        # Whisper's timestamps come after all its other tokens.
        self.first_timestamp = self.get("no_timestamps_token_id", int, math.inf) + 1
        # Each bad word is a list of tokens. An end token alone is never barred.
        words = filter(None, self.get("bad_words_ids", list, []))
        self._bad_words = [word for word in words if word[1:] or word[0] not in self.end_tokens]

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        return typed(FILE, self._settings, key, kind, default)

    @property
    def start_token(self) -> int:
        if not (ids := self._ids("decoder_start_token_id") or self._ids("bos_token_id")):
            cure = f"Copy {FILE} from the model's repository."
            raise unsupported(FILE, "decoder_start_token_id", None, cure)
        return ids[0]

    def max_new_tokens(self, prompt_length: int, limit: int | None) -> int:
        if (limit := limit or self.options.max_new_tokens) is None:
            # Whisper is trained to fit 30 seconds of speech into half of its positions.
            limit = max(self.get("max_target_positions", int, 0) // 2, MAX_NEW_TOKENS)
            if stated := self.get("max_new_tokens", int):
                limit = min(limit, stated)
            elif (total := self.get("max_length", int, 0)) > max(prompt_length, UNCHOSEN_LENGTH):
                limit = min(limit, total - prompt_length)
        positions = next(filter(None, (self.get(key, int) for key in POSITION_KEYS)), math.inf)
        return int(max(min(limit, positions - prompt_length), 1))

    def choose(
        self, logits: np.ndarray, sequence: list[int], begin: int, end: int, source: Any
    ) -> int:
        """Pick the token after `sequence`, whose new tokens may run from `begin` to `end`.

        `source` is the request's token ids, if it has any.
        """
        length = len(sequence)
        first, last = self._ids("forced_bos_token_id"), self._ids("forced_eos_token_id")
        if last and length == end - 1:
            return min(last)
        if first and length == 1:
            return first[0]
        scores = logits.astype(np.float32)
        if (penalty := self.get("repetition_penalty", int | float, 1)) != 1:
            used = scores[sequence]
            scores[sequence] = np.where(used < 0, used * penalty, used / penalty)
        # A token is barred if it would complete a bad word, or repeat an n-gram.
        banned = self._bad_words + _ngrams(sequence, self.get("no_repeat_ngram_size", int, 0))
        if source is not None and (size := self.get("encoder_no_repeat_ngram_size", int)):
            banned += _ngrams(source[0].tolist(), size)
        barred = [word[-1] for word in banned if sequence[length + 1 - len(word) :] == word[:-1]]
        barred += self._ids("suppress_tokens")
        if length == begin + (begin == 1 and bool(first)):
            barred += self._ids("begin_suppress_tokens")
        min_new = self.get("min_new_tokens", int)
        if length < (self.get("min_length", int, 0) if min_new is None else begin + min_new):
            barred += self.end_tokens
        scores[[token for token in barred if 0 <= token < len(scores)]] = -np.inf
        return int(scores.argmax())

    def _ids(self, key: str) -> list[int]:
        ids = self.get(key, int | list, [])
        return [ids] if isinstance(ids, int) else list(ids)


def _ngrams(tokens: Sequence[int], size: int) -> list[list[int]]:
    starts = range(len(tokens) - size + 1) if size else ()
    return [list(tokens[start : start + size]) for start in starts]
