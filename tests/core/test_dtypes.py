import typing

import ml_dtypes
import numpy as np
import onnx
import pytest

from ptqflow.core.dtypes import DTYPES
from ptqflow.core.options import FloatType
from ptqflow.core.quant_params import ActivationType, Scheme, WeightType

QUANTIZED_TYPES = sorted({*typing.get_args(ActivationType), *typing.get_args(WeightType)})


@pytest.mark.parametrize("name", [name for name in QUANTIZED_TYPES if name != "float8"])
def test_an_integer_type_spans_what_onnx_gives_it(name):
    known = ml_dtypes.iinfo(onnx.helper.tensor_dtype_to_np_dtype(DTYPES[name].onnx))
    scheme = Scheme(name, symmetric=False)
    assert (scheme.bits, scheme.limits) == (known.bits, (known.min, known.max))
    assert tuple(np.array(scheme.limits).astype(scheme.storage)) == scheme.limits


def test_float8_rounds_as_e4m3_does():
    values = np.float32(
        np.random.default_rng(0).normal(size=20000) * np.geomspace(1e-4, 500, 20000)
    )
    qparams = Scheme("float8", symmetric=True).fit(-448, 448)
    wanted = values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert np.array_equal(qparams.fake_quantize(values), wanted)


@pytest.mark.parametrize("name", [*QUANTIZED_TYPES, *typing.get_args(FloatType)])
def test_min_opset_is_the_first_whose_operator_takes_the_type(name):
    operator, first = ("DequantizeLinear", 13) if name in QUANTIZED_TYPES else ("Conv", 1)
    type_string = f"tensor({onnx.TensorProto.DataType.Name(DTYPES[name].onnx).lower()})"

    def takes(opset):
        return (
            type_string
            in onnx.defs.get_schema(operator, opset).type_constraints[0].allowed_type_strs
        )

    assert DTYPES[name].min_opset == next(filter(takes, range(first, 24)))
