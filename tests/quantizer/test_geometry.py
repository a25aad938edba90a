"""Anchors and other coordinates keep their precision, on every target and in every mode."""

import numpy as np
import pytest
from nets import Net, run, size_share

import ptqflow

CELLS, STRIDE = 48, 16
POINTS = np.stack(np.meshgrid(np.arange(CELLS), np.arange(CELLS))).reshape(2, -1) + 0.5


def head(channels):
    net = Net((3, CELLS, CELLS), batch=1)
    y = net.conv(net.stem(), 8, channels, 1, gains=0.3)
    return net, net.op("Reshape", y, net.ints(1, channels, -1))


def distribution_head():
    """As in YOLOv8: an offset is the expected value of a distribution over 16 cells."""
    net, y = head(32)
    bins = net.op("Transpose", net.op("Reshape", y, net.ints(1, 2, 16, -1)), perm=[0, 2, 1, 3])
    cells = net.const(np.arange(16).reshape(1, 16, 1, 1))
    offsets = net.op("Conv", net.op("Softmax", bins, axis=1), cells)
    centres = net.op("Sub", net.const(POINTS[None]), net.op("Reshape", offsets, net.ints(1, 2, -1)))
    return net, net.op("Mul", centres, net.const(STRIDE))


def priors():
    """As in SSD: offsets are shares of each prior's size."""
    net, y = head(2)
    sizes = net.const(net.rng.uniform(5, 12, POINTS.shape))
    return net, net.op("Add", net.op("Mul", y, sizes), net.const(STRIDE * POINTS))


def looked_up():
    """As in two-stage detectors: some anchors are picked from a table."""
    net, y = head(2)
    picks = net.op("Cast", net.op("Mul", net.op("Floor", net.x), net.const(-2000)), to=7)
    picks = net.op("Reshape", net.op("Gather", picks, net.ints(0), axis=1), net.ints(-1))
    anchors = net.op("Gather", net.const(STRIDE * POINTS.T + 1.3), picks)
    return net, net.op("Add", net.op("Transpose", anchors), y)


def sampling_grid():
    """The pixels that are sampled hold their own places, so the result is in pixels too."""
    net, y = head(2)
    flow = net.op("Reshape", net.op("Transpose", y, perm=[0, 2, 1]), net.ints(1, CELLS, CELLS, 2))
    grid = net.const((POINTS.T / CELLS * 1.8 - 0.9).reshape(1, CELLS, CELLS, 2))
    moved = net.op("Add", grid, net.op("Mul", flow, net.const(0.02)))
    places = net.input("places", (1, 2, CELLS, CELLS))
    return net, net.op("GridSample", places, moved)


@pytest.mark.parametrize("build", [distribution_head, priors, looked_up, sampling_grid])
@pytest.mark.parametrize(
    "settings",
    [
        *({"target": target} for target in ("x86", "npu", "qnn", "rknn", "openvino")),
        {"mode": "weights"},
    ],
    ids=lambda settings: str(*settings.values()),
)
def test_coordinates_move_by_a_small_part_of_a_pixel(build, settings):
    net, result = build()
    model, feeds = net.model(result), net.feeds(4)
    if build is sampling_grid:
        places = np.float32(STRIDE * POINTS.reshape(1, 2, CELLS, CELLS))
        feeds = [feed | {"places": places} for feed in feeds]
    data = None if "mode" in settings else feeds
    quantized = ptqflow.quantize(model, data, effort="fast", **settings).mod
    (wanted,), (got,) = run(model, feeds), run(quantized, feeds, fuse=False)
    # In 8 bits they would move by about 0.8 pixels.
    assert np.abs(wanted - got).mean() < 0.25


def short_vector():
    """One coordinate of each prior, as TensorFlow's SSD stores them."""
    net, y = head(1)
    return net, net.op("Add", net.op("Mul", y, net.const(8)), net.const(STRIDE * POINTS[0]))


def computed_grid():
    """As in an export for pictures of any size."""
    net = Net((3, CELLS, "width"), batch=1)
    net.shape, y = (3, CELLS, CELLS), net.conv(net.x, 3, 1, gains=0.3)
    width = net.op("Cast", net.op("Gather", net.op("Shape", y), net.const(3, np.int64)), to=1)
    cells = net.op("Range", net.const(0), width, net.const(1))
    return net, net.op("Mul", net.op("Add", y, cells), net.const(STRIDE))


def corners_by_matrix():
    """As in YOLOv7 with its NMS."""
    net, centres = priors()
    return net, net.op("MatMul", net.op("Transpose", centres, perm=[0, 2, 1]), net.const(np.eye(2)))


def summed():
    net, y = head(2)
    return net, net.op("Sum", y, net.const(STRIDE * POINTS), y)


def read_by_branches():
    net, centres = priors()
    branch = net.body(lambda: [net.op("Identity", centres)])
    other = net.body(lambda: [net.op("Neg", centres)])
    is_any = net.op("Greater", net.op("ReduceMax", net.x, keepdims=0), net.const(0))
    return net, net.op("If", is_any, then_branch=branch, else_branch=other)


@pytest.mark.parametrize(
    "build", [short_vector, computed_grid, corners_by_matrix, summed, read_by_branches]
)
def test_other_ways_to_decode_are_as_exact(build):
    test_coordinates_move_by_a_small_part_of_a_pixel(build, {"target": "npu"})


def test_a_table_of_prototypes_is_no_geometry():
    net = Net((1, 32))
    gaps = net.op("Sub", net.linear(net.x, 32, 32), net.normal(1000, 32))
    model = net.model(net.op("ReduceSum", net.op("Mul", gaps, gaps), net.ints(2)))
    assert size_share(ptqflow.quantize(model, net.feeds(), effort="fast").mod, model) < 0.45


def test_a_position_embedding_is_no_geometry():
    net = Net((256, 32))
    y = net.op("Add", net.linear(net.x, 32, 32), net.normal(256, 32))
    y = net.op(
        "Add", y, net.linear(net.op("LayerNormalization", y, net.const(np.ones(32))), 32, 32)
    )
    model = net.model(y)
    assert size_share(ptqflow.quantize(model, net.feeds(), effort="fast").mod, model) < 0.45


def test_a_mode_for_the_node_overrules_that():
    net, result = priors()
    model, rounded = net.model(result), [{"match": op, "mode": "weights"} for op in ("Mul", "Add")]
    assert size_share(ptqflow.quantize(model, None, mode="weights").mod, model) > 0.95
    module = ptqflow.quantize(model, None, mode="weights", operators=rounded)
    assert size_share(module.mod, model) < 0.4
