"""See the inputs of every ONNX Runtime session that Python code runs, whoever created it."""

import contextlib
import ctypes
import functools
import inspect
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort

from ptqflow.data.samples import Arrays
from ptqflow.utils.errors import InputError, listing

# Its `with` block surrounds each run. It gets the session's model, and a function that gives the
# feed. The feed's arrays are the caller's own buffers, which the run itself may overwrite.
Listener = Callable[[Path | bytes, Callable[[], Arrays]], contextlib.AbstractContextManager[None]]

_IN_USE = threading.Lock()


def model_of(session: Any) -> Path | bytes | None:
    """Return the file or the bytes that a session was loaded from."""
    path = getattr(session, "_model_path", None)
    return Path(path).absolute() if path else getattr(session, "_model_bytes", None)


@contextlib.contextmanager
def intercepting(listener: Listener) -> Iterator[None]:
    """Wrap the methods of ONNX Runtime's classes for the length of the block."""
    # An IOBinding cannot tell what is bound to it, so each input is noted when it is bound.
    bound, process = weakref.WeakKeyDictionary[Any, dict[str, Any]](), os.getpid()

    def run(session: Any, _: Any, inputs: Mapping[str, Any], *__: Any) -> Any:
        # A forked process inherits the wrappers, but must not write to the listener's files.
        if (model := model_of(session)) and os.getpid() == process:
            return listener(model, lambda: _feed(session, inputs))
        return None

    def run_bound(session: Any, binding: Any, *_: Any) -> Any:
        return run(session, None, bound.get(binding, {}))

    def bind(binding: Any, name: str, *value: Any) -> None:
        bound.setdefault(binding, {})[name] = _Pointer(*value) if value[1:] else value[0]

    session, binding = ort.InferenceSession, ort.IOBinding
    hooks: list[tuple[type, str, Callable[..., Any]]] = [
        *((session, name, run) for name in ("run", "run_async", "run_with_ort_values")),
        (session, "run_with_iobinding", run_bound),
        *((binding, f"bind_{name}", bind) for name in ("input", "cpu_input", "ortvalue_input")),
        (binding, "clear_binding_inputs", lambda cleared: bound.get(cleared, {}).clear()),
    ]
    if not _IN_USE.acquire(blocking=False):
        raise InputError("A recording is already running.\nUse one: it sees every thread.")
    with contextlib.ExitStack() as stack:
        stack.callback(_IN_USE.release)
        for owner, name, hook in hooks:
            stack.enter_context(mock.patch.object(owner, name, _hooked(getattr(owner, name), hook)))
        yield


def _hooked(method: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """Call `hook` with the method's arguments first. It may return a context to run it in."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        with hook(*signature.bind(*args, **keywords).args) or contextlib.nullcontext():
            return method(*args, **keywords)

    return wrapper


class _Pointer(NamedTuple):
    """An input that is bound by its address. The fields are those of `IOBinding.bind_input`."""

    device: str
    device_id: int
    element_type: Any
    shape: Sequence[int]
    address: int

    def numpy(self) -> np.ndarray:
        if self.device != "cpu":
            cure = "Run the pipeline on the CPU, or without IO binding."
            raise InputError(f"an input is bound to an address on {self.device}.\n{cure}")
        kind = self.element_type
        dtype = (
            onnx.helper.tensor_dtype_to_np_dtype(kind) if isinstance(kind, int) else np.dtype(kind)
        )
        memory = ctypes.string_at(self.address, math.prod(self.shape) * dtype.itemsize)
        return np.frombuffer(memory, dtype).reshape(tuple(self.shape))


def _feed(session: Any, inputs: Mapping[str, Any]) -> Arrays:
    types = {port.name: port.type for port in session.get_inputs()}
    if others := [name for name, kind in types.items() if not kind.startswith("tensor")]:
        cure = "Export the model without its preprocessing."
        raise InputError(f"{listing(others, 3)} is no tensor, and only arrays can be fed.\n{cure}")
    if unseen := [name for name in types if name not in inputs]:
        cure = "Bind the inputs inside the `with` block."
        raise InputError(f"{listing(unseen, 3)} was bound before the recording began.\n{cure}")
    feed = {name: np.asarray(v.numpy() if hasattr(v, "numpy") else v) for name, v in inputs.items()}
    return {name: a.astype(str) if a.dtype.hasobject else a for name, a in feed.items()}
