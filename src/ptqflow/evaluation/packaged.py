"""Evaluate a target that ships a file of its own, such as a .tflite, in that file's runtime.

The scores, the size and the latency are then the file's. The Q/DQ model only checks them.
"""

import functools
import logging
import statistics
from pathlib import Path

from ptqflow.backends.package import Package
from ptqflow.backends.target import Target
from ptqflow.data.samples import Arrays, Samples
from ptqflow.evaluation.accuracy import Figures, Reference
from ptqflow.evaluation.runtimes import RuntimeOptions, disagrees, installed_version
from ptqflow.evaluation.speed import time_runs
from ptqflow.graph.files import load_model
from ptqflow.runtime.observe import outputs_of
from ptqflow.runtime.session import Feed
from ptqflow.transforms.normalize import normalize
from ptqflow.utils.paths import without_paths
from ptqflow.utils.temporary import temporary_folder

log = logging.getLogger(__name__)

# How many files, each for one size of input, are kept loaded.
MAX_SIZES = 4


class Packaged:
    """Runs a model's package like a Session. Sizes are fixed there, so each size gets its own."""

    def __init__(self, path: Path, target: Target, samples: Samples) -> None:
        model, sizes = load_model(path), [frozenset(by.items()) for by in samples.shapes]
        self._index = {size: sizes.index(size) for size in set(sizes)}
        self._package = functools.lru_cache(MAX_SIZES)(
            lambda index: target.backend.package(model, samples.select([index]))
        )
        # The first sample of the commonest size.
        self.typical = self._index[statistics.mode(sizes)]

    def run(self, feed: Feed, name: str = "") -> Arrays:
        size = frozenset((key, array.shape) for key, array in feed.items())
        return self._package(self._index[size]).run(feed, name)

    @property
    def size_mb(self) -> float:
        return len(self._package(self.typical).content) / 1e6


def measure_package(
    original: Path, quantized: Path, samples: Samples, target: Target, options: RuntimeOptions
) -> Figures:
    """Time the file beside a float file in the same runtime, and check it with the simulation."""
    frames = samples.frames_apart()
    packaged, few = Packaged(quantized, target, frames), frames.at_most(options.runtime_samples)
    typical, models = frames.select([packaged.typical]), map(load_model, (original, quantized))
    floats = target.backend.package(normalize(next(models)), typical, options.threads)
    package = target.backend.package(next(models), typical, options.threads)
    for loaded in (floats, package):
        loaded.run(typical[0].feed)
    runs = [lambda _: floats.invoke(), lambda _: package.invoke()]
    figures = time_runs(runs, [typical[0].feed], options.latency_runs, options.threads)

    reference, arithmetic = Reference(original, few).reusable(), target.backend.runtime().arithmetic
    runtime = {"kind": "runtime", "accepted": True, "gives_scores": True} | package.facts
    runtime |= {
        "samples": len(few.names),
        "sqnr_db": reference.compare_runs(outputs_of(packaged, few, "Checking")).figures["sqnr_db"],
        "simulated_sqnr_db": reference.compare(quantized, arithmetic)["sqnr_db"],
    }
    if disagrees(runtime):
        log.warning("%s disagrees with the simulation that chose the scales.", runtime["name"])
    return figures | {"runtime": runtime | _compiled(package, target, options)}


def _compiled(package: Package, target: Target, options: RuntimeOptions) -> Figures:
    """What the compiler for an NPU estimates, if it is installed. The file runs without one too."""
    toolchain, version = target.backend.toolchain, installed_version(target, options)
    if toolchain is None or version is None:
        return {"install": toolchain.install} if toolchain and options.runtime == "auto" else {}
    job = {"model": f"model{target.backend.suffix}", "accelerator": options.accelerator}
    with temporary_folder() as folder:
        (folder / job["model"]).write_bytes(package.content)
        outcome = toolchain.run(job, [], folder, options.runtime_seconds, options.runtime_python)
    npu = {"compiler": f"{toolchain.title} {version}", "accelerator": options.accelerator}
    failure = outcome.refusal or f"it took over {options.runtime_seconds:g} s"
    return {"chip": npu | (outcome.facts or {"failure": without_paths(failure)})}
