"""Reproducible post-training quantization for ONNX models.

    module = ptqflow.quantize("model.onnx", "images/", recipe="imagenet")
    module.export("model-int8.onnx")

The public interface is `__all__`, here and in `ptqflow.arithmetic` and `ptqflow.data`. To learn how
a model is quantized, read `quantizer/main.py` first.
"""

import importlib.metadata
import sys

from ptqflow import arithmetic, data
from ptqflow.api.functions import capabilities, quantize, recover
from ptqflow.api.module import ONNXModule
from ptqflow.api.recorder import record
from ptqflow.export.encryption import load_encrypted
from ptqflow.export.tensorrt import tensorrt_providers
from ptqflow.tasks.datasets.reader import CalibrationReader
from ptqflow.utils.errors import InputError
from ptqflow.utils.project import exit_if_old_script

# A stage script from an older release imports ptqflow modules that no longer exist. Python runs
# this file first, so tell the user here to upgrade the script, before an ImportError ends it.
exit_if_old_script(sys.argv[0])

__version__ = importlib.metadata.version("ptqflow")

__all__ = [
    "CalibrationReader",
    "InputError",
    "ONNXModule",
    "arithmetic",
    "capabilities",
    "data",
    "load_encrypted",
    "quantize",
    "record",
    "recover",
    "tensorrt_providers",
]
