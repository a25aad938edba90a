"""Latency, and how much of a model runs in integer kernels."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.graph.roles import INTEGER_KERNELS
from ptqflow.runtime import host
from ptqflow.runtime.session import Feed, Session

WARM_UP_RUNS = 3
# A slow model stops early, once it has had this many runs and seconds.
FEWEST_RUNS, MOST_SECONDS = 7, 20.0


def measure_latency(
    original: ir.Model | Path, quantized: ir.Model | Path, feed: Feed, runs: int, threads: int
) -> dict[str, Any]:
    """The two models take turns, so that a change in the machine's load falls on both."""
    sessions = [Session(model, threads=threads) for model in (original, quantized)]

    def milliseconds(session: Session) -> float:
        start = time.perf_counter()
        session.run(feed)
        return 1000 * (time.perf_counter() - start)

    pairs: list[list[float]] = []
    deadline = time.perf_counter() + MOST_SECONDS
    for turn in range(-WARM_UP_RUNS, runs):
        pair = list(map(milliseconds, sessions))
        pairs += [pair] if turn >= 0 else []
        if len(pairs) >= FEWEST_RUNS and time.perf_counter() > deadline:
            break
    machine = {"threads": threads, "cpu": host.cpu_name(), "host": host.name()}
    return latency_figures(pairs) | machine


def latency_figures(pairs: list[list[float]]) -> dict[str, Any]:
    """From the milliseconds of the float and the quantized model."""
    slow, fast = np.array(pairs).T
    return {
        "float_latency_ms": float(np.median(slow)),
        "latency_ms": float(np.median(fast)),
        "float_latency_p95_ms": float(np.percentile(slow, 95)),
        "latency_p95_ms": float(np.percentile(fast, 95)),
        "speedup": float(np.median(slow / fast)),
        "latency_runs": len(pairs),
    }


def count_integer_layers(model: ir.Model | Path) -> int:
    operators = host.optimized_operators(model)
    return sum(operators[kernel] for kernel in INTEGER_KERNELS)
