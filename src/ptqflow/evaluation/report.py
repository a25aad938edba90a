"""Evaluate a quantized model beside its float model, and word the result."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ptqflow.base.errors import InputError, listing
from ptqflow.base.options import Count
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison, Reference
from ptqflow.evaluation.chance import is_near_chance, warn_of_wrong_labels
from ptqflow.evaluation.runtimes import RuntimeOptions, describe_runtime, run_in_vendors_runtime
from ptqflow.evaluation.speed import count_integer_layers, measure_latency
from ptqflow.evaluation.task import Task
from ptqflow.evaluation.verify import warn_if_unfaithful
from ptqflow.graph.files import model_files
from ptqflow.runtime.observe import predict
from ptqflow.runtime.session import SIMULATED
from ptqflow.targets import TARGETS, arithmetic_for

log = logging.getLogger(__name__)

Figures = dict[str, Any]

# key, title, format
ROWS = (
    ("top1", "Top-1 (%)", ".2f"),
    ("top5", "Top-5 (%)", ".2f"),
    ("map", "mAP", ".2f"),
    ("map50", "mAP at IoU 0.5", ".2f"),
    ("metric", "Metric", ".4g"),
    ("agreement", "Top-1 agreement (%)", ".2f"),
    ("sqnr_db", "Output SQNR (dB)", ".1f"),
    ("size_mb", "Size (MB)", ".2f"),
    ("latency_ms", "Latency, median (ms)", ".2f"),
    ("latency_p95_ms", "Latency, p95 (ms)", ".2f"),
)


@dataclass(frozen=True)
class EvaluateOptions(RuntimeOptions):
    latency_runs: Count = 100
    threads: Count = 1
    score: Literal["sqnr_db", "metric"] = "sqnr_db"


def measure_accuracy(
    original: Path, quantized: Path, samples: Samples, task: Task, target: str
) -> Figures:
    """The figures that are the same in every run."""
    return compare_models(Reference(original, samples, task), original, quantized, target).figures


def compare_models(
    reference: Reference, original: Path, quantized: Path, target: str
) -> Comparison:
    arithmetic = arithmetic_for(target)
    if arithmetic == "exact":
        log.info("This CPU saturates on %s weights: accuracy uses kernels that do not.", target)
    comparison = reference.compare_in_detail(quantized, arithmetic)
    figures = comparison.figures
    if task_metric(figures) in ("top1", "map"):
        figures["near_chance"] = is_near_chance(
            figures, comparison.wanted, reference.samples.labels
        )
        warn_of_wrong_labels(figures, comparison.wanted)
    if longest := reference.samples.longest_sequence:
        apart = predict(quantized, reference.samples.frames_apart(), arithmetic, "Frame by frame")
        figures["one_step_sqnr_db"] = reference.compare_runs(apart).figures["sqnr_db"]
        figures["longest_sequence"] = longest
    if comparison.non_finite:
        log.warning(
            "The quantized model gives NaN or infinity where the float model is finite: on %s.",
            listing(reference.samples.select(comparison.non_finite).names, 3),
        )
    warn_if_unfaithful(figures, "evaluation")
    for key, path in (("float_size_mb", original), ("size_mb", quantized)):
        figures[key] = sum(file.stat().st_size for file in model_files(path)) / 1e6
    return comparison._replace(figures=rounded(figures))


def score_on_tuning(
    reference: Reference, quantized: Path, target: str, options: EvaluateOptions
) -> Figures:
    """What a sweeper maximizes. It must not come from the evaluation data."""
    figures = reference.compare(quantized, arithmetic_for(target))
    key = task_metric(figures) if options.score == "metric" else "sqnr_db"
    if key is None:
        raise InputError(
            "evaluate.score is metric, and the tuning data has no labels.\n"
            "Give it labels, or set evaluate.score to sqnr_db."
        )
    return rounded({"tuning_score": figures[key]})


def measure_speed(
    original: Path,
    quantized: Path,
    samples: Samples,
    summary: dict[str, Any],
    options: EvaluateOptions,
) -> Figures:
    """The figures that belong to this host and its runtimes. `summary` is the quantized model's."""
    target, variant = TARGETS[summary["target"]], summary["variant"]
    precisions = Counter(entry["precision"] for entry in summary["layers"].values())
    figures = measure_latency(
        original, quantized, samples[0].feed, options.latency_runs, options.threads
    )
    timing = {"latency_runs": options.latency_runs, "threads": options.threads}
    evidence, real = run_in_vendors_runtime(
        original, quantized, samples.frames_apart(), target, options, timing
    )
    figures |= evidence | real
    foreign = not (target.is_this_host() or real) or "bfloat16" in precisions
    running, planned = (
        count_integer_layers(quantized),
        precisions["integer"] + precisions["dynamic"],
    )
    weighted = precisions.total() + summary.get("layers_quantized_before", 0)
    if by_type := evidence.get("runtime", {}).get("layers"):
        weighted = sum(by_type.values())
        running = weighted - by_type.get("float16", 0) - by_type.get("float32", 0)
    if running < planned and variant == "INT8" and target.arithmetic() not in SIMULATED:
        log.warning(
            "Only %d of the %d layers planned as integer run in integer kernels here.",
            running,
            planned,
        )
    if figures["speedup"] < 1:
        log.warning(
            "The %s model is slower than the float one on this CPU (%.2fx). Measure it on the "
            "target before you ship it for speed.",
            variant,
            figures["speedup"],
        )
    counts = {"integer_layers": running, "weighted_layers": weighted}
    if coverage := summary.get("coverage"):
        counts |= {
            "quantized_weight_share": coverage["weight_bytes"],
            "integer_multiply_add_share": coverage["multiply_adds"],
            "largest_left": coverage["largest_left"],
        }
    return rounded(figures | counts | {"latency_is_host_only": foreign, "variant": variant})


