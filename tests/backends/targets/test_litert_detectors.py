"""A detector's .tflite file: its parts, the steps that it leaves out, and the code to run it."""

import json

import numpy as np
import pytest
from detector_nets import decoding_yolox, yolov5, yolov8, yolox
from litert_use import predictor
from nets import Net, run, session
from onnx import TensorProto

import ptqflow


def shipped(net, model, folder):
    """The file's description, the float outputs, and those of the code in its instructions."""
    feeds = net.feeds(4)
    module = ptqflow.quantize(model, feeds, target="litert", effort="fast", min_sqnr_db=None)
    module.export(folder / "m.tflite")
    predict = predictor(folder / "m.tflite.md")
    got = np.array([predict(feed["x"].transpose(0, 2, 3, 1))[0] for feed in feeds])
    wanted, simulated = run(model, feeds)[0], run(module.mod, feeds, fuse=False)[0]
    assert (
        np.abs(got - simulated.reshape(got.shape)).mean() < 0.3 * np.abs(simulated - wanted).mean()
    )
    return json.loads((folder / "m.tflite.json").read_text()), wanted.reshape(got.shape), got


@pytest.mark.parametrize(
    ("build", "axis", "widths"),
    [
        (yolov8, 1, [4, 3]),
        (yolov5, 2, [2, 2, 4]),
        (yolox, 2, [4, 1, 3]),
        (decoding_yolox, 2, [2, 2, 4]),
    ],
)
def test_a_joined_output_leaves_as_its_parts(build, axis, widths, tmp_path):
    description, wanted, got = shipped(*build(), tmp_path)
    shapes = np.array([port["shape"] for port in description["outputs"]])
    assert shapes[:, axis].tolist() == widths
    assert (np.delete(shapes, axis, 1) == np.delete(wanted.shape[1:], axis)).all()
    assert [step["attributes"] for step in description["steps"]] == [{"axis": axis}]
    errors = np.moveaxis(np.abs(wanted - got), axis + 1, 0)
    # The image has 128 pixels. On one scale with the boxes, a score would be off by over 0.1.
    assert errors[:2].mean() < 0.5 and errors[-3:].mean() < 0.01


def test_boxes_on_a_fine_grid_are_decoded_by_the_application(tmp_path):
    description, wanted, got = shipped(*yolov8(cells=132), tmp_path)
    assert description["reasons"] == ["8 bits are too coarse for the boxes"]
    assert (tmp_path / description["steps_file"]).is_file()
    # In 8 bits a centre would move by over 1.1 pixels.
    assert np.abs(wanted - got)[:, :, :2].mean() < 0.6


def test_anchors_that_are_computed_from_the_size_become_constants(tmp_path):
    net = Net((3, 12, "width"), batch=1)
    net.shape, y = (3, 12, 20), net.conv(net.stem(), 8, 1, gains=0.3)
    width = net.op("Cast", net.op("Gather", net.op("Shape", y), net.const(3, np.int64)), to=1)
    cells = net.op("Range", net.const(0), width, net.const(1))
    model = net.model(net.op("Mul", net.op("Add", y, cells), net.const(16)))
    description, wanted, got = shipped(net, model, tmp_path)
    assert description["steps"][0]["inputs"][1] == list(range(20))
    assert np.abs(wanted - got).mean() < 0.1


def test_the_best_boxes_are_picked_by_the_application(tmp_path):
    net, _ = yolov8()
    scores = net.op("Slice", "y_0", *map(net.ints, (4, 5, 1)))
    model = net.model(net.op("TopK", scores, net.ints(5), outputs=2)[0], "y_0")
    description, wanted, got = shipped(net, model, tmp_path)
    assert "the file can hold no TopK" in description["reasons"]
    assert np.abs(wanted - got).max() < 0.03


def test_boxes_that_are_cut_in_chunks_are_decoded_in_the_file(tmp_path):
    """PyTorch's `chunk` takes its sizes from a Shape, so inference cannot see them."""
    net = Net((3, 12, 12), batch=1)
    sides = net.op("Reshape", net.conv(net.stem(), 8, 4), net.ints(1, 4, -1))
    half = net.op("Div", net.op("Gather", net.op("Shape", sides), net.ints(1)), net.ints(2))
    before = net.op("Slice", sides, net.ints(0), half, net.ints(1))
    after = net.op("Slice", sides, half, net.ints(4), net.ints(1))
    anchors = net.const(np.indices((12, 12)).reshape(1, 2, -1) + 0.5)
    ends = net.op("Add", net.op("Sub", anchors, before), net.op("Add", anchors, after))
    model = net.model(net.op("Reshape", net.op("Mul", ends, net.const(8)), net.ints(1, 2, 144)))
    description, wanted, got = shipped(net, model, tmp_path)
    assert not description["steps"] and np.abs(wanted - got).mean() < 0.3


def test_an_input_that_only_scales_the_boxes_goes_past_the_file(tmp_path):
    net, _ = yolov8()
    net.input("unused", (3,))
    boxes = net.op("Div", "y_0", net.op("Cast", net.input("zoom", (1,), np.int64), to=1))
    model = net.model(net.op("Clip", boxes, net.const(0), net.const(np.inf)))
    feeds = [
        feed | {"zoom": np.array([3]), "unused": np.float32([1, 2, 3])} for feed in net.feeds(4)
    ]
    module = ptqflow.quantize(model, feeds, target="litert", effort="fast")
    module.export(tmp_path / "m.tflite")
    (got,) = predictor(tmp_path / "m.tflite.md")(feeds[0]["x"].transpose(0, 2, 3, 1), np.array([3]))
    assert np.abs(got - run(model, feeds[:1])[0].reshape(got.shape)).mean() < 0.2
    assert module.evaluate(feeds, runtime="simulation", latency_runs=3)["sqnr_db"] > 30


def test_a_segmenter_takes_bytes_exactly_and_its_masks_are_finished_by_the_application(tmp_path):
    net = Net((12, 12, 3), dtype=np.uint8)
    net.dtype, x = np.float32, net.op("Cast", net.op("Transpose", "x", perm=[0, 3, 1, 2]), to=1)
    y = net.conv(net.op("Sub", net.op("Div", x, net.const(128)), net.const(1)), 3, 4)
    classes = net.op("Cast", net.op("ArgMax", y, axis=1), to=TensorProto.UINT8)
    model = net.model(classes, net.op("Greater", y, net.const(0)))
    for port, dtype in zip(model.graph.output, (TensorProto.UINT8, TensorProto.BOOL), strict=True):
        port.type.tensor_type.elem_type = dtype
    feeds = [{"x": net.rng.integers(9, 200, (1, 12, 12, 3), np.uint8)} for _ in range(4)]
    options = {"target": "litert", "effort": "fast", "min_sqnr_db": None}
    ptqflow.quantize(model, feeds, **options).export(tmp_path / "m.tflite")
    (port,) = json.loads((tmp_path / "m.tflite.json").read_text())["inputs"]
    assert (port["dtype"], port["scale"], port["zero_point"]) == ("int8", 1, -128)
    got = predictor(tmp_path / "m.tflite.md")(feeds[0]["x"])
    for mine, wanted in zip(got, session(model).run(None, feeds[0]), strict=True):
        assert mine.dtype == wanted.dtype and np.mean(mine == wanted) > 0.97
