"""Convert model.onnx for a Rockchip NPU: python convert_rknn.py --platform rk3588

It needs rknn-toolkit2. The model carries its own scales, so the toolkit must not quantize it.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from rknn.api import RKNN

# Matches a row of the compiler's layer table: operator, data type, NPU or CPU, and node name.
ROW = re.compile(r"\] \d+ +(\w+) +([A-Z]+\d*) +(NPU|CPU) .* (\S+) *$", re.MULTILINE)
LAYER = re.compile("Conv(?!ert)|MatMul")
PORTS = ("InputOperator", "OutputOperator")


def build(model: str, platform: str, verbose: bool = False) -> Any:
    """Compile the model. A dynamic batch size becomes 1."""
    graph = onnx.load(model, load_external_data=False).graph
    shapes = {
        port.name: [
            length.dim_value if length.dim_value > 0 else int(axis == 0)
            for axis, length in enumerate(port.type.tensor_type.shape.dim)
        ]
        for port in graph.input
    }
    if free := [name for name, shape in shapes.items() if 0 in shape]:
        raise ValueError(f"{free[0]} has a free size.\nSet export.input_shapes, and export again.")
    toolkit = RKNN(verbose=verbose)
    toolkit.config(target_platform=platform)
    failed = toolkit.load_onnx(model, inputs=list(shapes), input_size_list=list(shapes.values()))
    if failed or toolkit.build(do_quantization=False):
        raise ValueError("The toolkit refused the model.\nIts messages above say why.")
    return toolkit


def load(job: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Load the model into the toolkit's simulator. ptqflow's evaluation calls this."""
    toolkit = build(job["model"], job["platform"], verbose=True)
    if toolkit.init_runtime():
        raise ValueError("The simulator did not start.")
    # The compiler prints its table of layers, and ptqflow redirects that output to this file.
    rows = dict.fromkeys(ROW.findall(Path("log").read_text(errors="replace")))
    layers = Counter(dtype.lower() for kind, dtype, _, _ in rows if LAYER.search(kind))
    on_cpu = {name: kind for kind, _, unit, name in rows if unit == "CPU" and kind not in PORTS}

    def run(feed: dict[str, Any]) -> Any:
        return toolkit.inference(list(feed.values()), data_format=["nchw"] * len(feed))

    return run, {"layers": layers, "fallbacks": on_cpu}


def main() -> None:
    parser, with_default = argparse.ArgumentParser(description=__doc__), "default: %(default)s"
    parser.add_argument("model", nargs="?", type=Path, default=Path(__file__).parent / "model.onnx")
    parser.add_argument("--platform", default="rk3588", help=with_default)
    parser.add_argument("--output", default="model.rknn", help=with_default)
    args = parser.parse_args()
    try:
        failed = build(str(args.model), args.platform).export_rknn(args.output)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    sys.exit(f"{args.output} could not be written." if failed else 0)


if __name__ == "__main__":
    main()
