"""`ptqflow profile`: measure this machine's time table."""

import argparse
import logging

from ptqflow.backends.target import Target
from ptqflow.backends.targets import TARGETS
from ptqflow.quantizer.profiling.measure import measure_table
from ptqflow.runtime import host
from ptqflow.runtime.session import runtime_version
from ptqflow.utils.errors import ExistsError, InputError

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    target, path = _target(args.target), args.output.expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder.\nName a file, such as {path / 'times.json'}.")
    if path.exists() and not args.force:
        raise ExistsError(f"{path} exists.\nChoose another name, or overwrite it with --force.")
    table, median_error = measure_table(target)
    table.save(path, f"{host.cpu_name()}, one thread, ONNX Runtime {runtime_version()}")
    log.info(
        "Wrote %s. It predicts half of the timed models within %.0f%%.", path, 100 * median_error
    )
    log.info("Name it in quantize.profile to plan for this machine.")


def _target(name: str | None) -> Target:
    for target in [TARGETS[name]] if name else TARGETS.values():
        if target.backend.runtime().is_this_host:
            return target
    wanted = f"target {name}" if name else "any target"
    raise InputError(
        f"This machine is not the hardware of {wanted}, so its times would mislead.\n"
        "Profile on the device if it is a CPU, or write the table by hand: "
        "see docs/guides/accuracy.md."
    )
