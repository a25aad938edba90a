import shlex
import threading
import time

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from ptqflow.base.overrides import experiment_command
from ptqflow.runtime import host
from ptqflow.workflow import machine
from ptqflow.workflow.ranking import Ranking
from ptqflow.workflow.sweep import Point


def point(number, hits, latency, size=10.0, where=None, error=1.0):
    figures = {"top1": hits / 2, "sqnr_db": 30, "latency_ms": latency, "size_mb": size}
    figures |= {"host": where or host.name(), "threads": 1, "float_latency_ms": 20}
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
        with machine.alone():
            events.append("timed")

    with machine.working(), machine.working():
        (thread := threading.Thread(target=timing)).start()
        time.sleep(0.3)
        events.append("worked")
    thread.join()
    assert events == ["worked", "timed"]
