"""Compare the two models layer by layer: outputs, SQNRs, and the worst layers' histograms."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import arithmetic_for
from ptqflow.backends.writer.write import write_qdq
from ptqflow.calibration.result import Calibration
from ptqflow.calibration.tensor_use import use_of
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.evaluation.fidelity import Fidelity
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.subgraphs import subgraphs_of
from ptqflow.runtime.draws import repeatable
from ptqflow.runtime.observe import accumulate, is_numeric
from ptqflow.runtime.recording import inputs_reaching
from ptqflow.runtime.session import Session
from ptqflow.transforms.released import rebuild

# Layers are compared on about this many samples, since reading every layer's output is slow.
MAX_SAMPLES = 8
# The page has room for this many histograms, with this many bars each.
WORST_LAYERS, BARS = 4, 96


class LayerRow(NamedTuple):
    name: str
    precision: str
    sqnr_db: float


class Distribution(NamedTuple):
    """The histogram of a layer's activation on the calibration data."""

    layer: LayerRow
    # "output", or "input" if the layer's output is not quantized.
    side: str
    histogram_range: tuple[float, float]
    quantization_range: tuple[float, float]
    counts: list[float]
    clipped_percent: float


def result_of(node: ir.Node) -> ir.Value:
    """Return the node's output after its bias and its Relu or Clip.

    An integer kernel fuses the bias and the clamp, so the quantized model has no earlier tensor.
    """
    layer = Layer.of(node)
    return roles.after_clamp(layer.output if layer else node.outputs[0])


def activation_pairs(
    model: ir.Model, plan: Plan, names: set[str], samples: Samples
) -> Iterator[dict[str, Arrays]]:
    """Yield for each batch the output of each named node, as {"float": x, "quantized": y}."""
    tapped = model.clone()
    results = {edit.name(n): result_of(n) for n in tapped.graph if edit.name(n) in names}
    tensors = {name: edit.name(value) for name, value in results.items()}
    inner = [value for value in dict.fromkeys(results.values()) if not value.is_graph_output()]
    tapped.graph.outputs.extend(inner)
    quantized, arithmetic = repeatable(write_qdq(tapped, plan)), arithmetic_for(plan.target)
    sessions = Session(repeatable(tapped)), Session(quantized, arithmetic=arithmetic)
    for batch in samples:
        expected, actual = (session.run(batch.feed, batch.names[0]) for session in sessions)
        yield {
            name: _pair(expected[tensor], actual[tensor], batch)
            for name, tensor in tensors.items()
            if is_numeric(expected[tensor])
        }


def _pair(expected: np.ndarray, actual: np.ndarray, batch: Batch) -> Arrays:
    """Drop the repeated samples that pad a batch to the model's fixed size."""
    kept = batch.without_repeats(expected)
    return {"float": kept, "quantized": actual if kept is expected else batch.trim(actual)}


def measure_layers(calibration: Calibration, plan: Plan, samples: Samples) -> list[LayerRow]:
    """Measure each layer's SQNR, which includes the error of all layers upstream."""
    # Compare after the activation function. Ranges deliberately clip where that function is flat,
    # such as a sigmoid's tails, and this clipping should not count as error.
    layers, statistics = layers_of(calibration.model.graph), calibration.statistics
    activations = {x.name: use_of(result_of(x.node), statistics).response for x in layers}
    if not layers:
        return []

    def fidelity(name: str, pair: Arrays) -> Fidelity:
        activation = activations[name]
        return Fidelity.of(activation(pair["float"]), activation(pair["quantized"]), rows=1)

    runs = activation_pairs(calibration.model, plan, set(activations), samples.at_most(MAX_SAMPLES))
    totals = accumulate({name: fidelity(name, pair) for name, pair in run.items()} for run in runs)
    return [LayerRow(n, plan.assignment[n].precision, totals[n].sqnr_db) for n in activations]


def measure_branches(model: ir.Model, plan: Plan, samples: Samples) -> list[LayerRow]:
    """The same for the branches of a merged decoder's If, each run on its float inputs."""
    rows = []
    for subgraph in reversed(subgraphs_of(model.graph)):
        inner = plan.subgraphs.get(subgraph.name)
        if inner and (inputs := inputs_reaching(model, subgraph, samples).samples):
            lifted = rebuild(subgraph.lifted(model), plan.passes, inner.rescales)
            rows += measure_layers(Calibration(lifted, {}, []), inner, inputs)
    return rows


def distributions(calibration: Calibration, plan: Plan, rows: list[LayerRow]) -> list[Distribution]:
    """The histograms of the integer layers with the lowest SQNR."""
    layers = {layer.name: layer for layer in layers_of(calibration.model.graph)}
    static = (row for row in rows if row.precision == "integer")
    histograms = []
    for row in sorted(static, key=lambda row: row.sqnr_db)[:WORST_LAYERS]:
        layer = layers[row.name]
        side, name = "output", edit.name(result_of(layer.node))
        if name not in plan.tensor_qparams:
            side, name = "input", edit.name(layer.input)
        statistics, qparams = calibration.statistics[name], plan.tensor_qparams[name]
        low, high = map(float, qparams.dequantize(np.array(qparams.scheme.limits)))
        span = min(statistics.minimum, low), max(statistics.maximum, high)
        values, counts = statistics.occupied()
        is_clipped = (values < low - qparams.scale / 2) | (values > high + qparams.scale / 2)
        percent = 100 * float(counts[is_clipped].sum()) / max(statistics.size * statistics.runs, 1)
        bars = np.histogram(values, BARS, span, weights=counts)[0].tolist()
        histograms.append(Distribution(row, side, span, (low, high), bars, percent))
    return histograms
