"""Score quantized models against one float model on one set of samples."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.base.errors import InputError
from ptqflow.data.samples import Batch, Samples
from ptqflow.evaluation.fidelity import Fidelity
from ptqflow.evaluation.task import Task
from ptqflow.runtime.observe import accumulate, predict
from ptqflow.runtime.session import Arithmetic


class Comparison(NamedTuple):
    figures: dict[str, Any]
    # The task's predictions for each sample, by the float and by the quantized model.
    wanted: list[Any]
    got: list[Any]
    # For each batch, the squared error of the output that `sqnr_db` describes.
    errors: list[float]


def float_outputs(model: ir.Model | Path, samples: Samples, folder: Path | None = None) -> Samples:
    outputs = predict(model, samples, label="Float model")
    return Samples.write((Batch(arrays, [], []) for arrays in outputs), folder=folder)


class Reference:
    """The float model's outputs, kept on disk, and its predictions."""

    def __init__(
        self, model: ir.Model | Path | Samples, samples: Samples, task: Task | None = None
    ) -> None:
        """In place of the model, it takes what `float_outputs` gave for these samples."""
        self.samples, self.task = samples, task
        self._outputs = model if isinstance(model, Samples) else float_outputs(model, samples)
        self.predictions: list[Any] = []
        if task:
            for outputs, batch in zip(self._outputs, samples, strict=True):
                self.predictions += task.predict(outputs.feed, batch)

    def compare(self, model: ir.Model | Path, arithmetic: Arithmetic = "native") -> dict[str, Any]:
        """The task's figures, and each output's fidelity. `sqnr_db` is the worst float output's."""
        return self.compare_in_detail(model, arithmetic).figures

    def compare_in_detail(self, model: ir.Model | Path, arithmetic: Arithmetic) -> Comparison:
        parts, predictions, floats = [], [], dict[str, None]()
        runs = predict(model, self.samples, arithmetic, "Quantized model")
        for outputs, batch, wanted in zip(runs, self.samples, self._outputs, strict=True):
            parts.append(
                {
                    name: Fidelity.of(array, outputs.get(name, np.empty(0)), len(batch.names))
                    for name, array in wanted.feed.items()
                }
            )
            floats |= {name: None for name, a in wanted.feed.items() if a.dtype.kind == "f"}
            if self.task:
                predictions += self.task.predict(outputs, batch)
        if not (totals := accumulate(parts)):
            raise InputError(
                "The model gives no numbers to compare.\nExport it with its scores as an output."
            )
        figures: dict[str, Any] = {}
        if self.task:
            figures |= self.task.compare(
                self.predictions, predictions, self.samples.labels, self.samples.names
            )
        worst = min(floats or totals, key=lambda name: totals[name].sqnr_db)
        figures |= {
            "sqnr_db": totals[worst].sqnr_db,
            "outputs": {n: {"sqnr_db": f.sqnr_db, "cosine": f.cosine} for n, f in totals.items()},
            "samples": len(self.samples.names),
        }
        errors = [part.get(worst, Fidelity()).noise for part in parts]
        return Comparison(figures, self.predictions, predictions, errors)
