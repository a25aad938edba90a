"""An encoder-decoder's decoders: what is recorded for them, and how they are stored and run."""

from collections import Counter

import folder_nets
import numpy as np
import onnx
import pytest
from nets import all_nodes, decibels, kernels

import ptqflow
from ptqflow.core.plan import Plan
from ptqflow.data.checks import FEW_SAMPLES
from ptqflow.data.samples import Batch, Samples
from ptqflow.folders.open import open_folder
from ptqflow.folders.record import record
from ptqflow.folders.runners import runner_for

TEXTS = folder_nets.texts(24)
# Each decoder layer has six products for its own tokens and two in its MLP. Only the first step has
# the two that make the encoder's keys and values.
STEP_LAYERS = 8 * folder_nets.LAYERS + 1
FIRST_LAYERS = STEP_LAYERS + 2 * folder_nets.LAYERS


def requests_for(folder, data):
    feeds = ptqflow.CalibrationReader(folder.entry, data)
    return Samples.write(Batch(feed, [str(n)], [None]) for n, feed in enumerate(feeds))


def stored_matrices(path):
    graph = onnx.load(path).graph
    graphs = [graph, *(entry.g for node in all_nodes(graph) for entry in node.attribute)]
    arrays = (onnx.numpy_helper.to_array(tensor) for g in graphs for tensor in g.initializer)
    return [array for array in arrays if array.size >= folder_nets.WIDTH**2]


@pytest.mark.parametrize("merged", [True, False])
@pytest.mark.parametrize("count", [3, 24])
def test_each_request_is_recorded_once_and_few_steps_hold_a_cache(merged, count, tmp_path):
    folder = open_folder(folder_nets.t5(tmp_path / "float", merged=merged))
    requests, runner = requests_for(folder, TEXTS[:count]), runner_for(folder)
    recorded = record(folder, requests, tmp_path / "recorded")
    assert recorded.pop("encoder") is requests
    runs = [(g, b.feed) for g in recorded for b in Samples.open(tmp_path / "recorded" / g)]
    whole = [feed for _, feed in runs if not np.size(feed.get("past_key_values.0.decoder.key", []))]
    for feed, request in zip(whole, requests, strict=True):
        stepwise = runner.generate(request.feed).logits
        np.testing.assert_allclose(runner.run("decoder", feed)["logits"][0], stepwise, atol=1e-3)
    assert min(count, FEW_SAMPLES // 2) < len(runs) - count <= FEW_SAMPLES
    assert all(np.isfinite(runner.run(*run)["logits"]).all() for run in runs)


def test_a_language_model_is_calibrated_on_its_text_alone(tmp_path):
    folder = open_folder(folder_nets.decoder(tmp_path))
    requests = requests_for(folder, TEXTS[:2])
    assert record(folder, requests)["model"] is requests


def test_requests_that_end_at_once_still_give_a_merged_decoder_integer_steps(tmp_path):
    merged, unmerged = (folder_nets.t5(tmp_path / str(m), merged=m) for m in (True, False))
    settings = {"mode": "static", "exclude": ["encoder"], "effort": "fast", "max_new_tokens": 1}
    ptqflow.quantize(merged, TEXTS, **settings).export(tmp_path / "out")
    path = tmp_path / "out/decoder_model_merged.onnx"
    assert kernels(onnx.load(path))["MatMulIntegerToFloat"] == FIRST_LAYERS + STEP_LAYERS
    assert len(stored_matrices(path)) == FIRST_LAYERS + 1
    with pytest.raises(ptqflow.InputError, match="never reached decoder_with_past_model"):
        ptqflow.quantize(unmerged, TEXTS, **settings)


def test_a_merged_decoder_on_16_bits_for_a_chip_loads_in_onnx_runtime(tmp_path):
    settings = {
        "target": "qnn",
        "activation_dtype": "uint16",
        "effort": "fast",
        "max_new_tokens": 3,
    }
    module = ptqflow.quantize(folder_nets.t5(tmp_path), TEXTS[:8], exclude=["encoder"], **settings)
    assert kernels(module.graphs["decoder"].mod)["MatMulNBits"]


@pytest.mark.parametrize(
    ("family", "merged", "tied"),
    [("whisper", True, True), ("t5", False, False)],
)
def test_both_steps_run_integer_kernels_on_the_same_weights(family, merged, tied, tmp_path):
    root = getattr(folder_nets, family)(tmp_path / "float", merged=merged, tied=tied)
    data = TEXTS if family == "t5" else folder_nets.write_recordings(tmp_path / "data")
    module = ptqflow.quantize(root, data, mode="static", exclude=["encoder"], max_new_tokens=16)
    module.export(tmp_path / "out")
    before, after = open_folder(root), open_folder(tmp_path / "out")
    files = [path for name, path in after.graphs.items() if name != "encoder"]

    # The token table serves as the output layer, and only the positions have a table of their own.
    for path, layers in zip(files, (FIRST_LAYERS, STEP_LAYERS), strict=False):
        matrices = stored_matrices(path)
        assert len(matrices) == layers + 1 and {str(array.dtype) for array in matrices} == {"int8"}
        for side in "input", "output":
            graphs = (onnx.load(folder / path.name).graph for folder in (root, path.parent))
            assert len({str(getattr(graph, side)) for graph in graphs}) == 1
    loaded = sum((kernels(onnx.load(path)) for path in files), start=Counter())
    assert loaded["MatMulIntegerToFloat"] == FIRST_LAYERS + STEP_LAYERS
    biases = FIRST_LAYERS + STEP_LAYERS - 2 if family == "whisper" else 0
    assert loaded["DequantizeLinear"] == biases

    module.save_plan(tmp_path / "plan")
    ptqflow.recover(root, tmp_path / "plan").export(tmp_path / "again")
    assert all(p.read_bytes() == (tmp_path / "again" / p.name).read_bytes() for p in files)
    plans = [Plan.load(tmp_path / "plan" / name) for name in list(after.graphs)[1:]]
    first, later = plans[0].subgraphs.values() if merged else plans
    codes = [{w.qvalues.tobytes() for w in plan.layers.values()} for plan in (first, later)]
    assert first.rescales and codes[1] < codes[0]

    feed = requests_for(before, data)[0].feed
    _, tokens, wanted = runner_for(before).generate(feed, 16)
    got = [logits[-1] for logits in runner_for(after).force(feed, tokens)]
    assert decibels(np.array(wanted), np.array(got)) > 25
