from dataclasses import replace

import numpy as np
import pytest
from nets import ALL_STATIC, Net, kernels, operators, precisions, recovered, sqnr

import ptqflow
from ptqflow.backends.times import CPU_TIMES
from ptqflow.calibration import collect
from ptqflow.calibration.collect import calibrate, with_rescales
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.data.samples import Batch, Samples
from ptqflow.graph.files import load_model, to_proto
from ptqflow.transforms.normalize import normalize

CHANNELS = 16
GAINS = np.geomspace(0.1, 4, CHANNELS)


def gated_net(gate="Sigmoid", gains=GAINS, rank=2, width=192, is_output=False):
    """A Conv whose quiet channels matter as much as its loud ones, then a gate and more Convs."""
    net = Net((3, *[12] * rank))
    x = net.conv(net.x, 3, CHANNELS, gains=gains, rank=rank)
    y = net.op("HardSwish", x) if gate == "HardSwish" else net.op("Mul", x, net.op(gate, x))
    y = net.conv(y, CHANNELS, CHANNELS, group=CHANNELS, gains=1 / gains, rank=rank)
    y = net.conv(net.conv(y, CHANNELS, width, rank=rank), width, 48, rank=rank)
    return net, net.model(y, *([x] if is_output else []))


def through_gates(module):
    return [entry for entry in module.summary["rescales"] if "gate" in entry["rule"]]


@pytest.mark.parametrize(("gate", "rank"), [("Sigmoid", 2), ("HardSwish", 2), ("Sigmoid", 1)])
def test_quiet_channels_survive_a_gate_on_integers(gate, rank):
    net, model = gated_net(gate, rank=rank)
    feeds, unseen = net.feeds(), net.feeds(8)
    plain = ptqflow.quantize(model, feeds, equalize="none", operators=ALL_STATIC)
    equalized = ptqflow.quantize(model, feeds)
    assert len(through_gates(equalized)) == 1
    assert set(precisions(equalized).values()) == {"integer"}
    counts = kernels(equalized.mod)
    assert (counts["QLinearMul"], counts["Mul"], counts["DequantizeLinear"]) == (2, 0, 1)
    assert counts["QLinearAdd"] == 0  # The restoring Mul is the HardSigmoid too.
    assert sqnr(model, equalized.mod, unseen) > sqnr(model, plain.mod, unseen) + 6


@pytest.mark.parametrize("gate", ["Sigmoid", "HardSwish"])
def test_before_a_float_gate_the_rescale_needs_no_node(gate):
    net, model = gated_net(gate)
    depthwise = [node.name for node in model.graph.node if node.op_type == "Conv"][1]
    options = {"operators": [*ALL_STATIC, {"match": depthwise, "mode": "float"}]}
    feeds, unseen = net.feeds(), net.feeds(8)
    plain = ptqflow.quantize(model, feeds, equalize="none", **options)
    equalized = ptqflow.quantize(model, feeds, **options)
    assert len(through_gates(equalized)) == 1 and operators(equalized.mod)["Mul"] == 1
    assert sqnr(model, equalized.mod, unseen) > sqnr(model, plain.mod, unseen) + 3


@pytest.mark.parametrize("shape", [(), (1, CHANNELS, 12, 12)])
def test_a_users_mul_is_not_taken_for_the_rescale_by_its_name(shape):
    net = Net((3, 12, 12))
    y = net.op("Relu", net.conv(net.x, 3, CHANNELS))
    net.op("Mul", y, net.const(net.rng.uniform(0.2, 2, shape)), name="mul")
    net.nodes[-1].output[0] = "image_restored"
    model = net.model(net.op("Sigmoid", "image_restored", name="gate"))
    floats = [{"match": name, "mode": "float"} for name in ("mul", "gate")]
    module = ptqflow.quantize(model, net.feeds(), operators=[*ALL_STATIC, *floats])
    assert sqnr(model, module.mod, net.feeds(8)) > 35


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_quiet_channels_survive_squeeze_and_excitation(activation):
    net = Net((3, 12, 12))
    y = net.op(activation, net.conv(net.x, 3, CHANNELS, gains=GAINS))
    squeezed = net.op("Relu", net.conv(net.op("GlobalAveragePool", y), CHANNELS, 4, k=1))
    y = net.op("Mul", net.op("Sigmoid", net.conv(squeezed, 4, CHANNELS, k=1)), y)
    model = net.model(net.conv(y, CHANNELS, CHANNELS, group=CHANNELS, gains=1 / GAINS))
    feeds, unseen = net.feeds(), net.feeds(8)
    plain, equalized = (
        sqnr(model, ptqflow.quantize(model, feeds, equalize=e, operators=ALL_STATIC).mod, unseen)
        for e in ("none", "auto")
    )
    assert equalized > plain + 6

    samples = Samples.write(Batch(feed, ["sample"], [None]) for feed in feeds)
    calibration = calibrate(normalize(load_model(model)), samples, CalibrateOptions())
    offered = [e for p in calibration.proposals if not p.for_per_tensor_weights for e in p.entries]
    rewritten = with_rescales(calibration, offered, samples)
    assert len(rewritten.rescales[0]["layers"]) == 2
    assert sqnr(model, to_proto(rewritten.model), net.feeds(2, reach=5)) > 100


