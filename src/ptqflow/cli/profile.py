"""`ptqflow profile`: measure this machine's time table, and in it a model's own nodes."""

import argparse
import logging
from pathlib import Path

from ptqflow.backends.targets import TARGETS
from ptqflow.calibration.result import Calibration
from ptqflow.folders.source import float_files
from ptqflow.quantizer.profiling import own_model
from ptqflow.quantizer.profiling.measure import measure_table
from ptqflow.runtime import host
from ptqflow.runtime.session import Feed, runtime_version
from ptqflow.tasks.datasets.reader import read_samples
from ptqflow.transforms.normalize import refuse_if_quantized
from ptqflow.utils.errors import ExistsError, InputError
from ptqflow.utils.progress import running, step
from ptqflow.workflow.config import build_config, nested

log = logging.getLogger(__name__)

# Enough samples to find one of typical size.
MAX_SAMPLES = 32


@running(first="Timing", last="Timing")
def run(args: argparse.Namespace) -> None:
    candidates = [TARGETS[args.target]] if args.target else TARGETS.values()
    target = next((t for t in candidates if t.backend.runtime().is_this_host), None)
    if target is None:
        wanted = f"target {args.target}" if args.target else "any target"
        raise InputError(
            f"This machine is not the hardware of {wanted}, so its times would mislead.\n"
            "Profile on a CPU device itself, or write the table by hand (docs/guides/accuracy.md)."
        )
    if (path := args.output.expanduser()).is_dir():
        raise InputError(f"{path} is a folder.\nName a file, such as {path / 'times.json'}.")
    if path.exists() and not args.force:
        raise ExistsError(f"{path} exists.\nChoose another name, or overwrite it with --force.")
    # The model comes first, so that bad input fails before the slow work.
    own = _calibrated(args, path) if args.model else None
    step("Timing")
    table, median_error = measure_table(target)
    log.info("The rates predict half of the timed models within %s.", f"{median_error:.0%}")
    if own:
        table = own_model.with_own_nodes(table, *own, target)
        log.info("Timed %d kinds of node in %s.", len(table.nodes), args.model)
    table.save(path, f"{host.cpu_name()}, one thread, ONNX Runtime {runtime_version()}")
    log.info("Wrote %s. Name it in quantize.profile to plan for this machine.", path)


def _calibrated(args: argparse.Namespace, path: Path) -> tuple[Calibration, Feed]:
    settings = {"model.path": args.model} | ({"recipe": args.recipe} if args.recipe else {})
    config = build_config(nested(settings))
    if len((original := config.model.open()).graphs) > 1:
        cure = "Give one of its .onnx files, or leave the model out."
        raise InputError(f"{original.path} has several graphs, and one is timed.\n{cure}")
    refuse_if_quantized(model := original.entry)
    if path.exists() and any(map(path.samefile, float_files(args.model))):
        raise InputError(f"{path} is the float model, which is never written to.\nName another.")
    if args.data is None:
        return own_model.calibrate_on_typical(model, own_model.made_up_sample(model))
    loader = original.adapt(config.preprocess.loader(model, config.data))
    loader.limit = MAX_SAMPLES
    return own_model.calibrate_on_typical(model, read_samples(args.data, loader, "calibration")[0])
