"""The commands and their arguments."""

import argparse
import contextlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ptqflow.api.inspection import describe_model
from ptqflow.backends.targets import TARGETS
from ptqflow.cli import oneshot, profile
from ptqflow.graph.files import locate_model
from ptqflow.utils.console import console
from ptqflow.workflow.config import build_config
from ptqflow.workflow.layout import OUTS
from ptqflow.workflow.params import find_project, read_params
from ptqflow.workflow.project.init import init
from ptqflow.workflow.project.upgrade import upgrade
from ptqflow.workflow.results import store
from ptqflow.workflow.sweeps.compare import describe_sweep, write_table
from ptqflow.workflow.sweeps.sweep import Sweep
from ptqflow.workflow.tracking import publish

MODEL_HELP = "an .onnx file, or hf://owner/repo/file.onnx"
DATA_HELP = "a folder, table, list or text file, glob, data.yaml, .npy or .npz"
INIT_FLAGS = {
    "model": ("model.path", MODEL_HELP),
    "calibration": ("data.calibration", DATA_HELP),
    "evaluation": ("data.evaluation", "data to score on (default: half of the calibration data)"),
    "classes": oneshot.SHORTCUTS["classes"],
    "recipe": ("recipe", "a recipe's name or YAML file (default: auto)"),
    "function": ("preprocess.function", "your own file.py:function, in place of a recipe"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    with console():
        args.run(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ptqflow", description="Post-training quantization for ONNX.")
    parser.add_argument("--version", action="version", version=f"ptqflow {version('ptqflow')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: object, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(run=run)
        return added

    create = command(
        "init", _init, "lay the pipeline down in a folder, with the example or your model"
    )
    create.add_argument("folder", metavar="DIR", type=Path, nargs="?", default=Path())
    for flag, (_, text) in INIT_FLAGS.items():
        create.add_argument(f"--{flag}", help=text)

    refresh = command(
        "upgrade",
        lambda args: upgrade(find_project(args.folder)),
        "give a project this release's stage scripts and stage definitions",
    )
    refresh.add_argument("folder", metavar="FOLDER", type=Path, nargs="?")

    inspect = command("inspect", _inspect, "show a model, and what would be quantized")
    inspect.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    inspect.add_argument("--target", choices=list(TARGETS), default="x86")
    inspect.add_argument("--nodes", action="store_true", help="list every node by name")

    quantize = command("quantize", oneshot.run, "quantize and score a model, with no project")
    quantize.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    quantize.add_argument("data", metavar="DATA", help=DATA_HELP)
    quantize.add_argument("-o", "--output", metavar="OUT", type=Path, required=True)
    quantize.add_argument("--force", action="store_true", help="overwrite OUT")
    quantize.add_argument("--report", metavar="FILE", type=Path, help="write the report, as HTML")
    for flag, (_, text) in oneshot.SHORTCUTS.items():
        quantize.add_argument(f"--{flag}", help=text)
    for flag, (_, text) in oneshot.LIMITS.items():
        quantize.add_argument(f"--{flag}", metavar="N", type=float, help=text)
    quantize.add_argument(
        "-S",
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="any key of params.yaml",
    )

    timing = command("profile", profile.run, "measure this machine's times, for quantize.profile")
    timing.add_argument("-o", "--output", metavar="FILE", type=Path, required=True)
    timing.add_argument("--force", action="store_true", help="overwrite FILE")
    timing.add_argument("--target", choices=list(TARGETS), help="default: this machine's")

    compare = command("compare", _compare, "show a sweep, and how to promote one of its points")
    compare.add_argument("sweep", metavar="SWEEP", nargs="?", help="default: the latest")
    compare.add_argument("--point", type=int, help="default: the most accurate of the front")

    command("sync", _sync, "log to MLflow what DVC restored or pulled, and what a server missed")
    command("gc", _gc, "free the store that sweeps and stages run by hand keep their results in")
    return parser


def _init(args: argparse.Namespace) -> None:
    given = {key: getattr(args, flag) for flag, (key, _) in INIT_FLAGS.items()}
    init(args.folder, {key: value for key, value in given.items() if value})


def _inspect(args: argparse.Namespace) -> None:
    print(describe_model(locate_model(args.model), args.target, args.nodes))


def _compare(args: argparse.Namespace) -> None:
    # Importing matplotlib would slow every other command.
    from ptqflow.workflow.sweeps.plot import plot_sweep

    with contextlib.chdir(find_project()):
        sweep = Sweep.find(args.sweep)
        text = describe_sweep(sweep, args.point)
        write_table(sweep, table := sweep.folder / "points.csv")
        plot_sweep(sweep, plot := sweep.folder / "pareto.png")
        print(f"{text}\n\nWrote {plot} and {table.name}.")


def _sync(_: argparse.Namespace) -> None:
    with contextlib.chdir(root := find_project()):
        config = build_config(read_params(root), root / "conf/recipe")
        print(f"Logged {publish.sync(config, OUTS)} new run(s).")


def _gc(_: argparse.Namespace) -> None:
    with contextlib.chdir(find_project()):
        print(f"Freed {store.free() / 1e6:.1f} MB.")
