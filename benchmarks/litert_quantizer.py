"""Usage: python litert_quantizer.py FLOAT.tflite FEEDS.npz OUT.tflite. litert.py runs this."""

import sys

import numpy as np
from ai_edge_quantizer import quantizer, recipe

source, calibration, out = sys.argv[1:]
((name, arrays),) = np.load(calibration).items()
peer = quantizer.Quantizer(source, recipe.static_wi8_ai8())
ranges = peer.calibrate({"serving_default": [{name: array} for array in arrays]})
peer.quantize(ranges).export_model(out)
