import numpy as np
import onnx
import pytest
from nets import session

from ptqflow.core.quant_params import QuantParams, Scheme, dynamic_qparams, exact_step

SCHEMES = [Scheme(dtype, symmetric) for dtype in ("int8", "uint8") for symmetric in (True, False)]


def runtime(signature, body):
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    return session(onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}"))


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
@pytest.mark.parametrize("per_channel", [False, True])
def test_arithmetic_matches_onnx_runtime(scheme, per_channel):
    t, axis = scheme.dtype, "[5]" if per_channel else ""
    oracle = runtime(
        f"(float[5, N] x, float{axis} s, {t}{axis} z) => ({t}[5, N] q, float[5, N] y)",
        "q = QuantizeLinear<axis = 0>(x, s, z)  y = DequantizeLinear<axis = 0>(q, s, z)",
    )
    rng = np.random.default_rng(0)
    for _ in range(100):
        ends = np.sort(rng.normal(0, 10 ** rng.uniform(-6, 6), (2, 5, 1) if per_channel else 2), 0)
        qparams = scheme.fit(*ends)
        steps = np.hstack(
            [rng.uniform(-400, 400, (5, 200)), rng.integers(-300, 300, (5, 56)) + 0.5]
        )
        x = (steps * qparams.scale).astype(np.float32)
        shape = (5,) if per_channel else ()
        feed = {"x": x, "s": qparams.scale.reshape(shape), "z": qparams.zero_point.reshape(shape)}
        qvalues, values = oracle.run(None, feed)
        np.testing.assert_array_equal(qparams.quantize(x), qvalues)
        np.testing.assert_array_equal(qparams.dequantize(qvalues), values)


@pytest.mark.parametrize(
    "scheme", [*SCHEMES, Scheme("int8", True, 64), Scheme("uint8", False, 127)], ids=repr
)
def test_zero_is_exact_and_the_range_is_within_half_a_step(scheme):
    rng = np.random.default_rng(1)
    for _ in range(200):
        low, high = np.sort(rng.normal(rng.normal(), 1, 2) * 10 ** rng.uniform(-8, 8))
        qparams, x = scheme.fit(low, high), np.linspace(low, high, 97)
        assert qparams.fake_quantize(0.0) == 0
        assert np.abs(qparams.fake_quantize(x) - x).max() <= 0.501 * qparams.scale


def test_dynamic_parameters_match_onnx_runtime():
    oracle = runtime(
        "(float[N] x) => (uint8[N] q, float s, uint8 z)", "q, s, z = DynamicQuantizeLinear(x)"
    )
    rng = np.random.default_rng(2)
    for _ in range(50):
        x = rng.normal(rng.normal(), 1, 64).astype(np.float32)
        _, scale, zero_point = oracle.run(None, {"x": x})
        assert dynamic_qparams(x).scale == pytest.approx(scale, rel=1e-6)
        assert dynamic_qparams(x).zero_point == zero_point


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_an_exact_step_keeps_every_bit(dtype):
    scheme, random = Scheme(dtype, symmetric=True), np.random.default_rng(0)
    steps = np.append(random.integers(-127, 128, 20), 127)
    for values in map(np.float32, ([0.3], [-7e-5], [0, 0], steps / 128)):
        qparams = QuantParams(
            scheme, np.float32(exact_step(values)), np.asarray(scheme.middle, dtype)
        )
        assert (qparams.fake_quantize(values) == values).all()
    assert exact_step(np.float32([1, 0.3])) is None


def test_signed_float16_scales_cover_their_blocks_and_put_the_peak_on_the_extra_value():
    blocks = (
        np.random.default_rng(0).normal(size=(50, 40, 32)) * np.logspace(-4, 4, 50)[:, None, None]
    )
    low, high = blocks.min(2), blocks.max(2)
    scheme = Scheme("int4", symmetric=True, float16_scales=True, signed_scales=True)
    qparams = scheme.fit(low, high)
    steps = blocks / qparams.scale[..., None]
    assert qparams.stored_scale.dtype == np.float16 and steps.min() >= -8 and steps.max() <= 7
    assert np.median(steps.min(2)) < -7.99
    np.testing.assert_array_equal(QuantParams.from_json(qparams.to_json()).scale, qparams.scale)
