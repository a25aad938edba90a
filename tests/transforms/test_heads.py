"""A detector's boxes and scores stay apart until its output, and are decoded in few steps."""

import numpy as np
import onnx_ir as ir
import pytest
from detector_nets import DETECTORS, yolov8
from nets import Net, run

from ptqflow.backends.node_settings import matching
from ptqflow.transforms.normalize import normalize


def normalized(net, model):
    result, feeds = normalize(ir.from_proto(model)), net.feeds(2)
    np.testing.assert_allclose(run(ir.to_proto(result), feeds), run(model, feeds), 1e-5, 1e-4)
    return result


@pytest.mark.parametrize("build", DETECTORS)
@pytest.mark.parametrize("batch", [1, "N"])
def test_the_same_outputs_come_from_parts_that_are_joined_last(build, batch):
    graph = normalized(*build(batch=batch)).graph
    if batch == 1:
        joins = [node for node in graph if node.op_type == "Concat"]
        assert graph.outputs[0].producer() is joins[-1]
        # The other Concats join the two feature maps, or a box's centre and size.
        assert all(len(node.inputs) == 2 for node in joins[:-1])


def test_a_centre_takes_three_steps_and_a_size_two():
    kinds = [node.op_type for node in normalized(*yolov8()).graph]
    steps = [kind for kind in kinds if kind in ("Add", "Sub", "Mul", "Div", "Split")]
    assert steps == ["Sub", "Mul", "Add", "Add", "Mul"]


@pytest.mark.parametrize(
    "tail",
    [
        lambda net, y: net.op("Reshape", y, net.ints(-1, 6, 72)),
        lambda net, y: net.op("Mul", y, net.normal(6, 1, 1)),
        lambda net, y: net.op("Slice", y, *map(net.ints, (0, 6, 1, 2))),
        lambda net, y: net.op("Slice", y, *map(net.ints, (1, -1, 1))),
        lambda net, y: net.op("Slice", y, net.ints(0), net.ints(1), "", net.ints(1)),
    ],
)
def test_nodes_that_mix_the_parts_still_give_the_same_result(tail):
    net = Net()
    y = net.op("Concat", net.conv(net.x, 3, 2), net.conv(net.x, 3, 4), axis=1)
    normalized(net, net.model(tail(net, y)))


def test_settings_still_find_a_decoding_node_by_its_name():
    graph = normalized(*yolov8()).graph
    found = matching(graph, ["corner"], "quantize.exclude")
    assert {graph.node(name).op_type for name in found} == {"Add", "Mul", "Sub"}
    assert matching(graph, ["Split*"], "quantize.exclude")
