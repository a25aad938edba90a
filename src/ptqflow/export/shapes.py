"""Fix the input shapes of a model that is to be exported, and check that it still runs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Samples
from ptqflow.graph.fingerprint import stamp
from ptqflow.graph.shapes import Shape, with_input_shapes
from ptqflow.graph.signature import inputs_of
from ptqflow.runtime.session import Session
from ptqflow.utils.errors import InputError


def with_fixed_shapes(
    model: ir.Model, shapes: Sequence[Shape], samples: Samples | None
) -> ir.Model:
    """Return the model with a fixed shape for each input.

    Only a run shows whether the shapes fit, since a Reshape or a layer may need another size. The
    run's inputs repeat the first sample's values, or are ones if there are no samples.
    """
    model = with_input_shapes(model, shapes)
    sample = samples[0].feed if samples else {}
    fixed = {port: [int(length) for length in port.shape or ()] for port in inputs_of(model)}
    feed = {
        port.name: np.resize(sample.get(port.name, 1), shape).astype(port.dtype)
        for port, shape in fixed.items()
    }
    try:
        Session(model).run(feed, "inputs of those shapes")
    except InputError as error:
        raise InputError(
            f"input_shapes is {list(fixed.values())}. {str(error).splitlines()[0]}\n"
            "Give shapes that the float model takes, with one length for sizes that must match."
        ) from error
    return stamp(model, str(list(fixed.values())))
