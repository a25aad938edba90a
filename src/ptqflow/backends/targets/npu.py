"""A generic NPU: integers throughout, with one symmetric scale for each tensor."""

from ptqflow.backends.full_integer import FullInteger
from ptqflow.backends.operators import Operators, PatternRule, names
from ptqflow.backends.target import Capabilities, Target
from ptqflow.backends.times import NPU_TIMES

NPU = Target(
    name="npu",
    operators=Operators(
        kernels=names(
            "Add AveragePool Concat GlobalAveragePool GlobalMaxPool HardSigmoid LeakyRelu Mul Pad "
            "ReduceMean Resize Sigmoid Softmax Sub Tanh"
        ),
        # If part of a pattern falls back to the CPU, quantizing the rest would save no time.
        patterns={
            "GELU": PatternRule.ALL_OR_NONE,
            "LayerNorm": PatternRule.FLOAT,
            "attention": PatternRule.FLOAT,
        },
    ),
    capabilities=Capabilities(
        activation_dtypes=("int8", "int16"),
        float_dtypes=("float32", "float16"),
        symmetric_activations=True,
        symmetric_weights=True,
        per_channel=False,
        power_of_two=True,
        runs_float_nodes=False,
    ),
    times=NPU_TIMES,
    backend=FullInteger(),
)
