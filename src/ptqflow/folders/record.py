"""Record the inputs that reach each graph of a folder, as its calibration samples.

A decoder's run over a whole sequence has the same activations as one cached step for each token.
So each request is stored once, as such a run (teacher forcing). Storing every step would repeat the
cache for each token. The graph that reads the cache gets only a few real steps, since it takes its
weights and ranges from the graph that starts the cache (`quantizer/cached_steps.py`).
"""

import copy
import heapq
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ptqflow.data.checks import FEW_SAMPLES
from ptqflow.data.feeding.supply import with_auxiliary_inputs
from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.folders.folder import ModelFolder
from ptqflow.folders.runners import Runner, runner_for
from ptqflow.graph.feeding import TOKENS, fed_ports
from ptqflow.graph.files import load_model
from ptqflow.utils.errors import InputError
from ptqflow.utils.parallel import ordered_map
from ptqflow.utils.progress import progress

# The roles of the inputs that depend on the number of tokens.
BY_TOKEN = ("mask", "positions")


def record(folder: ModelFolder, requests: Samples, into: Path | None = None) -> dict[str, Samples]:
    """Return each graph's samples. Those that are not `requests` are stored in `into`/NAME."""
    samples = dict.fromkeys(folder.graphs, requests)
    if len(samples) == 1 and all(p.role != "branch" for p in fed_ports(load_model(folder.entry))):
        return samples
    runner, graphs = runner_for(folder), list[str]()
    # Each step holds a whole cache, so only as many are kept as calibration needs at the least.
    shares = np.diff(np.arange(len(requests) + 1) * FEW_SAMPLES // len(requests))

    def runs_of(index: int) -> list[tuple[str, Batch]]:
        return _runs(copy.copy(runner), requests[index], int(shares[index]), index)

    def batches() -> Iterator[Batch]:
        for runs in progress(ordered_map(runs_of, range(len(requests))), "Decoding", len(requests)):
            graphs.extend(graph for graph, _ in runs)
            yield from (batch for _, batch in runs)

    recorded = Samples.write(batches())
    if unreached := samples.keys() - {"encoder", *graphs}:
        cause = f"Decoding never reached {folder.graphs[unreached.pop()].name}"
        raise InputError(f"{cause}: each request ended at its first token.\nGive longer requests.")
    for name in dict.fromkeys(graphs):
        samples[name] = recorded.select(n for n, graph in enumerate(graphs) if graph == name)
        if into:
            samples[name] = Samples.write(samples[name], folder=into / name)
            samples[name].save_index(into / name)
    return samples


def _runs(runner: Runner, request: Batch, count: int, seed: int) -> list[tuple[str, Batch]]:
    """Decode a request. Return its run over all tokens, and `count` random steps, by graph."""
    decoders = [name for name in runner.ports if name != "encoder"]
    first, last = decoders[0], decoders[-1]
    ports, shuffle = runner.ports[first], random.Random(seed)
    start, steps = Arrays(), list[tuple[float, Arrays]]()

    def watch(graph: str, feed: Arrays) -> None:
        if any(port.role == "cache" and feed[port.name].size for port in runner.ports[graph]):
            steps[:] = heapq.nsmallest(count, [*steps, (shuffle.random(), feed)])
        elif graph == first:
            start.update({p.name: feed[p.name] for p in ports if p.role not in BY_TOKEN})

    runner.watch, whole = watch, request
    if runner.folder.kind == "decoder":  # The text itself gives the tokens.
        text = request.feed[TOKENS][0].tolist()
        if count and (prompt := text[:-count] or text[:1]):
            list(runner.force(request.feed, [*text[len(prompt) :], text[-1]], prompt))
    else:
        prompt, tokens, _ = runner.generate(request.feed)
        start[TOKENS] = np.array([prompt + tokens[:-1]], start[TOKENS].dtype)
        whole = Batch(with_auxiliary_inputs(start, ports), request.names, [None])
    # The steps keep the request's name, so that they do not count as samples of their own.
    return [(first, whole), *((last, Batch(feed, request.names, [None])) for _, feed in steps)]
