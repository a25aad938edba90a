"""Reproducible post-training quantization for ONNX models.

The public interface is the names below, and `list_images` and `read_image` in `ptqflow.data`.
"""

from ptqflow import data
from ptqflow.base.errors import InputError
from ptqflow.data.reader import CalibrationReader
from ptqflow.module import ONNXModule, quantize

__all__ = ["CalibrationReader", "InputError", "ONNXModule", "data", "quantize"]
