"""The graphs that are written for vendors' targets, checked without their toolchains."""

import numpy as np
import onnx
import pytest
from chip_nets import FP8, MIXED, MODELS, detector, hard_swish, relu6, text_encoder, transformer
from nets import Net, decibels, initializers, operators, precisions, run, sqnr, stored_weights

import ptqflow
from ptqflow.api.inspection import describe_model
from ptqflow.graph.files import load_model
from ptqflow.runtime.session import Session

ROUNDING = ("QuantizeLinear", "DequantizeLinear")


class Quantized:
    def __init__(self, make, target, **options):
        self.float, feeds = make()
        self.feeds, self.module = (
            feeds[32:],
            ptqflow.quantize(self.float, feeds[:32], target=target, **options),
        )
        self.model = self.module.mod
        onnx.checker.check_model(self.model, full_check=True)
        self.arrays = initializers(self.model)
        self.nodes = {node.name: node for node in self.model.graph.node}
        self.producers = {name: node for node in self.nodes.values() for name in node.output}

    def sqnr(self, fuse=False):
        return sqnr(self.float, self.model, self.feeds, fuse=fuse)

    def qparams(self, node):
        return tuple(self.arrays[name] for name in node.input[1:])

    def reads(self, name, index=0):
        return self.qparams(self.producers[self.nodes[name].input[index]])

    def writes(self, name):
        result = self.nodes[name].output[0]
        return self.qparams(next(node for node in self.nodes.values() if result in node.input))


@pytest.mark.parametrize("target", ["qnn", "rknn", "openvino", "tensorrt", "x86"])
@pytest.mark.parametrize("make", [detector, transformer])
def test_a_plan_gives_its_model_back_and_no_inner_shape_is_stored(make, target, tmp_path):
    result = Quantized(make, target, effort="fast", **(MIXED if target == "qnn" else {}))
    result.module.save_plan(tmp_path)
    assert ptqflow.recover(result.float, tmp_path).mod == result.model
    assert not result.model.graph.value_info


@pytest.mark.parametrize("make", MODELS)
def test_qnn_quantizes_around_every_node_in_one_width(make):
    result = Quantized(make, "qnn", **MIXED)
    assert set(precisions(result.module).values()) <= {"integer", "integer16"}
    assert not {"Erf", "Clip", "Relu", "Sum", "Sqrt"} & set(operators(result.model))
    for name, node in result.nodes.items():
        is_bias = node.op_type == "Add" and result.producers[node.input[0]].op_type == "MatMul"
        has_bias = node.op_type == "MatMul" and name not in ("scores", "mixing")
        if node.op_type not in (*ROUNDING, "Cast") and not (is_bias or has_bias):
            read = result.reads(name, int(node.op_type == "Where"))[1]
            assert read.dtype == result.writes(name)[1].dtype in (np.uint8, np.uint16)
    assert result.sqnr() > 22


def test_qnn_stores_a_table_as_integers_and_rewrites_what_surrounds_a_mask():
    result = Quantized(text_encoder, "qnn")
    assert result.reads("table") == result.writes("table") and result.sqnr() > 25
    assert not {"GatherND", "IsNaN"} & set(operators(result.model))


def test_the_solver_gives_16_bits_to_what_a_budget_needs_and_says_so():
    result = Quantized(transformer, "qnn", budget_sqnr_db=29)
    widths = [result.qparams(n)[1].dtype for n in result.nodes.values() if n.op_type == ROUNDING[0]]
    assert {np.dtype("uint8"), np.dtype("uint16")} == set(widths) and result.sqnr() > 27
    assert any("than 16 bits" in e["reason"] for e in result.module.summary["layers"].values())


@pytest.mark.parametrize(
    "options",
    [{"activation_dtype": "uint8"}, {"operators": [{"match": "*", "activation_dtype": "uint8"}]}],
)
def test_qnn_widens_nothing_that_the_user_wants_in_8_bits(options):
    def fragile():
        net = Net((16, 32))
        # With weights of one sign this would be a filter bank, which stays float.
        y = net.op("MatMul", net.op("Exp", net.x), net.const(np.diag([1.0, -1.0] * 16)))
        y = net.op("Log", net.op("Abs", y))
        for _ in range(3):
            y = net.op("Tanh", net.linear(y, 32, 32))
        return net.model(y), net.feeds(40, reach=4)

    def types(**changes):
        result = Quantized(fragile, "qnn", effort="fast", min_sqnr_db=None, **changes)
        return {
            result.qparams(n)[1].dtype.name
            for n in result.nodes.values()
            if n.op_type == ROUNDING[0]
        }

    assert types() == {"uint8", "uint16"} and types(**options) == {"uint8"}


def test_a_16_bit_matmul_reads_its_second_operand_in_8_bits():
    result = Quantized(transformer, "qnn", activation_dtype="uint16")
    assert result.module.summary["variant"] == "INT16" and result.sqnr() > 35
    for name in ("scores", "mixing"):
        assert [result.reads(name, index)[1].dtype for index in (0, 1)] == [np.uint16, np.uint8]


@pytest.mark.parametrize("mask", ["Add", "Where", "unscaled"])
@pytest.mark.parametrize("depth", [-1e5, -3.4e38])
def test_a_mask_takes_no_range_from_the_scores_and_still_hides(mask, depth):
    result = Quantized(lambda: transformer(mask, depth), "qnn")
    assert 255 * result.reads("weights")[0] < 40
    inspected = result.module.inspect_tensors(result.feeds, ["weights"], range(8))["activations"]
    for feed, tensors in zip(result.feeds, inspected.values(), strict=True):
        assert not tensors["weights"]["quantized"][..., feed["mask"][0] == 0].any()


