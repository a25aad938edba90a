"""A .tflite file with all that it takes to use it: its ports' scales, and the steps left out."""

import importlib.metadata
import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.backends.litert import host, usage
from ptqflow.backends.litert.source import fixed_nodes, zeros_for
from ptqflow.backends.litert.write import input_shapes, write_tflite
from ptqflow.data.images.scaling import Scaling
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.graph.files import save_model
from ptqflow.graph.roles import is_quantized
from ptqflow.runtime.observe import tapped
from ptqflow.runtime.session import Feed, Session
from ptqflow.utils.files import write_bytes, write_json

# In a Q/DQ model, each node that is left to the application has its reason under this key.
HOST_KEY = "ptqflow.host"
# Appended to the file's name: its description as data and as text, and the steps left out.
COMPANIONS = DATA, TEXT, STEPS = ".json", ".md", ".steps.onnx"


def cut(model: ir.Model, samples: Samples | None) -> tuple[ir.Model, ir.Model, list[str]]:
    """Return the part for the file, the steps left out, and the reasons for those."""
    graph = model.graph
    marked = {n: n.metadata_props[HOST_KEY] for n in graph if HOST_KEY in n.metadata_props}
    nodes = marked if is_quantized(model) else host.host_nodes(graph, {})
    fixed, arrays = fixed_nodes(graph), Arrays()
    if known := [edit.name(v) for n in nodes for v in edit.reads(n) if v.producer() in fixed]:
        feed = zeros_for(graph, input_shapes(model, samples))
        arrays = Session(tapped(model, known), is_tapped=True).run(feed)
    reasons = dict.fromkeys(reason.removeprefix(host.ON_HOST) for reason in nodes.values())
    return *host.split(model, set(map(edit.name, nodes)), arrays), list(reasons)


class TflitePackage:
    def __init__(self, model: ir.Model, samples: Samples | None, threads: int) -> None:
        from ai_edge_litert.interpreter import Interpreter

        body, self._steps, reasons = cut(model, samples)
        self.content, axes = write_tflite(body, samples)
        self._interpreter = Interpreter(model_content=self.content, num_threads=threads)
        self._interpreter.allocate_tensors()
        self._inputs = self._interpreter.get_input_details()
        self._outputs = self._interpreter.get_output_details()
        self._axes, self._lock = axes, threading.Lock()
        self._shapes = input_shapes(model, samples)
        # The inputs that only the steps read.
        self._direct = list(map(edit.name, self._steps.graph.inputs))[len(self._outputs) :]
        for value, port in zip(self._steps.graph.inputs, self._outputs, strict=False):
            value.shape = ir.Shape(port["shape"].tolist())
            value.dtype = ir.DataType.INT64 if port["dtype"] == np.int64 else ir.DataType.FLOAT
        self._finish = Session(self._steps) if reasons else None
        self.facts: dict[str, Any] = {
            "name": "LiteRT's interpreter",
            "version": importlib.metadata.version("ai-edge-litert"),
        }
        if reasons:
            kinds = list(dict.fromkeys(map(edit.kind, self._steps.graph)))
            self.facts["left_out"] = {"operators": kinds, "reasons": reasons}

    def run(self, feed: Feed, name: str = "") -> Arrays:
        # The file has a batch of 1, so a larger one runs row by row.
        if batched := [
            key for key, shape in self._shapes.items() if feed[key].shape[:1] > shape[:1]
        ]:
            rows = range(len(feed[batched[0]]))
            runs = [self.run({**feed, **{k: feed[k][n : n + 1] for k in batched}}) for n in rows]
            return {key: np.concatenate([run[key] for run in runs]) for key in runs[0]}
        with self._lock:
            for port in self._inputs:
                x = np.transpose(feed[port["name"]], self._axes[port["name"]])
                scale, zero_point = port["quantization"]
                x = np.clip(np.rint(x / scale) + zero_point, -128, 127) if scale else x
                self._interpreter.set_tensor(port["index"], x.astype(port["dtype"]))
            self.invoke()
            outputs = {p["name"]: self._interpreter.get_tensor(p["index"]) for p in self._outputs}
        for port in self._outputs:
            if scale := port["quantization"][0]:
                steps = outputs[port["name"]] - np.float32(port["quantization"][1])
                outputs[port["name"]] = steps * np.float32(scale)
        outputs |= {key: feed[key] for key in self._direct}
        return self._finish.run(outputs, name) if self._finish else outputs

    def invoke(self) -> None:
        self._interpreter.invoke()

    def save(self, path: Path, scaling: Scaling | None) -> str:
        text = usage.explain(description := self._describe(path.name, scaling))
        if "steps_file" in description:
            save_model(self._steps, Path(f"{path}{STEPS}"))
        else:
            Path(f"{path}{STEPS}").unlink(missing_ok=True)
        write_json(Path(f"{path}{DATA}"), description)
        write_bytes(Path(f"{path}{TEXT}"), text.encode())
        write_bytes(path, self.content)
        return text

    def _describe(self, name: str, scaling: Scaling | None) -> dict[str, Any]:
        graph, inputs = self._steps.graph, list(map(_port, self._inputs))
        for port in inputs:
            port["onnx_axes"] = axes = list(self._axes[port["name"]])
            if scaling and len(inputs) == 1:
                axis = axes.index(scaling.channel_axis)
                terms = {"divisor": scaling.divisor, "mean": scaling.mean, "std": scaling.std}
                port["pixels"] = terms | {"channel_axis": axis}
        description = {"file": name, "inputs": inputs, "outputs": list(map(_port, self._outputs))}
        description |= {"results": list(map(edit.name, graph.outputs))}
        description |= {"steps": list(map(_step, graph)), "step_inputs": self._direct}
        description |= {"reasons": self.facts.get("left_out", {}).get("reasons", [])}
        is_plain = not graph.initializers and all(node.op_type == "Concat" for node in graph)
        return description if is_plain else description | {"steps_file": name + STEPS}


def _port(details: dict[str, Any]) -> dict[str, Any]:
    port = {"name": details["name"], "shape": details["shape"].tolist()}
    scale, zero_point = details["quantization"]
    port["dtype"] = np.dtype(details["dtype"]).name
    return port | ({"scale": scale, "zero_point": zero_point} if scale else {})


def _step(node: ir.Node) -> dict[str, Any]:
    """A node as JSON. A constant input is given by its values, and any other by its name."""
    arrays = ((value, edit.constant(value)) for value in node.inputs)
    # JSON has no infinity, so the largest float stands for it.
    inputs = [v and v.name if a is None else np.nan_to_num(a).tolist() for v, a in arrays]
    plain = (a for a in node.attributes.values() if isinstance(a.value, int | float | str | tuple))
    return {
        "operator": edit.kind(node),
        "inputs": inputs,
        "attributes": {attribute.name: attribute.value for attribute in plain},
        "outputs": list(map(edit.name, node.outputs)),
    }
