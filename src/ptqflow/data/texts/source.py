"""Read texts through the model's tokenizer."""

import dataclasses
import functools
import logging
from collections.abc import Iterator

import numpy as np

from ptqflow.data.checks import report_broken
from ptqflow.data.entries import Entry
from ptqflow.data.feeding.supply import takes_one_token
from ptqflow.data.files.folders import is_table
from ptqflow.data.samples import Batch, Samples
from ptqflow.data.source import ReadContext, Source
from ptqflow.data.texts.chat import SERIALIZED, ChatTemplate, Conversation
from ptqflow.data.texts.files import Text, read_texts, read_whole
from ptqflow.data.texts.tokenizer import ModelTokenizer, Tokens
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# Input names in exports from PyTorch and from TensorFlow.
MASKS = ("attention_mask", "input_mask")
SEGMENTS = ("token_type_ids", "segment_ids", "input_type_ids")
# The default length of the passages that a language model's texts are cut into. It is short to
# limit time and memory.
PASSAGE_TOKENS = 128
# The truncation length if no config file states one. This is BERT's limit.
DEFAULT_MAX_TOKENS = 512
# A sample's name quotes this many characters of its text.
NAMED_CHARACTERS = 120


def text_port(ports: list[Port]) -> Port | None:
    """Find the input that takes token ids or strings, if the model has exactly one."""
    main = [port for port in ports if not port.role and port.name not in (*MASKS, *SEGMENTS)]
    if len(main) != 1:
        return None
    is_ids = main[0].dtype in ("int32", "int64") and len(main[0].shape or "??") == 2
    return main[0] if is_ids or main[0].dtype == "str" else None


class Rendered(str):
    """A conversation after its chat template was applied, so it has its special tokens already."""


