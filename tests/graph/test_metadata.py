import numpy as np
import onnx
import pytest
from nets import Net, metadata
from onnx import helper

import ptqflow

TRACES = [
    '  File "/home/ada/secret/net.py", line 7, in forward\n    return self.secret(x)',
    "/home/ada/secret/net.py(53): forward\n/home/ada/secret/export.py(9): <module>\n",
    "<ipython-input-3-secret>(5): forward\n",
    "C:\\secret\\net.py:12:0",
]
MODULE_PATH = "['', 'backbone', 'backbone.stem']"


def traced_model():
    """With traces on the nodes, values, graphs and functions of every level."""
    net = Net((8, 6, 6))
    y = net.op("Tanh", net.stem())
    result = helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node("Neg", [y], ["inner"])], "branch", [], [result])
    y = net.op("If", net.const(True, bool), then_branch=branch, else_branch=branch)
    model = net.model(net.conv(y, 8, 8))
    model.graph.node[2].op_type, model.graph.node[2].domain = "Swirl", "local"
    body = [helper.make_node("Tanh", ["a"], ["b"])]
    model.functions.append(
        helper.make_function("local", "Swirl", ["a"], ["b"], body, model.opset_import[:1])
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.ir_version, model.doc_string = 10, "Made by train.py(1): main"
    helper.set_model_props(model, {"author": "Ada"})
    graphs = [model.graph, *(a.g for n in model.graph.node for a in n.attribute if a.g.node)]
    values = [value for g in graphs for value in (*g.input, *g.output, *g.value_info)]
    nodes = [node for holder in (*graphs, *model.functions) for node in holder.node]
    for number, item in enumerate([*nodes, *values, *graphs, *model.functions]):
        item.doc_string = TRACES[number % len(TRACES)]
        item.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="secret")
        item.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=MODULE_PATH)
    model.graph.node[0].doc_string = "The stem (3x3)."
    return net, model


@pytest.mark.parametrize("form", ["float", "quantized", "tensorrt", "encrypted"])
def test_exports_keep_the_users_notes_and_no_trace(form, tmp_path):
    net, model = traced_model()
    onnx.save(model, tmp_path / "float.onnx")
    module, path = ptqflow.ONNXModule(tmp_path / "float.onnx"), tmp_path / "out.onnx"
    if form != "float":
        module.calibrate(np.concatenate([feed["x"] for feed in net.feeds(8)]))
        module.quantize()
    password = "password" if form == "encrypted" else None
    module.export(path, is_tensorrt=form == "tensorrt", encrypt_password=password)
    written = ptqflow.load_encrypted(path, password) if password else onnx.load(path)
    assert b"secret" not in written.SerializeToString()
    assert (written.doc_string, metadata(written)["author"]) == (model.doc_string, "Ada")
    stem = next(node for node in written.graph.node if node.name == "stem")
    assert (stem.doc_string, metadata(stem)) == (
        "The stem (3x3).",
        {"pkg.torch.onnx.name_scopes": MODULE_PATH},
    )
