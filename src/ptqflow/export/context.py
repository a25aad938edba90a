"""Export a QNN context binary: the model precompiled for one chip, so that it loads quickly."""

import shutil
from pathlib import Path

from ptqflow.backends.target import Target
from ptqflow.evaluation.runtimes import RuntimeOptions
from ptqflow.graph.files import load_model
from ptqflow.graph.signature import inputs_of
from ptqflow.runtime.toolchain import Toolchain
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.temporary import temporary_folder

# Compiling a large model is slow, so this limit only stops a compiler that hangs.
MAX_SECONDS = 3600


def check_context(target: Target, options: RuntimeOptions) -> Toolchain:
    """Return the toolchain that compiles the binary. Raises InputError if there is none."""
    toolchain = target.backend.toolchain
    if not target.capabilities.compiles_context or toolchain is None:
        raise InputError(f"{target.name} has no context binary.\nUnset export.context_binary.")
    if toolchain.version(options.runtime_python) is None:
        raise InputError(f"A context binary needs {toolchain.package}.\nRun `{toolchain.install}`.")
    return toolchain


def write_context(folder: Path, model: Path, target: Target, options: RuntimeOptions) -> None:
    """Write the binary into `folder`, beside a model.onnx that refers to it."""
    toolchain = check_context(target, options)
    for port in inputs_of(load_model(model)):
        if port.shape is None or any(isinstance(length, str) for length in port.shape):
            raise InputError(f"A context binary cannot take {port}.\nSet export.input_shapes.")
    with temporary_folder() as scratch:
        output = scratch / "context"
        output.mkdir()
        paths = {"model": str(model.resolve()), "context": str(output / model.name)}
        job = {"inputs": [], "chip": options.chip, **paths}
        outcome = toolchain.run(job, [], scratch, MAX_SECONDS, options.runtime_python)
        if outcome.facts is None or not any(output.glob("*.bin")):
            on_cpu = listing((outcome.facts or {}).get("fallbacks", ()), 3)
            cause = outcome.refusal or (f"{on_cpu} fell back" if on_cpu else "it took too long")
            raise InputError(
                f"{toolchain.title} compiled no context binary: {cause}.\n"
                "Check that evaluate.htp_arch and evaluate.soc_model describe the same chip."
            )
        shutil.copytree(output, folder)
