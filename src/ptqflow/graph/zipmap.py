"""Handle scikit-learn's ZipMap, whose {label: score} output has a type that onnx-ir cannot hold.

Loading removes the node and stores its labels in the metadata, so the model outputs plain scores.
Saving restores the node.
"""

import json

import onnx
from onnx import helper

from ptqflow.utils.errors import InputError

MAPS_KEY = "ptqflow.maps"
DOMAIN = "ai.onnx.ml"


def unzip_maps(proto: onnx.ModelProto, label: str) -> None:
    graph, labels = proto.graph, {}
    for node in [node for node in graph.node if node.op_type == "ZipMap"]:
        chain = [node]
        while consumer := next((n for n in graph.node if chain[-1].output[0] in n.input), None):
            chain.append(consumer)
        name, scores = chain[-1].output[0], node.input[0]
        port = next((port for port in graph.output if port.name == name), None)
        if port is None or any(n.op_type != "Identity" for n in chain[1:]):
            raise InputError(
                f"{label} has a ZipMap that is not at an output.\n"
                "Export it without ZipMap: in skl2onnx, with the option zipmap=False."
            )
        attributes = (helper.get_attribute_value(entry) for entry in node.attribute)
        keys = (key for attribute in attributes for key in attribute)
        labels[name] = [key.decode() if isinstance(key, bytes) else key for key in keys]
        port.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
        for member in chain:
            graph.node.remove(member)
        removed = {scores, *(member.output[0] for member in chain)}
        for entry in [entry for entry in graph.value_info if entry.name in removed]:
            graph.value_info.remove(entry)
        if scores in (value.name for value in (*graph.input, *graph.output)):
            graph.node.append(helper.make_node("Identity", [scores], [name]))
        else:
            _rename(graph, scores, name)
    if labels:
        proto.metadata_props.add(key=MAPS_KEY, value=json.dumps(labels))
        if all(node.domain != DOMAIN for node in graph.node):
            for entry in [entry for entry in proto.opset_import if entry.domain == DOMAIN]:
                proto.opset_import.remove(entry)


def zip_maps(proto: onnx.ModelProto) -> None:
    stored = next((entry for entry in proto.metadata_props if entry.key == MAPS_KEY), None)
    if stored is None:
        return
    labels = json.loads(stored.value)
    for port in (port for port in proto.graph.output if port.name in labels):
        keys, scores = labels[port.name], f"{port.name}/scores"
        is_text = isinstance(keys[0], str)
        _rename(proto.graph, port.name, scores)
        attribute = {"classlabels_strings" if is_text else "classlabels_int64s": keys}
        node = helper.make_node("ZipMap", [scores], [port.name], domain=DOMAIN, **attribute)
        proto.graph.node.append(node)
        number = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
        key = onnx.TensorProto.STRING if is_text else onnx.TensorProto.INT64
        port.type.CopyFrom(helper.make_sequence_type_proto(helper.make_map_type_proto(key, number)))
    proto.metadata_props.remove(stored)
    if all(entry.domain != DOMAIN for entry in proto.opset_import):
        proto.opset_import.add(domain=DOMAIN, version=1)


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
