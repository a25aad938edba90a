"""Make the real models, quantize them, and compare with the reference figures.

The exit status is 1 if a figure differs, and otherwise 2 if a model could not be made or compared.
"""

import argparse
import logging
import sys
import time
from pathlib import Path

from benchmarks.suite.cases import CASES
from benchmarks.suite.making import Sources, cached
from benchmarks.suite.measuring import measure_apart
from benchmarks.suite.reference import HEADING, differences, obstacle, table_line
from benchmarks.suite.samples import Samples
from ptqflow.utils.console import console
from ptqflow.utils.files import read_json, write_json

log = logging.getLogger("ptqflow.benchmarks")


def absolute(text: str) -> Path:
    """Do not resolve symlinks: a venv's python is one, and its target lacks the venv's packages."""
    return Path(text).expanduser().absolute()


def existing(text: str) -> Path:
    if not absolute(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return absolute(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.suite", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"by default all of: {', '.join(CASES)}")
    add("--imagenet", type=existing, help="holds calibration/, evaluation/CLASS/ and synsets.txt")
    add("--coco", type=existing, help="holds images/ and labels/, in calibration/ and evaluation/")
    add("--yolox", type=existing, help="Megvii's yolox_nano.onnx")
    add("--torch-python", type=existing, help="a Python with PyTorch; by default one is set up")
    add("--cache", type=absolute, default="build/benchmark/suite", help="keeps the models")
    add("--reference", type=absolute, default=Path(__file__).with_name("reference.json"))
    action = parser.add_mutually_exclusive_group().add_argument
    action("--update", action="store_true", help="write these models' figures to the reference")
    action("--make-only", action="store_true", help="make the models and samples, and stop")
    args = parser.parse_intermixed_args(arguments)
    args.models = list(dict.fromkeys(args.models or CASES))
    for name in args.models:
        if name not in CASES:
            parser.error(f"there is no model {name}. Choose from {', '.join(CASES)}")
        if missing := [f"--{need}" for need in CASES[name].needs if getattr(args, need) is None]:
            parser.error(f"{name} needs {' and '.join(missing)}. Or name the models to run")
    return args


def prepare(name: str, sources: Sources) -> tuple[Path, Samples]:
    case = CASES[name]
    folder = cached(name, case.make, sources)
    samples = case.samples(folder, sources, case.evaluation_count)
    samples.save(folder)
    return folder, samples


def run_suite(args: argparse.Namespace) -> int:
    sources = Sources(args.cache, args.imagenet, args.coco, args.yolox, args.torch_python)
    references = read_json(args.reference) if args.reference.exists() else {}
    rows, different, unjudged = {}, [], []
    for name in args.models:
        start, scores = time.perf_counter(), CASES[name].scores
        try:
            folder, samples = prepare(name, sources)
        except Exception as error:  # Downloads and the user's files fail in many ways.
            unjudged.append(f"{name} could not be made. {error}")
            log.warning(unjudged[-1])
            continue
        if args.make_only:
            continue
        row = rows[name] = {"data": samples.fingerprint} | measure_apart(folder, samples, scores)
        write_json(args.cache / "results.json", rows)
        log.info("%s took %.0f s.", name, time.perf_counter() - start)
        if args.update:
            references[name] = row
            write_json(args.reference, references)
        elif reason := obstacle(row, references.get(name)):
            unjudged.append(f"{name} was not compared. {reason}")
        else:
            different += [f"{name}: {line}" for line in differences(row, references[name], scores)]
    if rows:
        lines = [table_line(name, row, CASES[name].scores) for name, row in rows.items()]
        print(HEADING, *lines, "", sep="\n")
    done = "Made" if args.make_only else "Updated" if args.update else "As in the reference"
    print("\n".join(different + unjudged) or f"{done}: {', '.join(args.models)}.")
    return 1 if different else 2 if unjudged else 0


def main(arguments: list[str] | None = None) -> int:
    with console():
        return run_suite(parse(arguments))


if __name__ == "__main__":
    sys.exit(main())
