import subprocess
import sys
from importlib.metadata import version

import numpy as np
import onnx
import pytest
from nets import EXAMPLE, FASHION, Net, operators

from ptqflow.cli import main


def test_inspect_says_what_would_be_quantized_and_why_not_the_rest(tmp_path, capsys):
    net = Net()
    onnx.save(net.model(net.op("Softmax", net.conv(net.stem(), 8, 4))), tmp_path / "m.onnx")
    main(["inspect", str(tmp_path / "m.onnx")])
    text = capsys.readouterr().out
    for part in (
        '"x" (Nx3x12x12 float32)',
        "opset 17",
        "static integer: 2 Conv",
        "float: 1 Softmax (no integer kernel",
    ):
        assert part in text


def test_quantize_does_the_whole_job_with_no_project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = str(FASHION / "calibration")
    main(
        [
            "quantize",
            str(EXAMPLE),
            data,
            "-o",
            "out.onnx",
            "--recipe",
            "fashion",
            "-S",
            "quantize.effort=fast",
        ]
    )
    text = capsys.readouterr().out
    assert float(text.split("Top-1 (%)")[1].split()[1]) > 88
    assert "17 of 18 weighted layers" in text and "100 samples" in text
    assert [path.name for path in tmp_path.iterdir()] == ["out.onnx"]
    assert operators(onnx.load("out.onnx"))["QuantizeLinear"] > 18


def test_own_functions_prepare_and_score(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net = Net((4,))
    onnx.save(net.model(net.linear(net.x, 4, 3)), "m.onnx")
    (tmp_path / "rows").mkdir()
    for index, feed in enumerate(net.feeds(40)):
        np.savetxt(f"rows/{index}.dat", feed["x"])
    (tmp_path / "own.py").write_text(
        "import numpy\n"
        "def read(path): return numpy.loadtxt(path)\n"
        "def width(outputs): return next(iter(outputs.values())).shape[1]\n"
        "def total(predictions, labels): return sum(predictions) + labels[0].endswith('.dat')\n"
    )
    settings = [
        "preprocess.function=own.py:read",
        "task.postprocess=own.py:width",
        "task.metric=own.py:total",
    ]
    main(
        ["quantize", "m.onnx", "rows", "-o", "out.onnx", *(f"-S{setting}" for setting in settings)]
    )
    assert capsys.readouterr().out.split("Metric")[1].split()[:2] == ["61", "61"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "absent.onnx"], "does not exist"),
        (["quantize", str(EXAMPLE), ".", "-o", "out.onnx"], "holds no files"),
        (["quantize", str(EXAMPLE), str(FASHION), "-o", "out.onnx"], "fit its shapes: fashion"),
        (["quantize", str(EXAMPLE), str(FASHION), "-o", str(EXAMPLE), "--force"], "never written"),
    ],
)
def test_errors_are_two_lines_and_status_one(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as ended:
        main(arguments)
    error = capsys.readouterr().err.partition("error: ")[2]
    assert ended.value.code == 1 and cause in error and error.count("\n") == 2


def test_quantize_imports_none_of_the_pipelines_libraries(tmp_path):
    """They take seconds to import."""
    net = Net((4,))
    onnx.save(net.model(net.linear(net.x, 4, 3)), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", net.rng.normal(size=(32, 4)).astype(np.float32))
    code = """import sys, ptqflow.cli
ptqflow.cli.main(["quantize", "m.onnx", "x.npy", "-o", "out.onnx", "--report", "report.html"])
print(*sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    imported = set(output.splitlines()[-1].split())
    slow = "dvc hydra omegaconf mlflow sqlalchemy alembic matplotlib networkx pandas joblib"
    assert "onnxruntime" in imported and not imported & set(slow.split())


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"ptqflow {version('ptqflow')}\n"


def test_raw_pixels_are_refused_only_against_a_recipe_that_was_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net = Net()
    onnx.save(net.model(net.conv(net.stem(), 8, 4)), "m.onnx")
    np.save("x.npy", net.rng.integers(0, 256, (32, 3, 12, 12)).astype(np.float32))
    arguments = ["quantize", "m.onnx", "x.npy", "-o", "out.onnx", "--effort", "fast"]
    with pytest.raises(SystemExit):
        main([*arguments, "--recipe", "imagenet"])
    assert "normalized" in capsys.readouterr().err
    main(arguments)
    assert (tmp_path / "out.onnx").exists()
