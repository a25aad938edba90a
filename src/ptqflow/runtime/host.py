"""Facts about this machine's CPU, and about how ONNX Runtime optimizes a model for it."""

import errno
import functools
import os
import platform
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ptqflow.runtime.session import Session
from ptqflow.utils.errors import InputError
from ptqflow.utils.temporary import temporary_folder

_MATMUL = """
<ir_version: 8, opset_import: ["" : 13]>
g (uint8[m, k] a, int8[k, n] b, uint8 zero) => (int32[m, n] y) { y = MatMulInteger(a, b, zero) }
"""
_matmul_session = functools.cache(lambda: Session(ir.from_onnx_text(_MATMUL)))


def integer_matmul(a: np.ndarray, b: np.ndarray, zero_point: int = 0) -> np.ndarray:
    """(a - zero_point) @ b, by this CPU's uint8 x int8 kernel."""
    return _matmul_session().run({"a": a, "b": b, "zero": np.array(zero_point, np.uint8)})["y"]


@functools.cache
def saturates() -> bool:
    """Whether pairs of uint8 x int8 products overflow 16 bits here, as on x86 without VNNI."""
    product = integer_matmul(np.full((8, 32), 255, np.uint8), np.full((32, 32), 127, np.int8))
    return bool((product != 32 * 255 * 127).any())


def architecture() -> str:
    machine = platform.machine().lower()
    return {"x86_64": "x86", "amd64": "x86", "aarch64": "arm64"}.get(machine, machine)


def name() -> str:
    return platform.node()


def kind() -> str:
    """Describe the CPU. Timings are compared only between machines of the same kind."""
    return f"{cpu_name()}, {architecture()}{', saturating' * saturates()}"


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"^model name\s*:(.*)", info.read_text() if info.exists() else "", re.M)
    return names[0].strip() if names else platform.processor() or platform.machine()


def optimized_operators(model: ir.Model | Path) -> Counter[str]:
    """The operators that the CPU provider runs once it has optimized the model."""
    with temporary_folder() as folder:
        path = folder / "optimized.onnx"
        try:
            Session(model, save_optimized=path)
        except InputError as error:
            # ONNX Runtime reports a failed write as a load error. If the model loads without
            # writing, then the write failed.
            Session(model)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        # onnx-ir cannot load every type that the output may have, such as a ZipMap's.
        graph = onnx.load(path, load_external_data=False).graph
    return Counter(_operators(graph))


def _operators(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from _operators(attribute.g)
