import numpy as np
from nets import Net

from ptqflow.calibration import collect
from ptqflow.core.statistics import TensorStatistics
from ptqflow.data.samples import Batch, Samples
from ptqflow.graph import edit
from ptqflow.graph.files import load_model
from ptqflow.runtime.observe import observe, tapped
from ptqflow.runtime.session import CPU, Session


def test_tensors_that_are_not_fetched_get_the_statistics_of_their_values(monkeypatch):
    net = Net((3, 8, 8))
    x = net.conv(net.x, 3, 8, gains=5)
    six = net.op("Clip", x, net.const(0), net.const(6))
    second, twice = net.op("Relu", x), net.op("Relu", six)
    joined = net.op("Concat", six, second, twice, axis=1)
    turned = net.op("Relu", net.op("Transpose", joined, perm=[0, 2, 3, 1]))
    flat = net.op("Flatten", turned)
    output = net.op("Concat", flat, net.op("Flatten", net.x), axis=1)
    model = load_model(net.model(output))
    names = list(edit.values_of(model.graph))
    arrays = Session(tapped(model, names)).run(feed := net.feeds(1)[0])

    def checked_observe(model, fetched, *more):
        assert fetched == [net.x, x, six, second, twice, joined, turned, output]
        return observe(model, fetched, *more)

    monkeypatch.setattr(collect, "observe", checked_observe)
    derived = collect.measure(model, Samples.write([Batch(feed, ["sample"], [None])]), [CPU])
    assert derived.keys() == arrays.keys()
    for name, array in arrays.items():
        direct = TensorStatistics.of(array)
        assert vars(derived[name]) | {"histogram": 0} == vars(direct) | {"histogram": 0}
        assert np.array_equal(derived[name].histogram.counts, direct.histogram.counts)
