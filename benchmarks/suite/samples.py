"""The container for a model's samples and labels, and the samples of the text models."""

import hashlib
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.suite.making import Sources

Feed = dict[str, np.ndarray]
CALIBRATION_COUNT = 32


@dataclass(frozen=True)
class Samples:
    calibration: list[Feed]
    evaluation: list[Feed]
    truth: list[Any]  # The ground truth of each evaluation sample, for `Score.compute`.
    fingerprint: str

    def save(self, folder: Path) -> None:
        for part, feeds in ("calibration", self.calibration), ("evaluation", self.evaluation):
            shutil.rmtree(folder / part, ignore_errors=True)
            (folder / part).mkdir()
            for index, feed in enumerate(feeds):
                np.savez(folder / part / f"{index:04}.npz", **feed)


def fingerprint(ingredients: Iterable[bytes]) -> str:
    """Hash the samples' source data. The arrays' last bits may differ between machines."""
    digests = b"".join(hashlib.sha256(ingredient).digest() for ingredient in ingredients)
    return hashlib.sha256(digests).hexdigest()[:16]


def session(model: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def tokens(folder: Path, sources: Sources, count: int) -> Samples:
    """Read the tokens that torch_exports.py saved. Without labels, the truth is the token ids."""
    with np.load(folder / "tokens.npz") as stored:
        arrays = {name: stored[name][: CALIBRATION_COUNT + count] for name in stored}
    identity = fingerprint(array.tobytes() for array in arrays.values())
    truth = arrays.pop("label", arrays["input_ids"])
    feeds = [{name: rows[[i]] for name, rows in arrays.items()} for i in range(len(truth))]
    cut = CALIBRATION_COUNT
    return Samples(feeds[:cut], feeds[cut:], list(truth[cut:]), identity)
