"""Mark the tensors whose ranges calibration cannot know, so that they get no static scale.

They depend on something that the samples hardly exercise: an optional input, or a rare branch.
"""

from collections.abc import Mapping

import onnx_ir as ir

from ptqflow.graph import edit

# The key in a value's `meta`, which survives cloning the model but is not saved.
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
