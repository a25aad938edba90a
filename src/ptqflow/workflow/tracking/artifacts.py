"""The files that MLflow gets: copies without samples, absolute paths or the host's name."""

from pathlib import Path
from typing import NamedTuple

from ptqflow.evaluation.report.page import without_samples
from ptqflow.export.privacy import public_evaluation, public_figures
from ptqflow.utils.files import read_json, write_json
from ptqflow.workflow.layout import RECORD
from ptqflow.workflow.results.stale import BANNER, PAGE_NAME
from ptqflow.workflow.results.user_files import files_in, users_files

# A larger model is not logged with its run, since each point of a sweep would upload a copy.
MAX_MODEL_BYTES = 500_000_000
HORIZON_SAMPLES = "horizon/calibration_"


class Sharing(NamedTuple):
    """Whether the settings allow the model, and samples of the data, to go to MLflow."""

    model: bool
    samples: bool


def result_files(report: Path, quantized: Path, sharing: Sharing, scratch: Path) -> list[Path]:
    """The files of an evaluation to upload. Cleaned copies are written to `scratch`."""
    figures, evaluation = (read_json(report / n) for n in ("metrics.json", "evaluation.json"))
    write_json(scratch / "metrics.json", public_figures(figures))
    write_json(scratch / "evaluation.json", public_evaluation(evaluation))
    if (report / PAGE_NAME).is_file():
        # The banner of a stale report quotes an error, which may name files.
        page = BANNER.sub(b"", (report / PAGE_NAME).read_bytes())
        if shared := page if sharing.samples else without_samples(page):
            (scratch / PAGE_NAME).write_bytes(shared)
    files = [*sorted(scratch.iterdir()), report / "layers.csv", quantized / "summary.json"]
    if sharing.model and figures["size_mb"] * 1e6 <= MAX_MODEL_BYTES:
        files.append(quantized / "model.onnx")
    return [file for file in files if file.exists()]


def export_files(export: Path, with_samples: bool, scratch: Path) -> dict[str, Path]:
    """The files of an export to upload, by relative name. The user's own files are left out."""
    left_out = {RECORD, *users_files(export)}
    names = [
        name
        for name in files_in(export)
        if name not in left_out and (with_samples or not name.startswith(HORIZON_SAMPLES))
    ]
    manifest, sent = public_evaluation(read_json(export / "manifest.json")), set(names)
    manifest["files"] = {name: value for name, value in manifest["files"].items() if name in sent}
    write_json(scratch / "manifest.json", manifest)
    return {name: export / name for name in names} | {"manifest.json": scratch / "manifest.json"}
