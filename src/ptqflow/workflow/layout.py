"""The folders that hold the stages' results under DVC. dvc.yaml lists the same ones."""

from pathlib import Path
from typing import NamedTuple


class Output(NamedTuple):
    # The parameter of a later stage's `main` that receives the folder.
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
# The file in each result that records what it was made from, and which files the stage wrote.
RECORD = "stage.json"
STALE_NOTE = "STALE.txt"
