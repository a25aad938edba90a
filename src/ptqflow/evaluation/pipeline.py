"""A folder that decodes, seen as one model that turns a request into outputs.

One changed token changes all the text after it. So the quantized pipeline gives its own text, but
its logits are taken along the float pipeline's tokens (teacher forcing), through its own cache.
"""

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.folders.folder import ModelFolder
from ptqflow.folders.runners import runner_for
from ptqflow.folders.source import ONLY
from ptqflow.graph.feeding import TOKENS
from ptqflow.runtime.session import Arithmetic, Feed
from ptqflow.tasks.language import FOLLOWING, LOGITS, PROMPT, TEXT
from ptqflow.utils.parallel import ordered_map
from ptqflow.utils.progress import progress

# A decoder reads this many of a passage's last tokens one at a time, through its cache. It reads
# the others at once, as a prompt, which is dozens of times faster.
CACHED_TOKENS = 16
# Each graph's own inputs are recorded from this many requests. They serve only the report's layers.
RECORDED_REQUESTS = 2


class Pipeline:
    """A folder that runs with these `files` as its graphs: the float ones, or quantized ones."""

    def __init__(self, folder: ModelFolder, files: Mapping[str, Path]) -> None:
        self.files = dict(files)
        # An encoder-decoder writes a text for each request. A lone decoder only reads its passage.
        self.writes = folder.kind == "encoder-decoder"
        self.runner = functools.lru_cache(1)(functools.partial(runner_for, folder, self.files))
        # The prompt and the tokens of each request that was decoded, for `script` to reuse.
        self._written: dict[int, tuple[list[int], list[int]]] = {}

    def predict(
        self, requests: Samples, arithmetic: Arithmetic, label: str, along: Iterable[Arrays] = ()
    ) -> Iterator[Arrays]:
        """Yield each request's outputs. `along` has the float outputs, whose tokens to follow."""
        runner = self.runner(arithmetic, 1)

        def read(feed: Arrays) -> Arrays:
            prompt, tokens = self.script(feed)
            logits = np.concatenate(list(runner.force(feed, tokens, prompt)))
            # Some exports give only the last of the prompt's logits.
            return {LOGITS: logits, FOLLOWING: np.array(prompt + tokens)[-len(logits) :]}

        def write(feed: Arrays, expected: Arrays | None) -> Arrays:
            prompt, tokens, logits = runner.generate(feed)
            text, self._written[_key(feed)] = runner.text(tokens), (prompt, tokens)
            if expected:
                wanted = expected[PROMPT][0].tolist(), expected[FOLLOWING][0].tolist()
                if (prompt, tokens) != wanted:
                    prompt, tokens = wanted
                    logits = [rows[-1] for rows in runner.force(feed, tokens, prompt)]
            outputs = {LOGITS: logits, FOLLOWING: tokens, PROMPT: prompt, TEXT: text}
            return {name: np.array(value) for name, value in outputs.items()}

        def run(job: tuple[Batch, Arrays | None]) -> Arrays:
            outputs = write(job[0].feed, job[1]) if self.writes else read(job[0].feed)
            return {name: array[None] for name, array in outputs.items()}

        jobs = itertools.zip_longest(requests, along)
        yield from progress(ordered_map(run, jobs), label, len(requests))

    def script(self, feed: Feed) -> tuple[list[int], list[int]]:
        """A request's prompt and the tokens after it: those generated, or a passage's last ones."""
        if self.writes:
            known = self._written.get(_key(feed))
            return known or self.runner("native", 1).generate(dict(feed))[:2]
        is_real = feed.get("attention_mask", np.ones_like(feed[TOKENS]))[0] > 0
        ids = feed[TOKENS][0, is_real].tolist()
        start = len(ids) - min(CACHED_TOKENS, len(ids) // 2)
        # The token after the passage is not known.
        return ids[:start], [*ids[start:], -1]

    def record(self, requests: Samples) -> dict[str, Samples]:
        """Each graph's inputs in its first and its last run on a few requests."""
        batches = {name: list[Batch]() for name in self.files}
        first, last = dict[str, Arrays](), dict[str, Arrays]()
        runner = copy.copy(self.runner("native", 1))
        runner.watch = lambda graph, feed: (last if graph in first else first).update({graph: feed})
        for request in requests.at_most(RECORDED_REQUESTS):
            first.clear()
            last.clear()
            prompt, tokens = self.script(request.feed)
            # An answer of one token would never read the cache.
            list(runner.force(request.feed, tokens if tokens[1:] else prompt[-1:] * 2, prompt))
            for graph, feed in (*first.items(), *last.items()):
                batches[graph].append(Batch(feed, request.names, [None]))
        return {graph: Samples.write(feeds) for graph, feeds in batches.items()}


def _key(feed: Feed) -> int:
    return hash(tuple(array.tobytes() for array in feed.values()))


# What an evaluation compares: an ONNX file, or a pipeline.
Judged = Path | Pipeline


def judged_pair(
    original: Path | ModelFolder, quantized: Mapping[str, Path]
) -> tuple[Judged, Judged]:
    """The float and the quantized model. An encoder's folder is judged as its one file is."""
    if isinstance(original, Path) or original.kind == "encoder":
        return original if isinstance(original, Path) else original.entry, quantized[ONLY]
    return Pipeline(original, original.graphs), Pipeline(original, quantized)


def graphs_of(model: Judged) -> dict[str, Path]:
    return model.files if isinstance(model, Pipeline) else {ONLY: model}


def graph_samples(model: Judged, samples: Samples) -> dict[str, Samples]:
    return model.record(samples) if isinstance(model, Pipeline) else {ONLY: samples}
