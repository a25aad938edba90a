"""The first two steps of the main path: normalize a graph, and calibrate it."""

import dataclasses

import onnx_ir as ir

from ptqflow.backends.settings import check_settings
from ptqflow.backends.target import Target
from ptqflow.calibration.options import CalibrateOptions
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
from ptqflow.quantizer.shared_weights import with_precisions
from ptqflow.runtime.recording import typed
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
        raise InputError("Only data can show which nodes overflow in float16.\nCalibrate first.")
    target.backend.check_model(model := normalize(graph.model), None)
    return dataclasses.replace(graph, model=model)


def _normalize_subgraph(graph: Graph) -> Graph:
    """Normalize a subgraph, and copy the rescales of any earlier graph that has the same weights.

    The shared weights then stay equal in both graphs, and can be stored once.
    """
    original, normalized = graph.model, normalize(graph.model)
    model = normalized.clone()
    model.graph.meta[SHARES_RUNS] = graph.parent and graph.parent.shares_runs
    if (rescales := graph.pool.rescales_for(model)) is not None:
        replay(model, rescales)
    shared = graph.pool.shared_with(model)
    if samples := graph.samples:
        # A subgraph's inputs often lack types, so the types come from a recorded sample.
        keep_shapes = _fit_declared_shapes(original, samples)
        original, model = (typed(m, samples[0].feed, keep_shapes) for m in (original, model))
        check_normalized(original, model, samples)
    return dataclasses.replace(
        graph, model=model, shared=shared, copied_rescales=rescales, before_rescales=normalized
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
    if graph.parent:
        options = with_precisions(graph.options, graph.shared, target)
    else:
        model.graph.meta[SHARES_RUNS] = shares_runs(model, samples[0].feed, graph.options)
        options = options_for(graph.options, samples, target)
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
    if graph.copied_rescales is not None:
        options = CalibrateOptions(equalize="none", smooth="none", providers=options.providers)
    return FloatRuns.calibrating(graph.model, graph.samples, options, graph.splits.fitting)
