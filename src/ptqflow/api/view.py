"""The members of `ONNXModule` that only describe, run or copy its current model and plan."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import onnx
import onnx_ir as ir

from ptqflow.data.samples import Samples
from ptqflow.folders.source import ONLY, FloatModel, graph_folder
from ptqflow.graph import roles
from ptqflow.graph.files import to_proto
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.quantizer.result import Quantized
from ptqflow.runtime.function import NO_OPTIMIZATION, InferenceFunction, Providers
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import PathLike

T = TypeVar("T")
Shape = tuple[int | str, ...] | None


class ModelView:
    """Describes the current model: the loaded one at first, and the quantized one once made."""

    def __init__(self, model: FloatModel, results: dict[str, Quantized]) -> None:
        # `copy` is shallow, so methods must assign new objects to attributes and never mutate them.
        self._model, self._results = model, results
        self._samples: Samples | None = None

    @property
    def is_calibrated(self) -> bool:
        return self._samples is not None

    @property
    def is_quantized(self) -> bool:
        return bool(self._results) or roles.is_quantized(self._model.entry)

    @property
    def is_quantized_for_tensorrt(self) -> bool:
        """Whether `export(is_tensorrt=True)` is possible, which needs calibrated ranges."""
        return bool(self._results) and self.is_calibrated

    @property
    def summary(self) -> dict[str, Any]:
        """Each layer's precision and the reason for it, and the results of tuning and checks.

        A model with several graphs has such a summary for each, under "graphs".
        """
        summaries = {name: result.summary for name, result in self._required_results.items()}
        if len(summaries) == 1:
            return copy.deepcopy(summaries.popitem()[1])
        return {"target": summaries["encoder"]["target"], "graphs": copy.deepcopy(summaries)}

    @property
    def graphs(self) -> dict[str, "ModelView"]:
        """A view of each graph, such as a folder's "encoder", that describes and runs it alone."""
        return {
            name: ModelView(
                FloatModel({ONLY: graph}), {ONLY: self._results[name]} if self._results else {}
            )
            for name, graph in self._model.graphs.items()
        }

    @property
    def mod(self) -> onnx.ModelProto:
        """A copy of the current model, quantized or not."""
        return to_proto(self._current)

    @property
    def ir_version(self) -> int:
        return self._current.ir_version

    @property
    def input_count(self) -> int:
        return len(self.input_names)

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in inputs_of(self._current)]

    @property
    def input_shapes(self) -> list[Shape]:
        """A dynamic dimension is given as its name or "?". A shape of unknown rank is None."""
        return [port.shape for port in inputs_of(self._current)]

    @property
    def input_dtypes(self) -> list[str]:
        return [port.dtype for port in inputs_of(self._current)]

    @property
    def output_count(self) -> int:
        return len(self.output_names)

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in outputs_of(self._current)]

    @property
    def output_shapes(self) -> list[Shape]:
        return [port.shape for port in outputs_of(self._current)]

    @property
    def output_dtypes(self) -> list[str]:
        return [port.dtype for port in outputs_of(self._current)]

    def get_inference_function(
        self, providers: Providers = None, opt_level: Any = NO_OPTIMIZATION
    ) -> Callable[..., dict[str, Any]]:
        """Return a function that takes an array for each input, and returns the outputs by name.

        `providers` and `opt_level` are ONNX Runtime's. Q/DQ nodes fuse into integer kernels from
        `opt_level` 2 on. The function has the attributes `session`, `input_names`, `input_shapes`
        and `input_dtypes`, and the same three for the outputs.
        """
        return InferenceFunction(self._current, providers, opt_level)

    def save_plan(self, folder: PathLike) -> None:
        """Write plan.json and plan.npz, from which `ptqflow.recover` rebuilds this model."""
        for name, result in self._required_results.items():
            result.plan.save(graph_folder(Path(folder).expanduser(), name))

    def copy(self) -> Self:
        """Return an independent module in the same state."""
        return copy.copy(self)

    def __deepcopy__(self, _: object) -> Self:
        return self.copy()

    def __repr__(self) -> str:
        state = f"calibrated={self.is_calibrated}, quantized={self.is_quantized}"
        if len(self._model.graphs) > 1:
            return f"<ONNXModule {' -> '.join(self._model.graphs)}, {state}>"
        inputs = ", ".join(map(str, inputs_of(self._current)))
        outputs = ", ".join(map(str, outputs_of(self._current)))
        return f"<ONNXModule {inputs} -> {outputs}, {state}>"

    def _only(self, by_graph: Mapping[str, T]) -> T:
        """Take the entry of the model's one graph, for the members that cannot serve several."""
        if len(by_graph) > 1:
            raise InputError(
                f"This needs one graph, and the model has several: {listing(by_graph)}.\n"
                "`module.graphs` describes and runs each. For more, open its .onnx file alone."
            )
        return by_graph[ONLY]

    @property
    def _original(self) -> ir.Model:
        return self._only(self._model.graphs)

    @property
    def _quantized(self) -> Quantized | None:
        return self._result if self._results else None

    @property
    def _current(self) -> ir.Model:
        return self._quantized.model if self._quantized else self._original

    @property
    def _result(self) -> Quantized:
        return self._only(self._required_results)

    @property
    def _required_results(self) -> dict[str, Quantized]:
        if self._results:
            return self._results
        if self.is_quantized:
            raise InputError("The module was loaded quantized.\nStart from the float model.")
        raise InputError("The module is not quantized yet.\nCall quantize() first.")
