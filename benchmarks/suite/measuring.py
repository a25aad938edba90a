"""Quantize one model with the defaults, and record its scores or the cause of its failure."""

import logging
import multiprocessing
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np

import ptqflow
from benchmarks.results import Row
from benchmarks.suite.samples import Feed, Samples, session
from benchmarks.suite.scores import Outputs, Score, worst_sqnr_db

log = logging.getLogger("ptqflow.benchmarks")

SQNR_FLOOR_DB = 15


def measure_apart(folder: Path, samples: Samples, scores: tuple[Score, ...]) -> Row:
    """Run `measure` in a child process, so that a crash fails only this model."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(measure, folder, samples, scores).result()
        except BrokenProcessPool:
            return {"failure": "crash", "cause": "The process died."}


def measure(folder: Path, samples: Samples, scores: tuple[Score, ...]) -> Row:
    model, quantized = folder / "model.onnx", folder / "quantized.onnx"
    for stale in files_of(quantized):
        stale.unlink()
    try:
        module = ptqflow.quantize(model, samples.calibration)
        module.export(quantized)
        layers = Counter(layer["precision"] for layer in module.summary["layers"].values())
        predicted = module.summary.get("predicted", {}).get("sqnr_db")
        del module
        made = {"predicted_db": predicted, "layers": dict(sorted(layers.items()))}
        return judge(model, quantized, samples, scores) | made
    except ptqflow.InputError as error:
        return {"failure": "refused", "cause": first_line(str(error), folder)}
    except Exception as error:
        log.exception("%s ended in a traceback.", folder.name)
        cause = first_line(f"{type(error).__name__}: {error}", folder)
        return {"failure": "traceback", "cause": cause}


def first_line(message: str, folder: Path) -> str:
    """The message's first line, without local paths, since it may go into reference.json."""
    line = message.partition("\n")[0]
    return line.replace(str(folder), folder.name).replace(tempfile.gettempdir(), "TMPDIR")


def files_of(model: Path) -> list[Path]:
    return list(model.parent.glob(f"{model.name}*"))


def run_all(model: Path, feeds: list[Feed]) -> list[Outputs]:
    loaded = session(model)
    return [loaded.run(None, feed) for feed in feeds]


def judge(model: Path, quantized: Path, samples: Samples, scores: tuple[Score, ...]) -> Row:
    float_runs, runs = (run_all(path, samples.evaluation) for path in (model, quantized))
    if not all(np.isfinite(output).all() for outputs in runs for output in outputs):
        return {"failure": "not finite", "cause": "An output holds NaN or infinity."}
    row = fidelity(runs, float_runs)
    for score in scores:
        against = float_runs if score.against_float else samples.truth
        row[score.name] = round(float(score.compute(runs, against)), 4)
        if not score.against_float:
            row[f"float_{score.name}"] = round(float(score.compute(float_runs, against)), 4)
    if not all(np.isfinite(row[score.name]) for score in scores):
        return {"failure": "not finite", "cause": "A score is NaN or infinite."}
    for key, path in ("size_mb", quantized), ("float_size_mb", model):
        row[key] = round(sum(file.stat().st_size for file in files_of(path)) / 1e6, 3)
    return row


def fidelity(runs: list[Outputs], float_runs: list[Outputs]) -> Row:
    changed = sum(
        [output.shape for output in outputs] != [output.shape for output in wanted]
        for outputs, wanted in zip(runs, float_runs, strict=True)
    )
    if changed:
        cause = f"{changed} of {len(runs)} samples' outputs changed their length."
        return {"failure": "changed lengths", "cause": cause}
    row: Row = {"failure": None, "sqnr_db": round(worst_sqnr_db(runs, float_runs), 2)}
    if row["sqnr_db"] < SQNR_FLOOR_DB:
        row |= {"failure": "under the floor", "cause": f"The floor is {SQNR_FLOOR_DB} dB."}
    return row
