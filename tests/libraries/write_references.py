"""Usage: write_references.py FOLDER NAME...

Runs in the environment `libraries`, and calls `write(FOLDER / NAME)` of each reference/NAME.py.
"""

import importlib
import os
import sys
from pathlib import Path


def main(folder, *names):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", YOLO_OFFLINE="1")
    os.environ.update(YOLO_CONFIG_DIR=folder, YOLO_AUTOINSTALL="false", OMP_NUM_THREADS="1")
    import torch

    # torchvision's compiled operators do not load beside a CPU build of torch, and it cannot be
    # imported unless these two are declared.
    if not torch.version.cuda:
        for name in "nms", "qnms":
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    for name in names:
        (place := Path(folder, name)).mkdir()
        importlib.import_module(f"reference.{name}").write(place)


if __name__ == "__main__":
    main(*sys.argv[1:])
