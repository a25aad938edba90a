"""The target `web`, without a browser. vendors/test_browser.py runs its models in one."""

import numpy as np
import onnx
import pytest
from language_nets import WORDS, Decoder, whole_feed
from nets import Net, all_nodes, decibels, operators, precisions, recovered, run, session, sqnr
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import ptqflow
from ptqflow.core.plan import web_dtype

Q4 = {"target": "web", "mode": "weights", "weight_dtype": "int4"}
Q4F16 = Q4 | {"float_dtype": "float16"}
FP16 = {"target": "web", "mode": "float", "float_dtype": "float16"}


class MatMulNBits(OpRun):
    """Rounds the weights and the result to the input's type, as a GPU does."""

    op_domain = "com.microsoft"

    def _run(self, x, packed, scales, *, K, N, bits, **_):
        assert x.dtype == scales.dtype
        parts = np.stack([packed & 15, packed >> 4], -1) if bits == 4 else packed
        qvalues = parts.reshape(N, packed.shape[1], -1).astype(x.dtype) - 2 ** (bits - 1)
        return (x @ (qvalues * scales.reshape(N, -1, 1)).reshape(N, -1)[:, :K].T,)


def in_true_float16(model, feed):
    """ONNX Runtime's CPU provider would compute in float32, and so hide any overflow."""
    with np.errstate(over="ignore", invalid="ignore"):
        return ReferenceEvaluator(model, new_ops=[MatMulNBits]).run(None, feed)[0]


def half_layers(module):
    plans = module._quantized.plan.with_subgraphs()
    halves = [name for name, precision in precisions(module).items() if precision == "float16"]
    return {*halves, *(name for plan in plans for name in plan.half_layers)}


def steps_of(model, count=17):
    """A prompt and a step through the cache, for each of `count` texts."""
    loaded, rng, feeds = session(model), np.random.default_rng(0), []
    for _ in range(count):
        feeds.append(whole_feed(loaded, rng.integers(0, WORDS, (1, 24))))
        cache = loaded.run(None, feeds[-1])[1:]
        feeds.append(whole_feed(loaded, rng.integers(0, WORDS, (1, 8)), cache))
    return feeds


@pytest.fixture(scope="module")
def loud_decoder():
    """As in T5, the first feed-forward layer puts values into the residual stream that overflow."""
    net = Decoder(cache=True, merged=True)
    down = next(c for c in net.proto.graph.initializer if c.name == net.weights[0][-1])
    down.CopyFrom(onnx.numpy_helper.from_array(1e5 * onnx.numpy_helper.to_array(down), down.name))
    nodes = all_nodes(net.proto.graph)
    return net.proto, {node.name for node in nodes if down.name in node.input}


@pytest.mark.parametrize(("settings", "dtype"), [(Q4F16, "q4f16"), (FP16, "fp16")])
def test_nothing_overflows_in_either_branch(loud_decoder, settings, dtype, tmp_path):
    (model, loud), options = loud_decoder, settings | {"min_sqnr_db": 0}
    *feeds, prompt, step = steps_of(model)
    module = ptqflow.quantize(model, feeds, **options)
    onnx.checker.check_model(module.mod, full_check=True)
    assert web_dtype([module._quantized.plan]) == dtype
    # Each branch has 14 layers before its head.
    assert len(half_layers(module)) >= 2 * 13 and len(loud) == 2 and not loud & half_layers(module)
    ports = (*module.mod.graph.input, *module.mod.graph.output)
    assert TensorProto.FLOAT16 not in {port.type.tensor_type.elem_type for port in ports}
    padded = prompt | {"position_ids": np.maximum(prompt["position_ids"] - 4, 0)}
    padded["attention_mask"] = np.int64([[0] * 4 + [1] * 20])
    for feed in (prompt, step, padded):
        hidden = session(module.mod).run(None, feed)[0]
        assert decibels(hidden, in_true_float16(module.mod, feed)) > 25
    assert recovered(module, model, tmp_path)


