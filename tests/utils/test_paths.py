import pytest
from nets import residual_net

from ptqflow.graph.files import load_model, to_proto
from ptqflow.utils.paths import short_path, without_paths


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("/srv/customer/net.onnx", "net.onnx"),
        ("~/customer/pictures/", "pictures"),
        ("../../ada/own.py:score", "own.py:score"),
        ("C:\\Users\\Ada Byron\\net.onnx", "net.onnx"),
        ("\\\\host\\share\\net.onnx", "net.onnx"),
        ("/home/ada", "~"),
        ("data/pictures/*.png", "data/pictures/*.png"),
        ("hf://owner/repo/net.onnx", "hf://owner/repo/net.onnx"),
    ],
)
def test_a_path_outside_the_project_keeps_its_last_name(path, wanted):
    assert short_path(path) == wanted


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("trained on /projects/ada/coco.yaml", "trained on coco.yaml"),
        ("/home/ada/a.pt and /mnt/my runs/last", "a.pt and last"),
        ('{"data": "C:\\\\Users\\\\Ada Byron\\\\runs"}', '{"data": "runs"}'),
        ("from D:\\work\\net.pt, file:///tmp/ada/x.onnx", "from net.pt, file://x.onnx"),
        ("/data/acme/train, /scratch/ada/runs, D:\\acme\\runs", "train, runs, runs"),
        ("node /model.22/dfl/Conv_output_0 failed", None),
        ("AGPL-3.0 (https://example.com/home/license.html)", None),
        ("{0: 'cat/dog', 1: 'a / b'}", None),
        ('"A:\\n\\n{{ message.content }} \\\\s+\\\\S"', None),
    ],
)
def test_only_paths_are_cut_out_of_a_text(text, wanted):
    assert without_paths(text) == (wanted or text)


def test_a_loaded_model_keeps_no_folder_in_its_graphs_name_or_a_nodes_description():
    _, model = residual_net()
    model.graph.name, model.graph.node[0].doc_string = "/home/ada/net.pt", "from /home/ada/a.ckpt"
    assert b"/home" not in to_proto(load_model(model)).SerializeToString()
