"""Folders in the library: tiny exports with random weights, in each layout."""

import json

import folder_nets
import numpy as np
import onnx
import pytest

import ptqflow
from ptqflow import InputError

TEXTS = folder_nets.texts(24)


@pytest.fixture(scope="module")
def unmerged(tmp_path_factory):
    folder_nets.t5(folder := tmp_path_factory.mktemp("t5"), merged=False)
    module = ptqflow.ONNXModule(folder, max_new_tokens=6)
    module.calibrate(TEXTS)
    return folder, module


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}


def precisions(module):
    summaries = module.summary["graphs"].items()
    return {name: {x["precision"] for x in part["layers"].values()} for name, part in summaries}


def test_a_folder_is_exported_recovered_quantized_again_and_evaluated(unmerged, tmp_path):
    folder, _ = unmerged
    module = ptqflow.quantize(folder, TEXTS, max_new_tokens=6)
    module.export(tmp_path / "first")
    first = contents(tmp_path / "first")
    assert first.keys() == contents(folder).keys()
    assert all(len(first[n]) < (folder / n).stat().st_size / 2 for n in first if ".onnx" in n)

    module.save_plan(tmp_path / "plan")
    ptqflow.recover(folder, tmp_path / "plan").export(tmp_path / "recovered")
    assert contents(tmp_path / "recovered") == first

    module.quantize()
    figures = module.evaluate(folder_nets.texts(8, seed=1), latency_runs=2)
    assert figures["samples"] == 8 and 0 < figures["divergence"] < 0.05
    assert figures["size_mb"] * 1e6 == pytest.approx(
        sum(len(content) for name, content in first.items() if ".onnx" in name), rel=0.01
    )


def test_settings_reach_the_graphs_that_they_name(unmerged):
    module = unmerged[1].copy()
    module.quantize(effort="fast", exclude=["encoder"])
    chosen = precisions(module)
    assert chosen["encoder"] == {"float"} and chosen["decoder"] != {"float"}
    with pytest.raises(InputError, match="'encodr', which matches no node"):
        module.quantize(exclude=["encodr"])
    with pytest.raises(InputError, match="No layer can be quantized"):
        module.quantize(effort="fast", exclude=["*"])


def test_a_size_budget_is_for_all_graphs_together(unmerged, tmp_path):
    def size_mb(name, **options):
        module = unmerged[1].copy()
        module.quantize(effort="fast", min_sqnr_db=None, **options)
        module.export(tmp_path / name)
        return sum(file.stat().st_size for file in (tmp_path / name).glob("*.onnx")) / 1e6

    budget = 0.9 * size_mb("8 bits", mode="weights")
    assert 0.85 * budget < size_mb("mixed", budget_mb=budget) <= budget


def test_each_graph_can_be_run_alone(unmerged):
    module = ptqflow.quantize(unmerged[0], None, mode="weights")
    assert list(module.graphs) == ["encoder", "decoder", "decoder_with_past"]
    feed = np.array([[5, 9, 7, 1]]), np.ones((1, 4), np.int64)
    want, got = (
        m.graphs["encoder"].get_inference_function()(*feed)["last_hidden_state"]
        for m in (unmerged[1], module)
    )
    assert 0 < np.abs(got - want).max() < 0.05 * np.abs(want).max()
    with pytest.raises(InputError, match="the model has several: encoder, decoder"):
        module.get_inference_function()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pin": {"attention_mask": 1}}, "must keep the inputs that its library feeds"),
        ({"language": "de"}, "model.language is for Whisper"),
        ({"budget_drop": 1}, "budget_drop tunes one graph"),
    ],
)
def test_settings_that_need_one_file_are_refused(unmerged, options, cause):
    with pytest.raises(InputError, match=cause):
        ptqflow.quantize(unmerged[0], TEXTS[:4], max_new_tokens=2, **options)


def test_an_embedder_with_a_cache_is_no_language_model(tmp_path):
    folder = folder_nets.decoder(tmp_path / "float")
    model = onnx.load(folder / "model.onnx")
    head = model.graph.node.pop()
    model.graph.node.append(
        onnx.helper.make_node("Identity", head.input[:1], ["last_hidden_state"])
    )
    model.graph.output[0].name = "last_hidden_state"
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = folder_nets.WIDTH
    onnx.save(model, folder / "model.onnx")
    figures = ptqflow.quantize(folder, TEXTS, effort="fast").evaluate(TEXTS[:8], latency_runs=1)
    assert figures["cosine"] > 0.99 and list(figures["outputs"]) == ["last_hidden_state"]


def test_the_web_target_adds_each_dtype_under_its_own_name(tmp_path):
    folder_nets.embedder(folder := tmp_path / "float")
    for options in {}, {"mode": "weights", "weight_dtype": "int4"}:
        module = ptqflow.quantize(folder, TEXTS, target="web", min_sqnr_db=None, **options)
        module.export(tmp_path / "out")
    names = sorted(path.name for path in (tmp_path / "out/onnx").iterdir())
    assert names == ["model_q4.onnx", "model_quantized.onnx"]
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["transformers.js_config"]["dtype"] == "q8"
    with pytest.raises(InputError, match="takes no options"):
        module.export(tmp_path / "secret", encrypt_password="word")
    assert not (tmp_path / "secret").exists()
