"""Latency, and how much of a model runs in integer kernels."""

import math
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Samples
from ptqflow.graph.roles import INTEGER_KERNELS
from ptqflow.runtime import host
from ptqflow.runtime.session import Feed, Session
from ptqflow.tasks.intervals import Z_95

WARM_UP_RUNS = 3
# A slow model stops early, once it has had this many runs and seconds.
MIN_RUNS, MAX_SECONDS = 7, 20.0
# Of the samples, in order of their size.
TYPICAL = (0.5, 0.3, 0.7, 0.1, 0.9)
# A timing is noisy if the speed-up is this unsure, or the runs waited this share of their time.
NOISY = 0.1


def typical_feeds(samples: Samples) -> list[Feed]:
    """One for each of these quantiles, or just one if they are all alike. The median is first."""
    shapes = [list(own.values()) for own in samples.shapes]
    order = sorted(range(len(shapes)), key=lambda index: sum(map(math.prod, shapes[index])))
    chosen = [order[int(share * len(order))] for share in TYPICAL]
    is_varied = any(shapes[index] != shapes[chosen[0]] for index in chosen)
    return [samples[index].feed for index in (chosen if is_varied else chosen[:1])]


def measure_latency(
    original: ir.Model | Path,
    quantized: ir.Model | Path,
    feeds: Sequence[Feed],
    runs: int,
    threads: int,
) -> dict[str, Any]:
    """The two models take turns, so that a change in the machine's load falls on both."""
    sessions = [Session(model, threads=threads) for model in (original, quantized)]

    def milliseconds(session: Session, feed: Feed) -> float:
        start = time.perf_counter()
        session.run(feed)
        return 1000 * (time.perf_counter() - start)

    deadline = time.perf_counter() + MAX_SECONDS
    for turn in range(max(WARM_UP_RUNS, len(feeds))):
        for session in sessions:
            session.run(feeds[turn % len(feeds)])
    pairs, shapes, started = list[list[float]](), [], time.process_time()
    for turn in range(runs):
        feed = feeds[turn % len(feeds)]
        pairs.append([milliseconds(session, feed) for session in sessions])
        shapes.append(_shape_text(feed))
        if len(pairs) >= MIN_RUNS and time.perf_counter() > deadline:
            break
    working, passed = 1000 * (time.process_time() - started), np.sum(pairs)
    figures = latency_figures(pairs, shapes)
    # Some systems count a process's time in steps of 16 ms.
    figures["latency_is_noisy"] |= bool(threads == 1 and working + 16 < (1 - NOISY) * passed)
    machine = {"cpu": host.cpu_name(), "host": host.name(), "machine": host.kind()}
    return figures | {"threads": threads} | machine


def latency_figures(pairs: list[list[float]], shapes: Sequence[str] = ()) -> dict[str, Any]:
    """From the milliseconds of the float and the quantized model, and each pair's input."""
    slow, fast = np.array(pairs).T
    speedups, kinds = slow / fast, np.array(shapes or [""] * len(pairs))
    by_shape = {
        str(kind): float(np.median(speedups[kinds == kind])) for kind in dict.fromkeys(kinds)
    }
    # The median's 95% interval, by ranks. What the shapes differ by is no noise.
    scatter = np.sort(speedups / [by_shape[kind] for kind in kinds])
    rank = max(math.floor((len(pairs) - Z_95 * math.sqrt(len(pairs))) / 2), 0)
    speedup, low, high = float(np.median(speedups)), float(scatter[rank]), float(scatter[-1 - rank])
    figures = {
        "float_latency_ms": float(np.median(slow)),
        "latency_ms": float(np.median(fast)),
        "float_latency_p95_ms": float(np.percentile(slow, 95)),
        "latency_p95_ms": float(np.percentile(fast, 95)),
        "speedup": speedup,
        "speedup_low": speedup * low,
        "speedup_high": speedup * high,
        "latency_is_noisy": high - low > NOISY,
        "latency_runs": len(pairs),
    }
    order = sorted(by_shape, key=lambda kind: list(map(int, re.findall(r"\d+", kind))))
    timed = [{"shape": kind, "speedup": round(by_shape[kind], 2)} for kind in order]
    return figures | ({"latency_shapes": timed} if shapes else {})


def _shape_text(feed: Feed) -> str:
    """A cache has many inputs of one shape."""
    texts = dict.fromkeys("x".join(map(str, array.shape)) for array in feed.values() if array.ndim)
    return " + ".join(list(texts)[:3]) or "one value"


def count_integer_layers(model: ir.Model | Path) -> int:
    operators = host.optimized_operators(model)
    return sum(operators[kernel] for kernel in INTEGER_KERNELS)
