"""Score quantized models against one float model on one set of samples."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.base.errors import InputError
from ptqflow.base.spool import Spool
from ptqflow.data.samples import Samples
from ptqflow.evaluation.fidelity import Fidelity
from ptqflow.evaluation.task import Task
from ptqflow.runtime.observe import accumulate, predict
from ptqflow.runtime.session import Arithmetic


class Reference:
    """The float model's outputs, kept on disk, and its predictions."""

    def __init__(self, model: ir.Model | Path, samples: Samples, task: Task | None = None) -> None:
        self.samples, self.task = samples, task
        self.predictions: list[Any] = []
        self._spool, self._slots = Spool(), []
        for index, outputs in enumerate(predict(model, samples, label="Float model")):
            self._slots.append({name: self._spool.append(array) for name, array in outputs.items()})
            if task:
                self.predictions += task.predict(outputs, samples[index])

    def compare(self, model: ir.Model | Path, arithmetic: Arithmetic = "native") -> dict[str, Any]:
        """The task's figures, and each output's fidelity. `sqnr_db` is the worst float output's."""
        parts, predictions, floats = [], [], set()
        for index, outputs in enumerate(
            predict(model, self.samples, arithmetic, "Quantized model")
        ):
            batch = self.samples[index]
            wanted = {name: self._spool.read(slot) for name, slot in self._slots[index].items()}
            parts.append(
                {
                    n: Fidelity.of(a, outputs.get(n, np.empty(0)), len(batch.names))
                    for n, a in wanted.items()
                }
            )
            floats |= {name for name, array in wanted.items() if array.dtype.kind == "f"}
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
        return figures | {
            "sqnr_db": min(totals[name].sqnr_db for name in floats or totals),
            "outputs": {n: {"sqnr_db": f.sqnr_db, "cosine": f.cosine} for n, f in totals.items()},
            "samples": len(self.samples.names),
        }
