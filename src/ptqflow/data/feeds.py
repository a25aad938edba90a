"""Match arrays to a model's inputs: by name or order, then by type and shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ptqflow.base.errors import InputError, listing
from ptqflow.data.arrays import StoredArray
from ptqflow.data.samples import Arrays
from ptqflow.graph.signature import Port, describe

LABEL_KEYS = ("label", "labels")


def unpack(item: Any, ports: list[Port], name: str) -> tuple[Arrays, np.ndarray | None]:
    """An item's arrays by input name, and the class indices that came with it."""
    names, label = [port.name for port in ports], None
    if isinstance(item, Sequence) and len(item) == 2 and _holds_inputs(item[0], len(ports)):
        item, label = item
    if isinstance(item, Mapping):
        extra = [key for key in item if key not in names]
        if len(extra) == 1 and extra[0] in LABEL_KEYS:
            label = item[extra.pop()]
        if extra or any(key not in item for key in names):
            raise InputError(
                f"{name} has the keys {listing(item)}, but the model takes {listing(ports)}.\n"
                "Key each array by its input's name, and leave out any others."
            )
        values = [item[key] for key in names]
    elif isinstance(item, tuple | list) and item and (len(ports) > 1 or hasattr(item[0], "shape")):
        values = list(item)
        if len(values) == len(ports) + 1 and _is_label(values[-1], values[0]):
            label = values.pop()
    else:
        values = [item]
    if len(values) != len(ports):
        raise InputError(
            f"{name} has {len(values)} arrays, but the model takes {len(ports)}: "
            f"{listing(ports)}.\n"
            "Give one array for each input, as a tuple in that order or a dict by name."
        )
    arrays = {key: _numbers(value, name) for key, value in zip(names, values, strict=True)}
    return arrays, _class_indices(label)


def as_array(value: Any, name: str) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} holds a {type(value).__name__} that is no array of numbers.\n"
            "A sample is a numpy array, or a tuple or dict of them with one for each input."
        )
    return array


def _numbers(value: Any, name: str) -> Any:
    """An array that lies in a file stays there until a row is taken."""
    if isinstance(value, StoredArray) and value.dtype.kind in "biuf":
        return value
    return as_array(value, name)


def with_dtype(array: np.ndarray, port: Port, name: str) -> np.ndarray:
    """Change the width of a type, but never between floats and integers."""
    wanted = np.dtype(port.dtype)
    if array.dtype == wanted or array.dtype.kind == wanted.kind == "f":
        return np.asarray(array, wanted)
    if "f" not in (array.dtype.kind, wanted.kind) and (array.astype(wanted) == array).all():
        return array.astype(wanted)
    if array.dtype == np.uint8 and wanted.kind == "f":
        cure = "If these are raw pixels, set normalized to false and choose a recipe."
    else:
        cure = f"If the values are right for the model, convert them with .astype('{wanted}')."
    raise _mismatch(array, port, name, cure)


def wrong_shape(array: np.ndarray, port: Port, name: str) -> InputError:
    shape = port.shape or ()
    tail = Port(port.name, port.dtype, shape[-3:])
    last = array.shape[-3:]
    if len(shape) == 4 and len(last) == 3 and tail.fits((last[2], *last[:2])):
        cure = "It has its channels last: move them with numpy.moveaxis(array, -1, -3)."
    elif len(shape) == 4 and len(last) == 3 and tail.fits((*last[1:], last[0])):
        cure = "It has its channels first: move them with numpy.moveaxis(array, -3, -1)."
    else:
        cure = "Resize or reshape it to that, or give the pictures themselves and a recipe."
    return _mismatch(array, port, name, cure)


def _mismatch(array: np.ndarray, port: Port, name: str, cure: str) -> InputError:
    return InputError(
        f"{name} is {describe(array.shape, array.dtype)}, but input {port} is wanted.\n{cure}"
    )


def _holds_inputs(first: Any, count: int) -> bool:
    nested = isinstance(first, tuple | list) and len(first) == count
    return isinstance(first, Mapping) or (nested and all(hasattr(part, "shape") for part in first))


def _is_label(last: Any, first: Any) -> bool:
    """Something shaped just like the input is more likely one input too many."""
    shape = tuple(getattr(last, "shape", ()))
    return len(shape) < 2 or shape != tuple(getattr(first, "shape", ()))


def _class_indices(label: Any) -> np.ndarray | None:
    """Labels of other kinds, such as masks, are of no use to calibration."""
    try:
        array = _numbers(label, "")
    except InputError:
        return None
    is_list = array.dtype.kind in "iu" and sum(length != 1 for length in array.shape) <= 1
    return np.ravel(array) if is_list else None
