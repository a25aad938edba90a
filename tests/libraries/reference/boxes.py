"""The boxes that Ultralytics' validation keeps of a random YOLO output, within their picture."""

from unittest import mock

import numpy as np
import torch
from ultralytics.utils import DEFAULT_CFG, nms, ops

# Validation replaces the configured confidence with this one.
CONFIDENCE = 0.001


def write(folder):
    random, arrays = np.random.default_rng(0), {}
    for name, share in ("few", 0.01), ("many", 0.5):
        centres, sides = random.uniform(0, 128, (2, 336)), random.uniform(40, 60, (2, 336))
        scores = 10 ** random.uniform(-4, 0, (20, 336)) * (random.random((20, 336)) < share)
        raw = np.float32(np.vstack([centres, sides, scores]))
        # torchvision's compiled operator may be missing, and Ultralytics has one of its own.
        with mock.patch("torchvision.ops.nms", nms.TorchNMS.nms):
            (kept,) = nms.non_max_suppression(
                torch.tensor(raw[None]),
                CONFIDENCE,
                DEFAULT_CFG.iou,
                multi_label=True,
                max_det=DEFAULT_CFG.max_det,
            )
        kept[:, :4] = ops.scale_boxes((128, 128), kept[:, :4].clone(), (96, 128))
        arrays |= {f"{name}_raw": raw, name: kept.numpy()}
    np.savez(folder / "boxes.npz", **arrays)
