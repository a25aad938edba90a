import io
import pickle
import zipfile

import onnx
import onnx_ir as ir
import pytest
from nets import EXAMPLE, residual_net, sqnr

import ptqflow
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
    monkeypatch.setattr(files, "LARGEST_EMBEDDED_BYTES", 0)
    monkeypatch.setattr("ptqflow.runtime.session.LARGEST_SERIALIZED_BYTES", 0)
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
    monkeypatch.setattr("ptqflow.runtime.session.LARGEST_SERIALIZED_BYTES", 1)
    monkeypatch.setattr(ir, "save", lambda *a, save=ir.save, **k: saved.append(save(*a, **k)))
    ptqflow.ONNXModule(model).get_inference_function()(net.feeds(1)[0]["x"])
    assert not saved
    Session(files.load_model(model))
    assert saved
