"""`ONNXModule`: a model that is calibrated, quantized, evaluated and exported step by step."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import onnx
import onnx_ir as ir

from ptqflow.api.evaluation import Evaluation, check_report_path
from ptqflow.api.floor import Floor
from ptqflow.api.options import DropOptions, ScoringOptions, sort_options
from ptqflow.api.sources import SourceReader
from ptqflow.api.tensors import InspectOptions, inspect
from ptqflow.api.view import ModelView
from ptqflow.backends.settings import check_folded_preprocessing
from ptqflow.backends.targets import TARGETS, TargetChoice
from ptqflow.calibration.collect import calibrate
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.checks import check_calibration
from ptqflow.data.samples import Samples
from ptqflow.evaluation.choose import task_for
from ptqflow.evaluation.evaluate import EvaluateOptions
from ptqflow.export.encryption import key_path, save_encrypted
from ptqflow.export.options import ExportOptions
from ptqflow.export.pixels import with_preprocessing
from ptqflow.export.shapes import with_fixed_shapes
from ptqflow.export.tensorrt import with_ranges
from ptqflow.graph import files, roles
from ptqflow.graph.feeding import FeedingOptions, with_feeding
from ptqflow.graph.fingerprint import UUID_KEY
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.graphs import Graph
from ptqflow.quantizer.main import quantize_one
from ptqflow.quantizer.preparation import normalize_checked
from ptqflow.quantizer.result import Quantized, checked_on
from ptqflow.quantizer.set_tensors import requantize_changes, with_tensors
from ptqflow.tasks.datasets.reader import ReadOptions
from ptqflow.tasks.task import Task
from ptqflow.transforms.normalize import refuse_if_quantized
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike
from ptqflow.utils.options import parse
from ptqflow.utils.temporary import temporary_folder

log = logging.getLogger(__name__)

QUANT_TYPES = ("auto", "any", "static", "dynamic")
Metric = Callable[[list[Any], list[Any]], float]


class ONNXModule(ModelView):
    """A float model that is calibrated once, and can then be quantized many times.

    Args:
        model: A path, an hf:// address or a ModelProto. It is never modified.
        pin: Values by input name. These inputs become constants.
        states: For a stateful model, maps each state output to the input that it feeds next.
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
        is_on_hub = isinstance(model, str) and model.startswith(files.HUB_PREFIX)
        self._location = model if is_on_hub else self._path and self._path.absolute()
        # These objects are replaced but never modified, so a shallow copy is independent.
        self._original = with_feeding(files.load_model(self._path or model), feeding)
        self._reading, self._calibrating = ReadOptions(), CalibrateOptions()
        self._options, self._floor = QuantizeOptions(), Floor()
        self._samples: Samples | None = None
        self._calibration: Calibration | None = None
        self._quantized: Quantized | None = None
        self._runs: FloatRuns | None = None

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

    def copy(self) -> "ONNXModule":
        """Return an independent module in the same state."""
        return copy.copy(self)

    def calibrate(
        self, calib_data: Any, use_cuda: bool = True, reset: bool = True, **options: Any
    ) -> None:
        """Collect the float model's activation statistics. This discards any quantized model.

        Args:
            calib_data: Any source that `CalibrationReader` takes. It is read once.
            use_cuda: If False, the model runs on the CPU even if there is a GPU.
            reset: If False, the data is added to that of earlier calls, whose options still apply.
            options: `recipe`, `normalized`, `skip_broken`, and params.yaml's `calibrate` keys.
        """
        defaults = {} if reset else vars(self._reading) | vars(self._calibrating)
        defaults |= {} if use_cuda else {"providers": "cpu"}
        reading, settings = sort_options(defaults | options, ReadOptions, CalibrateOptions)
        samples = self._read_calibration(calib_data, reading, reset)
        self._calibration = calibrate(normalize_checked(self._original, samples), samples, settings)
        self._reading, self._calibrating = reading, settings
        self._samples, self._quantized = samples, None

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
        """Quantize the model. Each call starts from the float model again.

        Args:
            activation_dtype: The activations' type. "auto" takes the target's default.
            kernel_dtype: The weights' type: by default uint8 with "uint8" activations, else int8.
            per_channel: Whether each output channel of a weight gets its own scale.
            calib_method: How activation ranges are chosen, as `quantize.method` in params.yaml.
            quant_type: "static", "dynamic", "auto" to choose for each layer, or "any" for static.
                Without calibration, "auto" and "any" mean dynamic.
            tuning: Data to measure accuracy budgets on.
            options: `target`, `min_sqnr_db`, the options that `ptqflow.quantize` takes with
                `budget_drop`, and params.yaml's other `quantize` keys. `percentile` defaults to 99.
        """
        if quant_type not in QUANT_TYPES:
            raise InputError(
                f"quant_type cannot be {quant_type!r}.\nValid values: {', '.join(QUANT_TYPES)}."
            )
        if quant_type in ("auto", "any") and not self.is_calibrated:
            quant_type = "dynamic"
        arguments = {
            "activation_dtype": activation_dtype,
            "weight_dtype": kernel_dtype or ("uint8" if activation_dtype == "uint8" else "int8"),
            "per_channel": per_channel,
            "method": calib_method,
            "percentile": 99.0,
            "mode": "static" if quant_type == "any" else quant_type,
        }
        choice, settings, scoring, floor = sort_options(
            arguments | options, TargetChoice, QuantizeOptions, DropOptions, Floor
        )
        reader = self._reader(self._reading)
        tuning, task = reader.read_tuning(tuning, scoring, settings.budget_drop)
        given_floor = floor if "min_sqnr_db" in options else None
        self._quantize(choice.target, settings, tuning, task, given_floor)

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
        """Write the current model to a file.

        Args:
            f: The path. A name with no extension gets .onnx.
            force_overwrite: Replace an existing file, unless it is the float model.
            is_tensorrt: Write the float model instead, with its ranges in the metadata.
            uuid: An ID for the model's metadata. By default it is random.
            encrypt_password: Encrypt the model. Its key file gets the model's name plus .key.
            fold_preprocessing: Add the recipe's scaling to the graph, so that it takes raw pixels.
            input_shapes: A shape for each input, which fixes its dynamic dimensions.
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
            check_folded_preprocessing(TARGETS[self._quantized.plan.target])
        if fold_preprocessing:
            model = with_preprocessing(model, self._samples.scaling if self._samples else None)
        if input_shapes is not None:
            shapes = parse(ExportOptions, {"input_shapes": input_shapes}).input_shapes
            model = with_fixed_shapes(model, shapes, self._samples)
        model.metadata_props[UUID_KEY] = str(uuid or uuid4())
        if encrypt_password is None:
            files.save_model(model, path)
        else:
            save_encrypted(model, path, encrypt_password)

    def save_plan(self, folder: PathLike) -> None:
        """Write plan.json and plan.npz, from which `ptqflow.recover` rebuilds this model."""
        self._result.plan.save(Path(folder).expanduser())

    def evaluate(
        self,
        data: Any,
        postprocess: Callable[..., Any] | None = None,
        metrics: Metric | Mapping[str, Metric] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Compare the quantized model with the float one, and return the figures of metrics.json.

        Args:
            data: Any source that `CalibrationReader` takes, with or without labels.
            postprocess: A function that turns the model's outputs into predictions.
            metrics: A function of predictions and labels, or a dict of such functions by name.
            options: `limit`, `labels`, `classes`, `label_offset`, `lower_is_better`, `resamples`,
                params.yaml's `evaluate` keys, an MLflow `experiment` to log to, and an HTML
                `report` to write. `recipe`, `normalized` and `skip_broken` are as in `calibrate`.
        """
        reading, scoring, settings = sort_options(
            vars(self._reading) | options, ReadOptions, ScoringOptions, EvaluateOptions
        )
        result, report = self._result, scoring.report and Path(scoring.report).expanduser()
        if report:
            check_report_path(report)
        samples, facts = self._reader(reading).read_labelled(
            data, "evaluation", scoring, bool(metrics or postprocess), scoring.limit
        )
        if metrics is not None and not isinstance(metrics, Mapping):
            metrics = {"metric": metrics}
        task = task_for(facts, postprocess, metrics, scoring)
        with temporary_folder() as folder:
            paths = folder / "float.onnx", folder / "quantized.onnx"
            files.save_model(self._original, paths[0])
            files.save_model(result.model, paths[1])
            evaluation = Evaluation(paths, result, self._calibration, samples, task, settings)
            if report:
                name = self._path.name if self._path else "model"
                evaluation.write_report(report, name, self._calibrating, self._options, "python")
        if scoring.experiment:
            # Imported here, so that `import ptqflow` does not load MLflow.
            from ptqflow.workflow.tracking.tracker import log_figures

            log_figures(scoring.experiment, evaluation.figures, result.summary)
        return evaluation.figures

    def inspect_tensors(
        self,
        data: Any = None,
        operators: Sequence[str] = (),
        samples: Sequence[int] = (0,),
        kind: str = "activations",
        save_to: PathLike | None = None,
    ) -> dict[str, Any]:
        """Return float and dequantized tensors side by side, as {"float": x, "quantized": y}.

        The pairs are under ["activations"][sample][node] and ["weights"][initializer].

        Args:
            data: The source of the samples. By default it is the calibration data.
            operators: Operator types, node names or glob patterns. By default, all weighted layers.
            samples: The indices of the batches to run.
            kind: "activations", "weights" or "all".
            save_to: An .npz file that also gets the tensors.
        """
        arguments = {"operators": operators, "samples": samples, "kind": kind, "save_to": save_to}
        options = parse(InspectOptions, arguments)
        inputs = None if data is None else self._reader(self._reading).read(data, "inspected")
        return inspect(self._result, inputs or self._samples, options)

    def set_tensors(self, tensors: Mapping[str, Any]) -> None:
        """Replace initializers of the float model by name, and requantize the affected layers.

        Activations keep their scales and zero points until `quantize` is called again.
        """
        changed = with_tensors(self._original, tensors)
        result = requantize_changes(changed, self._quantized) if self._quantized else None
        if result and self._samples:
            result = checked_on(result, self._samples)
        self._original, self._quantized, self._calibration = changed, result, None

    def __deepcopy__(self, _: object) -> "ONNXModule":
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
        """The calibration. It is measured again if `set_tensors` has discarded it."""
        if self._calibration is None:
            model = normalize_checked(self._original, samples)
            self._calibration = calibrate(model, samples, self._calibrating)
        return self._calibration

    def _reader(self, options: ReadOptions) -> SourceReader:
        return SourceReader(self._original, self._location, options)

    def _read_calibration(self, source: Any, reading: ReadOptions, reset: bool) -> Samples:
        refuse_if_quantized(self._original)
        samples = self._reader(reading).read(source, "calibration")
        if self._samples and not reset:
            samples = self._samples.followed_by(samples)
        check_calibration(samples)
        return samples

    def _quantize(
        self,
        target: str,
        options: QuantizeOptions,
        tuning: Samples | None,
        task: Task[Any],
        floor: Floor | None,
    ) -> None:
        """A `floor` of None means the default floor. A refusal leaves the module unchanged."""
        graph = Graph(self._original, options, self._samples, tuning, self._calibrating)
        if self._samples and self._calibration:
            if self._runs is None or self._runs.calibration is not self._calibration:
                self._runs = FloatRuns(self._calibration, self._samples)
            graph = dataclasses.replace(graph, runs=self._runs)
        result = quantize_one(graph, target, task)
        if result.runs:
            self._runs, self._calibration = result.runs, result.runs.calibration
        elif tuning:
            result = checked_on(result, tuning)
        else:
            log.info("With no samples, the model was checked only for whether it loads.")
        floor = floor or Floor.default_for(options, result.summary)
        floor.check(result.summary)
        self._quantized, self._options, self._floor = result, options, floor
