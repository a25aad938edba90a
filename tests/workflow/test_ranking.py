import shlex
import threading
import time

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from ptqflow.runtime import host
from ptqflow.tasks.metrics import Score, as_figures
from ptqflow.tasks.speech import WER
from ptqflow.utils.overrides import experiment_command
from ptqflow.workflow.results import machine
from ptqflow.workflow.sweeps.ranking import Ranking
from ptqflow.workflow.sweeps.sweep import Point


def point(number, hits, latency, size=10.0, where=None, error=1.0):
    figures = {"top1": hits / 2, "sqnr_db": 30, "latency_ms": latency, "size_mb": size}
    figures |= {"host": "gone", "machine": where or host.kind(), "threads": 1}
    figures |= {"float_latency_ms": 20, "speedup": 20 / latency}
    figures["latency_is_host_only"] = number == 5
    samples = {"hits": ("1" * hits).ljust(200, "0"), "errors": [error, 2 * error] * 100}
    hashes = {"float_model": "m", "evaluation": "e"}
    return Point(number, {}, [], hashes=hashes, figures=figures, samples=samples)


def test_the_front_weighs_three_figures_and_leaves_out_other_machines():
    points = [
        point(0, 180, 10),
        point(1, 170, 8),
        point(2, 170, 11, size=9.99),
        point(3, 150, 12, size=5),
        point(4, 199, 1, where="elsewhere"),
        point(5, 199, 1),
    ]
    assert [p.number for p in Ranking(points).front()] == [0, 1, 3]


def test_small_differences_are_called_noise():
    best, near, far = point(0, 180, 10), point(1, 179, 10.2), point(2, 160, 12, error=2)
    foreign = point(3, 180, 10, where="elsewhere")
    ranking = Ranking([best, near, far, foreign])
    assert ranking.within_noise(near, best) == ["top1", "sqnr_db", "latency_ms"]
    assert ranking.within_noise(far, best) == []
    assert "latency_ms" not in ranking.within_noise(foreign, best)


def test_few_samples_need_a_larger_gap_in_sqnr():
    """The gaps have t = 3.5, which exceeds 1.96 but is not significant for three samples."""
    best, other = point(0, 180, 10), point(1, 180, 10)
    best.samples["errors"], other.samples["errors"] = [1, 1, 1], [2, 3, 4]
    assert "sqnr_db" in Ranking([best, other]).within_noise(other, best)
    other.samples["errors"] = [2, 2, 2]
    assert "sqnr_db" not in Ranking([best, other]).within_noise(other, best)


def test_a_point_that_was_timed_under_load_keeps_its_rank():
    loaded, idle = point(0, 180, 5), point(1, 180, 10)
    loaded.figures.update(float_latency_ms=80, latency_ms=20)
    ranking = Ranking([loaded, idle])
    assert ranking.front() == [loaded] and ranking.latency(loaded) == 5


def test_the_lowest_error_rate_wins_and_is_told_from_noise_by_its_resamples():
    points, luck = (
        [point(n, 0, 10) for n in range(3)],
        np.random.default_rng(0).normal(size=(4, 200)),
    )
    for scored, rate, jitter in zip(points, (5.0, 5.1, 7.0), luck, strict=False):
        scored.figures.update(as_figures([Score(WER, rate, 5.0)]))
        scored.samples.update(hits=None, draws=(rate + 3 * luck[3] + jitter / 5).tolist())
    ranking = Ranking(points)
    assert ranking.front() == points[:1]
    assert ["wer" in ranking.within_noise(scored, points[0]) for scored in points[1:]] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "value",
    [
        "mse",
        "true",
        "7",
        "my é/a b.onnx",
        "a\"b'c",
        "C:\\data\\",
        "",
        1e-5,
        None,
        [{"match": "/a*", "per_channel": False}],
    ],
)
def test_a_value_survives_the_shell_and_hydra(value):
    override = shlex.split(experiment_command({"a.b": value}))[-1]
    assert OverridesParser.create().parse_override(override).value() == value


def test_timing_waits_until_other_work_is_done(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events = []

    def timing():
        with machine.exclusive():
            events.append("timed")

    with machine.shared(), machine.shared():
        (thread := threading.Thread(target=timing)).start()
        time.sleep(0.3)
        events.append("worked")
    thread.join()
    assert events == ["worked", "timed"]
