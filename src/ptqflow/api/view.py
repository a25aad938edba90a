"""What can be asked of any model, whatever its state."""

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
    @property
    @abstractmethod
    def _current(self) -> ir.Model: ...

    @property
    def mod(self) -> onnx.ModelProto:
        """A copy of the model as it now is: quantized, or else as it was given."""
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
        """A free size is its name or "?", and an unknown rank is None."""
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
        """A function of the inputs in order, which returns the outputs by name.

        It has `session`, and the names, shapes and dtypes of inputs and outputs. Q/DQ nodes fuse
        into integer kernels from `opt_level` 2 on.
        """
        return InferenceFunction(self._current, providers, opt_level)
