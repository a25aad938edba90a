"""Run a model in the target vendor's runtime, and compare the result with the simulation.

The simulation is the same Q/DQ model in ONNX Runtime, rounding its tensors but computing in float.
"""

import logging
import statistics
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from ptqflow.backends.target import Target
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Figures, Reference
from ptqflow.evaluation.pipeline import Pipeline
from ptqflow.evaluation.speed import latency_figures
from ptqflow.graph.files import load_model, save_model
from ptqflow.graph.shapes import with_input_shapes
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.runtime.session import SIMULATED, Arithmetic
from ptqflow.runtime.toolchain import Outcome, Toolchain
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.options import Between, Count
from ptqflow.utils.paths import without_paths
from ptqflow.utils.temporary import temporary_folder

log = logging.getLogger(__name__)

# The most by which the SQNR in the vendor's runtime may differ from the simulated SQNR. Some gap is
# normal, since a last-bit difference in one kernel changes how later layers round.
MAX_GAP_DB = 3.0
# Both SQNRs are capped at this value before they are compared. Above it, last-bit differences are
# most of the error: DistilBERT had 44 dB in Qualcomm's runtime, and 50 dB simulated.
MAX_COMPARED_DB = 40.0
# For each version of Qualcomm's Hexagon Tensor Processor (HTP), the ID of a chip that has it.
SOC_MODEL_OF_HTP = {68: 35, 69: 36, 73: 43, 75: 57, 79: 69, 81: 87}
# The chips that rknn-toolkit2 2.5.0 supports.
RknnPlatform = Literal[
    "rk2118", "rk3562", "rk3566", "rk3568", "rk3576", "rk3588",
    "rv1103", "rv1103b", "rv1106", "rv1106b", "rv1126b",
]  # fmt: skip
# The NPUs that Vela 5.2 supports. The last number counts the multiply-adds in each cycle.
Accelerator = Literal[
    "ethos-u55-32", "ethos-u55-64", "ethos-u55-128", "ethos-u55-256", "ethos-u65-256",
    "ethos-u65-512", "ethos-u85-128", "ethos-u85-256", "ethos-u85-512", "ethos-u85-1024",
    "ethos-u85-2048",
]  # fmt: skip


@dataclass(frozen=True)
class RuntimeOptions:
    """The keys under `evaluate` in params.yaml that say how and where the models are run."""

    runtime: Literal["auto", "vendor", "simulation"] = "auto"
    runtime_python: str | None = None
    runtime_samples: Count = 16
    runtime_seconds: Annotated[float, Between(1, 86400)] = 300.0
    htp_arch: int = 73
    soc_model: Annotated[int, Between(0)] = 0
    rknn_platform: RknnPlatform = "rk3588"
    latency_runs: Count = 100
    threads: Count = 1
    accelerator: Accelerator = "ethos-u55-128"

    def __post_init__(self) -> None:
        if self.htp_arch not in SOC_MODEL_OF_HTP:
            valid = listing(SOC_MODEL_OF_HTP)
            raise InputError(f"evaluate.htp_arch cannot be {self.htp_arch}.\nChoose from {valid}.")

    @property
    def chip(self) -> dict[str, str]:
        """The options that tell the QNN execution provider which chip to compile for."""
        model = self.soc_model or SOC_MODEL_OF_HTP[self.htp_arch]
        return {"htp_arch": str(self.htp_arch), "soc_model": str(model)}


def installed_version(target: Target, options: RuntimeOptions) -> str | None:
    """The version of the vendor's runtime that an evaluation will use, or None if it uses none.

    Raises InputError if the user asked for a runtime that is not installed.
    """
    toolchain = target.backend.toolchain
    if options.runtime == "simulation" or target.backend.runtime().arithmetic not in SIMULATED:
        return None
    request = f"The evaluation is to use the runtime of target {target.name}"
    if toolchain is None:
        if options.runtime == "vendor":
            raise InputError(f"{request}, and there is none.\nSet evaluate.runtime to simulation.")
        return None
    python = options.runtime_python
    if (version := toolchain.version(python)) is None and (python or options.runtime == "vendor"):
        raise InputError(
            f"{request}, and {toolchain.package} is not installed for {python or 'this Python'}.\n"
            f"Run `{toolchain.install}`, or set evaluate.runtime to simulation."
        )
    return version


