"""Measure the latency of a quantized model beside its float model, on this machine."""

import functools
import math
import re
import time
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import scipy

from ptqflow.data.samples import Arrays, Samples
from ptqflow.evaluation.accuracy import Figures
from ptqflow.evaluation.pipeline import Pipeline
from ptqflow.folders.runners import Runner
from ptqflow.runtime import host
from ptqflow.runtime.session import Feed, Session

T = TypeVar("T")

# A session's first runs allocate memory and fill caches, so they are not timed.
WARM_UP_RUNS = 3
# Timing stops early after MAX_SECONDS, but always makes MIN_RUNS runs for a confidence interval.
MIN_RUNS, MAX_SECONDS = 7, 20.0
# A request to a pipeline is dozens of runs, so fewer are timed, and none is spent on warming up.
DECODING_SECONDS = 5.0
# Inputs of varying size are timed at these quantiles of their size, the median first.
SIZE_QUANTILES = (0.5, 0.3, 0.7, 0.1, 0.9)
# A timing is flagged as noisy in two cases: the speed-up's confidence interval is wider than this
# share of the speed-up, or the runs waited for the CPU for more than this share of their time.
MAX_NOISE = 0.1
# Some systems count a process's CPU time in steps of this size.
CPU_CLOCK_STEP_MS = 16


def typical_feeds(samples: Samples) -> list[Feed]:
    """Pick the inputs to time: one for each of SIZE_QUANTILES, or just one if all shapes agree."""
    shapes = [list(by_input.values()) for by_input in samples.shapes]
    by_size = sorted(range(len(shapes)), key=lambda index: sum(map(math.prod, shapes[index])))
    chosen = [by_size[int(quantile * len(by_size))] for quantile in SIZE_QUANTILES]
    is_varied = any(shapes[index] != shapes[chosen[0]] for index in chosen)
    return [samples[index].feed for index in (chosen if is_varied else chosen[:1])]


def measure_latency(
    original: Path, quantized: Path, feeds: Sequence[Feed], runs: int, threads: int
) -> Figures:
    sessions = [Session(model, threads=threads) for model in (original, quantized)]
    return time_runs([session.run for session in sessions], feeds, runs, threads)


def time_runs(
    models: Sequence[Callable[[Feed], object]], feeds: Sequence[Feed], runs: int, threads: int
) -> Figures:
    deadline = time.perf_counter() + MAX_SECONDS
    for turn in range(max(WARM_UP_RUNS, len(feeds))):
        for model in models:
            model(feeds[turn % len(feeds)])
    return _in_turns(models, [(_shape_text(feed), feed) for feed in feeds], runs, threads, deadline)


def measure_decoding(
    original: Pipeline, quantized: Pipeline, feeds: Sequence[Feed], runs: int, threads: int
) -> Figures:
    """Time both pipelines on the same tokens: in all, the encoder or the prompt, and the steps."""
    scripts = [(dict(feed), *original.script(feed)) for feed in feeds]
    # For each run: the prompt's tokens, the steps, and the milliseconds of both.
    laps = list[tuple[int, int, float, float]]()

    def decode(runner: Runner, script: tuple[Arrays, list[int], list[int]]) -> None:
        feed, prompt, tokens = script
        ends = [time.perf_counter() for _ in chain([None], runner.force(feed, tokens, prompt))]
        first, rest = 1000 * np.diff([ends[0], ends[1], ends[-1]])
        laps.append((len(prompt), len(tokens) - 1, first, rest))

    runners = [pipeline.runner("native", threads) for pipeline in (original, quantized)]
    cases = [(f"{_shape_text(s[0], 1)} with {len(s[2]) - 1} steps", s) for s in scripts]
    models = [functools.partial(decode, runner) for runner in runners]
    figures = _in_turns(models, cases, runs, threads, time.perf_counter() + DECODING_SECONDS)
    # Each has a row for each turn, and a column for each model.
    prompts, steps, first_ms, steps_ms = np.reshape(laps, (-1, 2, 4)).transpose(2, 0, 1)
    parts = {"first_token_ms": first_ms} if original.writes else {}
    parts |= {} if original.writes else {"prompt_tokens_per_s": first_ms / prompts}
    if len(step_ms := (steps_ms / np.maximum(steps, 1))[steps[:, 0] > 0]):
        parts["tokens_per_s"] = step_ms
    for key, ms in parts.items():
        medians = np.median(ms if key.endswith("_ms") else 1000 / ms, 0).tolist()
        figures |= dict(zip((f"float_{key}", key), medians, strict=True))
        figures[f"{key}_speedup"] = float(np.median(ms[:, 0] / ms[:, 1]))
    if not original.writes and len(step_ms):
        # A decoder's user waits for each new token, so its latency is that of one step.
        of_steps = latency_figures(step_ms.tolist())
        of_steps["latency_is_noisy"] |= figures["latency_is_noisy"]
        if "speedup_at_most" in figures:
            at_most = max(figures["speedup_at_most"], of_steps["speedup_high"])
            figures["speedup_at_most"] = at_most
        del figures["latency_shapes"]
        return figures | of_steps
    return figures | {"latency_steps": int(np.median(steps))}


