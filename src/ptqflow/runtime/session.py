"""ONNX Runtime sessions, and the choice of execution providers."""

import contextlib
import functools
import logging
import os
import re
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ptqflow.graph import edit
from ptqflow.graph.files import load_model, to_array_proto, weight_bytes
from ptqflow.graph.storage import external_files
from ptqflow.runtime.draws import START, first_draw
from ptqflow.runtime.emulation import emulate_bfloat16, remove_skipped_qdq
from ptqflow.utils.errors import FaultyResultError, InputError, brief
from ptqflow.utils.temporary import temporary_folder

log = logging.getLogger(__name__)

Model = ir.Model | Path
Feed = Mapping[str, np.ndarray]
Provider = tuple[str, dict[str, Any]]
# How a session computes a quantized model:
#   native     this CPU's usual kernels
#   exact      integer kernels whose sums never overflow, even on an x86 CPU without VNNI
#   simulated  fake quantization: each Q/DQ pair rounds, and the other nodes compute in float
#   fused      simulated, without the Q/DQ pairs that the target's compiler fuses away
Arithmetic = Literal["native", "exact", "simulated", "fused"]
SIMULATED: tuple[Arithmetic, ...] = ("simulated", "fused")

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
GRAPH_OPTIMIZATION = ort.SessionOptions().graph_optimization_level.name
# Above this size a model is loaded through a file, which is faster and avoids two copies in memory.
MAX_SERIALIZED_BYTES = 20_000_000
# Above this size a float model's weights are not prepacked, which would copy them into memory.
MAX_PACKED_BYTES = 1_000_000_000
# TF32 is off because its 10-bit mantissa is too coarse for a float reference. cuDNN picks its
# algorithms by heuristic, because its default of timing them gives different picks in each run.
CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
# The metadata of every model that ptqflow has quantized has this key.
QUANTIZED_KEY = "ptqflow.target"
# Matches ONNX Runtime's error message for an operator that it does not know.
CUSTOM_OPERATOR = re.compile(r"([\w.]+:\w+)\(-?\d+\) is not a registered function/op")


def runtime_version() -> str:
    return f"{ort.__version__} ({ort.get_device()})"


def provider_name(provider: str) -> str:
    name = {"auto": CUDA, "cuda": CUDA, "cpu": CPU}.get(provider.lower(), provider)
    if name not in ort.get_all_providers():
        raise InputError(
            f"calibrate.providers cannot hold {provider!r}.\n"
            f"Valid values: auto, cpu, cuda, or a provider's full name, such as {CPU}."
        )
    return name


def choose_providers(wanted: Sequence[str]) -> list[str]:
    """Resolve "auto", and drop with a log message the providers that are not installed."""
    available, chosen = ort.get_available_providers(), []
    for provider in wanted:
        if (name := provider_name(provider)) in available:
            chosen.append(name)
        else:
            level = logging.INFO if provider.lower() == "auto" else logging.WARNING
            log.log(level, "This ONNX Runtime has no %s: falling back to the CPU.", name)
    return list(dict.fromkeys([*chosen, CPU]))


class Session:
    """A loaded model, which several threads may run at once."""

    def __init__(
        self,
        model: Model,
        providers: Sequence[str] = (CPU,),
        threads: int = 1,
        arithmetic: Arithmetic = "native",
        optimize: bool = True,
        save_optimized: Path | None = None,
        profile_to: Path | None = None,
        is_tapped: bool = False,
    ) -> None:
        options = ort.SessionOptions()
        configure = options.add_session_config_entry
        # `is_tapped` means that inner tensors are outputs too. ONNX Runtime's memory pattern would
        # allocate those tensors twice.
        options.enable_mem_pattern = not is_tapped
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        configure("session.intra_op.allow_spinning", "0")
        if arithmetic in SIMULATED:
            configure("session.disable_quant_qdq", "1")
        if arithmetic == "fused":
            model = remove_skipped_qdq(_loaded(model).clone())
        if arithmetic == "exact":
            configure("session.x64quantprecision", "1")
            model = _untied(_loaded(model).clone())
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if save_optimized:
            options.optimized_model_filepath = str(save_optimized)
            configure("session.optimized_model_external_initializers_file_name", "weights")
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        options.use_deterministic_compute = CUDA in providers
        settings = [(name, dict(CUDA_OPTIONS) if name == CUDA else {}) for name in providers]
        self._model = model
        self._session = start_session(model, options, settings, MAX_SERIALIZED_BYTES)
        self.draws = any(port.name == START for port in self._session.get_inputs())
        self.output_names = [output.name for output in self._session.get_outputs()]

    def end_profile(self) -> Path:
        return Path(self._session.end_profiling())

    def run(self, feed: Feed, sample: str = "a sample") -> dict[str, np.ndarray]:
        if self.draws and START not in feed:
            feed = {**feed, START: first_draw(feed)}
        try:
            return dict(zip(self.output_names, self._session.run(None, feed), strict=True))
        except MemoryError:
            raise
        except Exception as error:
            cause = f"The model fails on {sample}: {brief(error)}"
            cure = "Check that the sample's sizes and values are ones that the model can take."
            raise _failure(self._model, cause, cure) from error


