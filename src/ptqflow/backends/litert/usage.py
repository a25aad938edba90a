"""Turn the description of a .tflite file into instructions, with code that runs as it stands.

Tensors' names are the user's text, so they appear only as Python strings inside the code.
"""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

Entry = dict[str, Any]
# A constant with more values than this is shown by its shape.
MAX_SHOWN = 8


def explain(description: Entry) -> str:
    text = "The file is int8 throughout. An integer q stands for (q - zero_point) * scale."
    if reasons := description["reasons"]:
        text += (
            f" The model's last steps are left to your code, since {' and '.join(reasons)}."
            " The file's outputs are what those steps read, in order."
        )
    text += " This gives the ONNX model's outputs:"
    code = textwrap.indent("\n".join(_code(description)), "    ")
    return f"{textwrap.fill(text, 100)}\n\n{code}\n"


def _code(description: Entry) -> Iterator[str]:
    steps_file = description.get("steps_file")
    yield "import numpy as np" + ("\nimport onnxruntime" if steps_file else "")
    yield "from ai_edge_litert.interpreter import Interpreter\n"
    yield f"run = Interpreter({description['file']!r}).get_signature_runner()"
    if steps_file:
        yield f"finish = onnxruntime.InferenceSession({steps_file!r}).run"
    count = len(description["inputs"]) + len(description["step_inputs"])
    names = [f"x{number or ''}" for number in range(count)]
    yield f"\ndef predict({', '.join(names)}):"
    yield from (f"    {line}" for line in _body(description, names))


def _body(description: Entry, names: list[str]) -> Iterator[str]:
    inputs = list(zip(names, description["inputs"], strict=False))
    for x, port in inputs:
        yield from _quantizing(x, port)
    feed = ", ".join(f"{port['name']!r}: {x}" for x, port in inputs)
    yield f"y = run(**{{{feed}}})"
    for port in description["outputs"]:
        if "scale" in port:
            y, zero_point = f"y[{port['name']!r}]", -port["zero_point"]
            yield f"{y} = (np.float32({y}) {_plus(zero_point)}) * {_scale(port)}  # {port['shape']}"
    for x, name in zip(names[len(inputs) :], description["step_inputs"], strict=True):
        yield f"y[{name!r}] = {x}  # An input of the ONNX model that only the last steps read."
    if "steps_file" in description:
        yield "# `finish` runs these ONNX operators. The .json file has their constants' values."
        yield from (f"#   {_formula(step)}" for step in description["steps"])
        yield "return finish(None, y)"
        return
    for step in description["steps"]:
        parts, axis = _listed(step["inputs"]), step["attributes"]["axis"]
        yield f"y[{step['outputs'][0]!r}] = np.concatenate([{parts}], axis={axis})"
    yield f"return [{_listed(description['results'])}]"


def _quantizing(x: str, port: Entry) -> Iterator[str]:
    axes, shape = port["onnx_axes"], port["shape"]
    if pixels := port.get("pixels"):
        order = "last" if pixels["channel_axis"] == len(shape) - 1 else "first"
        yield f"# {x}: pixels from 0 to 255, of shape {shape} (channels {order}). Resize them and"
        yield "# order their colours as for the ONNX model."
        ones = [1] * (len(shape) - 1 - pixels["channel_axis"])
        mean, std = (np.reshape(pixels[key], [-1, *ones]).tolist() for key in ("mean", "std"))
        yield f"{x} = ({x} / {pixels['divisor']} - np.array({mean})) / np.array({std})"
    else:
        moved = "" if axes == sorted(axes) else f", after .transpose{tuple(axes)}"
        yield f"# {x}: the ONNX model's input {port['name']!r}{moved}, of shape {shape}."
    steps = f"np.rint({x} / {_scale(port)}) {_plus(port['zero_point'])}"
    yield f"{x} = np.clip({steps}, -128, 127).astype(np.int8)"


def _formula(step: Entry) -> str:
    def shown(term: Any) -> str:
        is_long = isinstance(term, list) and np.size(term) > MAX_SHOWN
        return f"<constant {list(np.shape(term))}>" if is_long else repr(term)

    terms = [*map(shown, step["inputs"]), *(f"{k}={v!r}" for k, v in step["attributes"].items())]
    return f"{', '.join(map(repr, step['outputs']))} = {step['operator']}({', '.join(terms)})"


def _listed(names: list[str]) -> str:
    return ", ".join(f"y[{name!r}]" for name in names)


def _scale(port: Entry) -> str:
    return str(np.float32(port["scale"]))


def _plus(number: int) -> str:
    return f"{'-' if number < 0 else '+'} {abs(number)}"
