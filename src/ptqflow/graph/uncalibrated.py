"""Tensors whose ranges calibration cannot know: those that depend on an optional input which the
samples leave at its default. They must not get a static scale and zero point.
"""

from collections.abc import Iterable

import onnx_ir as ir

from ptqflow.graph import edit

# In a value's `meta`, which copies of the model keep and files do not.
KEY = "ptqflow.uncalibrated"


def mark_uncalibrated(graph: ir.Graph, inputs: Iterable[ir.Value]) -> None:
    """These inputs, and all that is computed from them."""
    for value in inputs:
        value.meta[KEY] = f"depends on {value.name}, an optional input that the samples leave out"
    for node in graph:
        if reason := why_uncalibrated(*edit.reads(node)):
            for value in node.outputs:
                value.meta[KEY] = reason


def why_uncalibrated(*values: ir.Value) -> str | None:
    return next((value.meta[KEY] for value in values if KEY in value.meta), None)
