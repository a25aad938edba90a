"""A .tflite file from the command and the library, and the evidence from LiteRT's interpreter."""

import json
import sys

import numpy as np
import onnx
import pytest
from detector_nets import yolov8
from litert_use import predictor
from nets import EXAMPLE, FASHION, Net, residual_net, run

import ptqflow
from ptqflow.cli import main
from ptqflow.evaluation.table import format_table
from ptqflow.export.gate import judge
from ptqflow.export.options import ExportOptions
from ptqflow.utils.errors import InputError

# Vela starts only where a test asks for it, without a network.
QUICK = {"runtime": "simulation", "latency_runs": 3}


def quantized(net, model, feeds=None):
    return ptqflow.quantize(model, feeds or net.feeds(8), target="litert", effort="fast")


def sqnr_db(wanted, got):
    return 10 * np.log10(np.square(wanted).sum() / np.square(wanted - got).sum())


def test_the_command_takes_the_target_from_the_name_and_prints_code_that_works(tmp_path, capsys):
    settings = "quantize.effort=fast evaluate.runtime=simulation evaluate.latency_runs=3".split()
    settings.append("data.max_calibration=24")
    command = ["quantize", str(EXAMPLE), str(FASHION / "calibration"), "--recipe=fashion"]
    main([*command, "-o", str(tmp_path / "m.tflite"), *(f"-S{entry}" for entry in settings)])
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["m.tflite", "m.tflite.json", "m.tflite.md"]
    assert (tmp_path / "m.tflite.md").read_text() in capsys.readouterr().out

    images = ptqflow.data.list_images(FASHION / "evaluation")[::100]
    (wanted,) = run(EXAMPLE, list(ptqflow.CalibrationReader(EXAMPLE, images, "fashion")))
    predict = predictor(tmp_path / "m.tflite.md")
    got = [predict(ptqflow.data.read_image(path)[None, ..., :1])[0] for path in images]
    assert sqnr_db(wanted, np.reshape(got, wanted.shape)) > 25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o m.tflite --target x86", "Only target litert gives a .tflite file"),
        ("-o m.onnx --target litert", "ends in .tflite"),
        ("-o taken.tflite", "taken.tflite.json exists"),
    ],
)
def test_the_command_refuses_before_it_reads_data(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.tflite.json").write_text("mine")
    with pytest.raises(SystemExit) as stop:
        main(["quantize", str(EXAMPLE), "no such data", *arguments.split()])
    assert message in f"{stop.value}{capsys.readouterr().err}"
    assert [path.name for path in tmp_path.iterdir()] == ["taken.tflite.json"]


def test_inspect_names_an_operator_that_is_lacking(tmp_path, capsys):
    net = Net()
    onnx.save(net.model(net.op("Acos", net.stem(), name="angle")), tmp_path / "m.onnx")
    main(["inspect", str(tmp_path / "m.onnx"), "--target", "litert"])
    assert "no integer operator for Acos (angle)" in capsys.readouterr().out


def test_the_scores_and_size_are_the_files_and_a_plan_recovers_it(tmp_path):
    net, model = yolov8()
    module, feeds = quantized(net, model), net.feeds(4)
    module.export(tmp_path / "m")
    figures = module.evaluate(feeds, report=tmp_path / "report.html", **QUICK)
    page, content = (tmp_path / "report.html").read_text(), (tmp_path / "m.tflite").read_bytes()
    assert "left to the application" in page and "Where the time goes" not in page
    predict, (wanted,) = predictor(tmp_path / "m.tflite.md"), run(model, feeds)
    got = np.array([predict(feed["x"].transpose(0, 2, 3, 1)) for feed in feeds])
    wanted = wanted.reshape(got.shape)
    parts = (np.s_[..., :4, :], np.s_[..., 4:, :])
    worst_db = min(sqnr_db(wanted[part], got[part]) for part in parts)
    assert figures["sqnr_db"] == pytest.approx(worst_db, abs=1e-3)
    assert figures["size_mb"] == len(content) / 1e6 and figures["latency_is_host_only"]
    assert figures["runtime"]["simulated_sqnr_db"] == pytest.approx(worst_db, abs=1)
    assert "The last steps (Concat) are left to your code" in format_table(figures)
    assert judge(figures, ExportOptions(min_sqnr_db=99)).cure.startswith("Give more calibration")

    module.save_plan(tmp_path / "plan")
    ptqflow.recover(model, tmp_path / "plan").export(tmp_path / "again.tflite", integer_io=True)
    assert (tmp_path / "again.tflite").read_bytes() == content
    with pytest.raises(InputError, match="takes no encrypt_password"):
        module.export(tmp_path / "secret.tflite", encrypt_password="word")
    assert not list(tmp_path.glob("secret*"))


def test_each_size_and_batch_is_evaluated_and_one_is_exported(tmp_path):
    net = Net((3, "height", "width"))
    model = net.model(net.conv(net.stem(), 8, 3))
    shapes = (1, 3, 8, 8), (3, 3, 6, 10), (2, 3, 8, 8)
    feeds = [{"x": net.rng.uniform(-1, 1, shape).astype(np.float32)} for shape in shapes]
    module = quantized(net, model, feeds)
    assert module.evaluate(feeds, **QUICK)["sqnr_db"] > 30
    with pytest.raises(InputError, match="input_shapes"):
        module.export(tmp_path / "m.tflite")
    module.export(tmp_path / "m.tflite", input_shapes=[[1, 3, 4, 20]])
    (port,) = json.loads((tmp_path / "m.tflite.json").read_text())["inputs"]
    assert (port["shape"], port["onnx_axes"]) == ([1, 4, 20, 3], [0, 2, 3, 1])


@pytest.mark.full
def test_vela_estimates_the_memory_and_time_of_the_chosen_npu(tmp_path):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec unshare -rn "{sys.executable}" "$@"'
    )
    python.chmod(0o755)
    net, model = residual_net()
    module, options = quantized(net, model), {"runtime_python": str(python), "latency_runs": 3}
    small, large = (
        module.evaluate(net.feeds(2), accelerator=name, **options)
        for name in ("ethos-u55-32", "ethos-u55-256")
    )
    assert "Operators on NPU (%)                   100  ethos-u55-32" in format_table(small)
    small, large = small["runtime"]["chip"], large["runtime"]["chip"]
    # The largest activation alone has 32 x 12 x 12 bytes.
    assert 4.5 <= small["sram_kib"] < 30 and small["estimated_ms"] > large["estimated_ms"] > 0


def test_a_stateful_model_carries_its_state_in_the_interpreter():
    net = Net((8,), batch=1)
    state = net.op("Add", net.linear(net.x, 8, 8), net.input("state", (1, 8)))
    state = net.op("Tanh", state, name="next")
    model, frames = net.model(net.linear(state, 8, 4), state), net.rng.normal(size=(4, 12, 1, 8))
    streams = [{"x": np.float32(stream)} for stream in frames]
    options = {"states": {"next_0": "state"}, "target": "litert", "effort": "fast"}
    figures = ptqflow.quantize(model, streams, **options).evaluate(streams, **QUICK)
    assert figures["longest_sequence"] == 12
    assert figures["one_step_sqnr_db"] > figures["sqnr_db"] > 25
