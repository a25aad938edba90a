"""A mask hides padding on every target, even if calibration saw none."""

import numpy as np
import pytest
from mask_nets import (
    LOWEST,
    OTHER_USES,
    SPELLINGS,
    TOKENS,
    attention,
    encoder,
    in_a_branch,
    masked_fill,
    masked_net,
    max_pooling,
    rotary_positions,
    times,
    with_position_bias,
)
from nets import ALL_STATIC, run, sqnr

import ptqflow
from ptqflow.backends.targets import TARGETS
from ptqflow.backends.writer.write import write_qdq
from ptqflow.calibration.collect import measure
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.samples import Batch, Samples
from ptqflow.graph.files import load_model, to_array_proto
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.quantizer.fitting.fit import fit
from ptqflow.quantizer.masks.ranges import with_masks
from ptqflow.transforms.normalize import normalize

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def most_integer(model, feeds, targets=("x86", "qnn", "rknn", "npu", "tensorrt", "openvino")):
    """Return each target's assignment and SQNR, with no solver to move nodes to float."""
    model, original, results = normalize(load_model(model)), model, {}
    samples = Samples.write(Batch(feed, [""], [None]) for feed in feeds[:32])
    observed = measure(model, samples, ["CPUExecutionProvider"])
    options = QuantizeOptions(mode="static", method="minmax")
    for name in targets:
        target = TARGETS[name]
        statistics = with_masks(model.graph, observed, target)
        assignment = assign(model, target, options, statistics)
        quantized = to_array_proto(
            write_qdq(model, fit(model, assignment, statistics, target, options))
        )
        results[name] = assignment, sqnr(original, quantized, feeds[32:], fuse=False)
    return results


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_leaves_padding_out(spelling, is_padded):
    model, feeds = encoder(spelling, is_padded)
    results = (
        most_integer(model, feeds, ("qnn", "npu")) if is_padded else most_integer(model, feeds)
    )
    assert not {target: db for target, (_, db) in results.items() if not db > 25}
    # A bias of all zeros shows neither its sign nor its size, and a MatMul has no known bounds.
    is_known = spelling != "an outer product" and (is_padded or spelling != "given as a bias")
    assert results["qnn"][0]["weights"].precision == ("integer" if is_known else "float")


@pytest.mark.parametrize(
    ("use", "dtype"),
    [*((use, np.int64) for use in OTHER_USES), (max_pooling, np.float32), (max_pooling, bool)],
)
def test_other_uses_of_a_mask_that_was_all_ones(use, dtype):
    results = most_integer(*masked_net(lambda net: net.linear(use(net), 32, 32), False, dtype))
    assert not {target: db for target, (_, db) in results.items() if not db > 20}


@pytest.mark.parametrize(
    ("target", "spelling", "is_padded"),
    [
        ("qnn", "times -10000", False),
        ("qnn", "subtracted", True),
        ("rknn", "masked_fill", False),
        ("npu", "times the lowest float", True),
    ],
)
def test_the_solver_and_refinement_keep_a_mask(target, spelling, is_padded):
    model, feeds = encoder(spelling, is_padded)
    quantized = ptqflow.quantize(model, feeds[:32], target=target).mod
    assert sqnr(model, quantized, feeds[32:], fuse=False) > 28


@pytest.mark.parametrize(
    ("target", "bias"), [("qnn", masked_fill), ("qnn", with_position_bias), ("npu", masked_fill)]
)
def test_a_mask_reaches_a_subgraph(target, bias):
    model, feeds = masked_net(in_a_branch(bias), False)
    module = ptqflow.quantize(model, feeds[:32], target=target, effort="fast", operators=ALL_STATIC)
    assert 25 < sqnr(model, module.mod, feeds[32:], fuse=False) < 60


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_makes_no_nan_of_a_text_that_is_all_padding(dtype, has_data):
    model, feeds = masked_net(lambda net: attention(net, net.x, times(LOWEST)), False)
    data = feeds[:8] if has_data else None
    module = ptqflow.quantize(model, data, mode="float", float_dtype=dtype)
    feed = feeds[0] | {"mask": np.zeros((1, TOKENS), np.int64)}
    (got,) = module.get_inference_function()(*feed.values()).values()
    np.testing.assert_allclose(got.reshape(-1), run(model, [feed])[0], atol=0.05)


def test_padding_may_move_tokens_to_positions_that_calibration_never_saw():
    model, feeds = masked_net(rotary_positions, False)
    del model.graph.value_info[:]
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[1].dim_param = "tokens"
    feeds[:32] = [{name: array[:, :6] for name, array in feed.items()} for feed in feeds[:32]]
    assert all(db > 28 for _, db in most_integer(model, feeds, ("qnn", "rknn", "npu")).values())
