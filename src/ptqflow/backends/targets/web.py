"""The browser: onnxruntime-web, on WebAssembly or WebGPU, usually through transformers.js.

In Node, transformers.js runs the same files on ONNX Runtime's CPU provider. So the weights are
limited as for `x86`, which is right on every CPU.
"""

from dataclasses import replace

from ptqflow.backends.targets.cpu import X86

WEB = replace(
    X86,
    name="web",
    capabilities=replace(X86.capabilities, float_dtypes=("float32", "float16"), web_layout=True),
)
