"""The first two steps of the main path: normalize a graph, and calibrate it."""

import dataclasses

import onnx_ir as ir

from ptqflow.backends.settings import check_settings
from ptqflow.backends.target import Target
from ptqflow.calibration.collect import measure
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.core.sensitivity import Sensitivities
from ptqflow.data.samples import Samples
from ptqflow.evaluation.verify import check_normalized
from ptqflow.graph.signature import port_of
from ptqflow.quantizer.assignment.independence import SHARES_RUNS, shares_runs
from ptqflow.quantizer.evidence import (
    mark_rare_branches,
    mark_unseen_inputs,
    min_samples,
    options_for,
)
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.graphs import Graph
from ptqflow.quantizer.shared_weights import reads_cache, with_precisions
from ptqflow.runtime.recording import typed
from ptqflow.runtime.session import choose_providers
from ptqflow.transforms.normalize import normalize
from ptqflow.transforms.rescale import replay
from ptqflow.utils.errors import InputError
from ptqflow.utils.garbage import rare_collections
from ptqflow.utils.progress import step


@rare_collections()
def normalize_checked(original: ir.Model, samples: Samples) -> ir.Model:
    """Normalize a model, and check on one sample that it still computes the same outputs."""
    step("Normalizing")
    model = normalize(original)
    check_normalized(original, model, samples)
    return model


def normalize_graph(graph: Graph, target: Target) -> Graph:
    if graph.parent:
        return _normalize_subgraph(graph)
    check_settings(target, graph.options)
    graph = _normalize_main_graph(graph, target)
    if graph.pool and reads_cache(graph.model):
        # If it comes calibrated, it has no rescales of its own: see `several.calibrating`.
        model = graph.runs.calibration.model if graph.runs else graph.model
        following = _with_shared(graph, model.clone())
        if following.copied_rescales is not None:
            return dataclasses.replace(following, runs=None)
    return graph


def _normalize_main_graph(graph: Graph, target: Target) -> Graph:
    if graph.runs:
        target.backend.check_model(graph.runs.calibration.model, graph.samples)
        return graph
    if graph.samples:
        model = normalize_checked(graph.model, graph.samples)
        target.backend.check_model(model, graph.samples)
        return dataclasses.replace(graph, model=model)
    if graph.options.needs_ranges:
        raise InputError("Static quantization needs ranges.\nCall calibrate() first.")
    if graph.options.uses_tuning_data or graph.options.sensitivity or graph.options.budget_mb:
        raise InputError("Budgets, sensitivity and effort best need data.\nCalibrate first.")
    if target.capabilities.has_gpu and graph.options.float_dtype == "float16":
        cure = "Give calibration data, or leave quantize.float_dtype at float32."
        raise InputError(f"Only data can show which nodes overflow in float16.\n{cure}")
    target.backend.check_model(model := normalize(graph.model), None)
    return dataclasses.replace(graph, model=model)


def _normalize_subgraph(graph: Graph) -> Graph:
    original, graph = graph.model, _with_shared(graph, normalize(graph.model))
    model = graph.model
    model.graph.meta[SHARES_RUNS] = graph.parent and graph.parent.shares_runs
    if samples := graph.samples:
        # A subgraph's inputs often lack types, so the types come from a recorded sample.
        keep_shapes = _fit_declared_shapes(original, samples)
        original, model = (typed(m, samples[0].feed, keep_shapes) for m in (original, model))
        check_normalized(original, model, samples)
    return dataclasses.replace(graph, model=model)


def _with_shared(graph: Graph, model: ir.Model) -> Graph:
    """Give the normalized `model` the rescales of any earlier graph that has the same weights.

    The shared weights then stay equal in both graphs, and are quantized once.
    """
    if (rescales := graph.pool.rescales_for(model)) is not None:
        replay(model, rescales)
    shared = graph.pool.shared_with(model)
    first_step = graph.pool.first_step(model, shared)
    return dataclasses.replace(
        graph, model=model, shared=shared, copied_rescales=rescales, first_step=first_step
    )


def _fit_declared_shapes(model: ir.Model, samples: Samples) -> bool:
    """Whether all samples fit the declared input shapes. A loop's later iterations may not."""
    ports = list(map(port_of, model.graph.inputs))
    return all(port.fits(batch.feed[port.name].shape) for batch in samples for port in ports)


def calibrate_graph(graph: Graph, target: Target) -> Graph:
    """Calibrate a graph. Tensors that too few samples reach are marked as uncalibrated."""
    if (samples := graph.samples) is None:
        return graph
    runs = graph.runs or _run_calibration(graph)
    model = runs.calibration.model
    options = graph.options
    if not graph.parent:
        model.graph.meta[SHARES_RUNS] = shares_runs(model, samples[0].feed, options)
        options = options_for(options, samples, target)
    if not graph.first_step:
        options = with_precisions(options, graph.shared, target)
    mark_unseen_inputs(model, samples)
    mark_rare_branches(
        model, samples, graph.parent.min_samples if graph.parent else min_samples(samples)
    )
    return dataclasses.replace(graph, model=model, options=options, runs=runs)


def _run_calibration(graph: Graph) -> FloatRuns:
    """Calibrate a normalized graph. The same pass records the outputs that refinement fits to."""
    assert graph.samples is not None
    mark_unseen_inputs(graph.model, graph.samples)
    options = graph.calibrating
    if graph.first_step:  # Nothing is chosen or refined, so the ranges are all that it needs.
        statistics = measure(graph.model, graph.samples, choose_providers(options.providers))
        calibration = Calibration(graph.model, statistics, [], Sensitivities({}, {}, {}, {}))
        return FloatRuns(calibration, graph.samples)
    if graph.copied_rescales is not None:
        options = CalibrateOptions(equalize="none", smooth="none", providers=options.providers)
    return FloatRuns.calibrating(graph.model, graph.samples, options, graph.splits.fitting)
