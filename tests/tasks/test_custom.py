"""The user's own metrics, and the intervals of all."""

import numpy as np
import pytest
from nets import residual_net, run
from scoring import evaluated, scored

import ptqflow
from ptqflow.tasks.custom import CustomTask
from ptqflow.tasks.metrics import (
    CUSTOM,
    as_figures,
    bootstrapped,
    main_score,
    mean,
    proportion,
    resample_counts,
    scores_in,
)

NET, MODEL = residual_net()
FEEDS = NET.feeds(24)


def test_the_bootstrap_covers_the_true_change_and_pairs_the_samples():
    random, counts, covered = np.random.default_rng(0), resample_counts(200, 400), 0
    for _ in range(300):
        before = random.normal(50, 30, 200)
        score = bootstrapped(
            CUSTOM, mean(counts, before + random.normal(-1, 2, 200)), mean(counts, before)
        )
        covered += score.interval[0] < -1 < score.interval[1]
        assert np.ptp(score.interval) < 1
    assert 0.91 < covered / 300 < 0.98


def test_full_agreement_on_few_samples_is_not_certain():
    score = proportion(CUSTOM, [True] * 10)
    assert score.interval == pytest.approx((72.25, 100), abs=0.01)
    assert scores_in(as_figures([score]))[0].interval == score.interval


def average(predictions, _):
    return np.mean([own["y"] for own in predictions])


@pytest.mark.parametrize(("lower_is_better", "loss"), [(False, -2), (True, 2)])
def test_a_custom_metric_has_a_direction_and_an_interval(lower_is_better, loss):
    task = CustomTask(functions={"metric": average}, lower_is_better=lower_is_better)
    score = main_score(scored(task, np.zeros((30, 1)), np.linspace(1, 3, 30)[:, None], [0] * 30))
    low, high = score.loss_interval
    assert score.loss == pytest.approx(loss) and loss - 0.4 < low < loss < high < loss + 0.4


def test_a_metric_that_cannot_be_resampled_keeps_its_value(warnings_of):
    def strict(_, labels):
        assert len(set(labels)) == len(labels), "a name came twice"
        return 1

    figures = scored(CustomTask(functions={"metric": strict}), [[0]] * 9, [[0]] * 9, range(9))
    assert figures["metric"] == 1 and "metric_change_low" not in figures
    assert "has no interval" in warnings_of() and "a name came twice" in warnings_of()


@pytest.mark.parametrize("label", ["some words", 3.5, {"boxes": [1]}, np.eye(3)])
def test_labels_from_python_arrive_unchanged(label):
    given = []
    metrics = {"count": lambda _, labels: given.extend(labels) or 0}
    evaluated(MODEL, FEEDS, [(feed, label) for feed in FEEDS], {"metrics": metrics, "resamples": 0})
    assert len(given) == 48 and all(np.array_equal(own, label) for own in given)


def test_a_budget_on_an_error_tunes_until_the_error_is_small():
    tuning = list(zip(FEEDS, run(MODEL, FEEDS)[0].reshape(24, 1, 10), strict=True))

    def error(predictions, labels):
        return np.abs(
            [own["fc_0"][0] - label for own, label in zip(predictions, labels, strict=True)]
        ).mean()

    options = {"tuning": tuning, "metric": error, "lower_is_better": True, "effort": "fast"}
    usual = ptqflow.quantize(MODEL, FEEDS, budget_drop=9, **options).summary["tuning"]["trials"][0]
    tuned = ptqflow.quantize(MODEL, FEEDS, budget_drop=usual["drop"] / 2, **options).summary[
        "tuning"
    ]
    assert tuned["meets_budget"] and 0 < tuned["drop"] <= usual["drop"] / 2
