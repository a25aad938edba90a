"""Mark the tensors whose ranges calibration cannot know, so that they get no static scale.

Such a tensor depends on an optional input, or on an If branch that the samples rarely take.
"""

from collections.abc import Mapping

import onnx_ir as ir

from ptqflow.graph import edit

# The mark is kept in `value.meta`, so it survives cloning the model but is not saved to a file.
KEY = "ptqflow.uncalibrated"


def mark_uncalibrated(graph: ir.Graph, causes: Mapping[ir.Value, str]) -> None:
    """Mark the tensors in `causes`, and every tensor that is computed from them."""
    for value, cause in causes.items():
        value.meta[KEY] = f"depends on {cause}"
    for node in graph:
        if reason := why_uncalibrated(*edit.reads(node)):
            for value in node.outputs:
                value.meta[KEY] = reason


def why_uncalibrated(*values: ir.Value) -> str | None:
    return next((value.meta[KEY] for value in values if KEY in value.meta), None)
