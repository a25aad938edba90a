"""Where the stages' results lie under DVC. dvc.yaml lists the same places."""

import os
from pathlib import Path
from typing import NamedTuple


class Output(NamedTuple):
    # The name by which later stages ask for it.
    parameter: str
    folder: str


OUTPUTS = {
    "preprocess": Output("prepared", "build/prepared"),
    "calibrate": Output("calibrated", "build/calibrated"),
    "quantize": Output("quantized", "build/quantized"),
    "evaluate": Output("report", "models/report"),
    "export": Output("exported", "models/export"),
}
STAGES = ("configure", *OUTPUTS)
OUTS = {name: Path(output.folder) for name, output in OUTPUTS.items()}
SETTINGS = Path("build/settings.json")
# In each result: what it was made from, and which files the stage wrote.
RECORD = "stage.json"
STALE_NOTE = "STALE.txt"


def dvc_stage() -> str | None:
    """Which of the pipeline's stages DVC started this process as."""
    name = os.environ.get("DVC_STAGE", "").rpartition(":")[2]
    return name if name in STAGES else None
