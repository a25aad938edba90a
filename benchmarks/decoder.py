"""Quantize a decoder language model, and report time, memory, size and the speed of one token.

Usage: python -m benchmarks.decoder [--model FILE --tokens FILE.npz] [KEY=VALUE ...]

Without a model, it makes one with TinyLlama's sizes, a KV cache and random weights: 1.1 billion
parameters, in 4.4 GB of temporary files. KEY=VALUE are options of ptqflow.quantize. Memory is read
from /proc, so this needs Linux.
"""

import argparse
import json
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from ruamel.yaml import YAML

import ptqflow

WORDS, HEAD, GROUP = 32_000, 64, 8
TOKEN_RUNS = 40


class Llama:
    """Writes a random Llama-like model without position encoding, one weight at a time."""

    def __init__(self, path: Path, layers: int, width: int) -> None:
        self._nodes, self._constants, self._random = [], [], np.random.default_rng(0)
        self._width, self._data = width, path.with_name(f"{path.name}.data")
        self._inputs = [_port("input_ids", ("batch", "tokens"), TensorProto.INT64)]
        self._outputs = [_port("logits", ("batch", "tokens", WORDS))]
        x = self._op("Gather", self._weight(WORDS, width, 1), "input_ids")
        for layer in range(layers):
            x = self._op("Add", x, self._attention(self._norm(x), layer))
            x = self._op("Add", x, self._feed_forward(self._norm(x)))
        self._op("MatMul", self._norm(x), self._weight(width, WORDS), result="logits")
        graph = helper.make_graph(
            self._nodes, "llama", self._inputs, self._outputs, self._constants
        )
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)

    def _attention(self, x: str, layer: int) -> str:
        op, width, shared = self._op, self._width, max(self._width // HEAD // GROUP, 1)

        def cached(part: str) -> str:
            past, present = f"past_key_values.{layer}.{part}", f"present.{layer}.{part}"
            self._inputs.append(_port(past, ("batch", shared, "past", HEAD)))
            self._outputs.append(_port(present, ("batch", shared, "total", HEAD)))
            flat = op("MatMul", x, self._weight(width, shared * HEAD))
            new = op("Transpose", op("Reshape", flat, [0, 0, shared, HEAD]), perm=[0, 2, 1, 3])
            return op("Unsqueeze", op("Concat", past, new, axis=2, result=present), [2])

        flat = op("MatMul", x, self._weight(width, width))
        query = op("Transpose", op("Reshape", flat, [0, 0, shared, -1, HEAD]), perm=[0, 2, 3, 1, 4])
        key = op("Transpose", cached("key"), perm=[0, 1, 2, 4, 3])
        scores = op("Mul", op("MatMul", query, key), np.float32(HEAD**-0.5))
        sizes = op("Shape", scores, start=-2)
        earlier = op("Sub", op("Gather", sizes, 1), op("Gather", sizes, 0))
        later = op("Trilu", op("Expand", np.float32(-1e9), sizes), op("Add", earlier, 1))
        mixed = op("MatMul", op("Softmax", op("Add", scores, later)), cached("value"))
        flat = op("Reshape", op("Transpose", mixed, perm=[0, 3, 1, 2, 4]), [0, 0, -1])
        return op("MatMul", flat, self._weight(width, width, 0.3 * width**-0.5))

    def _feed_forward(self, x: str) -> str:
        op, width, wide = self._op, self._width, self._width * 11 // 4
        gate, up = (op("MatMul", x, self._weight(width, wide)) for _ in range(2))
        hidden = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        return op("MatMul", hidden, self._weight(wide, width, 0.3 * wide**-0.5))

    def _norm(self, x: str) -> str:
        """RMSNorm, whose gain makes a few outlier channels, as trained models have."""
        size = self._op("Sqrt", self._op("ReduceMean", self._op("Mul", x, x), axes=[-1]))
        gain = np.where(self._random.random(self._width) < 0.005, 8, 0.8).astype(np.float32)
        return self._op("Mul", self._op("Div", x, size), gain)

    def _weight(self, rows: int, columns: int, spread: float | None = None) -> str:
        values = self._random.standard_normal((rows, columns), np.float32)
        values *= spread or rows**-0.5
        tensor = TensorProto(name=f"weight{len(self._constants)}", dims=values.shape)
        tensor.data_type, tensor.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
        with self._data.open("ab") as file:
            place = {"location": self._data.name, "offset": file.tell(), "length": values.nbytes}
            values.tofile(file)
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._constants.append(tensor)
        return tensor.name

    def _op(self, kind: str, *inputs: Any, result: str = "", **attributes: Any) -> str:
        names = []
        for operand in inputs:
            if not isinstance(operand, str):
                name = f"constant{len(self._constants)}"
                self._constants.append(numpy_helper.from_array(np.asarray(operand), name))
            names.append(operand if isinstance(operand, str) else name)
        label = f"{kind}{len(self._nodes)}"
        result = result or f"{label}_result"
        self._nodes.append(helper.make_node(kind, names, [result], label, **attributes))
        return result


def _port(name: str, shape: tuple, dtype: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)


def memory_gb(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e9


def quantize(model: Path, tokens: np.ndarray, out: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Time a quantization, and report its peak memory with and without memory-mapped files."""
    peak_anonymous = [0.0]

    def watch() -> None:
        while True:
            peak_anonymous[0] = max(peak_anonymous[0], memory_gb("RssAnon"))
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    module = ptqflow.quantize(model, tokens, **options)
    module.export(out)
    return {
        "seconds": time.perf_counter() - start,
        "resident_gb": memory_gb("VmHWM"),
        "resident_without_files_gb": peak_anonymous[0],
        "held_out_db": module.summary["check"]["sqnr_db"],
    }


def token_milliseconds(models: list[Path], feed: dict[str, np.ndarray]) -> list[float]:
    """Each model's median time on one thread. Runs alternate, so load affects all alike."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [ort.InferenceSession(str(model), options) for model in models]

    def once(session: ort.InferenceSession) -> float:
        start = time.perf_counter()
        session.run(None, feed)
        return 1000 * (time.perf_counter() - start)

    return np.median([list(map(once, sessions)) for _ in range(TOKEN_RUNS)], 0).tolist()


def gigabytes(model: Path) -> float:
    return sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*")) / 1e9


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("options", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--tokens", type=Path, help="an .npz file with input_ids")
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--texts", type=int, default=32, help="of 128 random tokens each")
    args = parser.parse_args(arguments)
    pairs = (option.partition("=") for option in args.options)
    options = {key: YAML(typ="safe").load(value) for key, _, value in pairs}
    tokens = np.random.default_rng(0).integers(WORDS, size=(args.texts, 128))
    tokens = np.load(args.tokens)["input_ids"] if args.tokens else tokens
    with tempfile.TemporaryDirectory() as folder:
        model, out = args.model or Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        if not args.model:
            Llama(model, args.layers, args.width)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            row = apart.submit(quantize, model, tokens, out, options).result()
        (feed,) = ptqflow.CalibrationReader(model, tokens[:1, :1])
        slow, fast = token_milliseconds([model, out], feed)
        row |= {"float_gb": gigabytes(model), "size": gigabytes(out) / gigabytes(model)}
        row |= {"token_ms": fast, "token_speedup": slow / fast}
    print(json.dumps({key: round(value, 3) for key, value in row.items()}))


if __name__ == "__main__":
    main()
