"""The subcommands and their arguments. docs/generate.py builds the command reference from them."""

import argparse
import contextlib
import logging
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from ptqflow.api.inspection import describe_model
from ptqflow.backends.targets import TARGETS
from ptqflow.cli import profile, quantize, ui
from ptqflow.folders.open import is_folder, open_folder
from ptqflow.graph.files import locate_model
from ptqflow.utils.console import console
from ptqflow.workflow.config import build_config, read_params
from ptqflow.workflow.layout import find_project
from ptqflow.workflow.project.init import init
from ptqflow.workflow.project.upgrade import upgrade
from ptqflow.workflow.results import store
from ptqflow.workflow.sweeps.compare import Comparison
from ptqflow.workflow.sweeps.plot import plot_sweep
from ptqflow.workflow.sweeps.sweep import Sweep
from ptqflow.workflow.tracking.sync import sync

log = logging.getLogger(__name__)

MODEL_HELP = "a float .onnx file, an export folder, or hf://owner/repo[/file.onnx]"
DATA_HELP = "calibration data: a folder, table, list or text file, glob, data.yaml, .npy or .npz"
# For each flag of `ptqflow init`: the key of params.yaml that it sets, and its help text.
INIT_FLAGS = {
    "model": ("model.path", MODEL_HELP),
    "calibration": ("data.calibration", DATA_HELP),
    "evaluation": ("data.evaluation", "data to evaluate on (default: half the calibration data)"),
    "classes": quantize.SHORTCUTS["classes"],
    "recipe": quantize.SHORTCUTS["recipe"],
    "function": ("preprocess.function", "your file.py:function that preprocesses a sample"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(arguments)
    with console():
        args.run(args)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ptqflow", description="Post-training quantization for ONNX.")
    parser.add_argument("--version", action="version", version=f"ptqflow {version('ptqflow')}")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: object, text: str) -> Callable[..., object]:
        """Add a subcommand, and return its `add_argument`."""
        subparser = subparsers.add_parser(name, help=text, description=text)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command("quantize", quantize.run, "quantize and evaluate a model, without a project")
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("data", metavar="DATA", nargs="?", help=f"{DATA_HELP}; {quantize.WITHOUT_DATA} need none")
    output_help = "the .onnx or .tflite file to write, or for a folder the folder"
    add("-o", "--output", metavar="OUT", type=Path, required=True, help=output_help)
    add("--force", action="store_true", help="overwrite OUT")
    add("--report", metavar="FILE", type=Path, help="also write an HTML report")
    for flag, (_, text) in quantize.SHORTCUTS.items():
        add(f"--{flag}", help=text)
    for flag, (_, text) in quantize.LIMITS.items():
        add(f"--{flag}", metavar="N", type=float, help=text)
    set_help = "set a key of params.yaml, such as quantize.method=entropy; may be repeated"
    add("-S", "--set", metavar="KEY=VALUE", action="append", default=[], help=set_help)

    add = command("inspect", _inspect, "describe a model, and what would be quantized")
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--target", choices=list(TARGETS), default="x86", help="the hardware (default: x86)")
    add("--nodes", action="store_true", help="list every node by name")

    add = command("profile", profile.run, "measure this machine's times, for quantize.profile")
    add("model", metavar="MODEL", nargs="?", help="a float model, to time its own nodes too")
    add("data", metavar="DATA", nargs="?", help="its calibration data, if its sizes are free")
    add("--recipe", help=quantize.SHORTCUTS["recipe"][1])
    add("-o", "--output", metavar="FILE", type=Path, required=True, help="the JSON file to write")
    add("--force", action="store_true", help="overwrite FILE")
    add("--target", choices=list(TARGETS), help="the hardware (default: this machine's)")

    add = command("init", _init, "create a project for your model, or with no flags the example")
    add("folder", metavar="FOLDER", type=Path, nargs="?", default=Path(), help="where (default: .)")
    for flag, (_, text) in INIT_FLAGS.items():
        add(f"--{flag}", help=text)

    text = "refresh a project's stage scripts and stage definitions, leaving the old ones in kept/"
    add = command("upgrade", lambda args: upgrade(find_project(args.folder)), text)
    add("folder", metavar="FOLDER", type=Path, nargs="?", help="the project (default: this one)")

    add = command("compare", _compare, "compare a sweep's points, and show how to promote one")
    add("sweep", metavar="SWEEP", nargs="?", help="the sweep's name (default: the latest)")
    add("--point", type=int, help="the point to promote (default: the most accurate on the front)")

    add = command("ui", ui.run, "show the project's runs in MLflow, to this machine only")
    add("--port", type=int, help="the first port to try (default: the last one used, or 5000)")

    command("sync", _sync, "log the results that MLflow lacks, as after `dvc pull` or an outage")
    command("gc", _gc, "delete the cached results of sweeps and of stages that were run by hand")
    return parser


def _inspect(args: argparse.Namespace) -> None:
    source = args.model
    paths = open_folder(source).graphs.values() if is_folder(source) else [locate_model(source)]
    print("\n\n".join(describe_model(path, args.target, args.nodes) for path in paths))


def _init(args: argparse.Namespace) -> None:
    settings = {key: getattr(args, flag) for flag, (key, _) in INIT_FLAGS.items()}
    init(args.folder, {key: value for key, value in settings.items() if value})


def _compare(args: argparse.Namespace) -> None:
    with contextlib.chdir(find_project()):
        sweep = Sweep.find(args.sweep)
        comparison = Comparison(sweep, args.point)
        comparison.write_table(table := sweep.folder / "points.csv")
        plot_sweep(comparison, plot := sweep.folder / "pareto.png")
        print(f"{comparison.text()}\n\nWrote {plot} and {table.name}.")


def _sync(_: argparse.Namespace) -> None:
    with contextlib.chdir(root := find_project()):
        config = build_config(read_params(root), root / "conf/recipe")
        print(f"Logged {sync(config)} new run(s).")


def _gc(_: argparse.Namespace) -> None:
    with contextlib.chdir(find_project()):
        print(f"Freed {store.free() / 1e6:.1f} MB.")
