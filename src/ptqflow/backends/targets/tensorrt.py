"""NVIDIA's TensorRT, with explicit quantization. It moves Q/DQ pairs past other nodes itself."""

from dataclasses import replace

from ptqflow.backends.inputs_only import OPERATORS, InputsOnly
from ptqflow.backends.operators import names
from ptqflow.backends.target import Capabilities, Target
from ptqflow.backends.times import GPU_TIMES
from ptqflow.runtime.toolchain import Toolchain

# TensorRT refuses ONNX's own test models for these operators.
UNSUPPORTED = names(
    "AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad "
    "Col2Im Compress DFT DeformConv Det MaxUnpool MelWeightMatrix NonZero OptionalGetElement "
    "OptionalHasElement RoiAlign SplitToSequence TfIdfVectorizer Unique"
)
TOOLCHAIN = Toolchain(
    title="TensorRT-RTX",
    package="tensorrt-rtx-cu13-bindings",
    install="pip install tensorrt-rtx-cu13-bindings tensorrt-rtx-cu13-libs",
    script="nvidia.py",
    kind="build",
)

TENSORRT = Target(
    name="tensorrt",
    operators=replace(OPERATORS, unsupported=UNSUPPORTED),
    capabilities=Capabilities(
        activation_dtypes=("int8", "float8"),
        weight_dtypes=("int8", "float8"),
        sensitive_dtype="float16",
        symmetric_activations=True,
        symmetric_weights=True,
        integer_bias=False,
    ),
    times=GPU_TIMES,
    backend=InputsOnly(toolchain=TOOLCHAIN),
)
