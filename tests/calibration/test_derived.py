import numpy as np
from nets import Net

from ptqflow.calibration.derived import Summarizer
from ptqflow.core.statistics import TensorStatistics
from ptqflow.graph import edit
from ptqflow.graph.files import load_model
from ptqflow.runtime.observe import tapped
from ptqflow.runtime.session import Session


def test_tensors_that_are_not_fetched_get_the_statistics_of_their_values():
    net = Net((3, 8, 8))
    x = net.conv(net.x, 3, 8, gains=5)
    six = net.op("Clip", x, net.const(0), net.const(6))
    second, twice = net.op("Relu", x), net.op("Relu", six)
    joined = net.op("Concat", six, second, twice, axis=1)
    turned = net.op("Relu", net.op("Transpose", joined, perm=[0, 2, 3, 1]))
    flat = net.op("Flatten", turned)
    model = load_model(net.model(net.op("Concat", flat, net.op("Flatten", net.x), axis=1)))
    names = list(edit.values_of(model.graph))
    arrays = Session(tapped(model, names), optimize=False).run(net.feeds(1)[0])

    summarizer = Summarizer(model.graph, names)
    assert summarizer.fetched == [net.x, x, second, twice, turned]
    derived = summarizer({name: arrays[name] for name in summarizer.fetched})
    assert derived.keys() == arrays.keys()
    for name, array in arrays.items():
        direct = TensorStatistics.of(array)
        assert vars(derived[name]) | {"histogram": 0} == vars(direct) | {"histogram": 0}
        assert np.array_equal(derived[name].histogram.counts, direct.histogram.counts)