def run_in_vendors_runtime(
    original: Path, quantized: Path, samples: Samples, target: Target, options: RuntimeOptions
) -> Figures:
    """Run the model in the vendor's runtime, if one is used, and return the figures.

    Return {} for a target such as x86, which ONNX Runtime runs without a simulation.
    """
    arithmetic, toolchain = target.backend.runtime().arithmetic, target.backend.toolchain
    if arithmetic not in SIMULATED:
        return {}
    version = installed_version(target, options)
    if toolchain is None or version is None:
        hint = {"install": toolchain.install} if toolchain and options.runtime == "auto" else {}
        return {"runtime": {"kind": "simulation"} | hint}
    samples = _compilable_samples(samples, quantized, options.runtime_samples)
    log.info("Giving the model to %s, for at most %g s.", toolchain.title, options.runtime_seconds)
    outcome = _run(original, quantized, samples, toolchain, options)
    runtime: Figures = {"kind": toolchain.kind, "name": toolchain.title, "version": version}
    if outcome.refusal:
        runtime |= {"accepted": False, "refusal": without_paths(outcome.refusal)}
    elif outcome.facts:
        runtime |= {"accepted": True} | outcome.facts
    if outcome.outputs:
        runtime |= _fidelity(original, quantized, samples, arithmetic, outcome)
    if timed_out(runtime):
        message = "%s ran no sample in %g s. Raise evaluate.runtime_seconds."
        log.warning(message, toolchain.title, options.runtime_seconds)
    elif disagrees(runtime):
        log.warning("%s", describe_runtime(runtime))
    return {"runtime": runtime} | (latency_figures(outcome.pairs) if outcome.pairs else {})


def run_graphs_in_vendors_runtime(
    original: Pipeline,
    quantized: Pipeline,
    requests: Samples,
    target: Target,
    options: RuntimeOptions,
) -> Figures:
    """The same for each graph of a pipeline, up to the first that fails. Times are left out."""
    if target.backend.runtime().arithmetic not in SIMULATED:
        return {}
    for name, samples in original.record(requests).items():
        files = original.files[name], quantized.files[name]
        runtime = run_in_vendors_runtime(*files, samples, target, options)["runtime"]
        if timed_out(runtime) or disagrees(runtime):
            break
    return {"runtime": runtime}


def gap_db(runtime: Figures) -> float:
    """How far the SQNR in the vendor's runtime is from the simulated one. 0 if nothing ran."""
    real = min(runtime.get("sqnr_db", 0), MAX_COMPARED_DB)
    simulated = min(runtime.get("simulated_sqnr_db", 0), MAX_COMPARED_DB)
    return float(abs(real - simulated))


def disagrees(runtime: Figures, max_gap_db: float = MAX_GAP_DB) -> bool:
    """Whether the vendor's runtime refused the model, or contradicts the simulation."""
    return "refusal" in runtime or gap_db(runtime) > max_gap_db


def timed_out(runtime: Figures) -> bool:
    """Whether the vendor's runtime gave neither a refusal nor a result."""
    # A toolchain of kind "build" only compiles, so accepting the model is its whole result.
    result = "accepted" if runtime["kind"] == "build" else "sqnr_db"
    return runtime["kind"] != "simulation" and result not in runtime and "refusal" not in runtime


def describe_runtime(runtime: Figures) -> str:
    if runtime["kind"] == "simulation":
        cure = f" For the real runtime, run `{runtime['install']}`." if "install" in runtime else ""
        return f"The accuracy is from a simulation of the target, in ONNX Runtime.{cure}"
    name = f"{runtime['name']} {runtime['version']}"
    if runtime.get("gives_scores"):
        return _describe_package(name, runtime)
    if "accepted" not in runtime:
        return f"{name} did not finish loading the model in time, so the figures are simulated."
    if not runtime["accepted"]:
        return f"{name} refuses the model: {runtime['refusal'].rstrip('.')}."
    layers = listing(f"{count} {dtype}" for dtype, count in sorted(runtime["layers"].items()))
    operators = Counter(runtime["fallbacks"].values())
    fallbacks = listing(f"{count} {operator}" for operator, count in operators.most_common())
    text = f"{name} accepts the model. Its layers: {layers or 'none'}. "
    text += f"Fell back to the CPU: {fallbacks}. " if operators else "No node fell back. "
    if "sqnr_db" not in runtime:
        cause = "only built an engine" if runtime["kind"] == "build" else "ran no sample in time"
        return f"{text}It {cause}, so the accuracy is simulated."
    return (
        f"{text}On {runtime['samples']} sample(s) its SQNR is {runtime['sqnr_db']:.1f} dB, "
        f"where the simulation has {runtime['simulated_sqnr_db']:.1f} dB."
    )


