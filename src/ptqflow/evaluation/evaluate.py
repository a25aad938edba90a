"""Produce the figures of metrics.json: accuracy, size and speed, float beside quantized."""

import logging
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ptqflow.backends.targets import TARGETS, arithmetic_for
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison, Figures, Reference, rounded
from ptqflow.evaluation.packaged import Packaged, measure_package
from ptqflow.evaluation.pipeline import Judged, Pipeline, graphs_of
from ptqflow.evaluation.runtimes import (
    RuntimeOptions,
    run_graphs_in_vendors_runtime,
    run_in_vendors_runtime,
)
from ptqflow.evaluation.speed import measure_decoding, measure_latency, typical_feeds
from ptqflow.evaluation.verify import warn_if_unfaithful
from ptqflow.graph.files import model_files
from ptqflow.graph.roles import INTEGER_KERNELS
from ptqflow.runtime import host
from ptqflow.runtime.observe import outputs_of, predict
from ptqflow.runtime.session import SIMULATED
from ptqflow.tasks.metrics import RESAMPLES, main_score
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.options import Count
from ptqflow.utils.progress import step

log = logging.getLogger(__name__)

# What the quantizer reports about a model, under the keys of summary.json.
Summary = dict[str, Any]
FLOAT_TYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class EvaluateOptions(RuntimeOptions):
    """The `evaluate` section of params.yaml."""

    score: Literal["sqnr_db", "metric"] = "sqnr_db"
    # A folder that decodes is judged on at most this many samples, since each takes many runs.
    decoded_samples: Count = 64


def judged_samples(model: Judged, samples: Samples, options: EvaluateOptions) -> Samples:
    if not isinstance(model, Pipeline) or len(samples) <= (limit := options.decoded_samples):
        return samples
    log.info("Decoding %d of %d samples (evaluate.decoded_samples).", limit, len(samples))
    return samples.at_most(limit)


def whole_summary(summaries: Mapping[str, Summary]) -> Summary:
    """What the summaries of a folder's graphs say together. Predictions hold for one graph only."""
    first, *others = parts = list(summaries.values())
    if not others:
        return first
    named = summaries.items()
    layers = {f"{graph}/{name}": x for graph, part in named for name, x in part["layers"].items()}
    variant = "+".join(dict.fromkeys(part["variant"] for part in parts))
    whole = {key: first[key] for key in ("target", "check", "promised_speedup") if key in first}
    return whole | {"variant": variant, "layers": layers}


def compare_models(
    reference: Reference, original: Judged, quantized: Judged, target: str
) -> Comparison:
    """Measure accuracy and size. Unlike the timings, these figures are the same in every run."""
    step("Evaluating")
    arithmetic, samples = arithmetic_for(target), reference.samples
    if arithmetic == "exact":
        log.info("This CPU's kernels saturate for %s, so exact ones measure the accuracy.", target)
    packaged = _packaged(quantized, target, samples)
    comparison = _compare(reference, packaged or quantized, target, RESAMPLES)
    figures = comparison.figures
    if comparison.main_score and comparison.main_score.metric.shows_ruin:
        figures["near_chance"] = comparison.is_near_chance()
    figures["median_sample_sqnr_db"] = statistics.median(comparison.sqnrs_db)
    figures["worst_sample_sqnr_db"] = min(comparison.sqnrs_db)
    if isinstance(quantized, Pipeline):
        figures["decodes"] = True
    elif longest := samples.longest_sequence:
        # Also run each frame on the float model's state. Comparing the two SQNRs shows how much
        # error builds up in the quantized model's state.
        frames, label = samples.frames_apart(), "Frame by frame"
        runs = outputs_of(packaged, frames, label) if packaged else None
        runs = runs or predict(quantized, frames, arithmetic, label)
        one_step = Reference(reference.baseline, samples).compare_runs(runs).figures
        figures |= {"one_step_sqnr_db": one_step["sqnr_db"], "longest_sequence": longest}
    if comparison.non_finite:
        names = listing(samples.select(comparison.non_finite).names, 3)
        log.warning("Only the quantized model gives NaN or infinity, on %s.", names)
    warn_if_unfaithful(figures, "evaluation")
    for key, model in (("float_size_mb", original), ("size_mb", quantized)):
        files = {file for path in graphs_of(model).values() for file in model_files(path)}
        figures[key] = sum(file.stat().st_size for file in files) / 1e6
    figures |= {"size_mb": packaged.size_mb} if packaged else {}
    return comparison._replace(figures=rounded(figures))


def _packaged(model: Judged, target: str, samples: Samples) -> Packaged | None:
    if isinstance(model, Path) and TARGETS[target].backend.ships_package:
        return Packaged(model, TARGETS[target], samples)
    return None


