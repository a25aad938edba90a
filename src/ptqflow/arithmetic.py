"""The arithmetic of quantization, on numpy arrays. It rounds as ONNX's QuantizeLinear does."""

import typing
from typing import NamedTuple

import ml_dtypes
import numpy as np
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
    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray


def scale_and_zero_point(
    low: ArrayLike, high: ArrayLike, dtype: str = "uint8", symmetric: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The finest grid that spans [low, high] and holds zero exactly, element by element."""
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
    """With `axis`, scale and zero point have one number for each channel along it.

    The type is by default the zero point's, or uint8 if that is a plain number.
    """
    own = np.asarray(zero_point).dtype.name
    dtype = dtype or (own if own in typing.get_args(ActivationType) else "uint8")
    return _grid(_scheme(dtype), scale, zero_point, np.shape(values), axis).quantize(values)


def dequantize(
    codes: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, axis: int | None = None
) -> np.ndarray:
    qparams = _grid(_scheme("int8"), scale, zero_point, np.shape(codes), axis)
    return qparams.dequantize(np.asarray(codes))


def quantize_tensor(
    values: ArrayLike, dtype: str = "int8", symmetric: bool = True, axis: int | None = None
) -> QuantizedTensor:
    """Quantize over the values' own range, or with `axis` over each channel's."""
    array = np.asarray(values, np.float32)
    _check_axis(array.shape, axis)
    rows = array.reshape(-1) if axis is None else np.moveaxis(array, axis, 0)
    others = None if axis is None else tuple(range(1, array.ndim))
    low, high = rows.min(others, initial=0), rows.max(others, initial=0)
    scale, zero_point = scale_and_zero_point(low, high, dtype, symmetric)
    return QuantizedTensor(quantize(array, scale, zero_point, dtype, axis), scale, zero_point)


def to_float16(values: ArrayLike) -> np.ndarray:
    """To the nearest. A finite number that is too large becomes the largest, not infinity."""
    return _narrowed(values, np.float16)


def to_bfloat16(values: ArrayLike) -> np.ndarray:
    """As `to_float16`, in ml_dtypes' bfloat16."""
    return _narrowed(values, ml_dtypes.bfloat16)


def _narrowed(values: ArrayLike, dtype: type) -> np.ndarray:
    array, largest = np.asarray(values, np.float32), float(ml_dtypes.finfo(dtype).max)
    return np.where(np.isfinite(array), array.clip(-largest, largest), array).astype(dtype)


def _scheme(dtype: str, symmetric: bool = False) -> Scheme:
    valid = [name for name in (*typing.get_args(ActivationType), "int4") if name != "float8"]
    if dtype not in valid:
        raise InputError(f"dtype cannot be {dtype!r}.\nValid values: {', '.join(valid)}.")
    return Scheme(typing.cast(IntegerType, dtype), symmetric)


def _check_axis(shape: tuple[int, ...], axis: int | None) -> None:
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise InputError(f"Values of shape {shape} have no axis {axis}.\nGive one that they have.")


def _grid(
    scheme: Scheme,
    scale: ArrayLike,
    zero_point: ArrayLike,
    shape: tuple[int, ...],
    axis: int | None,
) -> QuantParams:
    _check_axis(shape, axis)
    terms = [np.asarray(term, np.float32) for term in (scale, zero_point)]
    wanted = 1 if axis is None else shape[axis]
    if any(term.size not in (1, wanted) for term in terms) or not (terms[0] > 0).all():
        raise InputError(
            f"The scale or the zero point does not fit values of shape {shape}.\n"
            "Give one positive scale, or an axis and one for each channel along it."
        )
    along = () if axis is None else (-1, *[1] * (len(shape) - 1 - axis % len(shape)))
    return QuantParams(scheme, terms[0].reshape(along), terms[1].reshape(along))
