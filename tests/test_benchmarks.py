import dataclasses
import json
import operator
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from nets import FASHION, ROOT, Net, residual_net
from PIL import Image
from projects import STARTUP

from benchmarks import decoder
from benchmarks.suite import __main__ as command
from benchmarks.suite import making, measuring, pictures, scores
from benchmarks.suite.cases import Case
from benchmarks.suite.detection import DETR_MAP
from benchmarks.suite.reference import differences
from benchmarks.suite.samples import Samples


@pytest.fixture(autouse=True)
def fast_startup(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)


def test_the_comparison_writes_its_table_and_plot(tmp_path):
    arguments = [ROOT / "models", FASHION / "calibration", "--recipe", "fashion", "--out", tmp_path]
    tools = ["--tools", "ptqflow", "ort-tuned"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.compare", *arguments, *tools], cwd=ROOT, check=True
    )
    ours, theirs = json.loads((tmp_path / "results.json").read_text())
    assert ours["sqnr_db"] > theirs["sqnr_db"] > 20
    assert f"| fashion | ort-tuned | {theirs['score']:.1f}" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "fidelity-speed.png").read_bytes().startswith(b"\x89PNG")


class Fatal:
    """Ends the process that receives it."""

    def __reduce__(self):
        return os._exit, (3,)


def generated_case(model, net, score=scores.AGREEMENT, data="first"):
    feeds = net.feeds(24)
    return Case(
        make=lambda name, folder, sources: onnx.save(model, folder / "model.onnx"),
        samples=lambda folder, sources, count: Samples(feeds[:16], feeds[16:], [0] * 8, data),
        evaluation_count=8,
        scores=(score,),
    )


@pytest.fixture
def suite(tmp_path, monkeypatch, capsys):
    def run(cases, *flags):
        monkeypatch.setattr(command, "CASES", cases)
        status = command.main(
            [f"--cache={tmp_path}", f"--reference={tmp_path / 'reference.json'}", *flags]
        )
        return status, capsys.readouterr().out

    return run


def test_the_suite_records_each_failure_and_goes_on(suite, tmp_path):
    (net, model), bare = residual_net(), Net()
    good = generated_case(model, net)
    cases = {
        "dies": generated_case(model, net, scores.Score("fatal", Fatal(), 0)),
        "raises": generated_case(model, net, scores.Score("broken", operator.truediv, 0)),
        "bare": generated_case(bare.model(bare.op("Relu", bare.x)), bare),
        "absent": dataclasses.replace(good, make=lambda *_: making.run(tmp_path / "no-program")),
        "good": good,
    }
    status, said = suite(cases, "--update")
    assert status == 2 and "absent could not be made" in said and not (tmp_path / "absent").exists()
    rows = json.loads((tmp_path / "reference.json").read_text())
    failures = {name: row["failure"] for name, row in rows.items()}
    assert failures == {"dies": "crash", "raises": "traceback", "bare": "refused", "good": None}
    assert rows["good"]["sqnr_db"] > 25 and sum(rows["good"]["layers"].values()) == 6


def test_the_suite_tells_changed_figures_from_changed_data(suite, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "measure_apart", measuring.measure)
    (net, model), file = residual_net(), tmp_path / "reference.json"
    case = generated_case(model, net)
    file.write_text('{"other": {}}')
    assert suite({"net": case})[0] == 2 and suite({"net": case}, "--update")[0] == 0
    assert suite({"net": dataclasses.replace(case, make=None)})[0] == 0

    rows = json.loads(file.read_text())
    assert list(rows) == ["other", "net"]
    rows["net"]["sqnr_db"] += 1.5
    file.write_text(json.dumps(rows))
    status, said = suite({"net": case})
    assert status == 1 and "net: sqnr_db was" in said
    status, said = suite({"net": generated_case(model, net, data="second")})
    assert status == 2 and "from other data" in said and "sqnr_db was" not in said