def rounded(figures: Figures) -> Figures:
    return {
        key: rounded(value)
        if isinstance(value, dict)
        else float(f"{value:.6g}")
        if isinstance(value, float)
        else value
        for key, value in figures.items()
    }


def task_metric(figures: Figures) -> str | None:
    """The key of the score that labels or the user's function gave, if there is one."""
    return next((key for key in ("metric", "top1", "map") if key in figures), None)


def format_table(figures: Figures) -> str:
    rows = [("", "float", figures["variant"], ""), *table_rows(figures)]
    lines = [f"{title:22}{a:>10}{b:>10}  {remark}".rstrip() for title, a, b, remark in rows]
    return "\n".join([*lines, *footnotes(figures)])


def table_rows(figures: Figures) -> list[tuple[str, str, str, str]]:
    """Title, the float model's figure, the quantized model's, and a remark."""
    rows = []
    for key, title, style in ROWS:
        if key in figures:
            before = format(figures[f"float_{key}"], style) if f"float_{key}" in figures else ""
            rows.append((title, before, format(figures[key], style), _remark(key, figures, style)))
        if key == "sqnr_db":
            rows += _output_rows(figures["outputs"])
    return rows


def _output_rows(outputs: Figures) -> Iterator[tuple[str, str, str, str]]:
    for name, entry in outputs.items():
        if len(outputs) > 1:
            yield f"  {name}", "", f"{entry['sqnr_db']:.1f}", ""
        for number, part in entry.get("parts", {}).items():
            yield f"    part {number}", "", f"{part['sqnr_db']:.1f}", f"from {part['origin']}"


def footnotes(figures: Figures) -> list[str]:
    kernels = (
        f"{figures['integer_layers']} of {figures['weighted_layers']} weighted layers run as "
        "integer kernels."
    )
    notes = [f"{figures['samples']} samples; {figures['threads']} thread(s) of {figures['cpu']}."]
    if "runtime" in figures:
        notes.append(describe_runtime(figures["runtime"]))
    else:
        notes[0] = f"{kernels} {notes[0]}"
    if "quantized_weight_share" in figures:
        notes.append(_coverage_note(figures))
    if "one_step_sqnr_db" in figures:
        drift = figures["one_step_sqnr_db"] - figures["sqnr_db"]
        notes.append(
            f"Each model carried its own state, for up to {figures['longest_sequence']} frames. "
            f"With the float model's state in each frame the SQNR is "
            f"{figures['one_step_sqnr_db']:.1f} dB: a drift of {drift:.1f} dB."
        )
    if changed := figures.get("changed_length"):
        others = figures.get("same_length_sqnr_db")
        rest = "" if others is None else f" The others have an SQNR of {others:.1f} dB."
        notes.append(f"An output changed its length on {changed} sample(s).{rest}")
    if spoiled := figures.get("non_finite"):
        notes.append(f"The quantized model alone gives NaN or infinity on {spoiled} sample(s).")
    if figures.get("near_chance"):
        notes.append("A ruined model could score as well on these labels: see the SQNR too.")
    if figures["latency_is_host_only"]:
        notes.append("The latency is this host's only: it is not the target's hardware.")
    return notes


def _coverage_note(figures: Figures) -> str:
    # Rounded down, so that 100% means all.
    stored, computed = (
        math.floor(round(100 * figures[key], 6))
        for key in ("quantized_weight_share", "integer_multiply_add_share")
    )
    left = listing(
        f"{e['name']} ({e['operator']}, {e['mb']:.3g} MB)" for e in figures["largest_left"]
    )
    note = f"Quantized: {stored}% of the weight bytes and {computed}% of the multiply-adds."
    return f"{note} The largest left: {left}." if left else note


def _remark(key: str, figures: Figures, style: str) -> str:
    if key == "size_mb":
        return f"{figures['float_size_mb'] / figures['size_mb']:.1f}x smaller"
    if key == "latency_ms":
        return f"{figures['speedup']:.2f}x speed-up"
    if f"{key}_change" not in figures:
        return ""
    change = f"{figures[f'{key}_change']:+{style}}"
    if f"{key}_change_low" not in figures:
        return change
    low, high = (figures[f"{key}_change_{end}"] for end in ("low", "high"))
    return f"{change} (95% interval {low:+.2f} to {high:+.2f})"
