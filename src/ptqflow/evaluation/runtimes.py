"""What the target's own runtime makes of a model, beside what ptqflow simulates."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from ptqflow.backends.target import Target
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.speed import latency_figures
from ptqflow.graph.files import load_model, save_model
from ptqflow.graph.shapes import with_input_shapes
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.runtime.session import SIMULATED
from ptqflow.runtime.toolchain import Outcome, Toolchain
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.options import Between, Count
from ptqflow.utils.paths import without_paths
from ptqflow.utils.temporary import temporary_folder

log = logging.getLogger(__name__)

Figures = dict[str, Any]

# Sound models differ by less, since a kernel's last bit sends the later roundings another way.
MAX_GAP_DB = 3.0
# Past this those last bits are most of the error: DistilBERT had 44 dB on the HTP, 50 simulated.
FAINT_DB = 40.0
# Each with Qualcomm's number for a chip that has it.
HTP_VERSIONS = {68: 35, 69: 36, 73: 43, 75: 57, 79: 69, 81: 87}
# Those of rknn-toolkit2 2.5.0.
RknnPlatform = Literal[
    "rk2118", "rk3562", "rk3566", "rk3568", "rk3576", "rk3588",
    "rv1103", "rv1103b", "rv1106", "rv1106b", "rv1126b",
]  # fmt: skip


@dataclass(frozen=True)
class RuntimeOptions:
    runtime: Literal["auto", "vendor", "simulation"] = "auto"
    runtime_python: str | None = None
    runtime_samples: Count = 16
    runtime_seconds: Annotated[float, Between(1, 86400)] = 300.0
    htp_arch: int = 73
    soc_model: Annotated[int, Between(0)] = 0
    rknn_platform: RknnPlatform = "rk3588"

    def __post_init__(self) -> None:
        if self.htp_arch not in HTP_VERSIONS:
            raise InputError(
                f"evaluate.htp_arch cannot be {self.htp_arch}.\n"
                f"Valid values: {', '.join(map(str, HTP_VERSIONS))}."
            )

    @property
    def chip(self) -> dict[str, str]:
        """As Qualcomm's provider takes it."""
        model = self.soc_model or HTP_VERSIONS[self.htp_arch]
        return {"htp_arch": str(self.htp_arch), "soc_model": str(model)}


def installed_version(target: Target, options: RuntimeOptions) -> str | None:
    """Of the vendor's runtime that the evaluation will use, if it will use one."""
    toolchain = target.backend.toolchain
    if options.runtime == "simulation" or target.backend.runtime().arithmetic not in SIMULATED:
        return None
    version = toolchain.version(options.runtime_python) if toolchain else None
    if version is None and (options.runtime == "vendor" or (options.runtime_python and toolchain)):
        lack = f"{toolchain.package} is not installed" if toolchain else "there is none"
        cure = f"Run `{toolchain.install}`, or set" if toolchain else "Set"
        place = f" for {options.runtime_python}" if options.runtime_python else ""
        raise InputError(
            f"The evaluation is to use the runtime of target {target.name}, and {lack}{place}.\n"
            f"{cure} evaluate.runtime to simulation."
        )
    return version


def run_in_vendors_runtime(
    original: Path,
    quantized: Path,
    samples: Samples,
    target: Target,
    options: RuntimeOptions,
    timing: dict[str, int],
) -> tuple[Figures, Figures]:
    """What it did, and its latency where that is real. Neither for a target that runs here."""
    if target.backend.runtime().arithmetic not in SIMULATED:
        return {}, {}
    version, toolchain = installed_version(target, options), target.backend.toolchain
    if toolchain is None or version is None:
        wanted = toolchain and options.runtime == "auto"
        return {"runtime": {"kind": "simulation"} | _missing(toolchain if wanted else None)}, {}
    chosen = _of_commonest_shape(samples).at_most(options.runtime_samples)
    chosen = _without_optional_inputs(chosen, quantized)
    log.info("Giving the model to %s, for at most %g s.", toolchain.title, options.runtime_seconds)
    outcome = _run(original, quantized, chosen, toolchain, options, timing)
    found: Figures = {"kind": toolchain.kind, "name": toolchain.title, "version": version}
    if outcome.refusal:
        found |= {"accepted": False, "refusal": without_paths(outcome.refusal)}
    elif outcome.facts:
        found |= {"accepted": True} | outcome.facts
    if outcome.outputs:
        found |= _fidelity(original, quantized, chosen, target, outcome)
    _warn(found, options)
    return {"runtime": found}, latency_figures(outcome.pairs) if outcome.pairs else {}


