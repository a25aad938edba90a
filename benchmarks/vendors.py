"""Quantize the suite's models for each vendor's runtime, and compare with its quantizer.

It reads what `python -m benchmarks.suite --make-only` made, and runs the runtimes that
tests/backends/vendors/install.sh sets up.
"""

import argparse
import dataclasses
import functools
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import ptqflow
from benchmarks.suite.measuring import run_all
from benchmarks.suite.samples import Feed
from benchmarks.suite.scores import worst_sqnr_db
from benchmarks.tools import at_opset_13, with_nncf
from ptqflow.backends.targets import TARGETS
from ptqflow.graph.files import load_model, save_model
from ptqflow.graph.layer import layers_of
from ptqflow.graph.shapes import with_input_shapes
from ptqflow.runtime.session import Session
from ptqflow.runtime.toolchain import Outcome

MAX_SECONDS = 1800


def with_qnn_config(source: Path, feeds: list[Feed], out: Path) -> None:
    """ONNX Runtime's quantizer as it is set up for Qualcomm, with per-channel weights."""
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn

    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter(feeds), None)

    onnx.save(at_opset_13(source), out)
    qnn.qnn_preprocess_model(out, out)
    weights = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize(out, out, qnn.get_qnn_qdq_config(out, Reader(), **weights))


@dataclasses.dataclass
class Trial:
    folder: Path
    target: str
    runtimes: Path
    count: int
    scratch: Path

    @functools.cached_property
    def feeds(self) -> list[Feed]:
        paths = sorted((self.folder / "evaluation").glob("*.npz"))
        return [dict(np.load(path)) for path in paths[:: len(paths) // self.count][: self.count]]

    @property
    def calibration(self) -> list[Path]:
        return sorted((self.folder / "calibration").glob("*.npz"))

    def figures(self, with_peer: bool) -> dict[str, Any]:
        source, ours, theirs = (
            self.folder / "model.onnx",
            self.scratch / "ours.onnx",
            self.scratch / "theirs.onnx",
        )
        feeds, wanted = [dict(np.load(p)) for p in self.calibration], run_all(source, self.feeds)
        module = ptqflow.quantize(source, feeds, target=self.target)
        module.export(ours)
        written = Session(ours, optimize=False)
        graph = [list(written.run(feed).values()) for feed in self.feeds]
        row = {"graph_db": worst_sqnr_db(graph, wanted), "wide_share": wide_share(module)}

        def described(outcome: Outcome, prefix: str = "") -> dict[str, Any]:
            facts = {"refusal": outcome.refusal} if outcome.refusal else dict(outcome.facts or {})
            if len(outcome.outputs) == len(wanted):
                facts["runtime_db"] = worst_sqnr_db(outcome.outputs, wanted)
            return {prefix + key: value for key, value in facts.items()}

        if with_peer and self.target == "openvino":
            with_nncf(source, feeds, theirs, tuned=False)
            outcome = self.run(ours, float_model=self.fixed(theirs), latency_runs=150)
            row["speed_against_peer"] = float(np.median(np.divide(*np.transpose(outcome.pairs))))
            return row | described(outcome) | described(self.run(theirs), "peer_")
        if with_peer and self.target == "qnn":
            with_qnn_config(source, feeds, theirs)
            row |= described(self.run(theirs), "peer_")
        if with_peer and self.target == "rknn":
            script = str(Path(__file__).with_name("rknn_quantizer.py").absolute())
            paths = list(map(str, self.calibration))
            row |= described(self.run(source, script, calibration=paths), "peer_")
        return row | described(self.run(ours))

    def fixed(self, model: Path) -> str:
        shapes = [array.shape for array in self.feeds[0].values()]
        save_model(
            with_input_shapes(load_model(model), shapes),
            path := self.scratch / f"fixed-{model.name}",
        )
        return str(path)

    def run(self, model: Path, script: str | None = None, **job: Any) -> Outcome:
        toolchain = TARGETS[self.target].backend.toolchain
        toolchain = dataclasses.replace(toolchain, script=script or toolchain.script)
        job |= {"model": self.fixed(model), "inputs": list(self.feeds[0])}
        python = self.runtimes / ("rknn" if self.target == "rknn" else "vendors") / "python"
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        return toolchain.run(job, self.feeds, folder, MAX_SECONDS, str(python.absolute()))


def wide_share(module: ptqflow.ONNXModule) -> float:
    """The fraction of the layers' multiply-adds that have 16-bit or float inputs."""
    calibration, layers = module._calibrations["model"], module.summary["layers"]
    work = {
        layer.name: calibration.statistics[layer.output.name].size * layer.fan_in
        for layer in layers_of(calibration.model.graph)
    }
    wide = sum(count for name, count in work.items() if layers[name]["precision"] != "integer")
    return wide / sum(work.values())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.vendors", description=__doc__)
    parser.add_argument("target", choices=["openvino", "openvino-vnni", "qnn", "rknn", "tensorrt"])
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name from the suite")
    parser.add_argument("--cache", type=Path, default="build/benchmark/suite")
    parser.add_argument("--runtimes", type=Path, default="build/runtimes")
    parser.add_argument("--samples", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (args.cache / name).absolute()
            trial = Trial(folder, args.target, args.runtimes, args.samples, Path(scratch))
            row = {"model": name} | trial.figures(not args.no_peer)
        print(
            json.dumps({k: round(v, 2) if isinstance(v, float) else v for k, v in row.items()}),
            flush=True,
        )


if __name__ == "__main__":
    main()
