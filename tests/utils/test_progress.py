import logging
import sys

import pytest

from ptqflow.utils import progress as module
from ptqflow.utils.progress import progress


@pytest.fixture
def spend(monkeypatch, caplog):
    """Go through a loop on a clock of the test's own, and return the lines that it logged."""
    clock = [0]
    monkeypatch.setattr(module, "monotonic", lambda: clock[0])
    monkeypatch.setattr(module, "_last_line", -1)
    caplog.set_level(logging.INFO, "ptqflow")

    def run(loop, seconds):
        for _ in loop:
            clock[0] += seconds
        return caplog.messages

    return run


def test_a_long_loop_logs_a_line_every_ten_seconds(spend):
    assert spend(progress(range(15), "Reading"), 2) == [
        "Reading: 5 of 15, about 00:20 left.",
        "Reading: 10 of 15, about 00:10 left.",
    ]


def test_a_loop_of_unknown_length_logs_its_count(spend):
    assert spend(progress(iter(range(6)), "Reading"), 2) == ["Reading: 5 done."]


def test_short_loops_log_nothing_however_many_there_are(spend):
    assert not spend((item for _ in range(9) for item in progress(range(4), "Reading")), 2)


def test_two_loops_in_step_log_once(spend):
    both = zip(progress(range(15), "Float"), progress(range(15), "Quantized"), strict=True)
    assert [line.partition(":")[0] for line in spend(both, 2)] == ["Float", "Float"]


def test_a_terminal_gets_no_lines(spend, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert not spend(progress(range(15), "Reading"), 2)
