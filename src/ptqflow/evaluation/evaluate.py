"""Evaluate a quantized model beside its float model."""

import logging
import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ptqflow.backends.targets import TARGETS, arithmetic_for
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison, Reference
from ptqflow.evaluation.runtimes import RuntimeOptions, run_in_vendors_runtime
from ptqflow.evaluation.speed import count_integer_layers, measure_latency, typical_feeds
from ptqflow.evaluation.verify import warn_if_unfaithful
from ptqflow.graph.files import model_files
from ptqflow.runtime.observe import predict
from ptqflow.runtime.session import SIMULATED
from ptqflow.tasks.intervals import RESAMPLES
from ptqflow.tasks.metrics import judged_score
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.options import Count

log = logging.getLogger(__name__)

Figures = dict[str, Any]


@dataclass(frozen=True)
class EvaluateOptions(RuntimeOptions):
    latency_runs: Count = 100
    threads: Count = 1
    score: Literal["sqnr_db", "metric"] = "sqnr_db"


def measure_accuracy(
    original: Path, quantized: Path, samples: Samples, task: Task[Any], target: str
) -> Figures:
    """The figures that are the same in every run."""
    return compare_models(Reference(original, samples, task), original, quantized, target).figures


def compare_models(
    reference: Reference, original: Path, quantized: Path, target: str
) -> Comparison:
    arithmetic = arithmetic_for(target)
    if arithmetic == "exact":
        log.info("This CPU saturates on %s weights: accuracy uses kernels that do not.", target)
    comparison = reference.compare_in_detail(quantized, arithmetic, RESAMPLES)
    figures = comparison.figures
    if comparison.judged and comparison.judged.metric.shows_ruin:
        figures["near_chance"] = comparison.is_near_chance(reference.samples)
    figures["median_sample_sqnr_db"] = statistics.median(comparison.sqnrs_db)
    figures["worst_sample_sqnr_db"] = min(comparison.sqnrs_db)
    if longest := reference.samples.longest_sequence:
        apart = predict(quantized, reference.samples.frames_apart(), arithmetic, "Frame by frame")
        figures["one_step_sqnr_db"] = reference.unscored().compare_runs(apart).figures["sqnr_db"]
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
    if options.score == "sqnr_db":
        return rounded({"tuning_score": figures["sqnr_db"]})
    if (score := judged_score(figures)) is None:
        raise InputError(
            "evaluate.score is metric, and the tuning data has no labels.\n"
            "Give it labels, or set evaluate.score to sqnr_db."
        )
    return rounded({"tuning_score": score.metric.sign * score.quantized})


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
        original, quantized, typical_feeds(samples), options.latency_runs, options.threads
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
        running = weighted - sum(by_type.get(own, 0) for own in ("float16", "bfloat16", "float32"))
    if running < planned and variant == "INT8" and target.arithmetic() not in SIMULATED:
        log.warning(
            "Only %d of the %d layers planned as integer run in integer kernels here.",
            running,
            planned,
        )
    if figures.get("latency_is_noisy"):
        log.info("The timing is noisy. Measure it again when the machine is idle.")
    if figures["speedup"] < 1:
        log.warning(
            "The %s model is slower than the float one on this CPU (%.2fx). Measure it on the "
            "target before you ship it for speed.",
            variant,
            figures["speedup"],
        )
    counts = {"integer_layers": running, "weighted_layers": weighted}
    if coverage := summary.get("coverage"):
        known = summary["layers"] | summary.get("constants", {})
        paths = {name: {"module": own["module"]} for name, own in known.items() if "module" in own}
        counts |= {
            "quantized_weight_share": coverage["weight_bytes"],
            "integer_multiply_add_share": coverage["multiply_adds"],
            "largest_left": [own | paths.get(own["name"], {}) for own in coverage["largest_left"]],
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
