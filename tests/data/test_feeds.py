"""Models whose inputs do not all begin with a batch axis."""

import numpy as np
import pytest

from ptqflow import InputError
from ptqflow.data.loader import Loader
from ptqflow.graph.signature import Port
from ptqflow.tasks.datasets.reader import read_source

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def ports(**shapes):
    whole = ("ids", "lengths", "sr")
    return [Port(name, "int64" if name in whole else "float32", s) for name, s in shapes.items()]


def read(inputs, source):
    return read_source(source, Loader(inputs))[0]


STREAMING = ports(x=(4, 1, 8), cache=("past", 1, 8))
SPEECH = ports(ids=("batch_size", "phonemes"), lengths=("batch_size",), scales=(3,))
VOICE = ports(x=("?", "?"), state=(2, "?", 8), sr=())
RUNS = {
    "cache": (STREAMING, [{"x": normal(4, 1, 8), "cache": normal(n, 1, 8)} for n in (0, 4, 1)]),
    "empty second axis": (
        ports(x=("batch", 8), past=("batch", "length", 8)),
        [{"x": normal(1, 8), "past": normal(1, n, 8)} for n in (0, 2)],
    ),
    "settings": (
        SPEECH,
        [
            {"ids": np.full((n, 5 + n), n), "lengths": np.full(n, 5 + n), "scales": normal(3)}
            for n in (1, 3)
        ],
    ),
    "state": (
        VOICE,
        [{"x": normal(n, 6), "state": normal(2, n, 8), "sr": np.array(16000)} for n in (1, 2)],
    ),
}


def assert_same_runs(samples, feeds):
    assert len(samples) == len(set(samples.digests)) == len(feeds)
    for batch, feed in zip(samples, feeds, strict=True):
        assert batch.feed.keys() == feed.keys()
        for name, array in feed.items():
            np.testing.assert_array_equal(batch.trim(batch.feed[name]), array, strict=True)


@pytest.mark.parametrize("kind", RUNS)
def test_each_run_arrives_as_it_was_given(tmp_path, kind):
    inputs, feeds = RUNS[kind]
    for number, feed in enumerate(feeds):
        np.savez(tmp_path / f"{number}.npz", **feed)
        assert_same_runs(read(inputs, feed), [feed])
        assert_same_runs(read(inputs, tmp_path / f"{number}.npz"), [feed])
    for source in (feeds, [tuple(feed.values()) for feed in feeds], tmp_path):
        assert_same_runs(read(inputs, source), feeds)


def test_whole_runs_can_be_stacked_and_a_batch_axis_left_out():
    feeds = [{"x": normal(1, 6), "state": normal(2, 1, 8), "sr": np.array(8000)} for _ in range(3)]
    stacked = {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}
    assert_same_runs(read(VOICE, stacked), feeds)
    assert_same_runs(read(VOICE, [feed | {"x": feed["x"][0]} for feed in feeds]), feeds)


def test_samples_share_a_run_only_if_their_scalars_agree():
    feeds = [{"x": np.full(4, rate, np.float32), "sr": rate} for rate in (8, 16, 8)]
    runs = [batch.feed for batch in read(ports(x=(2, 4), sr=()), feeds)]
    assert [(run["sr"], run["x"].mean()) for run in runs] == [(8, 8), (16, 16)]


@pytest.mark.parametrize(
    ("inputs", "feed", "message"),
    [
        (VOICE, {"x": normal(1, 6), "state": normal(2, 1, 4), "sr": 8}, 'input "state"'),
        (ports(x=("time", 8)), {"x": normal(0, 8)}, "is 0x8"),
        (SPEECH, {"ids": np.ones((0, 4), int), "lengths": [1], "scales": normal(3)}, "is 0x4"),
    ],
)
def test_the_input_at_fault_is_named(inputs, feed, message):
    with pytest.raises(InputError, match=message):
        read(inputs, [feed])
