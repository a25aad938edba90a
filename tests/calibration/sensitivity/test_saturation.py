"""The predicted noise, where errors are too large for gradients or refinement does not run."""

import pytest
from nets import Net, sqnr

import ptqflow
from ptqflow.calibration.collect import calibrate
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.sensitivity.saturation import saturation_factor
from ptqflow.data.samples import Batch, Samples
from ptqflow.graph.files import load_model
from ptqflow.quantizer.selection import prediction
from ptqflow.transforms.normalize import normalize


def two_layers(between):
    net = Net((64, 32))
    hidden = between(net, net.linear(net.x, 32, 32))
    return net.model(net.linear(hidden, 32, 32)), net.feeds(16)


def factor(model, feeds, noise):
    samples = Samples.write(Batch(feed, [str(n)], [None]) for n, feed in enumerate(feeds))
    calibration = calibrate(normalize(load_model(model)), samples, CalibrateOptions(smooth="none"))
    return saturation_factor(calibration, samples, noise)


def ripples(net, x):
    """Steep everywhere, but it never moves a value by more than 0.1."""
    waves = net.op("Sin", net.op("Mul", x, net.const(1000)))
    return net.op("Add", x, net.op("Mul", waves, net.const(0.05)))


def test_a_linear_model_has_the_noise_that_its_gradients_predict():
    assert factor(*two_layers(lambda net, x: x), noise=0.01) == pytest.approx(1, abs=0.1)


def test_steep_and_bounded_ripples_saturate():
    assert factor(*two_layers(ripples), noise=0.3) < 0.1


def test_a_random_draw_is_not_taken_for_error():
    def noisy(net, x):
        return net.op("Add", ripples(net, x), net.op("RandomNormalLike", x, scale=0.5))

    assert factor(*two_layers(noisy), noise=0.3) < 0.1


def test_a_constant_output_is_left_out():
    net = Net((64, 32))
    y = net.linear(ripples(net, net.linear(net.x, 32, 32)), 32, 32)
    assert factor(net.model(y, net.normal(20, 4)), net.feeds(16), noise=0.3) < 0.1


def test_nothing_is_measured_where_errors_would_change_a_decision():
    def picked(net, x):
        return net.op("TopK", ripples(net, x), net.ints(32), outputs=2)[0]

    assert factor(*two_layers(picked), noise=0.3) == 1


def test_the_summary_predicts_the_saturated_noise(monkeypatch):
    model, feeds = two_layers(ripples)

    def miss():
        module = ptqflow.quantize(model, feeds, mode="weights", weight_dtype="int4", effort="fast")
        return sqnr(model, module.mod, feeds) - module.summary["predicted"]["sqnr_db"]

    corrected = miss()
    monkeypatch.setattr(prediction, "saturation_factor", lambda *_: 1.0)
    assert abs(corrected) < 6 < miss() - 6


def test_effort_fast_is_not_credited_with_refinement():
    net = Net((64, 256))
    model, feeds = net.model(net.linear(net.x, 256, 256)), net.feeds(8)
    module = ptqflow.quantize(model, feeds, mode="weights", effort="fast")
    measured = sqnr(model, module.mod, feeds)
    assert module.summary["predicted"]["sqnr_db"] == pytest.approx(measured, abs=1)
