"""Quantize a folder of models with ptqflow and other tools, and write a table and a plot.

Usage: python -m benchmarks.compare MODELS IMAGES [--evaluation IMAGES] [--recipe NAME] ...

A file NAME.yaml beside NAME.onnx gives that model its own `recipe`, `preprocess` or `data`
settings, with the keys of params.yaml.
"""

import argparse
import importlib.util
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.results import write_results
from benchmarks.tools import TOOLS
from ptqflow import InputError
from ptqflow.backends.targets import arithmetic_for
from ptqflow.data.files.text import read_yaml
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.choose import choose_task
from ptqflow.evaluation.speed import measure_latency, typical_feeds
from ptqflow.graph.files import load_model, model_files
from ptqflow.tasks.datasets.splits import choose_entries, store_splits
from ptqflow.tasks.metrics import main_score
from ptqflow.utils.console import console
from ptqflow.workflow.config import Config, build_config

log = logging.getLogger("ptqflow.benchmarks")

ROOT = Path(__file__).resolve().parent.parent
LATENCY_RUNS = 150


def configure(model: Path, args: argparse.Namespace) -> Config:
    sidecar = model.with_suffix(".yaml")
    overrides = read_yaml(sidecar) if sidecar.exists() else {}
    data = {"calibration": args.images, "evaluation": args.evaluation, "classes": args.classes}
    values = {"recipe": args.recipe, "model": {"path": str(model)}} | overrides
    return build_config(values | {"data": data | overrides.get("data", {})})


def compare(
    model: Path, config: Config, tools: list[str], scratch: Path
) -> Iterator[dict[str, Any]]:
    loader = config.preprocess.loader(load_model(model), config.data)
    listed, facts = choose_entries(config.data, loader)
    evaluation = store_splits(listed, loader, scratch)["evaluation"]
    task = choose_task(config.task, facts)
    reference = Reference(model, evaluation, task)
    for tool in tools:
        out, row = scratch / f"{tool}.onnx", {"model": model.stem, "tool": tool}
        command = [
            sys.executable,
            "-m",
            "benchmarks.tools",
            tool,
            model,
            scratch / "calibration",
            out,
        ]
        made = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        try:
            if made.returncode:
                raise InputError((made.stderr.strip() or "It was killed.").splitlines()[-1])
            figures = reference.compare(
                out, arithmetic_for(load_model(out).metadata_props.get("ptqflow.target", "x86"))
            )
            speed = measure_latency(model, out, typical_feeds(evaluation), LATENCY_RUNS, threads=1)
        except InputError as error:
            yield row | {"error": str(error).splitlines()[0]}
            continue
        score = main_score(figures)
        scores = {"float_score": score and score.of_float, "score": score and score.quantized}
        size = sum(file.stat().st_size for file in model_files(out)) / 1e6
        cost = json.loads(made.stdout.splitlines()[-1])
        yield row | scores | {"sqnr_db": figures["sqnr_db"], "size_mb": size} | speed | cost


def main() -> None:
    default = ["ptqflow", "ort-default", "ort-tuned", "ort-dynamic", "nncf-tuned"]
    parser = argparse.ArgumentParser(description="Compare ptqflow with other quantizers.")
    parser.add_argument("models", type=Path, help="a folder of float .onnx files")
    parser.add_argument("images", help="calibration data; half of it evaluates, by default")
    parser.add_argument("--evaluation")
    parser.add_argument("--classes")
    parser.add_argument("--recipe", default="imagenet")
    parser.add_argument("--tools", nargs="+", choices=list(TOOLS), default=default)
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"))
    args = parser.parse_args()
    with console():
        tools = args.tools
        if not importlib.util.find_spec("nncf") and any("nncf" in tool for tool in tools):
            log.warning("Leaving NNCF out: `pip install '.[nncf]'` adds it.")
            tools = [tool for tool in tools if "nncf" not in tool]
        models, rows = sorted(args.models.absolute().glob("*.onnx")), []
        if not models:
            raise InputError(f"{args.models} holds no .onnx file.\nGive a folder of float models.")
        for model in models:
            with tempfile.TemporaryDirectory() as scratch:
                for row in compare(model, configure(model, args), tools, Path(scratch)):
                    rows.append(row)
                    table = write_results(rows, args.out)
                    log.info(table.splitlines()[-1])
        log.info("The table and the plot are in %s.", args.out)


if __name__ == "__main__":
    main()