def _compare(
    reference: Reference, model: Judged | Packaged, target: str, resamples: int = 0
) -> Comparison:
    if not isinstance(model, Packaged):
        return reference.compare_in_detail(model, arithmetic_for(target), resamples)
    runs = outputs_of(model, reference.samples, "Quantized model")
    return reference.compare_runs(runs, resamples)


def score_on_tuning(
    reference: Reference, quantized: Judged, target: str, options: EvaluateOptions
) -> Figures:
    """Return the score that a sweep maximizes. `reference` holds the tuning data."""
    model = _packaged(quantized, target, reference.samples) or quantized
    figures = _compare(reference, model, target).figures
    if options.score == "sqnr_db":
        return rounded({"tuning_score": figures["sqnr_db"]})
    if (score := main_score(figures)) is None:
        raise InputError("The tuning data has no labels.\nSet evaluate.score to sqnr_db.")
    return rounded({"tuning_score": score.metric.sign * score.quantized})


def measure_speed(
    original: Judged,
    quantized: Judged,
    samples: Samples,
    summary: Summary,
    options: EvaluateOptions,
) -> Figures:
    """Measure what depends on this machine: latency, kernels, and the vendor's runtime."""
    step("Timing")
    target, feeds = TARGETS[summary["target"]], typical_feeds(samples)
    timing = feeds, options.latency_runs, options.threads
    if isinstance(original, Path) and isinstance(quantized, Path) and target.backend.ships_package:
        figures, vendor = measure_package(original, quantized, samples, target, options), {}
    elif isinstance(original, Path) and isinstance(quantized, Path):
        figures, frames = measure_latency(original, quantized, *timing), samples.frames_apart()
        vendor = run_in_vendors_runtime(original, quantized, frames, target, options)
    else:
        assert isinstance(original, Pipeline) and isinstance(quantized, Pipeline)
        figures = measure_decoding(original, quantized, *timing)
        vendor = run_graphs_in_vendors_runtime(original, quantized, samples, target, options)
    figures |= vendor | _count_integer_layers(quantized, summary, vendor) | _coverage(summary)
    ran_on_target = target.backend.runtime().is_this_host or "speedup" in vendor
    has_bfloat16 = any(layer["precision"] == "bfloat16" for layer in summary["layers"].values())
    figures["latency_is_host_only"] = not ran_on_target or has_bfloat16
    # The gate holds a model to its promise only where `ptqflow profile` could mend a miss.
    if "promised_speedup" in summary and target.backend.runtime().is_this_host:
        figures["promised_speedup"] = summary["promised_speedup"]
    figures["variant"] = summary["variant"]
    if figures.get("latency_is_noisy"):
        log.info("The timing is noisy. Measure it again when the machine is idle.")
    if figures["speedup"] < 1:
        log.warning(
            f"The {summary['variant']} model is slower than the float one on this CPU "
            f"({figures['speedup']:.2f}x). Measure it on the target before you ship it for speed."
        )
    return rounded(figures)


def _count_integer_layers(quantized: Judged, summary: Summary, vendor: Figures) -> Figures:
    """Count the layers that really run in integer kernels, and warn if the plan had more."""
    precisions = Counter(layer["precision"] for layer in summary["layers"].values())
    by_dtype = vendor.get("runtime", {}).get("layers")
    if TARGETS[summary["target"]].capabilities.integers_only:
        weighted, integer = precisions.total(), precisions["integer"]
    elif by_dtype and len(graphs_of(quantized)) == 1:
        weighted = sum(by_dtype.values())
        integer = weighted - sum(by_dtype.get(dtype, 0) for dtype in FLOAT_TYPES)
    else:
        weighted = precisions.total() + summary.get("layers_quantized_before", 0)
        counts = map(host.optimized_operators, graphs_of(quantized).values())
        integer = sum(operators[kernel] for operators in counts for kernel in INTEGER_KERNELS)
    planned = precisions["integer"] + precisions["dynamic"]
    is_simulated = arithmetic_for(summary["target"]) in SIMULATED
    if integer < planned and summary["variant"] == "INT8" and not is_simulated:
        log.warning("Only %d of the %d integer layers get integer kernels here.", integer, planned)
    return {"integer_layers": integer, "weighted_layers": weighted}


def _coverage(summary: Summary) -> Figures:
    """How much of the model is quantized, and the largest weights that are not."""
    if not (coverage := summary.get("coverage")):
        return {}
    weights = summary["layers"] | summary.get("constants", {})
    largest_left = []
    for entry in coverage["largest_left"]:
        module = weights.get(entry["name"], {}).get("module")
        largest_left.append(entry if module is None else entry | {"module": module})
    return {
        "quantized_weight_share": coverage["weight_bytes"],
        "integer_multiply_add_share": coverage["multiply_adds"],
        "largest_left": largest_left,
    }