class TextSource(Source):
    def __init__(self, context: ReadContext) -> None:
        super().__init__(context)
        port, recipe = text_port(context.ports), context.recipe
        assert port is not None
        self._port, self._truncated = port, list[str]()
        length = None if takes_one_token(context.ports) else (port.shape or ("?",))[-1]
        self._fixed_length = length if isinstance(length, int) else None
        self._recipe_length = recipe.max_tokens if recipe else None
        self._tokenizer_path = recipe.tokenizer if recipe else None
        self._has_mask = any(p.name in MASKS for p in context.ports)
        if port.dtype != "str":
            self._tokenizer = ModelTokenizer(context.model_config, self._tokenizer_path)

    def expand(self, entries: list[Entry], as_running_text: bool) -> list[Entry]:
        expanded, broken = list[Entry](), []
        for entry in entries:
            try:
                texts = self._texts(entry, as_running_text, len(entries) > 1)
            except InputError as error:
                broken.append(error)
                continue
            self._check_model_files(texts)
            first = len(expanded)
            for text in texts:
                try:
                    for sample in self._samples(entry, text, as_running_text):
                        expanded.append(dataclasses.replace(sample, row=len(expanded) - first))
                except InputError as error:
                    broken.append(InputError(f"{_location(entry, text)}: {error}"))
        report_broken(broken, len(broken) + len(expanded), self.context.skip_broken)
        if not expanded:
            raise InputError(f"{entries[0].path} holds no text.\nGive a file with more in it.")
        return expanded

    def load(self, entry: Entry) -> Batch:
        if isinstance(entry.content, np.ndarray):
            name, tokens = entry.origin, Tokens(entry.content, np.zeros_like(entry.content))
        else:
            name = f"{entry.origin}: {' / '.join(entry.content)[:NAMED_CHARACTERS]}"
            if self._port.dtype == "str":
                text = np.full([1] * len(self._port.shape or "?"), " ".join(entry.content))
                return self.context.checked({self._port.name: text}, None, name, entry.label)
            is_rendered, limit = isinstance(entry.content[0], Rendered), self._max_tokens
            try:
                tokens = self._tokenizer.encode(entry.content, limit, is_rendered)
            except InputError as error:
                raise InputError(f"{entry.origin}: {error}") from error
            self._truncated += [entry.origin] if tokens.is_truncated else []
        if not len(tokens.ids):
            raise InputError(f"{name} gives no tokens.\nRemove that text.")
        # Without a mask the model sees the padding, so pad as its tokenizer would.
        length = self._fixed_length or (None if self._has_mask else self._tokenizer.padded_length)
        ids, mask, segments = self._tokenizer.pad(tokens, length or 0)
        feed = {self._port.name: ids[None]} | dict.fromkeys(MASKS, mask[None])
        feed |= dict.fromkeys(SEGMENTS, segments[None])
        return self.context.checked(feed, None, name, entry.label)

    def conclude(self, samples: Samples) -> None:
        if self._truncated:
            end = "last" if self._tokenizer.side("truncation") == "left" else "first"
            cause = f"{len(self._truncated)} texts are cut to their {end} {self._max_tokens} tokens"
            log.warning("%s: %s.", cause, listing(self._truncated, 3))

    def _texts(self, entry: Entry, as_running_text: bool, is_one_of_many: bool) -> list[Text]:
        if entry.content:
            return [Text(0, entry.content)]
        if (as_running_text or is_one_of_many) and not is_table(entry.path):
            text = read_whole(entry.path)
            return [Text(0, (text,))] if text and not text.isspace() else []
        return read_texts(entry.path, completes=as_running_text)

    def _check_model_files(self, texts: list[Text]) -> None:
        """Check the chat template and tokenizer now, or skip_broken would hide their errors."""
        are_chats = {isinstance(text.parts[0], Conversation) for text in texts}
        if True in are_chats:
            _ = self._template
        if False in are_chats and self._port.dtype != "str":
            self._tokenizer.check_special_ids()

    def _samples(self, entry: Entry, text: Text, as_running_text: bool) -> Iterator[Entry]:
        parts, location = text.parts, _location(entry, text)
        if isinstance(parts[0], Conversation):
            parts = (Rendered(self._template.render(parts[0])),)
        elif any(map(SERIALIZED.match, parts)):
            cure = "Give conversations in a .jsonl file, each as a list under `messages`."
            raise InputError(f"this text is a conversation written as JSON.\n{cure}")
        if as_running_text:
            for start, ids in self._passages(parts):
                origin = f"{location}, token {start}"
                yield Entry(entry.path, entry.name, origin=origin, content=ids)
        else:
            label = entry.label if text.label is None else text.label
            yield dataclasses.replace(entry, label=label, origin=location, content=parts)

    def _passages(self, parts: tuple[str, ...]) -> Iterator[tuple[int, np.ndarray]]:
        """Cut a text into passages that do not overlap. Each starts with the BOS token, if any."""
        length = self._fixed_length or self._recipe_length or min(PASSAGE_TOKENS, self._max_tokens)
        head, tail = (np.array(ids, np.int32) for ids in self._tokenizer.special_ids)
        ids = self._tokenizer.encode_whole(" ".join(parts))
        if not isinstance(parts[0], Rendered):
            ids = np.concatenate([head, ids, tail])
        if len(ids) < (self._fixed_length or 0) and not self._has_mask:
            cause = f"this text has {len(ids)} tokens, and the model takes {length} with no mask"
            raise InputError(f"{cause}.\nJoin short texts into one .txt file.")
        if len(ids) > 1:
            yield 0, ids[:length]
        for start in range(length, len(ids), step := max(length - len(head), 1)):
            passage = np.concatenate([head, ids[start : start + step]])
            if len(passage) >= (self._fixed_length or 2):
                yield start, passage

    @functools.cached_property
    def _max_tokens(self) -> int:
        limits = self._fixed_length, self._recipe_length or self._tokenizer.max_tokens
        return min(filter(None, limits), default=DEFAULT_MAX_TOKENS)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.context.model_config, self._tokenizer_path)


def _location(entry: Entry, text: Text) -> str:
    return f"{entry.name}, line {text.line}" if text.line else entry.name