@pytest.mark.parametrize(
    ("key", "near", "far"),
    [
        ("sqnr_db", 29.1, 31.1),
        ("top1", 77, 76),
        ("float_top1", 83, None),
        ("size_mb", 10.09, 9.8),
        ("layers", {"integer": 2}, {"integer": 1, "float": 1}),
        ("failure", None, "refused"),
    ],
)
def test_a_figure_differs_only_past_its_tolerance(key, near, far):
    row = {"sqnr_db": 30, "top1": 80, "float_top1": 80, "size_mb": 10, "layers": {"integer": 2}}
    assert differences(row | {key: near}, row, (scores.TOP1,)) == []
    (line,) = differences(row | {key: far}, row, (scores.TOP1,))
    assert line.startswith(f"{key} was")


def test_fidelity_is_the_worst_outputs_and_needs_equal_lengths():
    loud, quiet = np.full(4, 100.0), np.ones(4)
    wanted = [[loud, quiet]] * 2
    assert measuring.fidelity([[loud, quiet * 1.1]] * 2, wanted) == {"failure": None, "sqnr_db": 20}
    assert measuring.fidelity([[loud, quiet * 1.2]] * 2, wanted)["failure"] == "under the floor"
    assert measuring.fidelity([[loud, quiet], [loud, quiet[:3]]], wanted)["cause"][:6] == "1 of 2"


def test_scores_of_worked_examples():
    alphabet = ["<pad>", "|", "A", "L"]
    spelled = np.eye(4)[[2, 2, 3, 0, 3, 1, 1, 2, 1, 3]][None]  # ALL A L
    assert scores.word_error_rate([[spelled]], [("all a", alphabet)]) == 50
    assert scores.word_error_rate([[spelled]], [("a a a l", alphabet)]) == 50

    even, skewed = (np.log([[shares] * 3]) for shares in ([0.5, 0.5], [0.2, 0.8]))
    assert scores.perplexity([[skewed]], [np.array([0, 0, 1])]) == pytest.approx(2.5)
    assert scores.divergence([[skewed]], [[even]]) == pytest.approx(np.log(1.25))

    found, mask = np.array([[[[0.9, 0.4, 0.1, 0]]]]), np.array([[False, True, True, False]])
    assert scores.mask_iou([[found]], [mask]) == pytest.approx(100 / 3)

    sound = np.random.default_rng(0).normal(size=2000)
    assert scores.spectral_distance_db([[10 * sound]], [[sound]]) == pytest.approx(20)

    stop_sign, box = np.eye(92)[[13]][None], [0.5, 0.5, 0.2, 0.4]  # The twelfth of the 80 classes.
    for label, wanted in (11, 100), (12, 0):
        score = DETR_MAP.compute([[stop_sign, np.array([[box]])]], [np.array([[label, *box]])])
        assert score == pytest.approx(wanted)


def test_the_fingerprint_follows_images_and_labels_but_not_their_place(tmp_path):
    def fingerprint(root):
        return pictures.for_yolox(root, making.Sources(root, coco=root), 4).fingerprint

    for part in "calibration", "evaluation":
        for kind in "images", "labels":
            (tmp_path / "a" / kind / part).mkdir(parents=True)
        Image.new("RGB", (8, 6)).save(tmp_path / "a/images" / part / "0.png")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    seen = {fingerprint(tmp_path / "a"), fingerprint(copy)}
    assert len(seen) == 1
    (copy / "labels/evaluation/0.txt").write_text("3 0.5 0.5 0.1 0.1\n")
    seen.add(fingerprint(copy))
    Image.new("RGB", (8, 6), "red").save(copy / "images/calibration/0.png")
    assert len(seen | {fingerprint(copy)}) == 3


def test_the_decoder_benchmark_reports_time_memory_and_size(capsys):
    decoder.main(["--layers", "1", "--width", "64", "--texts", "2", "effort=fast", "mode=weights"])
    row = json.loads(capsys.readouterr().out)
    assert row["size"] < 0.3 and row["held_out_db"] > 25 and row["resident_gb"] > 0
