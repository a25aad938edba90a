"""Our decoder against Ultralytics' validation."""

import numpy as np
import pytest

from ptqflow.tasks.decoders import clipped, decode

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", ["few", "many"])
def test_the_same_boxes_are_kept_and_clipped(name, references):
    arrays, top = np.load(references / "boxes.npz"), 16
    boxes = decode("yolov8", {"y": arrays[f"{name}_raw"]}, (128, 128)).boxes
    label, x, y, width, height, score = clipped(boxes, [0, top, 128, 96]).T
    ours = np.column_stack([x, y - top, x + width, y + height - top, score, label])
    assert 30 < len(ours) < 300 if name == "few" else len(ours) == 300
    np.testing.assert_allclose(ours, arrays[name], atol=1e-4)