@pytest.mark.parametrize("exclude", [[], ["narrowing"], ["Erf"]])
def test_a_gelu_is_one_operator_wherever_its_factor_was_folded(exclude):
    result = Quantized(transformer, "qnn", activation_dtype="uint16", exclude=exclude)
    assert operators(result.model)["Gelu"] == 1 and "Erf" not in operators(result.model)
    assert result.sqnr() > 35


def test_a_gelu_whose_result_is_scaled_keeps_the_factor():
    def doubled():
        net = Net((8, 32))
        x = net.linear(net.x, 32, 32)
        gate = net.op("Add", net.op("Erf", net.op("Div", x, net.const(2**0.5))), net.const(1))
        return net.model(net.op("Mul", x, gate)), net.feeds(40)

    result = Quantized(doubled, "qnn")
    assert (operators(result.model)["Gelu"], operators(result.model)["Mul"]) == (1, 1)
    assert result.sqnr() > 30


def test_qnns_multipliers_lie_just_under_float16_numbers():
    result = Quantized(relu6, "qnn")
    multipliers = (
        result.reads("project")[0] * result.reads("project", 1)[0] / result.writes("project")[0]
    )
    excess = multipliers.astype(np.float16) / multipliers - 1
    assert (excess > 0).all() and excess.max() < 2**-11


def test_rknn_has_no_zero_point_of_0_in_its_weights_and_no_global_pool():
    result = Quantized(relu6, "rknn")
    assert set(stored_weights(result.model, "last")[2]) == {-1}
    assert operators(result.model)["ReduceMean"] == 1 and result.sqnr() > 30
    assert Quantized(hard_swish, "rknn").model.opset_import[0].version == 19


def test_rknn_is_simulated_without_the_quantizers_that_its_compiler_skips():
    result = Quantized(detector, "rknn", exclude=["Concat", "Transpose"])
    assert all(
        result.producers[n.input[0]].op_type == ROUNDING[1]
        for n in result.nodes.values()
        if n.op_type == "Sigmoid"
    )
    simulated = Session(load_model(result.model), arithmetic="fused")
    got = np.concatenate([[*simulated.run(feed).values()] for feed in result.feeds], None)
    assert decibels(run(result.float, result.feeds)[0], got) > result.sqnr() + 1


@pytest.mark.parametrize(("target", "largest"), [("openvino", 64), ("openvino-vnni", 127)])
def test_openvino_is_static_and_safe_without_vnni_by_default(target, largest):
    result = Quantized(transformer, target, operators=[{"match": "*", "mode": "static"}])
    assert np.abs(stored_weights(result.model, "narrowing")[0].astype(int)).max() == largest
    assert not {"DynamicQuantizeLinear", "Sum"} & set(operators(result.model))
    points = [result.reads(name, index)[1] for name in ("scores", "mixing") for index in (0, 1)]
    assert not any(points) and result.sqnr() > 25


@pytest.mark.parametrize("make", [relu6, transformer])
def test_fp8_is_e4m3_on_both_sides_and_right_in_a_default_session(make):
    result = Quantized(make, "tensorrt", **FP8)
    points = [result.qparams(node)[1] for node in result.nodes.values() if node.op_type in ROUNDING]
    assert {point.dtype.name for point in points} == {"float8_e4m3fn"}
    assert result.module.summary["variant"] == "FP8" and result.sqnr() > 19
    assert result.sqnr(fuse=True) == pytest.approx(result.sqnr(), abs=0.5)


def test_fp8_weights_are_refined():
    # Both must quantize the same layers, whatever the error.
    fixed = FP8 | {"operators": [{"match": "*", "mode": "static"}], "min_sqnr_db": None}
    refined, nearest = (
        Quantized(relu6, "tensorrt", effort=effort, **fixed) for effort in ("standard", "fast")
    )
    assert refined.sqnr() > nearest.sqnr() + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tensorrt", "activation_dtype": "float8"}, "float8 on both sides"),
        (FP8, "Target x86 cannot take quantize.activation_dtype=float8"),
        ({"target": "qnn", "activation_dtype": "int16"}, "Valid values: auto, uint8, uint16"),
        ({"target": "qnn", "weight_symmetric": False}, "Valid values: true"),
        ({"target": "openvino", "mode": "dynamic"}, "Valid values: auto, static"),
    ],
)
def test_what_a_toolchain_cannot_take_is_refused(options, message):
    with pytest.raises(ptqflow.InputError, match=message):
        ptqflow.quantize(*relu6(), **options)


def test_a_chip_takes_no_folded_preprocessing(tmp_path):
    with pytest.raises(ptqflow.InputError, match="adds float nodes"):
        Quantized(relu6, "rknn", effort="fast").module.export(
            tmp_path / "a.onnx", fold_preprocessing=True
        )


def test_what_the_user_excludes_stays_float32_on_tensorrt():
    assert precisions(Quantized(relu6, "tensorrt", exclude=["stem"]).module)["stem"] == "float"


def test_inspect_names_what_a_chip_lacks_but_not_what_is_rewritten(tmp_path):
    onnx.save(transformer()[0], path := tmp_path / "model.onnx")
    assert "Operators that qnn lacks: none." in describe_model(path, "qnn", False)
    net = Net()
    onnx.save(net.model(net.op("Erf", net.stem(), name="lone")), path)
    assert "Operators that qnn lacks: 1 Erf.\n      lone" in describe_model(path, "qnn", True)
    assert "lacks: none" in describe_model(path, "openvino", False)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("target", "options"), [("npu", {}), ("qnn", MIXED)])
def test_an_attention_mask_gives_no_overflow_warning(target, options):
    result = Quantized(transformer, target, effort="fast", **options)
    figures = result.module.evaluate(result.feeds, latency_runs=1)
    assert 0 <= figures["outside_range_share"] < 0.5