def _in_turns(
    models: Sequence[Callable[[T], object]],
    cases: Sequence[tuple[str, T]],
    runs: int,
    threads: int,
    deadline: float,
) -> Figures:
    """Time two models in turns, so that a change in load affects both. A case has a description."""
    # Each model's time on the CPU, which leaves out any wait for other processes.
    worked = dict.fromkeys(models, 0.0)

    def milliseconds(model: Callable[[T], object], case: T) -> float:
        work_start, start = time.thread_time(), time.perf_counter()
        model(case)
        end = time.perf_counter()
        worked[model] += 1000 * (time.thread_time() - work_start)
        return 1000 * (end - start)

    pairs, shapes, cpu_start = list[list[float]](), [], time.process_time()
    for turn in range(runs):
        shape, case = cases[turn % len(cases)]
        pairs.append([milliseconds(model, case) for model in models])
        shapes.append(shape)
        if len(pairs) >= MIN_RUNS and time.perf_counter() > deadline:
            break
    cpu_ms, wall_ms = 1000 * (time.process_time() - cpu_start), float(np.sum(pairs))
    waited = threads == 1 and cpu_ms + CPU_CLOCK_STEP_MS < (1 - MAX_NOISE) * wall_ms
    figures = latency_figures(pairs, shapes)
    figures["latency_is_noisy"] |= waited
    figures["threads"] = threads
    # With more threads, the wait for a busy core cannot be told from work.
    if threads == 1 and (at_most := highest_speedup(figures, pairs, *worked.values())):
        figures["speedup_at_most"] = at_most
    return figures | {"cpu": host.cpu_name(), "host": host.name(), "machine": host.kind()}


def highest_speedup(
    figures: Figures, pairs: list[list[float]], float_cpu_ms: float, cpu_ms: float
) -> float | None:
    """The best that can be said of a speed-up, or None if the timing is too short to say.

    Load can bend the median and its interval, but hardly the fastest runs or the time on the CPU.
    """
    if len(pairs) < MIN_RUNS or not (float_cpu_ms and cpu_ms):
        return None
    fastest_float, fastest = np.min(pairs, axis=0)
    return float(max(figures["speedup_high"], fastest_float / fastest, float_cpu_ms / cpu_ms))


def latency_figures(pairs: list[list[float]], shapes: Sequence[str] = ()) -> Figures:
    """Summarize [float ms, quantized ms] pairs. `shapes` describes the input of each pair."""
    float_ms, quantized_ms = np.array(pairs).T
    speedups, groups = float_ms / quantized_ms, np.array(shapes or [""] * len(pairs))
    by_shape = {str(s): float(np.median(speedups[groups == s])) for s in dict.fromkeys(groups)}
    # Each input shape has its own speed-up. Divide that out, since it is not timing noise.
    relative = speedups / [by_shape[shape] for shape in groups]
    # The median's 95% confidence interval. With under six runs it is NaN, so use the min and max.
    low, high = scipy.stats.quantile_test(relative).confidence_interval(0.95)
    low, high = float(np.fmax(low, relative.min())), float(np.fmin(high, relative.max()))
    speedup = float(np.median(speedups))
    figures: Figures = {
        "float_latency_ms": float(np.median(float_ms)),
        "latency_ms": float(np.median(quantized_ms)),
        "float_latency_p95_ms": float(np.percentile(float_ms, 95)),
        "latency_p95_ms": float(np.percentile(quantized_ms, 95)),
        "speedup": speedup,
        "speedup_low": speedup * low,
        "speedup_high": speedup * high,
        "latency_is_noisy": high - low > MAX_NOISE,
        "latency_runs": len(pairs),
    }
    if shapes:
        ascending = sorted(by_shape, key=lambda shape: list(map(int, re.findall(r"\d+", shape))))
        timed = [{"shape": shape, "speedup": round(by_shape[shape], 2)} for shape in ascending]
        figures["latency_shapes"] = timed
    return figures


def _shape_text(feed: Feed, count: int = 3) -> str:
    """Describe a feed as "1x3x224x224". List at most `count` shapes, and each only once."""
    texts = dict.fromkeys("x".join(map(str, array.shape)) for array in feed.values() if array.ndim)
    return " + ".join(list(texts)[:count]) or "one value"
