"""A model that is calibrated, quantized and exported in place."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import onnx
import onnx_ir as ir

from ptqflow.api.floor import Floor
from ptqflow.api.keywords import sort_options
from ptqflow.api.labelled import DropOptions, read_labelled
from ptqflow.api.reporting import Made
from ptqflow.api.scoring import Metrics, ScoringOptions, score
from ptqflow.api.tensors import InspectOptions, inspect
from ptqflow.api.view import ModelView
from ptqflow.backends.targets import TARGETS, TargetChoice
from ptqflow.calibration.collect import calibrate
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.checks import check_calibration
from ptqflow.data.facts import DataFacts
from ptqflow.data.loader import Loader
from ptqflow.data.samples import Samples
from ptqflow.evaluation.choose import task_for
from ptqflow.evaluation.evaluate import EvaluateOptions
from ptqflow.export.encryption import key_path, save_encrypted
from ptqflow.export.options import ExportOptions
from ptqflow.export.pixels import taking_pixels
from ptqflow.export.shapes import with_fixed_shapes
from ptqflow.export.tensorrt import with_ranges
from ptqflow.graph import files, roles
from ptqflow.graph.feeding import FeedingOptions, with_feeding
from ptqflow.graph.fingerprint import UUID_KEY
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.quantizer import main as engine
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.set_tensors import requantize_changes, with_tensors
from ptqflow.runtime.observe import float_runner
from ptqflow.tasks.datasets.reader import ReadOptions, read_samples
from ptqflow.tasks.task import Task
from ptqflow.transforms.normalize import normalize, refuse_if_quantized
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike
from ptqflow.utils.options import parse

log = logging.getLogger(__name__)

QUANT_TYPES = ("auto", "any", "static", "dynamic")
Tuning = tuple[Samples | None, Task[Any]]


class ONNXModule(ModelView):
    """A float model from a path, an hf:// address or a ModelProto. The source is never changed.

    `pin` makes constants of inputs, by name. `states` maps outputs to the inputs that take them.
    """

    def __init__(
        self,
        model: files.ModelSource,
        *,
        pin: Mapping[str, Any] | None = None,
        states: Mapping[str, str] | None = None,
    ) -> None:
        feeding = parse(FeedingOptions, {"pin": pin, "states": states})
        self._path = None if isinstance(model, onnx.ModelProto) else files.locate_model(model)
        # Its tokenizer and the like lie beside this.
        is_on_hub = isinstance(model, str) and model.startswith(files.HUB_PREFIX)
        self._source = model if is_on_hub else self._path and self._path.absolute()
        # None of these is ever changed, only replaced, so copies can share them.
        self._original = with_feeding(files.load_model(self._path or model), feeding)
        self._reading, self._calibrating = ReadOptions(), CalibrateOptions()
        self._options, self._floor = QuantizeOptions(), Floor()
        self._samples: Samples | None = None
        self._calibration: Calibration | None = None
        self._quantized: engine.Quantized | None = None
        self._runs: FloatRuns | None = None

    @property
    def is_calibrated(self) -> bool:
        return self._samples is not None

    @property
    def is_quantized(self) -> bool:
        return self._quantized is not None or roles.is_quantized(self._original)

    @property
    def is_quantized_for_tensorrt(self) -> bool:
        """Whether `export(is_tensorrt=True)` has ranges to write."""
        return self._quantized is not None and self.is_calibrated

    @property
    def summary(self) -> dict[str, Any]:
        """Each layer's precision and its reason, and what tuning and sensitivity found."""
        return copy.deepcopy(self._result.summary)

    def copy(self) -> "ONNXModule":
        """An independent module in the same state."""
        return copy.copy(self)

    def calibrate(
        self, calib_data: Any, use_cuda: bool = True, reset: bool = True, **options: Any
    ) -> None:
        """Measure the float model on any data source, which is read once and kept on disk.

        With `reset=False` the data joins that of earlier calls, whose options hold. `options`
        are the keys under `calibrate` in params.yaml, and `recipe`, `normalized` and `skip_broken`.
        """
        defaults = {} if reset else vars(self._reading) | vars(self._calibrating)
        defaults |= {} if use_cuda else {"providers": "cpu"}
        reading, settings = sort_options(defaults | options, ReadOptions, CalibrateOptions)
        self._calibrate(calib_data, reading, settings, reset)

    def quantize(
        self,
        activation_dtype: str = "auto",
        kernel_dtype: str | None = None,
        per_channel: bool = True,
        calib_method: str = "mse",
        quant_type: str = "auto",
        *,
        tuning: Any = None,
        **options: Any,
    ) -> None:
        """Quantize the float model. A second call starts from the float model again.

        The arguments are Forge's, and the defaults those of `ptqflow.quantize`. `options` are
        `target`, `min_sqnr_db`, the other keys under `quantize` in params.yaml, and what
        `ptqflow.quantize` takes for `budget_drop`.
        """
        if quant_type not in QUANT_TYPES:
            raise InputError(
                f"quant_type cannot be {quant_type!r}.\nValid values: {', '.join(QUANT_TYPES)}."
            )
        if quant_type in ("auto", "any") and not self.is_calibrated:
            quant_type = "dynamic"
        named = {
            "activation_dtype": activation_dtype,
            "weight_dtype": kernel_dtype or ("uint8" if activation_dtype == "uint8" else "int8"),
            "per_channel": per_channel,
            "method": calib_method,
            "percentile": 99.0,
            "mode": "static" if quant_type == "any" else quant_type,
        }
        choice, settings, scoring, floor = sort_options(
            named | options, TargetChoice, QuantizeOptions, DropOptions, Floor
        )
        tuned = self._tuning(tuning, self._reading, scoring, settings)
        self._quantize(choice.target, settings, *tuned, floor if "min_sqnr_db" in options else None)

    def export(
        self,
        f: PathLike = "./model.onnx",
        force_overwrite: bool = False,
        is_tensorrt: bool = False,
        uuid: str | None = None,
        encrypt_password: str | None = None,
        *,
        fold_preprocessing: bool = False,
        input_shapes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Write the model as it now is, with a UUID. A name with no extension gets .onnx.

        `is_tensorrt` writes the float model, with its ranges in the metadata. A password encrypts
        the model, and puts its key in F.key. With `fold_preprocessing` it takes uint8 pixels.
        `input_shapes` fixes its free sizes, with a shape for each input.
        """
        path = Path(f).expanduser()
        path = path if path.suffix or path.is_dir() else path.with_suffix(".onnx")
        companions = [] if encrypt_password is None else [key_path(path)]
        files.check_destination(path, self._path, force_overwrite, companions)
        if is_tensorrt and fold_preprocessing:
            raise InputError(
                "TensorRT's ranges are for the float input.\nDo not fold preprocessing."
            )
        if self._quantized and not is_tensorrt:
            self._floor.check(self._quantized.summary, "After set_tensors, call quantize() again.")
        model = self._for_tensorrt() if is_tensorrt else self._current.clone()
        if fold_preprocessing and self._quantized:
            TARGETS[self._quantized.plan.target].check_folding()
        if fold_preprocessing:
            model = taking_pixels(model, self._samples.scaling if self._samples else None)
        if input_shapes is not None:
            shapes = parse(ExportOptions, {"input_shapes": input_shapes}).input_shapes
            model = with_fixed_shapes(model, shapes, self._samples)
        model.metadata_props[UUID_KEY] = str(uuid or uuid4())
        if encrypt_password is None:
            files.save_model(model, path)
        else:
            save_encrypted(model, path, encrypt_password)

    def save_plan(self, folder: PathLike) -> None:
        """Write plan.json and plan.npz, from which `ptqflow.recover` makes this model again."""
        self._result.plan.save(Path(folder).expanduser())

    def evaluate(
        self,
        data: Any,
        postprocess: Callable[..., Any] | None = None,
        metrics: Metrics = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The figures of metrics.json, for the quantized model beside the float one.

        `metrics` is a function of predictions and labels, or several by name. `options` are
        `limit`, `labels`, `classes`, `label_offset`, `lower_is_better`, `resamples`, the keys
        under `evaluate` in params.yaml, an MLflow `experiment`, a `report` file to write, and the
        reading options, which default to those of `calibrate`.
        """
        reading, scoring, timing = sort_options(
            vars(self._reading) | options, ReadOptions, ScoringOptions, EvaluateOptions
        )
        result, loader = self._result, self._loader(reading, metrics or postprocess)
        scoring.check()
        samples, facts = read_labelled(loader, data, scoring, "evaluation", scoring.limit)
        named = metrics if metrics is None or isinstance(metrics, Mapping) else {"metric": metrics}
        task = task_for(facts, postprocess, named, scoring)
        made = Made(result, self._calibration, self._options, self._calibrating)
        return score(self._original, self._path, made, samples, task, (scoring, timing))

    def inspect_tensors(
        self,
        data: Any = None,
        operators: Sequence[str] = (),
        samples: Sequence[int] = (0,),
        kind: str = "activations",
        save_to: PathLike | None = None,
    ) -> dict[str, Any]:
        """Float beside quantized values: of `activations`, `weights` or `all`.

        `operators` are types, names or patterns, by default the weighted layers. `samples` are
        runs of `data`, by default of the calibration data. `save_to` names an .npz file.
        """
        given = {"operators": operators, "samples": samples, "kind": kind, "save_to": save_to}
        (options,) = sort_options(given, InspectOptions)
        runs = self._read(data, self._reading, "inspected") or self._samples
        return inspect(self._result, runs, options)

    def set_tensors(self, tensors: Mapping[str, Any]) -> None:
        """Give initializers of the float model new values, and quantize again what they reach.

        The activations keep their grids, until `quantize` measures them again.
        """
        changed = with_tensors(self._original, tensors)
        followed = requantize_changes(changed, self._quantized) if self._quantized else None
        if followed and self._samples:
            followed = engine.checked_on(followed, self._samples)
        self._original, self._quantized, self._calibration = changed, followed, None

    def __deepcopy__(self, _: object) -> "ONNXModule":
        return self.copy()

    def __repr__(self) -> str:
        sides = (", ".join(map(str, side(self._current))) for side in (inputs_of, outputs_of))
        state = f"calibrated={self.is_calibrated}, quantized={self.is_quantized}"
        return f"<ONNXModule {' -> '.join(sides)}, {state}>"

    @property
    def _current(self) -> ir.Model:
        return self._quantized.model if self._quantized else self._original

    @property
    def _result(self) -> engine.Quantized:
        if self._quantized is None:
            if self.is_quantized:
                raise InputError(
                    "The module was loaded quantized, so it has no float model and no plan.\n"
                    "Start from the float model, with quantize() or ptqflow.recover()."
                )
            raise InputError("The module is not quantized yet.\nCall quantize() first.")
        return self._quantized

    def _for_tensorrt(self) -> ir.Model:
        if self._samples is None or self._quantized is None:
            raise InputError("There are no ranges for TensorRT.\nCall calibrate() and quantize().")
        return with_ranges(self._measured(self._samples), self._options)

    def _measured(self, samples: Samples) -> Calibration:
        if self._calibration is None:
            model = engine.prepare(self._original, samples)
            self._calibration = calibrate(model, samples, self._calibrating)
        return self._calibration

    def _read(self, source: Any, reading: ReadOptions, role: str) -> Samples | None:
        return None if source is None else self._samples_of(source, reading, role)

    def _samples_of(self, source: Any, reading: ReadOptions, role: str) -> Samples:
        return read_samples(source, self._loader(reading), role)[0]

    def _loader(self, reading: ReadOptions, own_metric: object = None) -> Loader:
        loader = reading.loader(self._original, self._source, float_runner(self._original))
        loader.looks_for_labels, loader.has_custom_scoring = not own_metric, bool(own_metric)
        return loader

    def _tuning(
        self, source: Any, reading: ReadOptions, scoring: DropOptions, options: QuantizeOptions
    ) -> Tuning:
        scoring.check(options.budget_drop)
        if source is not None and options.budget_drop is not None:
            loader = self._loader(reading, scoring.metric or scoring.postprocess)
            samples, facts = read_labelled(loader, source, scoring, "tuning")
            return samples, scoring.task(facts)
        if scoring.labels or scoring.classes or scoring.label_offset:
            raise InputError("labels, classes and label_offset describe `tuning`.\nGive that too.")
        return self._read(source, reading, "tuning"), scoring.task(DataFacts())

    def _calibrate(
        self,
        source: Any,
        reading: ReadOptions,
        options: CalibrateOptions,
        reset: bool,
        upcoming: tuple[QuantizeOptions, Samples | None] | None = None,
    ) -> None:
        """`upcoming` has the settings and tuning samples of the quantization that will follow."""
        refuse_if_quantized(self._original)
        samples = self._samples_of(source, reading, "calibration")
        if self._samples and not reset:
            samples = self._samples.followed_by(samples)
        check_calibration(samples)
        model = engine.prepare(self._original, samples)
        if upcoming:
            self._runs = engine.calibrate_for(upcoming[0], model, samples, upcoming[1], options)
            self._calibration = self._runs.calibration
        else:
            self._calibration = calibrate(model, samples, options)
        self._reading, self._calibrating = reading, options
        self._samples, self._quantized = samples, None

    def _quantize(
        self,
        target: str,
        options: QuantizeOptions,
        tuning: Samples | None,
        task: Task[Any],
        floor: Floor | None,
    ) -> None:
        """`floor` is the one that the caller gave."""
        if self._samples:
            calibration = self._measured(self._samples)
            if self._runs is None or self._runs.calibration is not calibration:
                self._runs = FloatRuns(calibration, self._samples)
            result = engine.quantize_measured(self._runs, tuning, target, options, task)
        else:
            result = engine.quantize_without_data(normalize(self._original), target, options)
            if tuning is None:
                log.info("With no samples, the model was checked only for whether it loads.")
            result = engine.checked_on(result, tuning) if tuning else result
        floor = floor or Floor.default_for(options, result.summary)
        floor.check(result.summary)
        self._quantized, self._options, self._floor = result, options, floor
