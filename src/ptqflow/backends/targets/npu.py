"""Chips that compute on integers throughout, with one symmetric scale for each tensor."""

from ptqflow.backends.target import PatternRule, always
from ptqflow.backends.targets.chip import Chip
from ptqflow.backends.targets.times import NPU_TIMES
from ptqflow.graph.layer import WEIGHTED

OPERATORS = (
    "Add AveragePool Concat GlobalAveragePool GlobalMaxPool HardSigmoid LeakyRelu Mul Pad "
    "ReduceMean Resize Sigmoid Softmax Sub Tanh".split()
)
# A pattern that the chip cannot finish leaves it anyway, so rounding inside it would gain nothing.
PATTERNS = {
    "SiLU": PatternRule.BY_OPERATOR,
    "hard-swish": PatternRule.BY_OPERATOR,
    "GELU": PatternRule.ALL_OR_NONE,
    "LayerNorm": PatternRule.FLOAT,
    "attention": PatternRule.FLOAT,
}


NPU = Chip(
    name="npu",
    times=NPU_TIMES,
    runs_float_nodes=False,
    layers=frozenset(WEIGHTED),
    operators=dict.fromkeys(OPERATORS, always),
    patterns=PATTERNS,
    activation_dtypes=("int8", "int16"),
    float_dtypes=("float32", "float16"),
    always_symmetric=True,
    per_channel=False,
    power_of_two=True,
    rounds_constants=True,
)
