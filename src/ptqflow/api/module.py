"""`ONNXModule`: a model that is calibrated, quantized, evaluated and exported step by step."""

import dataclasses
import logging
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.api.evaluation import Evaluation, check_report_path, drafts
from ptqflow.api.exporting import ExportableModel
from ptqflow.api.options import DropOptions, Requirements, ScoringOptions, check_floor, sort_options
from ptqflow.api.sources import SourceReader
from ptqflow.api.tensors import InspectOptions, inspect
from ptqflow.calibration.collect import calibrate
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.checks import check_calibration
from ptqflow.data.samples import Samples
from ptqflow.evaluation.choose import task_for
from ptqflow.evaluation.evaluate import EvaluateOptions
from ptqflow.evaluation.verdict import Verdict
from ptqflow.export.gate import judge
from ptqflow.export.options import ExportOptions
from ptqflow.export.tensorrt import with_ranges
from ptqflow.folders.folder import DecodingOptions
from ptqflow.folders.source import ONLY, FloatModel
from ptqflow.graph import files
from ptqflow.graph.feeding import FeedingOptions
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.graphs import Graph
from ptqflow.quantizer.main import quantize_model
from ptqflow.quantizer.preparation import normalize_checked
from ptqflow.quantizer.result import checked_on
from ptqflow.quantizer.set_tensors import requantize_changes, with_tensors
from ptqflow.quantizer.several import CACHED, check_divisible
from ptqflow.tasks.datasets.reader import ReadOptions
from ptqflow.tasks.task import Task
from ptqflow.transforms.normalize import refuse_if_quantized
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import PathLike
from ptqflow.utils.options import parse
from ptqflow.utils.progress import running

log = logging.getLogger(__name__)

QUANT_TYPES = ("auto", "any", "static", "dynamic")
Metric = Callable[[list[Any], list[Any]], float]


