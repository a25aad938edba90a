"""The figures of an evaluation, checked against plain numpy."""

import numpy as np
import onnx
import pytest
from nets import decibels, residual_net, run

import ptqflow
from ptqflow.data.facts import DataFacts
from ptqflow.data.samples import Batch, Samples
from ptqflow.evaluation import evaluate
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.fidelity import Fidelity
from ptqflow.runtime import host
from ptqflow.tasks.classification import Classification
from ptqflow.tasks.metrics import paired_interval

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
    expected, actual = (run(path, FEEDS, exact=True)[0].reshape(40, 10) for path in models)
    labels = np.argsort(-expected)[np.arange(40), [0] * 20 + [3] * 10 + [9] * 10]
    figures = measure_accuracy(*models, samples(labels.tolist()), Classification(), "x86-vnni")
    assert (figures["float_top1"], figures["float_top5"]) == (50, 75)
    assert figures["top1"] == pytest.approx(100 * np.mean(actual.argmax(1) == labels))
    assert figures["sqnr_db"] == pytest.approx(decibels(expected, actual), abs=1e-3)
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


@pytest.mark.parametrize("mask", [-np.inf, -1e9, -1e4])
def test_masks_are_no_signal(mask):
    expected, actual = np.float32([3, 4, mask]), np.float32([3, 4.5, mask])
    assert Fidelity.of(expected, actual, 1).sqnr_db == pytest.approx(20)


def test_the_scores_are_the_output_with_as_many_classes():
    outputs = {"embedding": np.ones((1, 8)), "logits": np.float32([[0, 2, 1]])}
    (seen,) = Classification(DataFacts(list("abc"))).observe(
        outputs, outputs, Batch({}, ["a"], [0])
    )
    assert seen.before == [1, 2, 0]
