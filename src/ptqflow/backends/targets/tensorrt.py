"""NVIDIA's TensorRT, with explicit quantization. It moves grids past other nodes itself."""

from ptqflow.backends.targets.inputs import OPERATORS, PATTERNS, RoundsInputs
from ptqflow.backends.targets.times import GPU_TIMES
from ptqflow.graph.layer import WEIGHTED
from ptqflow.runtime.toolchain import Toolchain

# It refuses ONNX's own test models of these.
LACKING = (
    "AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad "
    "Col2Im Compress DFT DeformConv Det MaxUnpool MelWeightMatrix NonZero OptionalGetElement "
    "OptionalHasElement RoiAlign SplitToSequence TfIdfVectorizer Unique"
).split()

TENSORRT = RoundsInputs(
    name="tensorrt",
    times=GPU_TIMES,
    layers=frozenset(WEIGHTED),
    operators=OPERATORS,
    patterns=PATTERNS,
    activation_dtypes=("int8", "float8"),
    weight_dtypes=("int8", "float8"),
    sensitive_dtype="float16",
    always_symmetric=True,
    integer_bias=False,
    lacks=frozenset(LACKING),
    toolchain=Toolchain(
        "TensorRT-RTX",
        "tensorrt-rtx-cu13-bindings",
        "pip install tensorrt-rtx-cu13-bindings tensorrt-rtx-cu13-libs",
        "nvidia.py",
        "build",
    ),
)
