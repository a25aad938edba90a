"""Affine quantization on numpy arrays, with the rounding of ONNX's QuantizeLinear.

A `dtype` is "uint8", "int8", "uint16", "int16" or "int4". With an `axis`, the scale and the zero
point have one value for each channel along that axis.
"""

import typing
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from ptqflow.core.quant_params import ActivationType, IntegerType, QuantParams, Scheme
from ptqflow.utils.errors import InputError

__all__ = [
    "QuantizedTensor",
    "dequantize",
    "quantize",
    "quantize_tensor",
    "scale_and_zero_point",
    "to_bfloat16",
    "to_float16",
]


class QuantizedTensor(NamedTuple):
    """Quantized values, `codes`, which stand for (codes - zero_point) * scale."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray


def scale_and_zero_point(
    low: ArrayLike, high: ArrayLike, dtype: str = "uint8", symmetric: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the smallest scale, and its zero point, that cover [low, high] and represent 0.

    `low` and `high` may be arrays, with one range for each channel.
    """
    lows, highs = np.asarray(low), np.asarray(high)
    if not (np.isfinite(lows) & np.isfinite(highs) & (lows <= highs)).all():
        raise InputError("The range is not finite, or runs backwards.\nGive low <= high.")
    qparams = _scheme(dtype, symmetric).fit(lows, highs)
    return qparams.scale, qparams.zero_point.copy()


def quantize(
    values: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike,
    dtype: str | None = None,
    axis: int | None = None,
) -> np.ndarray:
    """Return round(values / scale) + zero_point, clipped to the range of `dtype`.

    By default `dtype` is the zero point's type, or uint8 if the zero point is a plain number.
    """
    if not dtype:
        dtype = np.asarray(zero_point).dtype.name
        dtype = dtype if dtype in typing.get_args(ActivationType) else "uint8"
    return _qparams(dtype, scale, zero_point, np.shape(values), axis).quantize(values)


def dequantize(
    codes: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, axis: int | None = None
) -> np.ndarray:
    """Return (codes - zero_point) * scale in float32."""
    # Dequantizing does not depend on the integer type, so any will do.
    return _qparams("int8", scale, zero_point, np.shape(codes), axis).dequantize(np.asarray(codes))


def quantize_tensor(
    values: ArrayLike, dtype: str = "int8", symmetric: bool = True, axis: int | None = None
) -> QuantizedTensor:
    """Quantize with the values' min-max range: per tensor, or per channel along `axis`."""
    array = np.asarray(values, np.float32)
    _check_axis(array.shape, axis)
    other_axes = None if axis is None else tuple(np.delete(np.arange(array.ndim), axis))
    low, high = array.min(other_axes, initial=0), array.max(other_axes, initial=0)
    scale, zero_point = scale_and_zero_point(low, high, dtype, symmetric)
    return QuantizedTensor(quantize(array, scale, zero_point, dtype, axis), scale, zero_point)


def to_float16(values: ArrayLike) -> np.ndarray:
    """Round to the nearest float16. Finite values saturate instead of becoming infinite."""
    return _saturating_cast(values, ir.DataType.FLOAT16)


def to_bfloat16(values: ArrayLike) -> np.ndarray:
    """Round like `to_float16`, and return an array of `ml_dtypes.bfloat16`."""
    return _saturating_cast(values, ir.DataType.BFLOAT16)


def _saturating_cast(values: ArrayLike, dtype: ir.DataType) -> np.ndarray:
    array, limit = np.asarray(values, np.float32), float(dtype.max)
    return np.where(np.isfinite(array), array.clip(-limit, limit), array).astype(dtype.numpy())


def _scheme(dtype: str, symmetric: bool = False) -> Scheme:
    valid = [name for name in (*typing.get_args(ActivationType), "int4") if name != "float8"]
    if dtype not in valid:
        raise InputError(f"dtype cannot be {dtype!r}.\nValid values: {', '.join(valid)}.")
    return Scheme(typing.cast(IntegerType, dtype), symmetric)


def _check_axis(shape: tuple[int, ...], axis: int | None) -> None:
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise InputError(f"Values of shape {shape} have no axis {axis}.\nGive one that they have.")


def _qparams(
    dtype: str, scale: ArrayLike, zero_point: ArrayLike, shape: tuple[int, ...], axis: int | None
) -> QuantParams:
    _check_axis(shape, axis)
    scales, zero_points = np.asarray(scale, np.float32), np.asarray(zero_point, np.float32)
    channels = 1 if axis is None else shape[axis]
    if not {scales.size, zero_points.size} <= {1, channels} or not (scales > 0).all():
        raise InputError(
            f"The scale or the zero point does not fit values of shape {shape}.\n"
            "Give one positive scale, or an axis and one for each channel along it."
        )
    broadcast = () if axis is None else (-1, *[1] * (len(shape) - 1 - axis % len(shape)))
    return QuantParams(_scheme(dtype), scales.reshape(broadcast), zero_points.reshape(broadcast))
