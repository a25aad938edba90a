import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ptqflow import InputError, arithmetic


def by_onnx(kind, *arrays, **attributes):
    node = helper.make_node(kind, ["x", "scale", "zero"], ["y"], **attributes)
    return ReferenceEvaluator(node).run(None, dict(zip(node.input, arrays, strict=True)))[0]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("axis", [None, 0, -2])
def test_it_agrees_with_onnx(dtype, symmetric, axis):
    values = np.float32(np.random.default_rng(0).normal(0.5, 2, (4, 5, 6)))
    qvalues, *qparams = arithmetic.quantize_tensor(values, dtype, symmetric, axis)
    along = {} if axis is None else {"axis": axis % 3}
    assert qvalues.dtype == dtype and qparams[0].shape == (
        () if axis is None else (values.shape[axis],)
    )
    np.testing.assert_array_equal(qvalues, by_onnx("QuantizeLinear", values, *qparams, **along))
    np.testing.assert_array_equal(arithmetic.quantize(values, *qparams, axis=axis), qvalues)
    restored = arithmetic.dequantize(qvalues, *qparams, axis)
    np.testing.assert_array_equal(restored, by_onnx("DequantizeLinear", qvalues, *qparams, **along))
    assert np.abs(restored - values).max() <= 0.51 * qparams[0].max()


def test_known_values():
    assert arithmetic.scale_and_zero_point(-51, 204) == (1, 51)
    assert arithmetic.scale_and_zero_point(-254, 3, "int8", symmetric=True) == (2, 0)
    assert arithmetic.quantize([-99, 0.5, 1.5, 99], 1, 0, "int4").tolist() == [-8, 0, 2, 7]
    assert arithmetic.to_float16([1e9, -np.inf, 1 + 2**-11]).tolist() == [65504, -np.inf, 1]
    assert arithmetic.to_bfloat16([1 + 2**-8, 1 + 3 * 2**-8]).view(np.uint16).tolist() == [
        0x3F80,
        0x3F82,
    ]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: arithmetic.scale_and_zero_point(1, 0),
        lambda: arithmetic.quantize_tensor([np.nan]),
        lambda: arithmetic.quantize([1], 0, 0),
        lambda: arithmetic.quantize([1], 1, 0, axis=1),
        lambda: arithmetic.quantize([1, 2], [1, 2], 0),
        lambda: arithmetic.quantize([1], 1, 0, "float8"),
    ],
)
def test_wrong_arguments_are_refused(wrong):
    with pytest.raises(InputError):
        wrong()
