"""Quantize with Rockchip's toolkit at its defaults. vendors.py runs this for comparison."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rknn.api import RKNN


def load(job: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    names = []
    for number, path in enumerate(job["calibration"]):
        np.save(name := f"calibration-{number}.npy", *np.load(path).values())
        names.append(name)
    Path("dataset.txt").write_text("\n".join(names))
    toolkit = RKNN()
    toolkit.config(target_platform="rk3588")
    if (
        toolkit.load_onnx(job["model"])
        or toolkit.build(dataset="dataset.txt")
        or toolkit.init_runtime()
    ):
        raise RuntimeError("refused")
    return (lambda feed: toolkit.inference([*feed.values()], data_format=["nchw"])), {"layers": {}}
