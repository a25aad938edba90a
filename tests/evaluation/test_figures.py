from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from nets import decibels, residual_net, run

import ptqflow
from ptqflow.data.facts import DataFacts
from ptqflow.data.samples import Batch, Samples
from ptqflow.evaluation import evaluate, speed
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.fidelity import Fidelity
from ptqflow.export.gate import check_gate
from ptqflow.export.options import ExportOptions
from ptqflow.runtime import host
from ptqflow.tasks.classification import Classification, Rankings
from ptqflow.tasks.intervals import paired_interval
from ptqflow.tasks.metrics import MAP, Score, as_figures
from ptqflow.tasks.speech import WER

NET, MODEL = residual_net()
FEEDS = NET.feeds(40)


def samples(labels):
    return Samples.write(
        Batch(feed, ["sample"], [label]) for feed, label in zip(FEEDS, labels, strict=True)
    )


def measure_accuracy(original, quantized, data, task, target):
    reference = Reference(original, data, task)
    return evaluate.compare_models(reference, original, quantized, target).figures


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    onnx.save(MODEL, folder / "float.onnx")
    ptqflow.quantize(MODEL, FEEDS, target="x86-vnni").export(folder / "int8.onnx")
    return folder / "float.onnx", folder / "int8.onnx"


def test_accuracy_is_what_plain_numpy_gives_without_saturation(models):
    wanted, got = (run(path, FEEDS, exact=True)[0].reshape(40, 10) for path in models)
    labels = np.argsort(-wanted)[np.arange(40), [0] * 20 + [3] * 10 + [9] * 10]
    figures = measure_accuracy(*models, samples(labels.tolist()), Classification(), "x86-vnni")
    assert (figures["float_top1"], figures["float_top5"]) == (50, 75)
    assert figures["top1"] == pytest.approx(100 * np.mean(got.argmax(1) == labels))
    assert figures["sqnr_db"] == pytest.approx(decibels(wanted, got), abs=1e-3)
    assert figures["size_mb"] == pytest.approx(models[1].stat().st_size / 1e6)


def test_without_labels_the_label_free_figures_remain(models):
    figures = measure_accuracy(*models, samples([None] * 40), Classification(), "x86-vnni")
    assert "top1" not in figures and figures["agreement"] > 90 and figures["sqnr_db"] > 40


def test_labels_that_cannot_be_the_models_are_noticed(models, warnings_of):
    worst = run(models[0], FEEDS)[0].reshape(40, 10).argmin(1).tolist()
    figures = measure_accuracy(*models, samples(worst), Classification(), "x86")
    assert figures["near_chance"] and "chance is 10.0%" in warnings_of()
    with pytest.raises(ptqflow.InputError, match="assume 5 classes, but the model scores 10"):
        measure_accuracy(*models, samples(worst), Classification(DataFacts(list("abcde"))), "x86")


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
    monkeypatch.setattr(evaluate, "measure_latency", lambda *_: {"speedup": 0.8})
    monkeypatch.setattr(host, "architecture", lambda: architecture)
    monkeypatch.setattr(host, "saturates", lambda: saturates)
    summary = ptqflow.quantize(MODEL, FEEDS, effort="fast").summary | {"target": target}
    arguments = samples([None] * 40), summary, evaluate.EvaluateOptions()
    figures = evaluate.measure_speed(*models, *arguments)
    assert (figures["integer_layers"], figures["weighted_layers"]) == (6, 6)
    assert figures["latency_is_host_only"] is is_foreign
    assert "slower than the float one" in warnings_of()


def test_the_paired_interval_covers_the_true_change():
    draws = np.random.default_rng(0).choice(3, (2000, 400), p=[0.95, 0.035, 0.015])
    intervals = np.array([paired_interval(draw != 2, draw != 1) for draw in draws])
    assert 0.94 <= np.mean((intervals[:, 0] < -2) & (intervals[:, 1] > -2)) <= 0.975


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
    figures["near_chance"] = Classification().is_near_chance([Rankings([0], [0], 10)], labels, top1)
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
    (seen,) = Classification(DataFacts(list("abc"))).observe(
        outputs, outputs, Batch({}, ["a"], [0])
    )
    assert seen.before == [1, 2, 0]


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (Score(MAP, 30, 35, (-6, -4)), r"clearly over the limit \(95% interval 4 to 6\)"),
        # The margin is 1.5 times the loss, so it takes 2.25 times the samples.
        (Score(MAP, 32, 35, (-7.5, 1.5)), "may be chance: 48 samples .* from none .* about 110"),
        (Score(MAP, 32, 35, (-5, -1)), "is real, but 48 samples .* from the limit .* about 200"),
        (Score(WER, 9, 5, (3, 5)), "error rate rose by 4 points, from 5 to 9.* clearly"),
    ],
)
def test_the_gate_tells_a_clear_loss_from_too_few_samples(score, message):
    with pytest.raises(ptqflow.InputError, match=message):
        check_gate(as_figures([score]) | {"samples": 48, "sqnr_db": 40}, ExportOptions())


def test_a_falling_error_rate_passes_the_gate():
    check_gate(as_figures([Score(WER, 5, 9)]) | {"sqnr_db": 3}, ExportOptions())


def test_latency_is_timed_on_typical_sizes_and_not_on_the_first():
    lengths = [1, *range(10, 29)]
    varied = Samples.write(Batch({"x": np.zeros((1, n))}, ["a"], [None]) for n in lengths)
    assert [feed["x"].size for feed in speed.typical_feeds(varied)] == [19, 15, 23, 11, 27]
    assert len(speed.typical_feeds(samples([None] * 40))) == 1


def test_a_timing_is_noisy_if_its_runs_scatter_but_not_if_its_shapes_differ():
    steady = speed.latency_figures([[2, 1], [30, 10]] * 20, ["1x8", "1x80"] * 20)
    assert not steady["latency_is_noisy"]
    assert steady["latency_shapes"] == [
        {"shape": "1x8", "speedup": 2},
        {"shape": "1x80", "speedup": 3},
    ]
    noisy = speed.latency_figures([[2, 1], [30, 10]] * 20, ["1x8"] * 40)
    assert noisy["latency_is_noisy"] and (noisy["speedup_low"], noisy["speedup_high"]) == (2, 3)


@pytest.mark.parametrize(("runs", "interval"), [(1, (1, 1)), (5, (1, 5)), (100, (40, 61))])
def test_the_speedups_interval_is_the_medians_or_else_the_whole_range(runs, interval):
    """Tables of the sign test give ranks 40 and 61 for 100 values."""
    figures = speed.latency_figures([[rank, 1] for rank in range(1, runs + 1)])
    assert (figures["speedup_low"], figures["speedup_high"]) == pytest.approx(interval)