def gap_db(runtime: Figures) -> float:
    real, simulated = (
        min(runtime.get(key, 0), FAINT_DB) for key in ("sqnr_db", "simulated_sqnr_db")
    )
    return float(abs(real - simulated))


def timed_out(runtime: Figures) -> bool:
    """Whether a vendor's runtime got the model, and neither refused it nor did its job."""
    result = "accepted" if runtime["kind"] == "build" else "sqnr_db"
    return runtime["kind"] != "simulation" and runtime.keys().isdisjoint((result, "refusal"))


def describe_runtime(runtime: Figures) -> str:
    if runtime["kind"] == "simulation":
        cure = f" For the real runtime, run `{runtime['install']}`." if "install" in runtime else ""
        return f"The accuracy is from a simulation of the target, in ONNX Runtime.{cure}"
    who = f"{runtime['name']} {runtime['version']}"
    if "accepted" not in runtime:
        return f"{who} did not finish loading the model in time, so the figures are simulated only."
    if not runtime["accepted"]:
        return f"{who} refuses the model: {runtime['refusal'].rstrip('.')}."
    layers = listing(f"{count} {dtype}" for dtype, count in sorted(runtime["layers"].items()))
    kinds = Counter(runtime["fallbacks"].values())
    fallen = listing(f"{count} {kind}" for kind, count in kinds.most_common())
    text = f"{who} takes the model. Its layers: {layers or 'none'}. "
    text += f"Fell back to the CPU: {fallen}. " if kinds else "No node fell back. "
    if "sqnr_db" not in runtime:
        cause = "An engine was built, and" if runtime["kind"] == "build" else "In time, it"
        return f"{text}{cause} ran no sample, so the accuracy is simulated only."
    return (
        f"{text}On {runtime['samples']} sample(s) it has {runtime['sqnr_db']:.1f} dB, "
        f"where the simulation has {runtime['simulated_sqnr_db']:.1f}."
    )


def _missing(toolchain: Toolchain | None) -> Figures:
    return {"install": toolchain.install} if toolchain else {}


def _without_optional_inputs(samples: Samples, model: Path) -> Samples:
    """A vendor's compiler takes their defaults for constants, so the reference must too."""
    needed = [port.name for port in inputs_of(load_model(model))]
    if all(len(shapes) == len(needed) for shapes in samples.shapes):
        return samples
    return Samples.write(replace(b, feed={name: b.feed[name] for name in needed}) for b in samples)


def _of_commonest_shape(samples: Samples) -> Samples:
    """A chip's compiler takes fixed sizes."""
    shapes = [tuple(own.values()) for own in samples.shapes]
    ((commonest, _),) = Counter(shapes).most_common(1)
    return samples.select(index for index, shape in enumerate(shapes) if shape == commonest)


def _run(
    original: Path,
    quantized: Path,
    samples: Samples,
    toolchain: Toolchain,
    options: RuntimeOptions,
    timing: dict[str, int],
) -> Outcome:
    models = {"model": quantized} | (
        {"float_model": original} if toolchain.kind == "runtime" else {}
    )
    with temporary_folder() as folder:
        job: dict[str, Any] = {"chip": options.chip, "platform": options.rknn_platform, **timing}
        for key, path in models.items():
            model = load_model(path)
            job |= {key: f"{key}.onnx", "inputs": [port.name for port in inputs_of(model)]}
            shapes = [samples[0].feed[name].shape for name in job["inputs"]]
            save_model(with_input_shapes(model, shapes), folder / job[key])
        feeds = (batch.feed for batch in samples)
        return toolchain.run(job, feeds, folder, options.runtime_seconds, options.runtime_python)


def _fidelity(
    original: Path, quantized: Path, samples: Samples, target: Target, outcome: Outcome
) -> Figures:
    done = samples.select(range(len(outcome.outputs)))
    reference, ports = Reference(original, done).reusable(), outputs_of(load_model(quantized))
    runs = (
        {port.name: batch.trim(np.asarray(a)) for port, a in zip(ports, arrays, strict=False)}
        for batch, arrays in zip(done, outcome.outputs, strict=True)
    )
    return {
        "samples": len(done.names),
        "sqnr_db": reference.compare_runs(runs).figures["sqnr_db"],
        "simulated_sqnr_db": reference.compare(quantized, target.backend.runtime().arithmetic)[
            "sqnr_db"
        ],
    }


def _warn(runtime: Figures, options: RuntimeOptions) -> None:
    if timed_out(runtime):
        log.warning(
            "%s ran no sample in %g s. Raise evaluate.runtime_seconds.",
            runtime["name"],
            options.runtime_seconds,
        )
    elif "refusal" in runtime or gap_db(runtime) > MAX_GAP_DB:
        log.warning("%s", describe_runtime(runtime))
