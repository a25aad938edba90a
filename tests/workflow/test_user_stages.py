"""A model or data that the user's own DVC stages make."""

from pathlib import PurePosixPath

import onnx
import pytest

from ptqflow.workflow.stages.configure import overlap

STAGES = """
  train:
    cmd: python train.py
    deps: [train.py]
    outs: [trained.onnx]
  gather:
    cmd: cp -r data/fashion/calibration gathered
    deps: [data/fashion/calibration]
    outs: [gathered]
  unrelated:
    cmd: exit 1
    outs: [nothing]

metrics:"""
TRAIN = """import onnx
model = onnx.load("models/fashion.onnx")
model.doc_string = "first"
onnx.save(model, "trained.onnx")
print("Trained", model.doc_string)
"""


def test_they_are_made_first_and_once_also_in_a_temporary_experiment(quick):
    def exported():
        return onnx.load(quick.root / "models/export/model.onnx").doc_string

    quick.edit("dvc.yaml", "\nmetrics:", STAGES)
    (quick.root / "train.py").write_text(TRAIN)
    quick.edit("params.yaml", "path: models/fashion.onnx", "path: trained.onnx")
    quick.edit("params.yaml", "n: data/fashion/calibration", "n: gathered/*/*.png")
    output = quick.run("dvc", "repro", "preprocess")
    assert output.count("Trained first") == 1 and "unrelated" not in output
    quick.edit("dvc.yaml", "  unrelated:\n    cmd: exit 1\n    outs: [nothing]\n", "")
    quick.commit()

    quick.edit("train.py", "first", "second")
    output = quick.run("dvc", "exp", "run", "--temp", "--name", "again")
    assert output.count("Trained second") == 1 and "a second time" not in output
    quick.run("dvc", "exp", "apply", "again")
    assert exported() == "second"

    output = quick.run("dvc", "repro", "--force", "configure")
    assert "Trained second" in output and "under the `deps` of stage configure" in output

    quick.edit("train.py", "import onnx", "exit(3)")
    assert "DVC failed to reproduce 'train'" in quick.run("dvc", "repro", ok=False)
    assert exported() == "second" and (quick.root / "models/export/STALE.txt").exists()


@pytest.mark.parametrize(
    ("source", "out", "wanted"),
    [
        ("/p/models/best.onnx", "/p/models", True),
        ("/p/data", "/p/data/cats", True),
        ("/p/data/**/*.png", "/p/data/a/b", True),
        ("/p/a[1].onnx", "/p/a[1].onnx", True),
        ("/p/*.png", "/p/plots.json", False),
        ("/p/data", "/p/data2", False),
    ],
)
def test_an_input_and_an_out_overlap_if_one_can_lie_in_the_other(source, out, wanted):
    assert overlap(PurePosixPath(source).parts, PurePosixPath(out).parts) == wanted
