"""The Python interface: a model that is calibrated, quantized and exported in place."""

import copy
import dataclasses
import itertools
from pathlib import Path
from typing import Any

import onnx

from ptqflow import engine
from ptqflow.base.errors import InputError
from ptqflow.base.files import PathLike
from ptqflow.base.options import parse, unknown_key
from ptqflow.calibration.collect import calibrate
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.data.checks import check_calibration
from ptqflow.data.reader import ReadOptions, read_samples
from ptqflow.data.samples import Samples
from ptqflow.evaluation.classification import Classification
from ptqflow.graph.files import (
    ModelSource,
    check_destination,
    load_model,
    locate_model,
    save_model,
    to_proto,
)
from ptqflow.graph.signature import inputs_of
from ptqflow.normalize.passes import normalize, refuse_if_quantized
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.targets import TargetChoice

QUANT_TYPES = {"any": "auto", "static": "static", "dynamic": "dynamic"}


class ONNXModule:
    """A float model from a path, an hf:// address or a ModelProto. The source is never changed."""

    def __init__(self, model: ModelSource) -> None:
        self._path = None if isinstance(model, onnx.ModelProto) else locate_model(model)
        self._original = load_model(self._path or model)
        self._reading = ReadOptions()
        self._samples: Samples | None = None
        self._calibration: Calibration | None = None
        self._quantized: engine.Quantized | None = None

    @property
    def mod(self) -> onnx.ModelProto:
        """A copy of the model as it now is: quantized, or else as it was given."""
        return to_proto(self._quantized.model if self._quantized else self._original)

    @property
    def is_calibrated(self) -> bool:
        return self._calibration is not None

    @property
    def is_quantized(self) -> bool:
        return self._quantized is not None

    @property
    def summary(self) -> dict[str, Any]:
        """Each layer's precision and its reason, and what tuning and sensitivity found."""
        if self._quantized is None:
            raise InputError("The module is not quantized yet.\nCall quantize() first.")
        return copy.deepcopy(self._quantized.summary)

    def calibrate(
        self, calib_data: Any, use_cuda: bool = True, reset: bool = True, **options: Any
    ) -> None:
        """Measure the float model on any data source, which is read once and kept on disk.

        With `reset=False` the data joins that of earlier calls. `options` are the keys under
        `calibrate` in params.yaml, and `recipe`, `normalized` and `skip_broken`.
        """
        defaults = {} if use_cuda else {"providers": "cpu"}
        reading, settings = _sort_options(defaults | options, ReadOptions, CalibrateOptions)
        self._calibrate(calib_data, reading, settings, reset)

    def quantize(
        self,
        activation_dtype: str = "int8",
        kernel_dtype: str | None = None,
        per_channel: bool = False,
        calib_method: str = "entropy",
        quant_type: str = "any",
        *,
        tuning: Any = None,
        **options: Any,
    ) -> None:
        """Quantize the float model. A second call starts from the float model again.

        These defaults are Forge's. The function `ptqflow.quantize` has the recommended ones.
        `options` are `target` and the other keys under `quantize` in params.yaml.
        """
        if quant_type not in QUANT_TYPES:
            raise InputError(
                f"quant_type cannot be {quant_type!r}.\nValid values: {', '.join(QUANT_TYPES)}."
            )
        named = {
            "activation_dtype": activation_dtype,
            "weight_dtype": kernel_dtype
            or ("int8" if activation_dtype == "auto" else activation_dtype),
            "per_channel": per_channel,
            "method": calib_method,
            "percentile": 99.0,
            "mode": QUANT_TYPES[quant_type],
        }
        choice, settings = _sort_options(named | options, TargetChoice, QuantizeOptions)
        self._quantize(choice.target, settings, self._read_tuning(tuning, self._reading))

    def export(self, f: PathLike = "./model.onnx", force_overwrite: bool = False) -> None:
        """Write the model as it now is. A name with no extension gets .onnx."""
        path = Path(f).expanduser()
        path = path if path.suffix or path.is_dir() else path.with_suffix(".onnx")
        check_destination(path, self._path, force_overwrite)
        save_model(self._quantized.model if self._quantized else self._original, path)

    def __repr__(self) -> str:
        inputs = ", ".join(map(str, inputs_of(self._original)))
        state = f"calibrated={self.is_calibrated}, quantized={self.is_quantized}"
        return f"<ONNXModule of {inputs}, {state}>"

    def _calibrate(
        self, source: Any, reading: ReadOptions, options: CalibrateOptions, reset: bool
    ) -> None:
        refuse_if_quantized(self._original)
        samples = read_samples(inputs_of(self._original), source, reading, "calibration")
        if self._samples and not reset:
            samples = Samples.write(itertools.chain(self._samples, samples))
        check_calibration(samples)
        self._calibration = calibrate(engine.prepare(self._original, samples), samples, options)
        self._reading, self._samples, self._quantized = reading, samples, None

    def _read_tuning(self, source: Any, reading: ReadOptions) -> Samples | None:
        return (
            None
            if source is None
            else read_samples(inputs_of(self._original), source, reading, "tuning")
        )

    def _quantize(self, target: str, options: QuantizeOptions, tuning: Samples | None) -> None:
        if self._calibration and self._samples:
            self._quantized = engine.quantize_calibrated(
                self._calibration, self._samples, tuning, target, options, Classification()
            )
        elif options.mode == "static":
            raise InputError("Static quantization needs ranges.\nCall calibrate() first.")
        else:
            dynamic = dataclasses.replace(options, mode="dynamic")
            self._quantized = engine.quantize_without_data(
                normalize(self._original), target, dynamic
            )


def quantize(model: ModelSource, samples: Any, *, tuning: Any = None, **options: Any) -> ONNXModule:
    """Calibrate and quantize a model with the pipeline's defaults.

    `samples` and `tuning` are data sources, as CalibrationReader takes them. `options` are
    `recipe`, `normalized`, `skip_broken`, `target`, and the keys under `calibrate` and `quantize`
    in params.yaml.
    """
    reading, calibrating, choice, quantizing = _sort_options(
        options, ReadOptions, CalibrateOptions, TargetChoice, QuantizeOptions
    )
    module = ONNXModule(model)
    tuning_samples = module._read_tuning(tuning, reading)
    module._calibrate(samples, reading, calibrating, reset=True)
    module._quantize(choice.target, quantizing, tuning_samples)
    return module


def _sort_options(options: dict[str, Any], *kinds: Any) -> list[Any]:
    """One checked dataclass of each kind, from one flat set of keywords."""
    keys = [[field.name for field in dataclasses.fields(kind)] for kind in kinds]
    valid = list(itertools.chain(*keys))
    for key in options:
        if key not in valid:
            raise unknown_key(key, valid)
    return [
        parse(kind, {key: options[key] for key in own if key in options})
        for kind, own in zip(kinds, keys, strict=True)
    ]
