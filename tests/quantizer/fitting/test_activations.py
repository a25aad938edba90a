import numpy as np
import pytest
from nets import ALL_STATIC, Net, run

import ptqflow
from ptqflow.quantizer.fitting import activations


def silu(net, x):
    return net.op("Mul", x, net.op("Sigmoid", x))


def test_aligned_scales_round_a_silu_more_finely(monkeypatch):
    """As in trained detectors, most values lie in SiLU's dip, and a few set the range."""
    net = Net((8, 12, 12))
    spreads = np.array([0.3] * 15 + [30])
    weight = net.const(np.eye(8)[np.arange(16) % 8, :, None, None] * spreads[:, None, None, None])
    product = net.op("Conv", net.x, weight, net.const([-1.3] * 16))
    model, feeds = net.model(net.conv(silu(net, product), 16, 16, 1)), net.feeds()
    (z,) = run(net.model(product), net.feeds())

    def error():
        options = {"effort": "fast", "equalize": "none", "operators": ALL_STATIC}
        plan = ptqflow.quantize(model, feeds, **options)._quantized.plan
        before, gate, after = (plan.tensor_qparams[node.output[0]] for node in net.nodes[:3])
        rounded = before.fake_quantize(z)
        given = after.fake_quantize(rounded * gate.fake_quantize(1 / (1 + np.exp(-rounded))))
        return np.square(given - z / (1 + np.exp(-z))).mean()

    aligned = error()
    monkeypatch.setattr(activations.ActivationFitter, "_align_gates", lambda *_: None)
    assert aligned < 0.9 * error()


@pytest.mark.parametrize("chained", [False, True])
def test_a_pyramid_of_pools_shares_one_scale_and_keeps_its_peaks(chained):
    net = Net((8, 24, 24))
    levels = [silu(net, product := net.conv(net.x, 8, 8, 1))]
    for size in (5, 5, 5) if chained else (5, 9, 13):
        source = levels[-1 if chained else 0]
        levels.append(net.op("MaxPool", source, kernel_shape=[size] * 2, pads=[size // 2] * 4))
    joined = net.op("Concat", *levels, axis=1)
    model = net.model(net.conv(joined, 32, 8, 1))
    feeds = [{"x": np.float32(net.rng.laplace(size=(1, 8, 24, 24)))} for _ in range(32)]
    module = ptqflow.quantize(model, feeds, effort="fast", mode="static")
    qparams, observed = (
        module._quantized.plan.tensor_qparams,
        module._calibrations["model"].statistics,
    )
    assert len({float(qparams[name].scale) for name in (*levels, joined)}) == 1
    assert qparams[product].dequantize(np.array(255)) > 0.95 * observed[product].maximum
