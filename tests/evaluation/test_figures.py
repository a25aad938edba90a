from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from nets import decibels, residual_net, run

import ptqflow
from ptqflow.data.samples import Batch, Samples
from ptqflow.evaluation import report
from ptqflow.evaluation.chance import is_near_chance
from ptqflow.evaluation.classification import Classification, Ranking, paired_interval
from ptqflow.evaluation.decoders import decode
from ptqflow.evaluation.detection import average_precisions
from ptqflow.evaluation.fidelity import Fidelity
from ptqflow.export.gate import check_gate
from ptqflow.export.options import ExportOptions
from ptqflow.runtime import host

NET, MODEL = residual_net()
FEEDS = NET.feeds(40)


def samples(labels):
    return Samples.write(
        Batch(feed, ["sample"], [label]) for feed, label in zip(FEEDS, labels, strict=True)
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    onnx.save(MODEL, folder / "float.onnx")
    ptqflow.quantize(MODEL, FEEDS, target="x86-vnni").export(folder / "int8.onnx")
    return folder / "float.onnx", folder / "int8.onnx"


def test_accuracy_is_what_plain_numpy_gives_without_saturation(models):
    wanted, got = (run(path, FEEDS, exact=True)[0].reshape(40, 10) for path in models)
    labels = np.argsort(-wanted)[np.arange(40), [0] * 20 + [3] * 10 + [9] * 10]
    figures = report.measure_accuracy(
        *models, samples(labels.tolist()), Classification(), "x86-vnni"
    )
    assert (figures["float_top1"], figures["float_top5"]) == (50, 75)
    assert figures["top1"] == pytest.approx(100 * np.mean(got.argmax(1) == labels))
    assert figures["sqnr_db"] == pytest.approx(decibels(wanted, got), abs=1e-3)
    assert figures["size_mb"] == pytest.approx(models[1].stat().st_size / 1e6)


def test_without_labels_the_label_free_figures_remain(models):
    figures = report.measure_accuracy(*models, samples([None] * 40), Classification(), "x86-vnni")
    assert "top1" not in figures and figures["agreement"] > 90 and figures["sqnr_db"] > 40


def test_labels_that_cannot_be_the_models_are_noticed(models, warnings_of):
    worst = run(models[0], FEEDS)[0].reshape(40, 10).argmin(1).tolist()
    figures = report.measure_accuracy(*models, samples(worst), Classification(), "x86")
    assert figures["near_chance"] and "chance is 10.0%" in warnings_of()
    with pytest.raises(ptqflow.InputError, match="assume 5 classes, but the model scores 10"):
        report.measure_accuracy(*models, samples(worst), Classification(5), "x86")


@pytest.mark.parametrize(
    ("target", "architecture", "saturates", "is_foreign"),
    [
        ("x86", "x86", True, False),
        ("x86", "arm64", False, True),
        ("x86-vnni", "x86", False, False),
        ("x86-vnni", "x86", True, True),
        ("arm64", "x86", False, True),
        ("arm64", "arm64", False, False),
        ("npu", "x86", False, True),
    ],
)
def test_speed_counts_kernels_marks_foreign_targets_and_warns_when_slower(
    target, architecture, saturates, is_foreign, models, monkeypatch, warnings_of
):
    monkeypatch.setattr(report, "measure_latency", lambda *_: {"speedup": 0.8})
    monkeypatch.setattr(host, "architecture", lambda: architecture)
    monkeypatch.setattr(host, "saturates", lambda: saturates)
    summary = ptqflow.quantize(MODEL, FEEDS, effort="fast").summary | {"target": target}
    arguments = samples([None] * 40), summary, report.EvaluateOptions()
    figures = report.measure_speed(*models, *arguments)
    assert (figures["integer_layers"], figures["weighted_layers"]) == (6, 6)
    assert figures["latency_is_host_only"] is is_foreign
    assert "slower than the float one" in warnings_of()


def test_the_paired_interval_covers_the_true_change():
    draws = np.random.default_rng(0).choice(3, (2000, 400), p=[0.95, 0.035, 0.015])
    intervals = np.array([paired_interval(draw != 2, draw != 1) for draw in draws])
    assert 0.94 <= np.mean((intervals[:, 0] < -2) & (intervals[:, 1] > -2)) <= 0.975


@pytest.mark.parametrize("decoder", ["yolox", "yolov5", "yolov8"])
def test_decoders_find_one_box_among_its_duplicates(decoder):
    rows = np.zeros((84, 8), np.float32)
    rows[:2] = [[20, 12, 16, 8, 1, 0, 0, 0.9], [21, 12, 16, 8, 1, 0, 0, 0.8]]
    if decoder == "yolox":
        rows[:2, :4] = [[2.5, 1.5, np.log(2), 0], [1.6, 1.5, np.log(2), 0]]
    raw = np.delete(rows, 4, 1).T if decoder == "yolov8" else rows
    np.testing.assert_allclose(decode(decoder, raw, (64, 64)), [[2, 12, 8, 16, 8, 0.9]], rtol=1e-5)


def test_map_counts_the_iou_thresholds_that_a_box_passes():
    truth = [[[0, 0, 0, 100, 100, 0]]]
    assert average_precisions([np.array([[0, 0, 0, 100, 72, 0.9]])], truth) == pytest.approx(
        (50, 100)
    )


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        (
            {"float_top1": 80, "top1": 77, "top1_change": -3, "sqnr_db": 40},
            "Top-1 fell by 3 points",
        ),
        ({"float_map": 37, "map": 30, "map_change": -7, "sqnr_db": 40}, "mAP fell by 7 points"),
        ({"sqnr_db": 9.0}, "SQNR is 9.0 dB"),
        ({"float_metric": 0.9, "metric": 0.1, "metric_change": -0.8, "sqnr_db": 9}, "SQNR"),
    ],
)
def test_the_export_gate(figures, message):
    with pytest.raises(ptqflow.InputError, match=message):
        check_gate(figures, ExportOptions())
    check_gate(figures, ExportOptions(max_drop=7, min_sqnr_db=9))


