"""A model that is compiled ahead for one chip, so that a device loads it at once."""

import shutil
from pathlib import Path

from ptqflow.backends.target import Target
from ptqflow.evaluation.runtimes import RuntimeOptions
from ptqflow.graph.files import load_model
from ptqflow.graph.signature import inputs_of
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.temporary import temporary_folder

MAX_SECONDS = 3600


def check_context(target: Target, options: RuntimeOptions) -> None:
    if not target.capabilities.compiles_context or target.backend.toolchain is None:
        raise InputError(
            f"export.context_binary is set, and target {target.name} has no such file.\n"
            "Unset it, or set target to qnn."
        )
    if target.backend.toolchain.version(options.runtime_python) is None:
        raise InputError(
            f"export.context_binary needs {target.backend.toolchain.package}.\n"
            f"Run `{target.backend.toolchain.install}`."
        )


def write_context(folder: Path, model: Path, target: Target, options: RuntimeOptions) -> None:
    """`folder` gets model.onnx, which wraps the binary beside it."""
    check_context(target, options)
    assert target.backend.toolchain is not None
    for port in inputs_of(load_model(model)):
        if port.shape is None or any(isinstance(length, str) for length in port.shape):
            raise InputError(
                f"A context binary is for fixed sizes, and the model takes {port}.\n"
                "Set export.input_shapes."
            )
    with temporary_folder() as scratch:
        (scratch / "context").mkdir()
        context = str(scratch / "context" / model.name)
        job = {
            "model": str(model.resolve()),
            "inputs": [],
            "chip": options.chip,
            "context": context,
        }
        outcome = target.backend.toolchain.run(
            job, [], scratch, MAX_SECONDS, options.runtime_python
        )
        binaries = list((scratch / "context").glob("*.bin"))
        if outcome.facts is None or not binaries:
            fallen = listing((outcome.facts or {}).get("fallbacks", ()), 3)
            cause = outcome.refusal or (f"{fallen} fell back" if fallen else "it took too long")
            raise InputError(
                f"{target.backend.toolchain.title} compiled no context binary: {cause}.\n"
                "Check that evaluate.htp_arch and evaluate.soc_model are those of one chip."
            )
        shutil.copytree(scratch / "context", folder)
