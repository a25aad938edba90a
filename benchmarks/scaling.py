"""Time calibrating and quantizing a graph of 500 nodes and one of 5,000.

Usage: python -m benchmarks.scaling
"""

import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ptqflow

SHAPE = (1, 8, 8, 8)


def residual_chain(size: int, random: np.random.Generator) -> onnx.ModelProto:
    nodes, weights, x = [], [], "x"
    for block in range(size // 4):
        a, b, c, d = (f"{part}{block}" for part in "abcd")
        nodes += [
            helper.make_node("Conv", [x, f"w{a}"], [a]),
            helper.make_node("Relu", [a], [b]),
            helper.make_node("Conv", [b, f"w{c}"], [c]),
            helper.make_node("Add", [x, c], [d]),
        ]
        for name in (a, c):
            weight = np.float32(random.normal(0, 0.05, (8, 8, 1, 1)))
            weights.append(numpy_helper.from_array(weight, f"w{name}"))
        x = d
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, SHAPE)] for name in ("x", x)
    ]
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def seconds(size: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    module = ptqflow.ONNXModule(residual_chain(size, random))
    feeds = [{"x": np.float32(random.normal(size=SHAPE))} for _ in range(8)]
    start = time.perf_counter()
    module.calibrate(feeds)
    middle = time.perf_counter()
    module.quantize("uint8", "int8", True, "mse", mode="auto")
    return {"calibrate": middle - start, "quantize": time.perf_counter() - middle}


if __name__ == "__main__":
    small, large = seconds(500), seconds(5000)
    for step in small:
        print(
            f"{step}: {small[step]:.2f} s and {large[step]:.2f} s, "
            f"{large[step] / small[step]:.1f} times"
        )
