"""The table of targets. A new target is one file here and one line in `TARGETS`."""

from dataclasses import dataclass
from typing import Annotated

from ptqflow.backends.target import Target
from ptqflow.backends.targets import cpu, litert, npu, openvino, qnn, rknn, tensorrt, web
from ptqflow.runtime.session import Arithmetic
from ptqflow.utils.options import OneOf

TARGETS: dict[str, Target] = {
    "x86": cpu.X86,
    "x86-vnni": cpu.X86_VNNI,
    "arm64": cpu.ARM64,
    "web": web.WEB,
    "tensorrt": tensorrt.TENSORRT,
    "npu": npu.NPU,
    "qnn": qnn.QNN,
    "rknn": rknn.RKNN,
    "litert": litert.LITERT,
    "openvino": openvino.OPENVINO,
    "openvino-vnni": openvino.OPENVINO_VNNI,
}
TargetName = Annotated[str, OneOf(TARGETS)]


@dataclass(frozen=True)
class TargetChoice:
    target: TargetName = "x86"


def arithmetic_for(target: str) -> Arithmetic:
    return TARGETS[target].backend.runtime().arithmetic