def start_session(
    model: Model, options: ort.SessionOptions, providers: list[Provider], max_bytes: int
) -> ort.InferenceSession:
    """Load a model, emulating bfloat16 if need be. Weights over `max_bytes` go through a file."""
    try:
        session = _load(model, options, providers, max_bytes)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        if custom := CUSTOM_OPERATOR.search(str(error)):
            raise InputError(
                f"The model uses the operator {custom[1]}, which this ONNX Runtime lacks, so it "
                "cannot be calibrated or checked.\nExport it with standard operators in that "
                "place, or quantize the parts around it as models of their own."
            ) from error
        if (emulated := emulate_bfloat16(_loaded(model))) is None:
            cause = f"ONNX Runtime cannot load the model: {brief(error)}"
            cure = "Check that the float model runs in this release of ONNX Runtime."
            raise _failure(model, cause, cure) from error
        _warn_once("There are no bfloat16 kernels here: computing in float32 and rounding.")
        return start_session(emulated, options, providers, max_bytes)
    session.disable_fallback()
    for name in {name for name, _ in providers} - set(session.get_providers()):
        log.warning("%s did not start: falling back to the CPU.", name)
    return session


_warn_once = functools.cache(log.warning)


def _load(
    model: Model, options: ort.SessionOptions, providers: list[Provider], max_bytes: int
) -> ort.InferenceSession:
    if isinstance(model, Path):
        if not (model.is_symlink() and external_files(linked := load_model(model))):
            return ort.InferenceSession(str(model), options, providers)
        # ONNX Runtime may refuse the symlinks in Hugging Face's cache, so pass the loaded model.
        model = linked
    if weight_bytes(model) <= max_bytes:
        return ort.InferenceSession(to_array_proto(model).SerializeToString(), options, providers)
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(temporary_folder()) / "model.onnx"
        if weight_bytes(model) > MAX_PACKED_BYTES and QUANTIZED_KEY not in model.metadata_props:
            options.add_session_config_entry("session.disable_prepacking", "1")
        ir.save(model, path, external_data="weights", size_threshold_bytes=4096)
        try:
            session = ort.InferenceSession(str(path), options, providers)
        except Exception as error:
            # Messages get shortened, and the temporary file's long path would push out the cause.
            error.args = (str(error).replace(f"Load model from {path} failed:", ""),)
            raise
        if os.name == "nt":  # Windows cannot remove a file that the session has mapped.
            weakref.finalize(session, stack.pop_all().close)
    return session


def _loaded(model: Model) -> ir.Model:
    return load_model(model) if isinstance(model, Path) else model


def _failure(model: Model, cause: str, cure_if_float: str) -> InputError:
    if QUANTIZED_KEY not in _loaded(model).metadata_props:
        return InputError(f"{cause}\n{cure_if_float}")
    return FaultyResultError(
        f"{cause.replace('model', 'quantized model', 1)}\n"
        "This is a fault of the quantized form, not of your model or data. Use quantize.exclude to "
        "keep the named node float, or try another quantize.mode."
    )


def _untied(model: ir.Model) -> ir.Model:
    """Copy shared int8 weights for each layer. With x64quantprecision, sharing fails to load."""
    editor = edit.Editor(model)
    for name, value in list(model.graph.initializers.items()):
        qvalues = edit.constant(value) if len(value.uses()) > 1 else None
        if qvalues is not None and qvalues.dtype == np.int8 and qvalues.ndim > 1:
            for node, index in list(value.uses())[1:]:
                node.replace_input_with(index, editor.constant(name, qvalues))
    return model
