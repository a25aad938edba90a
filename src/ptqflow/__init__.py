"""Reproducible post-training quantization for ONNX models.

The public interface is the names below, `ptqflow.arithmetic`, and `list_images` and `read_image` in
`ptqflow.data`.
"""

import importlib.metadata
import sys

from ptqflow import arithmetic, data
from ptqflow.api.functions import capabilities, quantize, recover
from ptqflow.api.module import ONNXModule
from ptqflow.export.encryption import load_encrypted
from ptqflow.export.tensorrt import tensorrt_providers
from ptqflow.tasks.datasets.reader import CalibrationReader
from ptqflow.utils.errors import InputError
from ptqflow.utils.project import exit_if_old_script

# This file is the only code of ours that runs before an old stage script's imports fail.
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
    "recover",
    "tensorrt_providers",
]
