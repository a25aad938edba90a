"""A model as a plain Python function."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ptqflow.data.feeding.feeds import as_array, with_dtype, wrong_shape
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.graph.storage import MAX_IN_MEMORY_BYTES
from ptqflow.runtime.session import CPU, Provider, start_session
from ptqflow.utils.errors import InputError, listing

OptimizationLevel = ort.GraphOptimizationLevel
NO_OPTIMIZATION = OptimizationLevel.ORT_DISABLE_ALL
Providers = str | Sequence[str | Provider] | None


class InferenceFunction:
    """Call an instance with the model's inputs in order. It returns the outputs by name."""

    def __init__(self, model: ir.Model, providers: Providers, level: Any) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.graph_optimization_level = _level(level)
        # Load from memory whenever possible: a decrypted model's weights must stay off the disk.
        self.session = start_session(model, options, _providers(providers), MAX_IN_MEMORY_BYTES)
        self._inputs, outputs = inputs_of(model), outputs_of(model)
        self.input_names = tuple(port.name for port in self._inputs)
        self.input_shapes = tuple(port.shape for port in self._inputs)
        self.input_dtypes = tuple(port.dtype for port in self._inputs)
        self.output_names = tuple(port.name for port in outputs)
        self.output_shapes = tuple(port.shape for port in outputs)
        self.output_dtypes = tuple(port.dtype for port in outputs)

    def __call__(self, *inputs: Any) -> dict[str, np.ndarray]:
        if len(inputs) != len(self._inputs):
            raise InputError(
                f"Got {len(inputs)} arguments, but the model takes {listing(self._inputs)}.\n"
                "Pass one array for each input, in that order."
            )
        feed = {}
        for number, (port, argument) in enumerate(zip(self._inputs, inputs, strict=True), 1):
            name = f"Argument {number}"
            array = np.asarray(argument, str) if port.dtype == "str" else as_array(argument, name)
            feed[port.name] = with_dtype(array, port, name)
            if not port.fits(feed[port.name].shape):
                raise wrong_shape(feed[port.name], port, name)
        return dict(zip(self.output_names, self.session.run(None, feed), strict=True))


def _level(level: Any) -> Any:
    levels = {int(member): member for member in OptimizationLevel.__members__.values()}
    if not isinstance(level, int | OptimizationLevel) or int(level) not in levels:
        valid = f"a GraphOptimizationLevel, or one of {listing(levels)}"
        raise InputError(f"opt_level cannot be {level!r}.\nValid values: {valid}.")
    return levels[int(level)]


def _providers(wanted: Providers) -> list[Provider]:
    """Check that at least one provider is installed. ONNX Runtime skips any that are missing."""
    entries = [wanted] if isinstance(wanted, str) else wanted or [CPU]
    chosen = [entry if isinstance(entry, tuple) else (entry, {}) for entry in entries]
    names, available = [name for name, _ in chosen], ort.get_available_providers()
    if not set(names) <= set(ort.get_all_providers()) or not set(names) & set(available):
        cure = f"This ONNX Runtime has {listing(available)}."
        raise InputError(f"providers cannot be {listing(names)}.\n{cure}")
    return chosen
