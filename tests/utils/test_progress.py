import logging
import os
import sys
import threading

import pytest

from ptqflow.utils import progress as module
from ptqflow.utils import status_line as lines
from ptqflow.utils.progress import each_graph, expect_samples, progress, running, step
from ptqflow.utils.status_line import status_line


@pytest.fixture
def clock(monkeypatch):
    """A clock of the test's own, and three steps whose work is easy to add up."""
    now = [0]
    monkeypatch.setattr(module, "monotonic", lambda: now[0])
    monkeypatch.setattr(module, "STEPS", {"Loading": 20, "Refining": 50, "Saving": 30})
    monkeypatch.setattr(module, "PASSES_OVER", {"evaluation": ["Saving"]})
    return now


def test_the_time_left_follows_the_pace_of_the_steps_so_far(clock):
    with running() as run:
        clock[0] = 40
        assert run.status() == ("Loading, 00:40 so far", 0)
        step("Refining")
        assert run.status() == ("Refining, 00:40 so far, about 02:41 left", 0.2)
        expect_samples("evaluation", 2 * module.TYPICAL_SAMPLES)
        assert run.seconds_left() == 2 * (50 + 60)


def test_a_loop_corrects_the_estimate_by_its_own_rate(clock):
    with running() as run:
        clock[0] = 20
        step("Refining")
        for number in progress(range(4), "Float model"):
            if number == 2:
                break
            clock[0] += 30
        # The loop needs 60 s more, so 70 parts of work take 140 s, and 30 parts are to come.
        assert run.status()[0] == "Refining: float model 2/4, 01:20 so far, about 02:01 left"


def test_a_step_that_overruns_lengthens_the_rest(clock):
    with running() as run:
        clock[0] = 20
        step("Refining")
        clock[0] = 228
        # A quarter of its 208 s is taken to remain, so 70 parts of work take 280 s.
        assert run.seconds_left() == 52 + 4 * 30


def test_the_graphs_to_come_are_counted(clock, monkeypatch):
    monkeypatch.setattr(module, "FOR_EACH_GRAPH", ["Refining"])
    with running() as run:
        clock[0] = 20
        step("Refining")
        seen = []
        for _ in each_graph({"encoder": 1, "decoder": 2}):
            assert len(list(each_graph({"then": 1, "else": 2}))) == 2
            seen.append((run.status()[0].partition(",")[0], run.seconds_left()))
        assert seen == [("encoder: Refining", 50 + 50 + 30), ("decoder: Refining", 50 + 30)]
        assert run.status()[0].startswith("Refining")


def test_a_stage_goes_on_at_the_pace_of_the_stages_before(clock):
    with running(first="Saving", seconds=35, work_done=70) as run:
        assert run.status() == ("Loading, 00:35 so far, about 00:26 left", 35 / 60)


def test_a_point_counts_the_points_to_come(clock):
    with running(title="2/5: ", points_done=2, points_to_come=2, earlier_seconds=200) as run:
        clock[0] = 20
        step("Refining")
        assert run.status() == ("2/5: Refining, 03:40 so far, about 04:41 left", 0.44)


def shown_twice():
    """A status, and an event that is set once the status has been shown in full."""
    calls, event = [], threading.Event()

    def status():
        calls.append(None)
        if len(calls) > 1:
            event.set()
        return "Solving", 0.5

    return status, event


def test_a_log_gets_plain_lines_while_the_caller_is_busy(monkeypatch, capsys):
    monkeypatch.setattr(lines, "SECONDS_BETWEEN_LINES", 0.001)
    status, shown = shown_twice()
    with status_line(status):
        shown.wait()
    assert set(capsys.readouterr().err.splitlines(keepends=True)) == {" 50% Solving\n"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_keeps_whole_lines_and_no_trace_of_the_bar(monkeypatch):
    monkeypatch.setattr(lines, "SECONDS_BETWEEN_BARS", 0.01)
    (reader, writer), (status, shown) = os.openpty(), shown_twice()
    with os.fdopen(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        handler = logging.StreamHandler()
        with pytest.raises(KeyError), status_line(status):
            shown.wait()
            handler.emit(logging.makeLogRecord({"msg": "Logged."}))
            for _ in range(2):
                shown.clear()
                shown.wait()
            raise KeyError
        print("error", file=terminal, flush=True)
        written = ""
        while not written.endswith("error\r\n"):
            written += os.read(reader, 1000).decode()
    os.close(reader)
    screen = []
    for line in written.split("\r\n"):
        seen = ""
        for part in line.split("\r"):
            seen = part + seen[len(part) :]
        screen.append(seen.rstrip())
    assert written.count(" 50% [##########          ] Solving") >= 2
    assert screen == ["Logged.", "error", ""]
