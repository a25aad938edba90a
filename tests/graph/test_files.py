import copy
import io
import itertools
import os
import pickle
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from nets import EXAMPLE, Net, residual_net, sqnr

import ptqflow
from ptqflow.cli import main
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.graph import files
from ptqflow.runtime.session import Session


def archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr("data.pkl", "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no ONNX graph"),
        (EXAMPLE.read_bytes()[:5000], "damaged"),
        (b"<html>404</html>", "not an ONNX model"),
        (archive(), "zip archive"),
        (pickle.dumps({}), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "truncated", "text", "zip", "pickle", "pointer"],
)
def test_foreign_files_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ptqflow.InputError, match=cause):
        ptqflow.ONNXModule(tmp_path / "model.onnx")


@pytest.fixture
def external(tmp_path):
    (tmp_path / "inner").mkdir()
    path = tmp_path / "inner/model.onnx"
    onnx.save(
        residual_net()[1], path, save_as_external_data=True, location="weights", size_threshold=0
    )
    return path


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, way):
    outside = (external.parent / "weights").rename(external.parent.parent / "weights")
    if way == "link":
        (external.parent / "weights").symlink_to(outside)
    else:
        model = onnx.load(external, load_external_data=False)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = "../weights" if way == "relative" else str(outside)
        external.write_bytes(model.SerializeToString())
    with pytest.raises(ptqflow.InputError, match="outside its own folder"):
        ptqflow.ONNXModule(external)


def test_short_external_data_is_refused(external):
    (external.parent / "weights").write_bytes(b"1234")
    with pytest.raises(ptqflow.InputError, match="missing or cut short"):
        ptqflow.ONNXModule(external)


def test_a_model_past_the_size_limit_is_written_with_external_data(external, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_EMBEDDED_BYTES", 0)
    monkeypatch.setattr("ptqflow.runtime.session.MAX_SERIALIZED_BYTES", 0)
    before, feeds = files.hash_model(external), residual_net()[0].feeds()
    ptqflow.quantize(external, feeds).export(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").exists()
    assert sqnr(external, tmp_path / "out.onnx", feeds) > 35
    assert files.hash_model(external) == before


def test_hub_addresses_fetch_the_model_and_its_data(external, tmp_path, monkeypatch):
    asked = []

    def download(repository, member, revision, local_dir):
        asked.append((repository, member, revision))
        (local_dir / member).parent.mkdir(parents=True, exist_ok=True)
        (local_dir / member).write_bytes((tmp_path / member).read_bytes())
        return local_dir / member

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert ptqflow.ONNXModule("hf://me/net@v1/inner/model.onnx").mod.graph.initializer[0].raw_data
    assert asked == [("me/net", "inner/model.onnx", "v1"), ("me/net", "inner/weights", "v1")]
    with pytest.raises(ptqflow.InputError, match="cannot be downloaded"):
        ptqflow.ONNXModule("hf://me/net/absent.onnx")


def test_only_the_engines_sessions_load_a_middling_model_from_a_file(monkeypatch):
    net, model = residual_net()
    saved = []
    monkeypatch.setattr("ptqflow.runtime.session.MAX_SERIALIZED_BYTES", 1)
    monkeypatch.setattr(ir, "save", lambda *a, save=ir.save, **k: saved.append(save(*a, **k)))
    ptqflow.ONNXModule(model).get_inference_function()(net.feeds(1)[0]["x"])
    assert not saved
    Session(files.load_model(model))
    assert saved


def in_hub_cache(external, cache, is_shared):
    """The model as links into its repository's blobs, which may be links into a shared store."""
    repository = cache / "models--me--net"
    folder = repository / "snapshots/5e5e/onnx"
    (external.parent / "config.json").write_text('{"id2label": {"0": "cat", "1": "dog"}}')
    for number, file in enumerate(sorted(external.parent.iterdir())):
        links = [folder / file.name, repository / f"blobs/{9 - number}"]
        links += [cache / f"blobs/{number}{number}/content"] * is_shared
        for path in links:
            path.parent.mkdir(parents=True, exist_ok=True)
        links[-1].write_bytes(file.read_bytes())
        for link, target in itertools.pairwise(links):
            link.symlink_to(os.path.relpath(target, link.parent))
    return folder / external.name


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_model_in_hugging_faces_cache_is_the_same_as_its_copy(external, tmp_path, is_shared):
    linked, feeds = in_hub_cache(external, tmp_path / "hub", is_shared), residual_net()[0].feeds(16)
    assert files.hash_model(linked) == files.hash_model(external)
    assert ModelConfig(linked).classes.names == ["cat", "dog"]
    module, copied = (ptqflow.quantize(path, feeds, effort="fast") for path in (linked, external))
    assert module.mod == copied.mod
    np.save(tmp_path / "x.npy", np.concatenate([feed["x"] for feed in feeds]))
    paths = [str(linked), str(tmp_path / "x.npy"), "-o", str(tmp_path / "out.onnx")]
    main(["quantize", *paths, "--effort", "fast", "-S", "evaluate.latency_runs=2"])
    assert sqnr(external, tmp_path / "out.onnx", feeds) > 25


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_the_cache_opens_no_way_to_other_files(external, tmp_path, way):
    linked = in_hub_cache(external, tmp_path / "hub", is_shared=False)
    blob = (linked.parent / "weights").resolve()
    if way == "link":
        blob.unlink()
        blob.symlink_to(external.parent / "weights")
    else:
        model = onnx.load(linked, load_external_data=False)
        location = os.path.relpath(blob, linked.parent) if way == "relative" else str(blob)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        linked.write_bytes(model.SerializeToString())
    with pytest.raises(ptqflow.InputError, match="outside its own folder"):
        ptqflow.ONNXModule(linked)


@pytest.mark.parametrize("in_function", [False, True])
def test_constant_nodes_may_have_external_data(tmp_path, monkeypatch, in_function):
    monkeypatch.setattr("ptqflow.runtime.session.MAX_SERIALIZED_BYTES", 0)
    net = Net((64,))
    weight = onnx.numpy_helper.from_array(net.rng.normal(size=(64, 64)).astype("f"), "weight")
    constant = net.op("Constant", value=weight)
    model = net.model(net.op("MatMul", net.x, constant))
    if in_function:
        nodes, opsets = net.nodes[:1], model.opset_import[:1]
        model.functions.append(onnx.helper.make_function("me", "W", [], [constant], nodes, opsets))
        model.graph.node[0].CopyFrom(onnx.helper.make_node("W", [], [constant], domain="me"))
        model.opset_import.append(onnx.helper.make_opsetid("me", 1))
    path, feeds = tmp_path / "model.onnx", net.feeds(16)
    onnx.save(copy.deepcopy(model), path, save_as_external_data=True, convert_attribute=True)
    assert len(files.model_files(path)) == 2
    assert sqnr(model, ptqflow.quantize(path, feeds, effort="fast").mod, feeds) > 30
    ptqflow.ONNXModule(path).export(tmp_path / "copy.onnx")
    assert str(tmp_path).encode() not in (tmp_path / "copy.onnx").read_bytes()
