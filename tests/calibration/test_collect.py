import json
import tracemalloc

import numpy as np
import pytest
from nets import Net, residual_net

import ptqflow
from ptqflow.calibration.collect import calibrate
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.data.loader import Loader
from ptqflow.graph.files import load_model, save_model
from ptqflow.graph.signature import inputs_of
from ptqflow.tasks.datasets.reader import read_source


def calibrated(model, source):
    loaded = load_model(model)
    samples = read_source(source, Loader(inputs_of(loaded)))[0]
    return calibrate(loaded, samples, CalibrateOptions(equalize="none"))


def test_a_short_last_batch_does_not_skew_the_statistics():
    data = np.float32(np.random.default_rng(0).normal(size=(10, 3, 12, 12)))
    fixed, free = (
        calibrated((net := Net(batch=b)).model(net.stem()), data).statistics for b in (4, "N")
    )
    for name, entry in free.items():
        np.testing.assert_array_equal(fixed[name].histogram.counts, entry.histogram.counts)
        assert fixed[name].zeros == entry.zeros


def test_a_short_batch_loses_no_step_of_a_tensor_whose_first_axis_is_time():
    net = Net((8, 3), batch=4)
    by_time = net.op("Neg", net.op("Transpose", net.x, perm=[1, 0, 2]))
    by_sample = net.op("Transpose", by_time, perm=[1, 0, 2])
    data = np.ones((1, 8, 3), np.float32)
    data[0, 7] = -50
    statistics = calibrated(net.model(net.linear(by_sample, 3, 4)), data).statistics
    assert statistics[by_time].maximum == statistics[by_sample].maximum == 50


def test_memory_does_not_grow_with_the_samples():
    net = Net((3, 64, 64))
    model = net.model(net.stem())

    def peak(count):
        tracemalloc.start()
        ptqflow.ONNXModule(model).calibrate(net.feeds(1)[0] for _ in range(count))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The 500 extra samples alone take 24 MB.
    assert peak(550) - peak(50) < 3e6


def test_stored_statistics_are_checked(tmp_path):
    net, model = residual_net()
    original = calibrated(model, net.feeds(4))
    original.save(tmp_path)
    for name, entry in Calibration.load(tmp_path).statistics.items():
        assert entry.maximum == original.statistics[name].maximum
        np.testing.assert_array_equal(
            entry.histogram.counts, original.statistics[name].histogram.counts
        )

    save_model(load_model((other := Net()).model(other.stem())), tmp_path / "model.onnx")
    with pytest.raises(ptqflow.InputError, match="measured on another model"):
        Calibration.load(tmp_path)

    path = tmp_path / "statistics.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ptqflow.InputError, match="statistics format 99"):
        Calibration.load(tmp_path)
