"""An evaluation's use of memory and temporary disk does not grow with the model's outputs."""

import tracemalloc

import pytest
from nets import Net, sqnr

import ptqflow
from ptqflow.data.samples import Batch, Samples
from ptqflow.evaluation import baseline
from ptqflow.evaluation.accuracy import Reference
from ptqflow.graph.files import load_model
from ptqflow.utils.spool import Spool

NET = Net()
MODEL = NET.model(
    NET.op("Resize", NET.conv(NET.stem(), 8, 8, 1), "", NET.const([1, 1, 8, 8]), mode="nearest")
)
OUTPUT_BYTES = 8 * 96 * 96 * 4


@pytest.fixture(scope="module")
def module():
    return ptqflow.quantize(MODEL, NET.feeds(16), effort="fast")


@pytest.fixture
def spooled(monkeypatch):
    sizes = []

    def append(self, array, original=Spool.append):
        sizes.append(array.nbytes)
        return original(self, array)

    monkeypatch.setattr(Spool, "append", append)
    return sizes


def test_evaluation_keeps_no_outputs(module, spooled, monkeypatch):
    monkeypatch.setattr("ptqflow.utils.parallel.MAX_WORKERS", 2)
    feeds = NET.feeds(200)
    tracemalloc.start()
    module.evaluate(feeds, latency_runs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(spooled) < 2 * OUTPUT_BYTES and peak < 40 * OUTPUT_BYTES


def test_a_reused_reference_keeps_outputs_up_to_its_limit(module, spooled, monkeypatch):
    monkeypatch.setattr(baseline, "MAX_KEPT_BYTES", 3.5 * OUTPUT_BYTES)
    feeds = NET.feeds(10)
    samples = Samples.write(Batch(feed, ["sample"], [None]) for feed in feeds)
    figures = Reference(load_model(MODEL), samples).reusable().compare(load_model(module.mod))
    assert spooled.count(OUTPUT_BYTES) == 3
    assert figures["sqnr_db"] == pytest.approx(sqnr(MODEL, module.mod, feeds))
