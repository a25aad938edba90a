"""Run an encoder once, or decode token by token with a KV cache."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptqflow.data.feeding.supply import initial_value, takes_one_token, with_auxiliary_inputs
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.genai import with_cache_sizes
from ptqflow.data.samples import Arrays
from ptqflow.data.texts.tokenizer import text_decoder
from ptqflow.folders.folder import ModelFolder
from ptqflow.folders.runners.rules import Rules
from ptqflow.folders.runners.whisper import is_whisper, whisper_prompt
from ptqflow.graph.feeding import TOKENS, fed_ports, is_encoder_cache, present_name
from ptqflow.graph.files import load_model
from ptqflow.graph.signature import Port
from ptqflow.runtime.session import Arithmetic, Model, Session
from ptqflow.utils.errors import InputError, listing

MASK = "attention_mask"
# Is called before each run with the graph's name and its feed, whose arrays never change later.
Watch = Callable[[str, Arrays], None]
# Gives a decoder its next tokens, and returns their logits, as tokens x vocabulary.
Step = Callable[[Sequence[int]], np.ndarray]


class Generated(NamedTuple):
    # The tokens that the decoder started from.
    prompt: list[int]
    # The new tokens, with the end token if the decoder reached one.
    tokens: list[int]
    # The logits from which each new token was chosen, as the model gave them.
    logits: list[np.ndarray]


class Runner:
    """Runs an encoder, or continues a request's tokens with a decoder. Threads may share one."""

    def __init__(
        self,
        folder: ModelFolder,
        models: Mapping[str, Model] | None = None,
        arithmetic: Arithmetic = "native",
        threads: int = 1,
        watch: Watch | None = None,
    ) -> None:
        self.folder, self.watch, self.config = folder, watch, ModelConfig(folder.entry)
        self.sessions, self.ports = dict[str, Session](), dict[str, list[Port]]()
        for name, model in {**folder.graphs, **(models or {})}.items():
            self.sessions[name] = Session(model, threads=threads, arithmetic=arithmetic)
            ports = fed_ports(load_model(model) if isinstance(model, Path) else model)
            fed = (port for port in ports if port.role not in ("pinned", "optional"))
            self.ports[name] = [with_cache_sizes(port, self.config) for port in fed]

    def run(self, graph: str, feed: Arrays) -> Arrays:
        if self.watch:
            self.watch(graph, feed)
        return self.sessions[graph].run(feed, "a request")

    def generate(self, feed: Arrays, limit: int | None = None) -> Generated:
        """Decode one request greedily. `limit` replaces the folder's limit on new tokens."""
        context = self._context(feed)
        prompt, step = self._prompt(feed, context), self._start(context)
        end = len(prompt) + self.rules.max_new_tokens(len(prompt), limit)
        sequence, logits = list(prompt), [step(prompt)[-1]]
        while True:
            token = self.rules.choose(logits[-1], sequence, len(prompt), end, feed.get(TOKENS))
            sequence.append(token)
            if token in self.rules.end_tokens or len(sequence) == end:
                return Generated(prompt, sequence[len(prompt) :], logits)
            logits.append(step([token])[-1])

    def force(
        self, feed: Arrays, tokens: Sequence[int], prompt: Sequence[int] | None = None
    ) -> Iterator[np.ndarray]:
        """Decode as if `tokens` were chosen, and yield logits whose last row predicts each of them.

        The first item has a row for each of the prompt's tokens, and takes the time of the encoder
        and the prompt. Each other item is one step.
        """
        context = self._context(feed)
        step = self._start(context)
        yield step(self._prompt(feed, context) if prompt is None else prompt)
        for token in tokens[:-1]:
            yield step([token])

    def text(self, tokens: Sequence[int]) -> str:
        return self._text_decoder([token for token in tokens if token < self.rules.first_timestamp])

    @functools.cached_property
    def rules(self) -> Rules:
        return Rules(self.config, self.folder.decoding)

    @functools.cached_property
    def _text_decoder(self) -> Callable[[list[int]], str]:
        return text_decoder(self.config)

    def _context(self, feed: Arrays) -> Arrays:
        """Return the decoder's inputs that stay the same at every step."""
        if (rows := len(next(iter(feed.values())))) != 1:
            cause = f"{self.folder.entry.name} gets {rows} requests at once, and decoding takes one"
            raise InputError(f"{cause}.\nExport the model with a dynamic batch size.")
        return {}

    def _prompt(self, feed: Arrays, context: Arrays) -> list[int]:
        tokens = feed[TOKENS][0]
        is_real = feed.get(MASK, np.ones((1, len(tokens))))[0, -len(tokens) :] > 0
        return list(tokens[is_real].tolist())

    def _start(self, context: Arrays) -> Step:
        """Begin a sequence with an empty cache. The arrays of the cache are passed on uncopied."""
        decoders = [name for name in self.sessions if name != "encoder"]
        first, later = decoders[0], decoders[-1]
        outputs = self.sessions[first].output_names
        sources = {
            port.name: port.source or present_name(port.name, outputs)
            for port in self.ports[later]
            if port.role == "cache"
        }
        if unpaired := [name for name, source in sources.items() if not source]:
            raise self._cannot_feed(later, unpaired)
        # The encoder's keys and values come from the first step. Later steps output placeholders.
        growing = {name: source for name, source in sources.items() if not is_encoder_cache(name)}
        empty = {p.name: initial_value(p, 1) for p in self.ports[first] if p.role == "cache"}
        known, seen = context | empty, list[int]()

        def step(tokens: Sequence[int]) -> np.ndarray:
            graph, updated = (later, growing) if seen else (first, sources)
            seen.extend(tokens)
            # A decoder without a cache reads the whole sequence again.
            known[TOKENS] = np.array([tokens if sources else seen])
            results = self.run(graph, self._feed(graph, known))
            known.update({name: results[source] for name, source in updated.items()})
            return np.asarray(results.get("logits", results[outputs[0]])[0, -len(tokens) :])

        if takes_one_token(self.ports[first]):
            return lambda tokens: np.concatenate([step([token]) for token in tokens])
        return step

    def _feed(self, graph: str, known: Arrays) -> Arrays:
        ports = self.ports[graph]
        if lacking := [p.name for p in ports if not p.role and p.name not in known]:
            raise self._cannot_feed(graph, lacking)
        feed = {p.name: np.asarray(known[p.name], p.dtype) for p in ports if p.name in known}
        return with_auxiliary_inputs(feed, ports)

    def _cannot_feed(self, graph: str, names: list[str]) -> InputError:
        cause = f"{self.folder.graphs[graph].name} takes {listing(names, 3)}"
        cure = "Record your own pipeline with ptqflow.record, and quantize each file by itself."
        return InputError(f"{cause}, which decoding does not give.\n{cure}")


class EncoderDecoder(Runner):
    """Encodes a request once, and decodes from the start token."""

    def _context(self, feed: Arrays) -> Arrays:
        context, outputs = super()._context(feed), self.run("encoder", feed)
        states = outputs.get("last_hidden_state", next(iter(outputs.values())))
        mask = feed.get(MASK, np.ones(states.shape[:2]))
        return context | {"encoder_hidden_states": states, "encoder_attention_mask": mask}

    def _prompt(self, feed: Arrays, context: Arrays) -> list[int]:
        start = [self.rules.start_token]
        if not is_whisper(self.config):
            return start
        return start + whisper_prompt(self.rules, lambda: self._start(context)(start)[-1])


def runner_for(
    folder: ModelFolder,
    models: Mapping[str, Model] | None = None,
    arithmetic: Arithmetic = "native",
    threads: int = 1,
    watch: Watch | None = None,
) -> Runner:
    """Load a folder. `models` replaces its float files, by graph name."""
    kind = EncoderDecoder if folder.kind == "encoder-decoder" else Runner
    return kind(folder, models, arithmetic, threads, watch)