@pytest.mark.parametrize(
    ("right", "labels", "is_blind"),
    [
        (12, np.arange(100) % 10, True),
        (60, np.arange(100) % 10, False),
        # Always naming the commonest class would do as well.
        (96, np.arange(100) // 96, True),
        # So would luck, on so few samples.
        (4, np.arange(6) % 2, True),
        (90, np.arange(100) % 2, False),
    ],
)
def test_labels_near_chance_leave_the_floor_on(right, labels, is_blind):
    top1 = 100 * right / len(labels)
    figures = {"float_top1": top1, "top1": top1, "top1_change": 0, "sqnr_db": 1.5}
    figures["near_chance"] = is_near_chance(figures, [Ranking([0], 10)], labels.tolist())
    with pytest.raises(ptqflow.InputError, match="near chance") if is_blind else nullcontext():
        check_gate(figures, ExportOptions())


def test_no_limit_lets_through_what_is_not_finite():
    figures = {"sqnr_db": -200, "non_finite": 1, "samples": 500}
    with pytest.raises(ptqflow.InputError, match="NaN or infinity on 1 of 500"):
        check_gate(figures, ExportOptions(max_drop=None, min_sqnr_db=None))


@pytest.mark.parametrize("mask", [-np.inf, -1e9, -1e4])
def test_masks_are_no_signal(mask):
    wanted, got = np.float32([3, 4, mask]), np.float32([3, 4.5, mask])
    assert Fidelity.of(wanted, got, 1).sqnr_db == pytest.approx(20)


def test_the_scores_are_the_output_with_as_many_classes():
    outputs = {"embedding": np.ones((1, 8)), "logits": np.float32([[0, 2, 1]])}
    assert Classification(3).predict(outputs, Batch({}, ["sample"], [0]))[0].best == [1, 2, 0]
