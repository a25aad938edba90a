"""The library returns a model above the SQNR floor, or raises."""

import numpy as np
import pytest
from nets import Net, initializers, residual_net, sqnr, stored_weights

import ptqflow

NET, MODEL = residual_net()
FEEDS = NET.feeds(16)
CLIPPING = {"method": "percentile", "percentile": 55, "effort": "fast"}


@pytest.fixture(scope="module")
def calibrated():
    module = ptqflow.ONNXModule(MODEL)
    module.calibrate(FEEDS)
    return module


def test_a_model_under_the_floor_is_refused_unless_the_caller_lowers_it():
    with pytest.raises(ptqflow.InputError, match=r"SQNR of -?[\d.]+ dB.*min_sqnr_db is 15\.\n"):
        ptqflow.quantize(MODEL, FEEDS, **CLIPPING)
    for lowered in ({"min_sqnr_db": None}, {"min_sqnr_db": -50}, {"budget_sqnr_db": -50}):
        assert (
            ptqflow.quantize(MODEL, FEEDS, **CLIPPING, **lowered).summary["check"]["sqnr_db"] < 15
        )
    with pytest.raises(ptqflow.InputError, match="min_sqnr_db is 90"):
        ptqflow.quantize(MODEL, FEEDS, effort="fast", min_sqnr_db=90)


def test_a_refusal_leaves_the_module_as_it_was(calibrated):
    module = calibrated.copy()
    module.quantize(effort="fast")
    sound = module.mod
    with pytest.raises(ptqflow.InputError, match="min_sqnr_db"):
        module.quantize(**CLIPPING)
    assert module.mod == sound


def test_labels_near_chance_do_not_let_a_drop_budget_break_the_model():
    labelled = [(feed, number % 10) for number, feed in enumerate(NET.feeds(20))]
    module = ptqflow.quantize(MODEL, FEEDS, tuning=labelled, budget_drop=100, **CLIPPING)
    assert sqnr(MODEL, module.mod, FEEDS) > 15


def test_a_model_that_set_tensors_broke_is_not_exported(calibrated, tmp_path):
    module, name = calibrated.copy(), MODEL.graph.node[0].input[1]
    module.quantize(effort="fast")
    module.set_tensors({name: 100 * initializers(MODEL)[name]})
    with pytest.raises(ptqflow.InputError, match=r"call quantize\(\) again"):
        module.export(tmp_path / "m.onnx")
    assert not any(tmp_path.iterdir())
    module.quantize(effort="fast")
    module.export(tmp_path / "m.onnx")


@pytest.mark.parametrize("settings", [{}, {"target": "qnn"}, {"budget_mb": 1}])
def test_the_method_with_no_arguments_gives_what_the_function_gives(calibrated, settings):
    module = calibrated.copy()
    module.quantize(**settings)
    assert module.mod == ptqflow.quantize(MODEL, FEEDS, **settings).mod


def test_arguments_that_are_given_keep_their_meaning(calibrated):
    module = calibrated.copy()
    module.quantize("uint8", per_channel=False, quant_type="any", effort="fast")
    qvalues, scale, _ = stored_weights(module.mod, "expand")
    assert (qvalues.dtype, scale.size) == (np.uint8, 1)
    assert {layer["precision"] for layer in module.summary["layers"].values()} == {"integer"}


def test_with_no_data_each_channel_has_its_scale():
    net, gains = Net(), np.geomspace(0.01, 10, 8)
    y = net.conv(net.x, 3, 8, gains=gains)
    model = net.model(net.op("InstanceNormalization", y, net.const([1] * 8), net.const([0] * 8)))
    module = ptqflow.ONNXModule(model)
    module.quantize()
    assert sqnr(model, module.mod, net.feeds(4)) > 30


def test_missing_values_that_the_model_fills_in_are_calibrated_on(warnings_of):
    net = Net((32,))
    filled = net.op("Where", net.op("IsNaN", net.x), net.const(0.5), net.x)
    model = net.model(net.linear(net.op("Relu", net.linear(filled, 32, 64)), 64, 8))
    feeds = net.feeds(40)
    for number, feed in enumerate(feeds):
        feed["x"][0, number % 32] = np.nan
    module = ptqflow.quantize(model, feeds[:32])
    assert sqnr(model, module.mod, feeds[32:]) > 30 and not warnings_of()
    assert module.evaluate(feeds[32:], latency_runs=1)["samples"] == 8


def test_one_sample_gives_a_model_that_holds_for_larger_inputs(warnings_of):
    module = ptqflow.quantize(MODEL, NET.feeds(1, reach=0.3))
    assert sqnr(MODEL, module.mod, FEEDS) > 30 and "One sample" in warnings_of()
