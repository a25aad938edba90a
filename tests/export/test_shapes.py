"""Fixing a model's dynamic input dimensions on export."""

import pytest
from nets import Net, session

import ptqflow


def two_inputs():
    net = Net((3, "H", "W"))
    rows = net.linear(net.op("Flatten", net.stem()), 8 * 6 * 6, 10)
    return net.model(net.op("Add", rows, net.input("shift", ("N", 10))))


@pytest.mark.parametrize(
    "shapes",
    [[[1, 3, 8, 8], [1, 10]], [[2, 3, 6, 6], [3, 10]], [[2**63, 3, 6, 6], [2**63, 10]]],
    ids=["inner size", "two batches", "huge"],
)
def test_input_shapes_that_the_model_cannot_run_are_refused(shapes, tmp_path):
    with pytest.raises(ptqflow.InputError, match="input_shapes"):
        ptqflow.ONNXModule(two_inputs()).export(tmp_path / "m.onnx", input_shapes=shapes)
    assert not any(tmp_path.iterdir())


def test_input_shapes_that_broadcast_leave_the_outputs_size_dynamic(tmp_path):
    shapes = [[2, 3, 6, 6], [1, 10]]
    ptqflow.ONNXModule(two_inputs()).export(tmp_path / "m.onnx", input_shapes=shapes)
    assert session(tmp_path / "m.onnx").get_outputs()[0].shape[0] != 1
