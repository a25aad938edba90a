"""Add the inputs that samples lack: a decoder's mask, positions and KV cache, and states."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ptqflow.data.feeding.batching import BATCH_NAME
from ptqflow.data.samples import Arrays, Batch, Frame
from ptqflow.graph.feeding import TOKENS, is_encoder_cache
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# Runs the float model on a feed. The second argument names the sample in messages.
Run = Callable[[Arrays, str], Arrays]
# Up to this many of a text's last tokens run one by one, to calibrate the model's KV-cache branch.
CACHED_STEPS = 4
TIME_NAME = re.compile(r".*(past|cache|seq|len|time).*", re.IGNORECASE)


def supplied(batches: Iterable[Batch], ports: list[Port], run: Run | None) -> Iterator[Batch]:
    """Add the inputs that each batch lacks. Without `run`, KV caches stay empty."""
    if any(port.role == "state" for port in ports):
        if run is None:
            raise InputError("A reader cannot carry states.\nGive the data to ptqflow.quantize.")
        batches = _with_states(batches, ports, run)
    is_logged = False
    for number, batch in enumerate(batches):
        missing = [port.name for port in ports if port.name not in batch.feed]
        if missing and not is_logged:
            log.info("Feeding %s, with every token taken as real.", listing(missing, 3))
            is_logged = True
        yield from _decoder_runs(batch, number, ports, run) if missing else [batch]


def takes_one_token(ports: list[Port]) -> bool:
    is_single = any(port.name == TOKENS and port.shape and port.shape[1] == 1 for port in ports)
    return is_single and any(port.role == "cache" for port in ports)


def _with_states(batches: Iterable[Batch], ports: list[Port], run: Run) -> Iterator[Batch]:
    """Feed each frame the states that the float model computed from the previous frame.

    A frame is one batch of a stream. A new sequence of frames starts at a batch that has `frame`
    set, or for which the data supplies states that are all zero.
    """
    states = [port for port in ports if port.role == "state"]
    sources, frame, carried = {port.name: port.source for port in states}, None, Arrays()
    for batch in batches:
        from_data = {name: batch.feed[name] for name in sources if name in batch.feed}
        is_reset = from_data and not any(array.any() for array in from_data.values())
        if frame is None or batch.frame or is_reset:
            frame = Frame(frame.sequence + 1 if frame else 0, 0, sources)
            carried = {p.name: initial_value(p, 1) for p in states if p.name not in from_data}
            carried |= from_data
        else:
            frame = frame._replace(number=frame.number + 1)
        feed = with_auxiliary_inputs(batch.feed | carried, ports)
        yield dataclasses.replace(batch, feed=feed, frame=frame)
        outputs = run(feed, batch.names[0])
        carried = {name: outputs[source] for name, source in sources.items()}


def _decoder_runs(batch: Batch, number: int, ports: list[Port], run: Run | None) -> Iterator[Batch]:
    """Yield the decoder runs for one batch of tokens.

    One run over all tokens gives the same activations as one run for each token. So the text is
    split only if the model takes a single token, or has a separate branch for a filled cache.
    """
    tokens, caches = batch.feed[TOKENS], [port for port in ports if port.role == "cache"]
    count, sources = tokens.shape[1], {port.name: port.source for port in caches}
    cuts = [0, count]
    if sources.keys().isdisjoint(batch.feed):
        if takes_one_token(ports):
            cuts = list(range(count + 1))
        elif run and count > 1 and any(port.role == "branch" for port in ports):
            cuts = [0, *range(count - min(CACHED_STEPS, count // 2), count + 1)]
    if len(cuts) > 2 and not (run and all(sources.values())):
        cure = f"Give {listing(sources, 3)} with each sample."
        raise InputError(f"{batch.names[0]} needs a filled cache, which cannot be made.\n{cure}")
    absent = [port for port in caches if port.name not in batch.feed]
    if lacking := [p.name for p in absent if is_encoder_cache(p.name) and not p.source]:
        cure = f"Give {listing(lacking, 3)} with each sample, or use the merged decoder."
        raise InputError(f"{batch.names[0]} lacks the encoder's keys and values.\n{cure}")
    carried = {port.name: initial_value(port, len(tokens)) for port in absent}
    if len(cuts) == 2:
        yield dataclasses.replace(batch, feed=with_auxiliary_inputs(batch.feed | carried, ports))
        return
    assert run is not None
    for step, (start, stop) in enumerate(itertools.pairwise(cuts)):
        piece = {TOKENS: tokens[:, start:stop]}
        for port in (port for port in ports if port.name in batch.feed):
            if port.role in ("mask", "positions"):
                # The mask also covers the cached tokens.
                first = 0 if port.role == "mask" else start
                piece[port.name] = batch.feed[port.name][..., first:stop]
        feed = with_auxiliary_inputs(batch.feed | piece | carried, ports)
        names = [f"{name}, from token {start}" if start else name for name in batch.names]
        frame = Frame(number, step, sources, tokens[:, stop : stop + 1].ravel().tolist())
        yield dataclasses.replace(batch, feed=feed, names=names, frame=frame)
        if stop < count:
            outputs = run(feed, names[0])
            if step:
                # Keep the encoder's cache from step 0, since later steps output only placeholders.
                sources = {k: source for k, source in sources.items() if not is_encoder_cache(k)}
            carried |= {name: outputs[source] for name, source in sources.items()}


def with_auxiliary_inputs(feed: Arrays, ports: list[Port]) -> Arrays:
    """Add the attention mask, positions and branch flag, and sort the feed like the ports."""
    if all(port.name in feed for port in ports):
        return {port.name: feed[port.name] for port in ports} | feed
    rows, count = feed[TOKENS].shape
    cache = next((p for p in ports if p.source and not is_encoder_cache(p.name)), None)
    axis = _time_axis(cache) if cache else None
    past = 0 if cache is None or axis is None else feed[cache.name].shape[axis]
    masks = (feed[port.name] for port in ports if port.role == "mask" and port.name in feed)
    mask = next(masks, np.ones((rows, past + count))).astype(np.int64)

    def value(port: Port) -> np.ndarray:
        if port.name in feed:
            return feed[port.name]
        if port.role == "mask":
            return mask.astype(port.dtype)
        if port.role == "branch":
            return np.full([1] * len(port.shape or ()), past > 0, port.dtype)
        if len(port.shape or ()) == 1:
            return np.arange(past, past + count, dtype=port.dtype)
        return np.array(np.maximum(mask.cumsum(1) - 1, 0)[:, -count:], port.dtype)

    return {port.name: value(port) for port in ports} | feed


def _time_axis(port: Port) -> int | None:
    """Find the dynamic axis along which a cache or state grows, if it has one."""
    free = {axis: size for axis, size in enumerate(port.shape or ()) if isinstance(size, str)}
    candidates = [axis for axis in free if not BATCH_NAME.fullmatch(free[axis])]
    named = [axis for axis in candidates if TIME_NAME.fullmatch(free[axis])]
    return next(iter(named or (candidates[-1:] if port.role == "cache" else ())), None)


def initial_value(port: Port, rows: int) -> np.ndarray:
    """Make an initial cache or state: zeros, with length 0 along an axis that grows."""
    time = _time_axis(port)
    free = [axis for axis, size in enumerate(port.shape or ()) if isinstance(size, str)]
    if port.shape is None or len(set(free) - {time}) > 1:
        cure = "Give it in the data: a cache with each sample, a state with each sequence's first."
        raise InputError(f"Input {port} has sizes that the model does not determine.\n{cure}")
    sizes = enumerate(port.shape)
    return np.zeros([n if isinstance(n, int) else rows * (a != time) for a, n in sizes], port.dtype)
