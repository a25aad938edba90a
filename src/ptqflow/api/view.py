"""The members of `ONNXModule` that only describe or run its current model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from ptqflow.graph.files import to_proto
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.runtime.function import NO_OPTIMIZATION, InferenceFunction, Providers

Shape = tuple[int | str, ...] | None


class ModelView(ABC):
    """The current model is the quantized one, or the loaded one until it has been quantized."""

    @property
    @abstractmethod
    def _current(self) -> ir.Model: ...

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
