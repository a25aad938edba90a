"""The members of `ONNXModule` that only describe, run or copy its current model and plan."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import onnx
import onnx_ir as ir

from ptqflow.data.samples import Samples
from ptqflow.graph import roles
from ptqflow.graph.files import to_proto
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.quantizer.result import Quantized
from ptqflow.runtime.function import NO_OPTIMIZATION, InferenceFunction, Providers
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike

Shape = tuple[int | str, ...] | None


class ModelView:
    """Describes the current model: the loaded one at first, and the quantized one once made."""

    _original: ir.Model
    _samples: Samples | None = None
    _quantized: Quantized | None = None

    @property
    def is_calibrated(self) -> bool:
        return self._samples is not None

    @property
    def is_quantized(self) -> bool:
        return self._quantized is not None or roles.is_quantized(self._original)

    @property
    def is_quantized_for_tensorrt(self) -> bool:
        """Whether `export(is_tensorrt=True)` is possible, which needs calibrated ranges."""
        return self._quantized is not None and self.is_calibrated

    @property
    def summary(self) -> dict[str, Any]:
        """Each layer's precision and the reason for it, and the results of tuning and checks."""
        return copy.deepcopy(self._result.summary)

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
        self._result.plan.save(Path(folder).expanduser())

    def copy(self) -> Self:
        """Return an independent module in the same state."""
        return copy.copy(self)

    def __deepcopy__(self, _: object) -> Self:
        return self.copy()

    def __repr__(self) -> str:
        inputs = ", ".join(map(str, inputs_of(self._current)))
        outputs = ", ".join(map(str, outputs_of(self._current)))
        state = f"calibrated={self.is_calibrated}, quantized={self.is_quantized}"
        return f"<ONNXModule {inputs} -> {outputs}, {state}>"

    @property
    def _current(self) -> ir.Model:
        return self._quantized.model if self._quantized else self._original

    @property
    def _result(self) -> Quantized:
        if self._quantized:
            return self._quantized
        if self.is_quantized:
            raise InputError("The module was loaded quantized.\nStart from the float model.")
        raise InputError("The module is not quantized yet.\nCall quantize() first.")
