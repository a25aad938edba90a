"""The public functions `quantize`, `recover` and `capabilities`."""

from pathlib import Path
from typing import Any

from ptqflow.api.module import ONNXModule
from ptqflow.api.options import DropOptions, Requirements, sort_options
from ptqflow.backends.settings import check_settings
from ptqflow.backends.targets import TARGETS, TargetChoice
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.folders.folder import DecodingOptions
from ptqflow.folders.open import is_folder, open_folder
from ptqflow.folders.source import ONLY, graph_folder
from ptqflow.graph.feeding import FeedingOptions
from ptqflow.graph.files import ModelSource
from ptqflow.quantizer import recovery
from ptqflow.quantizer.capabilities import describe_nodes, describe_target
from ptqflow.tasks.datasets.reader import ReadOptions
from ptqflow.transforms.normalize import normalize
from ptqflow.utils.files import PathLike
from ptqflow.utils.options import parse
from ptqflow.utils.progress import running

SECTIONS = ReadOptions, CalibrateOptions, Requirements, QuantizeOptions, DropOptions


@running(last="Verifying")
def quantize(model: ModelSource, samples: Any, *, tuning: Any = None, **options: Any) -> ONNXModule:
    """Calibrate and quantize a model, and return it as an `ONNXModule`.

    Args:
        model: An .onnx file, an export folder, an hf:// address of either, or a ModelProto.
        samples: Calibration data, in any form that `CalibrationReader` takes. The modes dynamic,
            weights and float also take None.
        tuning: Data to measure accuracy budgets on. By default a share of `samples` is used.
        options: `target`, `recipe`, `normalized`, `skip_broken`, `min_sqnr_db`, the keywords of
            `ONNXModule`, and the keys under `calibrate` and `quantize` in params.yaml. With
            `budget_drop`, also `labels`, `classes`, `label_offset`, `metric`, `postprocess` and
            `lower_is_better`.

    Raises InputError if the SQNR on held-out samples is below `min_sqnr_db`, by default 15.
    """
    feeding, decoding, *sections = sort_options(options, FeedingOptions, DecodingOptions, *SECTIONS)
    reading, calibrating, needs, quantizing, scoring = sections
    check_settings(TARGETS[needs.target], quantizing)
    quantizing.check_profile()
    module = ONNXModule(model, **vars(feeding), **vars(decoding))
    reader = module._reader(reading)
    if tuning is None and quantizing.budget_drop is not None and samples is not None:
        # Without tuning data, accuracy is measured on calibration samples, so read their labels.
        scoring.check(quantizing.budget_drop)
        is_custom = bool(scoring.metric or scoring.postprocess)
        samples, facts = reader.read_labelled(samples, "calibration", scoring, is_custom, None)
        task = scoring.task(facts)
    else:
        tuning, task = reader.read_tuning(tuning, scoring, quantizing)
    if samples is not None or quantizing.needs_ranges:
        module._samples = module._read_calibration(samples, reading, reset=True)
        module._inputs = module._model.inputs(module._samples)
        module._reading, module._calibrating = reading, calibrating
    module._quantize(needs, quantizing, tuning, task)
    # Free the float model's tensors that are cached on disk. Few callers will quantize again.
    module._runs = {}
    return module


def recover(model: ModelSource, plan: PathLike) -> ONNXModule:
    """Rebuild a quantized model from its float `model` and a stored plan, with no data.

    `plan` is a folder that `ONNXModule.save_plan` or the pipeline wrote. Returns a module that has
    the same quantized model. Raises InputError if the plan was made for another float model.
    """
    path = Path(plan).expanduser()
    path = path.parent if path.is_file() else path
    names = open_folder(model).graphs if is_folder(model) else [ONLY]
    stored = {name: Plan.load(graph_folder(path, name)) for name in names}
    feeding = parse(FeedingOptions, next(iter(stored.values())).feeding)
    module = ONNXModule(model, **vars(feeding))
    graphs = module._model.graphs
    module._results = {name: recovery.recover(graphs[name], stored[name]) for name in names}
    return module


def capabilities(target: str = "x86", model: ModelSource | None = None) -> dict[str, Any]:
    """Return a dict of the precisions, operators, modes and formats that `target` supports.

    With a `model`, the key `nodes` gives each node's default precision, the reason for it, and the
    precisions that the node could take.
    """
    chosen = TARGETS[parse(TargetChoice, {"target": target}).target]
    if model is None:
        return describe_target(chosen)
    nodes = describe_nodes(normalize(ONNXModule(model)._original), chosen)
    return describe_target(chosen) | {"nodes": nodes}
