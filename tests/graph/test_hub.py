"""The real client, against a Hub on loopback."""

import hashlib
import traceback
from urllib.parse import unquote

import onnx
import pytest
from mocks import answering
from nets import Net
from onnx import numpy_helper

from ptqflow import InputError
from ptqflow.graph.files import load_model, locate_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files, by the path of their address."""
    files = {}

    def answer(request):
        content = files.get(unquote(request.path))
        if content is None:
            refusal = f"Not for {request.headers['Authorization']}"
            return 404, b"", {"X-Error-Code": "RepoNotFound", "X-Error-Message": refusal}
        etag = hashlib.sha256(content).hexdigest()
        return 200, content, {"ETag": f'"{etag}"', "X-Repo-Commit": etag[:40]}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_TOKEN", "hf_Hunter2Hunter2")
    with answering(answer) as place:
        for name, value in {
            "ENDPOINT": f"http://{place}",
            "HUGGINGFACE_CO_URL_TEMPLATE": f"http://{place}/{{repo_id}}/resolve/{{revision}}/{{filename}}",
            "HF_HUB_CACHE": str(tmp_path / "theirs"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield files


ADDRESSES = {
    "me/net/m.onnx": "/me/net/resolve/main/m.onnx",
    "models/me/net/onnx/m.onnx": "/me/net/resolve/main/onnx/m.onnx",
    "datasets/me/net/m.onnx": "/datasets/me/net/resolve/main/m.onnx",
    "spaces/me/net@v1/m.onnx": "/spaces/me/net/resolve/v1/m.onnx",
    "me/net@v1/m.onnx": "/me/net/resolve/v1/m.onnx",
    "me/net@refs/pr/3/m.onnx": "/me/net/resolve/refs/pr/3/m.onnx",
    "me/net@refs/convert/onnx/m.onnx": "/me/net/resolve/refs/convert/onnx/m.onnx",
    "me/net@v1%2Fnew/m.onnx": "/me/net/resolve/v1/new/m.onnx",
    "me/net/m@2x é.onnx": "/me/net/resolve/main/m@2x é.onnx",
    # The Hub's parser refuses these two, but ptqflow's releases accept them.
    "me/old@/m.onnx": "/me/old/resolve/main/m.onnx",
    "model/net/m.onnx": "/model/net/resolve/main/m.onnx",
}


def test_each_address_gives_its_own_file(hub, tmp_path):
    hub.update({path: path.encode() for path in ADDRESSES.values()})
    fetched = [locate_model(f"hf://{address}") for address in ADDRESSES]
    assert [file.read_bytes().decode() for file in fetched] == list(ADDRESSES.values())
    # Earlier releases used this path too, so their downloads are reused.
    assert tmp_path / "cache/ptqflow/hub/me/net@v1/m.onnx" in fetched


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("", "no address"),
        ("net", "namespace/name"),
        ("me/net", "names no file"),
        ("datasets/me/net@v1", "names no file"),
        ("me/net/../m.onnx", "names no file"),
        ("me/net/a//m.onnx", "empty segments"),
        ("dataset/me/net/m.onnx", "must be plural"),
        ("buckets/me/net/m.onnx", "hf buckets cp"),
    ],
)
def test_a_bad_address_names_its_fault(address, cause, hub):
    with pytest.raises(InputError, match=cause):
        locate_model(f"hf://{address}")


def test_a_refusal_shows_no_token_even_in_its_traceback(hub, caplog):
    with pytest.raises(InputError, match="Not for Bearer") as caught:
        locate_model("hf://me/net/m.onnx")
    assert "unter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_the_data_of_a_constant_node_is_fetched_too(hub, tmp_path):
    net = Net(shape=(4,))
    constant = net.op("Constant", value=numpy_helper.from_array(net.feeds(1)[0]["x"], "w"))
    options = {"location": "m..data", "size_threshold": 0, "convert_attribute": True}
    model = net.model(net.op("Add", net.x, constant))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    for name in ("m.onnx", "m..data"):
        hub[f"/datasets/me/net/resolve/v1/onnx/{name}"] = (tmp_path / name).read_bytes()
    loaded = load_model("hf://datasets/me/net@v1/onnx/m.onnx")
    stored = loaded.graph[0].attributes["value"].as_tensor().tobytes()
    assert stored == (tmp_path / "m..data").read_bytes()
