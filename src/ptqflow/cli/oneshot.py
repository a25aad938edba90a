"""`ptqflow quantize`: all the steps in one go, with no project."""

import argparse
import logging

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ptqflow import engine
from ptqflow.base.errors import InputError
from ptqflow.calibration.collect import calibrate
from ptqflow.data.splits import choose_entries, store_splits
from ptqflow.evaluation.choose import choose_task
from ptqflow.evaluation.report import format_table, measure_accuracy, measure_speed
from ptqflow.graph.files import check_destination, load_model, locate_model, save_model
from ptqflow.graph.signature import inputs_of
from ptqflow.normalize.passes import refuse_if_quantized
from ptqflow.planning.targets import TARGETS
from ptqflow.workflow.config import Config, build_config, check_key, nested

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
    args.recipe = flat.get("recipe")
    return build_config(nested(flat))


def run(args: argparse.Namespace) -> None:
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