class ONNXModule(ExportableModel):
    """A float model that is calibrated once, and can then be quantized many times.

    Args:
        model: An .onnx file, an export folder, an hf:// address of either, or a ModelProto. It is
            never modified.
        pin: Values by input name. These inputs become constants.
        states: For a stateful model, maps each state output to the input that it feeds next.
        language: For a Whisper folder, the recordings' language. By default it is detected.
        max_new_tokens: For an encoder-decoder's folder, a limit on the tokens for each sample.
    """

    def __init__(
        self,
        model: files.ModelSource,
        *,
        pin: Mapping[str, Any] | None = None,
        states: Mapping[str, str] | None = None,
        language: str | None = None,
        max_new_tokens: int | None = None,
    ) -> None:
        feeding = parse(FeedingOptions, {"pin": pin, "states": states})
        decoding = parse(DecodingOptions, {"language": language, "max_new_tokens": max_new_tokens})
        super().__init__(FloatModel.open(model, feeding, decoding), {})
        self._reading, self._calibrating = ReadOptions(), CalibrateOptions()
        self._options = QuantizeOptions()
        # By graph: the inputs that reach it, its calibration, and its cached float runs.
        self._inputs: dict[str, Samples] = {}
        self._calibrations: dict[str, Calibration] = {}
        self._runs: dict[str, FloatRuns] = {}

    @running(last="Measuring sensitivity")
    def calibrate(
        self, calib_data: Any, use_cuda: bool = True, reset: bool = True, **options: Any
    ) -> None:
        """Collect the float model's activation statistics. This discards any quantized model.

        Args:
            calib_data: Any source that `CalibrationReader` takes. It is read once.
            use_cuda: If False, the model runs on the CPU even if there is a GPU.
            reset: If False, the data and options of earlier calls are kept, and this data is added.
            options: `recipe`, `normalized`, `skip_broken`, and params.yaml's `calibrate` keys.
        """
        defaults = {} if reset else vars(self._reading) | vars(self._calibrating)
        defaults |= {} if use_cuda else {"providers": "cpu"}
        reading, settings = sort_options(defaults | options, ReadOptions, CalibrateOptions)
        samples = self._read_calibration(calib_data, reading, reset)
        inputs = self._model.inputs(samples)
        self._calibrations, self._runs = self._calibrated(inputs, settings), {}
        self._reading, self._calibrating = reading, settings
        self._samples, self._inputs, self._results = samples, inputs, {}

    @running(first="Choosing precisions", last="Verifying")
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
            quant_type: "static", "dynamic", "auto" (chosen for each layer) or "any" (static).
                If the module is not calibrated, "auto" and "any" both mean "dynamic".
            tuning: Data to measure accuracy budgets on.
            options: `target`, `min_sqnr_db`, and params.yaml's other `quantize` keys. `percentile`
                defaults to 99. `budget_drop` takes labels and a metric as in `ptqflow.quantize`.
        """
        if quant_type not in QUANT_TYPES:
            raise InputError(f"quant_type cannot be {quant_type!r}.\nUse {listing(QUANT_TYPES)}.")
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
        sections = Requirements, QuantizeOptions, DropOptions
        needs, settings, scoring = sort_options(arguments | options, *sections)
        tuning, task = self._reader(self._reading).read_tuning(tuning, scoring, settings)
        self._quantize(needs, settings, tuning, task)

    @running(first="Evaluating", last="Writing the report")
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
                `report` to write. The verdict goes by `max_drop`, `max_slowdown` and the
                `min_sqnr_db` given to `quantize`, and a refusal is logged as a warning. `recipe`,
                `normalized` and `skip_broken` are as in `calibrate`.
        """
        sections = ReadOptions, ScoringOptions, EvaluateOptions
        reading, scoring, settings = sort_options(vars(self._reading) | options, *sections)
        results = self._required_results
        if report := scoring.report and Path(scoring.report).expanduser():
            check_report_path(report)
        reader, is_custom = self._reader(reading), bool(metrics or postprocess)
        samples, facts = reader.read_labelled(data, "evaluation", scoring, is_custom, scoring.limit)
        task = task_for(facts, postprocess, metrics, scoring)
        calibrations = {name: self._calibrations.get(name) for name in results}
        with drafts(self._model, results, is_as_stored=False) as saved:
            evaluation = Evaluation(*saved, results, calibrations, samples, task, settings)
            verdict = self._judge(evaluation.figures, scoring, options)
            if not verdict.ships:
                log.warning("%s %s\n%s", verdict.headline, verdict.reason, verdict.cure)
            if report:
                used = {"calibrate": self._calibrating, "quantize": self._options}
                evaluation.write_report(report, self._model.path, used, verdict, "python")
        if scoring.experiment:
            # Imported here, so that `import ptqflow` does not load MLflow.
            from ptqflow.workflow.tracking.publish import log_figures

            log_figures(scoring.experiment, evaluation.figures, self.summary["target"], verdict)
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
        if self._model.folder:
            raise InputError("A folder's weights cannot be replaced.\nOpen one .onnx file instead.")
        changed = with_tensors(self._original, tensors)
        result = requantize_changes(changed, self._quantized) if self._quantized else None
        if result and self._samples:
            result = checked_on(result, self._samples)
        self._model = dataclasses.replace(self._model, graphs={ONLY: changed})
        self._results, self._calibrations, self._runs = {ONLY: result} if result else {}, {}, {}

    def _judge(
        self, figures: dict[str, Any], scoring: ScoringOptions, given: Container[str]
    ) -> Verdict:
        try:
            self._check_floor()
        except InputError as error:
            return Verdict.refused(figures, str(error))
        limits = ExportOptions(scoring.max_drop, self._floor_db, max_slowdown=scoring.max_slowdown)
        explicit = ["export.max_drop"] if "max_drop" in given else []
        return judge(figures, limits, ("max_drop", "min_sqnr_db"), explicit)

    def _for_tensorrt(self) -> ir.Model:
        if self._samples is None or self._quantized is None:
            raise InputError("There are no ranges for TensorRT.\nCall calibrate() and quantize().")
        # `set_tensors` discards the calibration, so it may have to be measured again.
        self._calibrations = self._calibrations or self._calibrated(self._inputs, self._calibrating)
        return with_ranges(self._only(self._calibrations), self._options)

    def _calibrated(
        self, inputs: dict[str, Samples], options: CalibrateOptions
    ) -> dict[str, Calibration]:
        return {
            name: calibrate(normalize_checked(graph, inputs[name]), inputs[name], options)
            for name, graph in self._model.graphs.items()
            if name != CACHED
        }

    def _reader(self, options: ReadOptions) -> SourceReader:
        return SourceReader(self._model, options)

    def _read_calibration(self, source: Any, reading: ReadOptions, reset: bool) -> Samples:
        for graph in self._model.graphs.values():
            refuse_if_quantized(graph)
        samples = self._reader(reading).read(source, "calibration")
        if self._samples and not reset:
            samples = self._samples.followed_by(samples)
        check_calibration(samples)
        return samples

    def _quantize(
        self, needs: Requirements, options: QuantizeOptions, tuning: Samples | None, task: Task[Any]
    ) -> None:
        check_divisible(options, len(self._model.graphs))
        inputs, tuned = self._inputs, self._model.inputs(tuning)
        runs = self._runs or {n: FloatRuns(c, inputs[n]) for n, c in self._calibrations.items()}
        graphs = {
            n: Graph(graph, options, inputs.get(n), tuned.get(n), self._calibrating, runs.get(n))
            for n, graph in self._model.graphs.items()
        }
        results = quantize_model(graphs, needs.target, task)
        if inputs:
            self._runs = {n: r.runs for n, r in results.items() if r.runs and n != CACHED}
            self._calibrations = {name: made.calibration for name, made in self._runs.items()}
        elif tuned:
            results = {name: checked_on(result, tuned[name]) for name, result in results.items()}
        else:
            log.info("With no samples, the model was checked only for whether it loads.")
        for result in results.values():
            floor_db = needs.floor_db(options, result.summary)
            check_floor(result.summary, floor_db)  # If this raises, the previous model is kept.
        self._results = {n: dataclasses.replace(r, runs=None) for n, r in results.items()}
        self._options, self._floor_db = options, floor_db
