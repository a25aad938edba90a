"""Make an int8 .tflite of the suite's picture models with ptqflow and with LiteRT's quantizer.

Both start from ptqflow's normalized graph, with a detector's output in parts. Both are scored in
LiteRT's interpreter. First run `tests/backends/vendors/install.sh build/runtimes litert`.
"""

import argparse
import json
import logging
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import ptqflow
from benchmarks.suite.__main__ import absolute, existing, prepare
from benchmarks.suite.cases import CASES
from benchmarks.suite.making import Sources
from benchmarks.suite.measuring import run_all
from benchmarks.suite.samples import Feed, Samples
from benchmarks.suite.scores import Outputs, worst_sqnr_db
from ptqflow.backends.litert import host
from ptqflow.backends.litert.write import write_tflite
from ptqflow.backends.targets.litert import VELA
from ptqflow.graph.files import load_model
from ptqflow.transforms.normalize import normalize

MODELS = "resnet18", "resnet50", "efficientnet_lite0", "mobilenetv3", "yolox_nano"
MAX_SECONDS = 600


def channels_last(feed: Feed) -> np.ndarray:
    (picture,) = feed.values()
    return picture.transpose(0, 2, 3, 1)


def run_file(path: Path, feeds: list[Feed]) -> list[Outputs]:
    """Run an int8 file. The parts of YOLOX's output are joined on the last axis."""
    model = Interpreter(str(path), num_threads=1)
    model.allocate_tensors()
    (port,), runs = model.get_input_details(), []
    for feed in feeds:
        scale, zero_point = port["quantization"]
        steps = np.clip(np.rint(channels_last(feed) / scale) + zero_point, -128, 127)
        model.set_tensor(port["index"], steps.astype(np.int8))
        model.invoke()
        parts = [
            (np.float32(model.get_tensor(y["index"])) - y["quantization"][1]) * y["quantization"][0]
            for y in model.get_output_details()
        ]
        runs.append([np.concatenate(parts, -1)])
    return runs


def write_both(source: Path, samples: Samples, python: Path, folder: Path) -> dict[str, Path]:
    ours, theirs, floats = (folder / f"{name}.tflite" for name in ("ours", "theirs", "float"))
    module = ptqflow.quantize(source, samples.calibration, target="litert", min_sqnr_db=None)
    module.export(ours)
    decisions = module._result.plan.assignment.items()
    left_out = {name for name, decision in decisions if host.ON_HOST in decision.reason}
    body, _ = host.split(normalize(load_model(source)), left_out, {})
    floats.write_bytes(write_tflite(body).content)
    (name,), calibration = samples.calibration[0], folder / "calibration.npz"
    np.savez(calibration, **{name: list(map(channels_last, samples.calibration))})
    script = Path(__file__).with_name("litert_quantizer.py")
    subprocess.run([python, script, floats, calibration, theirs], check=True, capture_output=True)
    return {"ptqflow": ours, "ai-edge-quantizer": theirs}


def on_npu(path: Path, python: Path) -> dict[str, Any]:
    job = {"model": str(path), "accelerator": "ethos-u55-128"}
    folder = Path(tempfile.mkdtemp(dir=path.parent))
    facts = VELA.run(job, [], folder, MAX_SECONDS, str(python)).facts or {}
    return {key: facts.get(key) for key in ("operator_share", "sram_kib", "estimated_ms")}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.litert", description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    for source in ("imagenet", "coco", "yolox", "torch-python"):
        parser.add_argument(f"--{source}", type=existing, help="as for benchmarks.suite")
    parser.add_argument("--cache", type=absolute, default="build/benchmark/suite")
    parser.add_argument("--python", type=existing, default="build/runtimes/litert/python")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    sources = Sources(args.cache, args.imagenet, args.coco, args.yolox, args.torch_python)
    for name in args.models:
        (folder, samples), score = prepare(name, sources), CASES[name].scores[0]
        wanted = run_all(source := folder / "model.onnx", samples.evaluation)
        of_float = {f"float_{score.name}": score.compute(wanted, samples.truth)}
        with tempfile.TemporaryDirectory() as scratch:
            for tool, path in write_both(source, samples, args.python, Path(scratch)).items():
                runs = run_file(path, samples.evaluation)
                row = of_float | {score.name: score.compute(runs, samples.truth)}
                row |= {"sqnr_db": worst_sqnr_db(runs, wanted)} | on_npu(path, args.python)
                rounded = {key: value and round(float(value), 2) for key, value in row.items()}
                print(json.dumps({"model": name, "tool": tool} | rounded), flush=True)


if __name__ == "__main__":
    main()
