"""The ways to a quantized module, and questions that need none."""

from pathlib import Path
from typing import Any

from ptqflow.api.floor import Floor
from ptqflow.api.keywords import sort_options
from ptqflow.api.labelled import DropOptions, read_labelled
from ptqflow.api.module import ONNXModule, Tuning
from ptqflow.backends.targets import TARGETS, TargetChoice
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.graph.feeding import FeedingOptions
from ptqflow.graph.files import ModelSource, load_model
from ptqflow.quantizer import recovery
from ptqflow.quantizer.capabilities import describe_nodes, describe_target
from ptqflow.tasks.datasets.reader import ReadOptions
from ptqflow.transforms.normalize import normalize
from ptqflow.utils.files import PathLike
from ptqflow.utils.options import parse


def quantize(model: ModelSource, samples: Any, *, tuning: Any = None, **options: Any) -> ONNXModule:
    """Calibrate and quantize a model with the pipeline's defaults.

    `samples` and `tuning` are data sources, as CalibrationReader takes them. The modes dynamic,
    weights and float also take None. `options` are `recipe`, `normalized`, `skip_broken`, `target`,
    `pin`, `states`, and the keys under `calibrate` and `quantize` in params.yaml. For
    `budget_drop` there are also `labels`, `classes`, `label_offset`, and your own `metric`,
    `postprocess` and `lower_is_better`.

    It raises InputError if held-out samples show an SQNR under `min_sqnr_db`, by default 15.
    """
    reading, calibrating, choice, quantizing, scoring, feeding, floor = sort_options(
        options,
        ReadOptions,
        CalibrateOptions,
        TargetChoice,
        QuantizeOptions,
        DropOptions,
        FeedingOptions,
        Floor,
    )
    TARGETS[choice.target].check(quantizing)
    quantizing.check_profile()
    module = ONNXModule(model, **vars(feeding))
    if tuning is None and quantizing.budget_drop is not None and samples is not None:
        # A share of the calibration samples tunes, so those need their labels.
        scoring.check(quantizing.budget_drop)
        samples, facts = read_labelled(
            module._loader(reading, scoring.metric), samples, scoring, "calibration"
        )
        tuned: Tuning = None, scoring.task(facts)
    else:
        tuned = module._tuning(tuning, reading, scoring, quantizing)
    if samples is not None or quantizing.needs_ranges:
        module._calibrate(
            samples, reading, calibrating, reset=True, upcoming=(quantizing, tuned[0])
        )
    module._quantize(choice.target, quantizing, *tuned, floor if "min_sqnr_db" in options else None)
    # They take disk, and few callers of this function quantize again.
    module._runs = None
    return module


def recover(model: ModelSource, plan: PathLike) -> ONNXModule:
    """The very model that a stored plan stands for, from its float model and the plan's folder."""
    path = Path(plan).expanduser()
    stored = Plan.load(path.parent if path.is_file() else path)
    module = ONNXModule(model, **vars(parse(FeedingOptions, stored.feeding)))
    module._quantized = recovery.recover(module._original, stored)
    return module


def capabilities(target: str = "x86", model: ModelSource | None = None) -> dict[str, Any]:
    """What a target takes. With a model, `nodes` has what each of its nodes could become."""
    chosen = TARGETS[sort_options({"target": target}, TargetChoice)[0].target]
    if model is None:
        return describe_target(chosen)
    return describe_target(chosen) | {"nodes": describe_nodes(normalize(load_model(model)), chosen)}
