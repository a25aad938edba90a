"""The `ptqflow` command."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ptqflow import engine
from ptqflow.base.console import console
from ptqflow.base.errors import InputError
from ptqflow.calibration.collect import calibrate
from ptqflow.data.splits import choose_entries, store_splits
from ptqflow.evaluation.choose import choose_task
from ptqflow.evaluation.report import format_table, measure_accuracy, measure_speed
from ptqflow.graph.files import check_destination, load_model, locate_model, save_model
from ptqflow.graph.signature import inputs_of
from ptqflow.inspection import describe_model
from ptqflow.normalize.passes import refuse_if_quantized
from ptqflow.planning.targets import TARGETS
from ptqflow.workflow.config import Config, build_config, check_key

log = logging.getLogger(__name__)

# Flags that stand for a key of params.yaml.
SHORTCUTS = {
    "recipe": ("recipe", "a recipe's name or YAML file (default: imagenet)"),
    "evaluation": ("data.evaluation", "data to score on (default: half of DATA)"),
    "classes": ("data.classes", "the model's class names, one a line"),
    "target": ("target", f"{', '.join(TARGETS)} (default: x86)"),
    "effort": ("quantize.effort", "fast, standard or best"),
}
PIPELINE_ONLY = ("export", "tracking")


def main(arguments: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    with console():
        if args.command == "inspect":
            print(describe_model(locate_model(args.model), args.target, args.nodes))
        else:
            _quantize(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ptqflow", description="Post-training quantization for ONNX.")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="show a model, and what would be quantized")
    quantize = commands.add_parser("quantize", help="quantize and score a model, with no project")
    for command in (inspect, quantize):
        command.add_argument(
            "model", metavar="MODEL", help="an .onnx file, or hf://owner/repo/file"
        )
    inspect.add_argument("--target", choices=list(TARGETS), default="x86")
    inspect.add_argument("--nodes", action="store_true", help="list every node by name")
    quantize.add_argument("data", metavar="DATA", help="a folder, list file, glob, .npy or .npz")
    quantize.add_argument("-o", "--output", metavar="OUT", type=Path, required=True)
    quantize.add_argument("--force", action="store_true", help="overwrite OUT")
    for flag, (_, text) in SHORTCUTS.items():
        quantize.add_argument(f"--{flag}", help=text)
    quantize.add_argument(
        "-S",
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="any key of params.yaml",
    )
    return parser


def _config(args: argparse.Namespace) -> Config:
    flat = {"model.path": args.model, "data.calibration": args.data}
    flat |= {
        key: getattr(args, flag) for flag, (key, _) in SHORTCUTS.items() if getattr(args, flag)
    }
    for setting in args.set:
        key, equals, text = setting.partition("=")
        check_key(key)
        if not equals or key.startswith(PIPELINE_ONLY):
            raise InputError(
                f"-S {setting} does not apply here.\n"
                "Write KEY=VALUE; export and tracking are the pipeline's."
            )
        try:
            flat[key] = YAML(typ="safe", pure=True).load(text)
        except YAMLError:
            flat[key] = text
    values: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (values.setdefault(section, {}) if section else values)[name] = value
    args.recipe = flat.get("recipe")
    return build_config(values)


def _quantize(args: argparse.Namespace) -> None:
    config = _config(args)
    source = locate_model(config.model.path)
    check_destination(args.output, source, args.force)
    original = load_model(source)
    refuse_if_quantized(original)
    loader = config.preprocess.loader(inputs_of(original), config.data)
    listed, facts = choose_entries(config.data, loader)
    if facts.recipe and not args.recipe:
        log.warning("No --recipe given: preparing the pictures as for ImageNet.")
    task, samples = choose_task(config.task, facts), store_splits(listed, loader)
    fitting, evaluation = samples["calibration"], samples["evaluation"]
    calibration = calibrate(engine.prepare(original, fitting), fitting, config.calibrate)
    result = engine.quantize_calibrated(
        calibration, fitting, samples.get("tuning"), config.target, config.quantize, task
    )
    save_model(result.model, args.output)
    log.info("Wrote %s.", args.output)
    figures = measure_accuracy(source, args.output, evaluation, task, config.target)
    figures |= measure_speed(source, args.output, evaluation, result.summary, config.evaluate)
    print(format_table(figures))
