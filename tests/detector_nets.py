"""Tiny detectors whose heads are written as the exporters of YOLOv5, YOLOv8 and YOLOX do."""

import numpy as np
from nets import Net

CLASSES, BINS = 3, 8


def _levels(cells, batch):
    """Two feature maps, with each one's side and stride."""
    net = Net((3, cells, cells), batch=batch)
    fine = net.stem()
    coarse = net.op("Relu", net.conv(fine, 8, 8, strides=[2, 2]))
    return net, [(fine, cells, 8), (coarse, cells // 2, 16)]


def _grid(side):
    return np.stack(np.meshgrid(np.arange(side), np.arange(side))).reshape(2, -1)


def _anchors(levels):
    cells = np.hstack([_grid(side) for _, side, _ in levels])
    return cells[None], np.hstack([np.full((1, side**2), stride) for _, side, stride in levels])


def _slice(net, x, start, stop, axis):
    return net.op("Slice", x, net.ints(start), net.ints(stop), net.ints(axis))


def yolov8(cells=16, batch=1):
    net, levels = _levels(cells, batch)
    maps = []
    for x, _, _ in levels:
        parts = net.conv(x, 8, 4 * BINS, 1, gains=3), net.conv(x, 8, CLASSES, 1, gains=3)
        joined = net.op("Concat", *parts, axis=1)
        maps.append(net.op("Reshape", joined, net.ints(0, 4 * BINS + CLASSES, -1)))
    rows = net.op("Concat", *maps, axis=2)
    logits, scores = net.op("Split", rows, net.ints(4 * BINS, CLASSES), axis=1, outputs=2)
    bins = net.op("Reshape", logits, net.ints(0, 4, BINS, -1))
    shares = net.op("Softmax", net.op("Transpose", bins, perm=[0, 2, 1, 3]), axis=1)
    sides = net.op("Conv", shares, net.const(np.arange(BINS).reshape(1, BINS, 1, 1)), name="dfl")
    sides, (grid, strides) = net.op("Reshape", sides, net.ints(0, 4, -1)), _anchors(levels)
    points = net.const(grid + 0.5)
    low = net.op("Sub", points, _slice(net, sides, 0, 2, 1), name="corner")
    high = net.op("Add", points, _slice(net, sides, 2, 4, 1))
    centres = net.op("Div", net.op("Add", low, high), net.const(2))
    boxes = net.op("Concat", centres, net.op("Sub", high, low), axis=1)
    boxes = net.op("Mul", boxes, net.const(strides))
    return net, net.model(net.op("Concat", boxes, net.op("Sigmoid", scores), axis=1, name="y"))


def yolov5(cells=16, batch=1):
    net, levels = _levels(cells, batch)
    maps, width = [], 5 + CLASSES
    for x, side, stride in levels:
        y = net.op("Reshape", net.conv(x, 8, 2 * width, 1), net.ints(0, 2, width, side, side))
        y = net.op("Sigmoid", net.op("Transpose", y, perm=[0, 1, 3, 4, 2]))
        xy, wh, scores = net.op("Split", y, net.ints(2, 2, width - 4), axis=4, outputs=3)
        grid = np.broadcast_to(_grid(side).T.reshape(side, side, 2) - 0.5, (1, 2, side, side, 2))
        xy = net.op("Add", net.op("Mul", xy, net.const(2)), net.const(grid))
        wh = net.op("Pow", net.op("Mul", wh, net.const(2)), net.const(2))
        sizes = np.broadcast_to(stride * np.array([[[[1.2, 2]]], [[[4, 3.1]]]]), grid.shape)
        parts = net.op("Mul", xy, net.const(stride)), net.op("Mul", wh, net.const(sizes)), scores
        maps.append(net.op("Reshape", net.op("Concat", *parts, axis=4), net.ints(0, -1, width)))
    return net, net.model(net.op("Concat", *maps, axis=1, name="y"))


def yolox(cells=16, batch=1, decodes=False):
    net, levels = _levels(cells, batch)
    maps = []
    for x, _, _ in levels:
        scores = (net.op("Sigmoid", net.conv(x, 8, count, 1)) for count in (1, CLASSES))
        joined = net.op("Concat", net.conv(x, 8, 4, 1), *scores, axis=1)
        maps.append(net.op("Reshape", joined, net.ints(0, 5 + CLASSES, -1)))
    y = net.op("Transpose", net.op("Concat", *maps, axis=2), perm=[0, 2, 1])
    if decodes:
        grid, strides = _anchors(levels)
        strides = net.const(strides[..., None])
        xy = net.op("Add", _slice(net, y, 0, 2, 2), net.const(grid.transpose(0, 2, 1)))
        wh = net.op("Mul", net.op("Exp", _slice(net, y, 2, 4, 2)), strides)
        y = net.op("Concat", net.op("Mul", xy, strides), wh, _slice(net, y, 4, 99, 2), axis=2)
    return net, net.model(y)


def decoding_yolox(cells=16, batch=1):
    return yolox(cells, batch, decodes=True)


DETECTORS = yolov5, yolov8, yolox, decoding_yolox
