"""Usage: python litert_quantizer.py FLOAT.tflite FEEDS.npz OUT.tflite. litert.py runs this."""

import sys

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import quantizer, recipe

source, calibration, out = sys.argv[1:]
((name, arrays),) = np.load(calibration).items()
# The quantizer fails on a MAXIMUM whose limit has one axis, so each such limit becomes a scalar.
model = flatbuffer_utils.read_model(source)
for tensor in model.subgraphs[0].tensors:
    if tensor.name.startswith(b"constant") and list(tensor.shape) == [1] and not tensor.type:
        tensor.shape = []
peer = quantizer.Quantizer(
    flatbuffer_utils.convert_object_to_bytearray(model), recipe.static_wi8_ai8()
)
ranges = peer.calibrate({"serving_default": [{name: array} for array in arrays]})
peer.quantize(ranges).export_model(out)