def test_where_no_weight_can_change_one_pass_gives_what_two_would(monkeypatch):
    net = Net((3, 12, 12))
    x = net.conv(net.x, 3, CHANNELS, gains=GAINS)
    y = net.conv(net.op("Mul", x, net.op("Sigmoid", x)), CHANNELS, CHANNELS, gains=1 / GAINS)
    model = normalize(load_model(net.model(y)))
    samples = Samples.write(Batch(feed, ["sample"], [None]) for feed in net.feeds(40))
    apart = calibrate(model, samples, CalibrateOptions())
    monkeypatch.setattr(collect, "MANY_PROPOSALS", 1)
    monkeypatch.delattr(collect, "run_observer")
    shared = calibrate(model, samples, CalibrateOptions())
    (proposal,), (expected,) = shared.proposals, apart.proposals
    assert proposal.gain == pytest.approx(expected.gain, rel=1e-4)
    assert proposal.entries[0]["factors"] == expected.entries[0]["factors"]
    assert shared.statistics.keys() == apart.statistics.keys()


def test_the_rewrite_is_exact_for_any_size_and_loudness():
    net, model = gated_net()
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_param = "free"
    model.graph.output[0].type.tensor_type.ClearField("shape")
    samples = Samples.write(Batch(feed, ["sample"], [None]) for feed in net.feeds())
    calibration = calibrate(normalize(load_model(model)), samples, CalibrateOptions())
    rewritten = to_proto(
        with_rescales(calibration, calibration.proposals[0].entries, samples).model
    )
    assert operators(rewritten)["Mul"] == 2
    other = [{"x": np.float32(net.rng.normal(0, 5, (2, 3, 7, 20)))}]
    assert sqnr(model, rewritten, other) > 100


@pytest.mark.parametrize(
    "options",
    [
        {"format": "qoperator"},
        {"activation_dtype": "int8"},
        {"activation_symmetric": True},
        {"target": "tensorrt"},
        {"target": "npu"},
        {"target": "npu", "power_of_two": True},
    ],
    ids=str,
)
def test_other_forms_gain_too(options):
    net, model = gated_net()
    feeds, fuse = net.feeds(), "target" not in options
    options = options | {"operators": ALL_STATIC}
    plain, equalized = (
        sqnr(model, ptqflow.quantize(model, feeds, equalize=e, **options).mod, feeds, fuse=fuse)
        for e in ("none", "auto")
    )
    assert equalized > plain + 6


def test_a_plan_recovers_the_rewrite(tmp_path):
    net, model = gated_net()
    module = ptqflow.quantize(model, net.feeds())
    module.save_plan(tmp_path / "plan")
    assert through_gates(module) and ptqflow.recover(model, tmp_path / "plan").mod == module.mod


@pytest.mark.parametrize(
    "case",
    [{"gains": np.ones(CHANNELS)}, {"is_output": True}],
    ids=["even channels", "read elsewhere"],
)
def test_no_mul_is_added_where_it_would_not_pay_or_not_be_exact(case):
    net, model = gated_net(**case)
    assert through_gates(ptqflow.quantize(model, net.feeds(), effort="fast")) == []


def test_no_mul_is_added_on_a_device_where_it_is_slow(tmp_path):
    net, model = gated_net()
    replace(CPU_TIMES, arithmetic_integer=100).save(table := tmp_path / "times.json", "a device")
    module = ptqflow.quantize(model, net.feeds(), profile=table, operators=ALL_STATIC)
    assert through_gates(module) == []


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_gates_that_silence_the_loud_channels_get_factors_on_both_sides(activation, tmp_path):
    net, loudness = Net((3, 12, 12)), np.resize([40, 1], CHANNELS)
    y = net.op(activation, net.conv(net.x, 3, CHANNELS, gains=loudness))
    logits = net.op(
        "Conv",
        net.op("GlobalAveragePool", y),
        net.normal(CHANNELS, CHANNELS, 1, 1, spread=1e-4),
        net.const(5 / loudness - 2.5),
    )
    model = net.model(net.conv(net.op("Mul", y, net.op("HardSigmoid", logits)), CHANNELS, 8))
    feeds, unseen = net.feeds(), net.feeds(8)
    together = ptqflow.quantize(model, feeds, target="rknn", operators=ALL_STATIC, min_sqnr_db=None)
    apart = ptqflow.quantize(model, feeds, target="litert")
    for module, count in ((together, 0), (apart, 1)):
        techniques = [entry["technique"] for entry in module.summary["rescales"]]
        assert techniques.count("rescale excitation") == count
    before, after = (sqnr(model, module.mod, unseen, fuse=False) for module in (together, apart))
    assert after > max(before + 6, 30)
    assert recovered(apart, model, tmp_path)
