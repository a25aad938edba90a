"""Where the time goes: by operator and by layer, float beside quantized."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from ptqflow.data.samples import Samples
from ptqflow.evaluation.speed import typical_feeds
from ptqflow.graph import edit
from ptqflow.graph.constants import RECURRENT
from ptqflow.graph.files import load_model
from ptqflow.graph.layer import WEIGHTED
from ptqflow.runtime.kernels import Kernel, kernel_times

CONVERSIONS, ADDED, LAYOUT = "Conversions", "Added by ptqflow", "Layout changes by the runtime"
LAYER_GROUPS = {
    "Conv": "Convolutions",
    "MatMul|Gemm": "Matrix products",
    "LSTM|GRU|RNN": "Recurrent layers",
}
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
# What rescales and the runtimes' dialects are made of.
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Sum", "Expand", "Max", "ReduceMax", "ReduceMin")
# The runtime names a fused kernel after its last tensor, which lies this near its layer.
MAX_STEPS_BACK = 4


class Row(NamedTuple):
    name: str
    # In milliseconds.
    before: float
    after: float


@dataclass(frozen=True)
class Times:
    """Both lists start with what takes the quantized model longest."""

    operators: list[Row]
    layers: list[Row]

    @property
    def total(self) -> Row:
        return summed("All", self.operators)

    def of(self, *groups: str) -> Row:
        return summed("", (row for row in self.operators if row.name in groups))


def summed(name: str, rows: Iterable[Row]) -> Row:
    own = list(rows)
    return Row(name, sum(row.before for row in own), sum(row.after for row in own))


def measure_times(original: Path, quantized: Path, samples: Samples) -> Times:
    """On the input of the median size."""
    graphs = [load_model(path).graph for path in (original, quantized)]
    own, emitted = ({edit.name(node) for node in graph.all_nodes()} for graph in graphs)
    owners = _owners(graphs[1]) | _owners(graphs[0])
    by_operator: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    by_layer: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for side, kernels in enumerate(kernel_times([original, quantized], typical_feeds(samples)[0])):
        for kernel in kernels:
            name = re.sub(r"_token_\d+$", "", kernel.name)
            group = _group(
                kernel, name in emitted and name not in own, name in own or name in emitted
            )
            by_operator[group][side] += kernel.milliseconds
            if group in LAYER_GROUPS.values() and (layer := _owner(name, owners)):
                by_layer[layer][side] += kernel.milliseconds
    tables = ([Row(name, *own) for name, own in table.items()] for table in (by_operator, by_layer))
    return Times(*(sorted(rows, key=lambda row: (-row.after, -row.before)) for rows in tables))


def _group(kernel: Kernel, is_added: bool, is_in_file: bool) -> str:
    operator = kernel.operator
    for pattern, group in LAYER_GROUPS.items():
        if re.search(pattern, operator):
            return group
    if operator in QUANTIZERS or (operator == "Cast" and is_added):
        return CONVERSIONS
    if operator.startswith("Reorder") or (operator == "Transpose" and not is_in_file):
        return LAYOUT
    plain = re.sub("^(QLinear|Nhwc|Bias|Fast|Skip)", "", operator)
    return ADDED if is_added and plain in ARITHMETIC else plain


def _owners(graph: ir.Graph) -> dict[str, str]:
    """By the name of a node or a tensor: the layer that it is, or lies just behind."""
    owners = {}
    for node in graph.all_nodes():
        ahead = [node]
        for _ in range(MAX_STEPS_BACK):
            layers = [n for n in ahead if edit.kind(n) in (*WEIGHTED, *RECURRENT)]
            if layers:
                for name in (edit.name(node), *map(edit.name, node.outputs)):
                    owners[name] = edit.name(layers[0])
                break
            ahead = [earlier for later in ahead for earlier in later.predecessors()]
    return owners


def _owner(kernel: str, owners: dict[str, str]) -> str | None:
    """The runtime and ptqflow add endings to names, so the longest known start counts."""
    ends = [len(kernel), *reversed([mark.start() for mark in re.finditer("[_/.]", kernel)])]
    return next((owners[kernel[:end]] for end in ends if kernel[:end] in owners), None)
