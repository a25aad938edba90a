"""A detector's .tflite file: its parts, the steps that it leaves out, and the code to run it."""

import json

import numpy as np
import pytest
from detector_nets import decoding_yolox, yolov5, yolov8, yolox
from litert_use import predictor
from nets import Net, run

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
    assert "LiteRT has no integer TopK" in description["reasons"]
    assert np.abs(wanted - got).max() < 0.03
