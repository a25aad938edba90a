"""`ptqflow quantize` with a folder, and with no data."""

import folder_nets
import onnx
import pytest
from nets import EXAMPLE, FASHION, operators

from ptqflow.cli import main

QUICK = "-S", "quantize.effort=fast", "-S", "evaluate.latency_runs=2"


def run(*words):
    main(["quantize", *map(str, words)])


def refusal(capsys, *words):
    with pytest.raises(SystemExit):
        run(*words)
    return capsys.readouterr().err


def test_a_folder_comes_back_as_a_folder(tmp_path, capsys):
    folder_nets.whisper(folder := tmp_path / "float", tied=True)
    folder_nets.write_recordings(data := tmp_path / "recordings")
    words = folder, data, "-o", tmp_path / "out", *QUICK, "-S", "model.max_new_tokens=4"
    assert "was not exported" in refusal(capsys, *words, "--min-sqnr-db", 90)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "recordings"]

    run(*words, "-S", "data.evaluation_labels=none", "-S", "evaluate.decoded_samples=4")
    said = capsys.readouterr()
    assert "tokens a second" in said.out and "Decoding 4 of 6 samples" in said.err
    unopened = {"decoder_model.onnx", "decoder_with_past_model.onnx"}
    names = {path.name for path in folder.iterdir()} - unopened
    assert {path.name for path in (tmp_path / "out").iterdir()} == names
    assert "exists" in refusal(capsys, *words)

    main(["inspect", str(folder)])
    described = capsys.readouterr().out
    assert "encoder_model.onnx: " in described and "decoder_model_merged.onnx: " in described


@pytest.mark.parametrize(
    ("setting", "operator"),
    [("mode=dynamic", "DynamicQuantizeLinear"), ("mode=weights", "DequantizeLinear")],
)
def test_some_modes_need_no_data(tmp_path, capsys, setting, operator):
    folder_nets.embedder(tmp_path)
    run(tmp_path / "model.onnx", "-o", tmp_path / "out.onnx", "-S", f"quantize.{setting}")
    assert "Unchecked" in capsys.readouterr().err
    model = onnx.load(tmp_path / "out.onnx")
    assert {operator, "MatMulNBits"} & set(operators(model))
    assert model.ByteSize() < (tmp_path / "model.onnx").stat().st_size / 2


def test_without_calibration_data_the_evaluation_data_is_still_judged(tmp_path, capsys):
    words = EXAMPLE, "-o", tmp_path / "out.onnx", *QUICK
    assert "need calibration data" in refusal(capsys, *words)
    words += "-S", "quantize.mode=weights", "--recipe", "fashion"
    assert "nothing to measure" in refusal(capsys, *words, "--max-drop", 1)
    assert not list(tmp_path.iterdir())
    run(*words, "--evaluation", FASHION / "calibration")
    assert float(capsys.readouterr().out.split("Top-1 (%)")[1].split()[1]) > 88
