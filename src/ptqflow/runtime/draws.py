"""Make a model's random numbers a function of its inputs, so that two models can be compared.

A draw is a node that generates random numbers. Seeding it is not enough: ONNX Runtime's generators
keep their state between runs, so a sample's numbers would depend on the samples before it. Instead,
each draw is replaced by a look-up in a fixed random table, starting at a hash of the sample.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.convenience import get_const_tensor, replace_nodes_and_values
from onnx_ir.passes import common

from ptqflow.graph import edit
from ptqflow.graph.files import load_model, to_array_proto
from ptqflow.graph.zipmap import MAPS_KEY

# The name of the added input that holds the sample's hash.
START = "ptqflow.first_draw"
# How many random numbers a draw's table holds. A larger tensor wraps around the table. The size is
# prime, so that the tensor's rows do not repeat each other.
TABLE_SIZE = 65_537
# An older model is converted to this opset, which has all the operators of the look-up.
LOOK_UP_OPSET = 13
DRAWING = frozenset(
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial".split()
)


def is_draw(node: ir.Node) -> bool:
    if edit.kind(node) == "Dropout" and (training := edit.optional(node, 2)) is not None:
        flag = get_const_tensor(training)
        return flag is None or bool(flag.numpy().all())
    return edit.kind(node) in DRAWING


def draws(model: ir.Model) -> bool:
    in_functions = (node for function in model.functions.values() for node in function.all_nodes())
    return any(map(is_draw, (*model.graph.all_nodes(), *in_functions)))


def first_draw(feed: Mapping[str, np.ndarray]) -> np.ndarray:
    """Hash one sample's inputs, to give the value of the input START."""
    checksum = 0
    for name in sorted(feed):
        checksum = zlib.crc32(feed[name].tobytes(), checksum)
    return np.array(checksum, np.int64)


def repeatable(source: ir.Model | Path) -> ir.Model | Path:
    """Return the model with its draws replaced by look-ups, or `source` if it can run as it is."""
    model = load_model(source) if isinstance(source, Path) else source
    if not draws(model):
        # `load_model` turns ZipMap outputs into arrays, so such a model cannot run from its file.
        return model if MAPS_KEY in model.metadata_props else source
    model = model.clone()
    common.InlinePass()(model)
    edit.rename_repeated_tensors(model)
    if model.opset_imports.get("", LOOK_UP_OPSET) < LOOK_UP_OPSET:
        proto = onnx.version_converter.convert_version(to_array_proto(model), LOOK_UP_OPSET)
        model = ir.from_proto(proto)
    # A draw such as RandomNormalLike takes its type from its input, so types must be known.
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    pin_draws(model)
    return model


def pin_draws(model: ir.Model) -> None:
    """Replace each draw by a look-up, in place. If there is any, add the input START."""
    if nodes := list(filter(is_draw, model.graph.all_nodes())):
        start = ir.val(START, ir.DataType.INT64, ())
        model.graph.inputs.append(start)
        # The float and the quantized model need equal seeds. Names may differ, but order does not.
        for seed, node in enumerate(nodes):
            new = _Replacement(node, start, seed)
            results = new.results()[: len(node.outputs)]
            assert node.graph is not None
            replace_nodes_and_values(node.graph, node, [node], new.nodes, node.outputs, results)


class _Replacement:
    """Builds the nodes that replace one draw, which may be in a subgraph."""

    def __init__(self, node: ir.Node, start: ir.Value, seed: int) -> None:
        self._node, self._start, self.nodes = node, start, list[ir.Node]()
        self._random = np.random.default_rng(seed)

    def results(self) -> list[ir.Value]:
        node, x = self._node, edit.optional(self._node, 0)
        dtype = edit.attribute(node, "dtype") or (x and x.dtype) or ir.DataType.FLOAT
        shape = self._op("Shape", x) if x else self._ints(edit.attribute(node, "shape"))
        if node.op_type.startswith("RandomNormal"):
            terms = edit.attribute(node, "mean", 0.0), edit.attribute(node, "scale", 1.0)
            drawn = self._look_up(self._random.normal(*terms, TABLE_SIZE), shape)
        elif node.op_type == "Multinomial":
            return [self._classes(edit.operand(node), shape)]
        else:
            terms = edit.attribute(node, "low", 0.0), edit.attribute(node, "high", 1.0)
            drawn = self._look_up(self._random.uniform(*terms, TABLE_SIZE), shape)
        if node.op_type == "Dropout":
            ratio = self._float(edit.optional(node, 1) or self._constant(np.float32(0.5)))
            ratio = self._op("Mul", ratio, self._float(edit.operand(node, 2)))
            kept = self._op("Not", self._op("Less", drawn, ratio))
            share = self._op("Sub", self._constant(np.float32(1)), ratio)
            gain = self._op("Cast", self._op("Div", self._float(kept), share), to=dtype)
            return [self._op("Mul", x, gain), kept]
        if node.op_type == "Bernoulli":
            # Match ONNX Runtime, whose Bernoulli gives 1 with probability 1 - p, and not p.
            drawn = self._op("Greater", drawn, self._float(edit.operand(node)))
        return [self._op("Cast", drawn, to=dtype)]

    def _classes(self, logits: ir.Value, shape: ir.Value) -> ir.Value:
        """Sample classes as Multinomial does, by the Gumbel-max trick."""
        count = self._ints([edit.attribute(self._node, "sample_size", 1)])
        shape = self._op("Concat", count, shape, axis=0)
        noise = self._look_up(self._random.gumbel(size=TABLE_SIZE), shape)
        best = self._op("ArgMax", self._op("Add", noise, self._float(logits)), axis=2, keepdims=0)
        dtype = edit.attribute(self._node, "dtype", ir.DataType.INT32)
        return self._op("Cast", self._op("Transpose", best), to=dtype)

    def _look_up(self, table: np.ndarray, shape: ir.Value) -> ir.Value:
        # Reshape reads a length of 0 as "unchanged". So use 1 there, and let Expand make it 0.
        lengths = self._op("Max", shape, self._ints(1))
        stop = self._op("Add", self._start, self._op("ReduceProd", lengths, keepdims=0))
        indices = self._op("Range", self._start, stop, self._ints(1))
        indices = self._op("Mod", indices, self._ints(TABLE_SIZE))
        flat = self._op("Gather", self._constant(table.astype(np.float32)), indices)
        return self._op("Expand", self._op("Reshape", flat, lengths), shape)

    def _float(self, value: ir.Value) -> ir.Value:
        return self._op("Cast", value, to=ir.DataType.FLOAT)

    def _ints(self, numbers: Any) -> ir.Value:
        return self._constant(np.array(numbers, np.int64))

    def _constant(self, array: Any) -> ir.Value:
        return self._op("Constant", value=ir.tensor(np.asarray(array)))

    def _op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = f"{self._node.outputs[0].name}/draw_{len(self.nodes)}"
        self.nodes.append(ir.node(kind, inputs, attributes, outputs=[ir.val(name)], name=name))
        return self.nodes[-1].outputs[0]