def test_a_sum_overflows_where_no_tensor_does():
    net = Net((4096, 32))
    squares = net.op("Mul", y := net.linear(net.x, 32, 32, name="first"), y)
    positive = net.op("Add", net.op("Relu", y), net.const(40))
    means = [net.op("ReduceMean", x, axes=[1], name=f"mean{x}") for x in (squares, positive)]
    model, feeds = net.model(net.linear(net.op("Add", *means), 32, 4)), net.feeds(8, reach=16)
    module = ptqflow.quantize(model, feeds, **FP16)
    assignment = module._quantized.plan.assignment
    assert {assignment[name[:-2]].precision for name in (squares, *means)} == {"float"}
    assert "first" in half_layers(module)
    assert decibels(run(model, feeds[:1])[0], in_true_float16(module.mod, feeds[0]).ravel()) > 40


def test_float16_needs_samples_and_a_branch_without_any_stays_float32():
    net = Net((8, 64))

    def layers():
        y = net.op("Relu", net.linear(net.x, 64, 64))
        return [net.op("Relu", net.linear(y, 64, 64))]

    branches = {f"{side}_branch": net.body(layers) for side in ("then", "else")}
    model = net.model(net.op("If", net.input("flag", (1,), bool), **branches))
    feeds = [feed | {"flag": np.array([True])} for feed in net.feeds()]
    for settings in (Q4F16, FP16):
        with pytest.raises(ptqflow.InputError, match="Only data can show"):
            ptqflow.quantize(model, None, **settings)
    q4, q4f16 = (ptqflow.quantize(model, feeds, **o, min_sqnr_db=0) for o in (Q4, Q4F16))
    plans = q4f16._quantized.plan.subgraphs.values()
    assert sorted(len(plan.half_layers) for plan in plans) == [0, 2]
    # With float16 nodes on both sides, the second layer would give garbage on the CPU.
    assert sqnr(q4.mod, q4f16.mod, feeds) > 30


def test_4_bit_models_have_no_sum_which_webgpu_lacks():
    net = Net((8, 64))
    joined = net.op("Add", net.x, net.linear(net.x, 64, 64))
    model = net.model(net.op("LayerNormalization", joined, net.normal(64), net.normal(64)))
    on_cpu, on_gpu = (
        ptqflow.quantize(model, net.feeds(), **Q4 | {"target": name}) for name in ("x86", "web")
    )
    assert operators(on_cpu.mod)["Sum"] and not operators(on_gpu.mod)["Sum"]
    assert web_dtype([on_gpu._quantized.plan]) == "q4"


def test_a_new_opset_and_ir_version_are_lowered():
    net = Net((64,), opset=27)
    model = net.model(net.linear(net.x, 64, 64))
    model.ir_version = 14
    module = ptqflow.quantize(model, net.feeds(), target="web")
    assert (module.mod.opset_import[0].version, module.mod.ir_version) == (26, 10)
    assert web_dtype([module._quantized.plan]) == "q8"


@pytest.mark.parametrize("has_samples", [True, False])
def test_what_the_browser_lacks_is_refused_by_name(has_samples):
    net = Net((64,))
    net.domains.append("ai.onnx.ml")
    wide = net.op("Cast", net.linear(net.x, 64, 64), to=TensorProto.DOUBLE, name="widen")
    narrow = net.op("Cast", net.op("Sqrt", net.op("Abs", wide)), to=TensorProto.FLOAT)
    feeds, options = net.feeds() if has_samples else None, {"target": "web", "mode": "weights"}
    with pytest.raises(ptqflow.InputError, match=r"cannot run widen \(Cast on double\)"):
        ptqflow.quantize(net.model(narrow), feeds, **options)
    del net.nodes[2:]
    binary = net.op("Binarizer", net.nodes[-1].output[0], domain="ai.onnx.ml", name="binary")
    with pytest.raises(ptqflow.InputError, match=r"cannot run binary \(Binarizer\)"):
        ptqflow.quantize(net.model(binary), feeds, **options)


def test_depthwise_convs_stay_off_the_integer_kernel_that_is_slow_there():
    net = Net((64, 56, 56))
    y = net.op("Relu", net.conv(net.x, 64, 64, 1))
    y = net.op("Relu", net.conv(y, 64, 64, 5, group=64, name="depthwise"))
    model, feeds = net.model(net.conv(y, 64, 64, 1)), net.feeds(8)
    chosen = [precisions(ptqflow.quantize(model, feeds, target=t)) for t in ("x86", "web")]
    assert [layers["depthwise"] == "integer" for layers in chosen] == [True, False]