def _describe_package(name: str, runtime: Figures) -> str:
    text = (
        f"The scores, size and latency are those of the file to ship, in {name}. The float latency "
        f"is that of a float32 file there. On {runtime['samples']} sample(s) the SQNR is "
        f"{runtime['sqnr_db']:.1f} dB, where the simulation has {runtime['simulated_sqnr_db']:.1f}."
    )
    if left_out := runtime.get("left_out"):
        text += (
            f" The last steps ({listing(left_out['operators'])}) are left to your code, since "
            f"{' and '.join(left_out['reasons'])}. They are scored, but not timed."
        )
    return text


def describe_npu(runtime: Figures) -> str:
    """What the compiler for an NPU says of a package, or how to get it. May be empty."""
    if not (npu := runtime.get("chip")):
        is_missing = runtime.get("gives_scores") and "install" in runtime
        return f"For an NPU's time and memory, run `{runtime['install']}`." if is_missing else ""
    if "failure" in npu:
        cause = npu["failure"].rstrip(".")
        return f"{npu['compiler']} did not compile the file for {npu['accelerator']}: {cause}."
    names = {"sram_kib": "SRAM", "dram_kib": "DRAM", "flash_kib": "flash"}
    memory = listing(f"{npu[key]:,.0f} KiB of {name}" for key, name in names.items() if npu[key])
    chip = f"{npu['accelerator']} at {npu['clock_mhz']:g} MHz ({npu['system']})"
    rest = f" plus the time of {count} CPU operator(s)" if (count := npu["cpu_operators"]) else ""
    return (
        f"For {chip}, {npu['compiler']} estimates {memory}, and {npu['estimated_ms']:.3g} ms{rest}."
        " No chip was run."
    )


def _compilable_samples(samples: Samples, model: Path, count: int) -> Samples:
    """Pick samples of the commonest shape and drop optional inputs: compilers need fixed inputs."""
    shapes = [tuple(by_input.values()) for by_input in samples.shapes]
    common = statistics.mode(shapes)
    chosen = samples.select(n for n, shape in enumerate(shapes) if shape == common).at_most(count)
    needed = [port.name for port in inputs_of(load_model(model))]
    if len(common) == len(needed):
        return chosen
    return Samples.write(replace(b, feed={name: b.feed[name] for name in needed}) for b in chosen)


def _run(
    original: Path, quantized: Path, samples: Samples, toolchain: Toolchain, options: RuntimeOptions
) -> Outcome:
    models = {"model": quantized}
    if toolchain.kind == "runtime":
        # A real runtime, unlike an emulator, is timed. Its speed-up needs the float model too.
        models["float_model"] = original
    job: dict[str, Any] = {"chip": options.chip, "platform": options.rknn_platform}
    job |= {"latency_runs": options.latency_runs, "threads": options.threads}
    with temporary_folder() as folder:
        for key, path in models.items():
            model = load_model(path)
            job |= {key: f"{key}.onnx", "inputs": [port.name for port in inputs_of(model)]}
            shapes = [samples[0].feed[name].shape for name in job["inputs"]]
            save_model(with_input_shapes(model, shapes), folder / job[key])
        feeds = (batch.feed for batch in samples)
        return toolchain.run(job, feeds, folder, options.runtime_seconds, options.runtime_python)


def _fidelity(
    original: Path, quantized: Path, samples: Samples, arithmetic: Arithmetic, outcome: Outcome
) -> Figures:
    """Measure the real and the simulated SQNR on the samples that the runtime finished."""
    finished = samples.select(range(len(outcome.outputs)))
    reference, ports = Reference(original, finished).reusable(), outputs_of(load_model(quantized))
    runs = (
        {port.name: batch.trim(np.asarray(a)) for port, a in zip(ports, arrays, strict=False)}
        for batch, arrays in zip(finished, outcome.outputs, strict=True)
    )
    return {
        "samples": len(finished.names),
        "sqnr_db": reference.compare_runs(runs).figures["sqnr_db"],
        "simulated_sqnr_db": reference.compare(quantized, arithmetic)["sqnr_db"],
    }
