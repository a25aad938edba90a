"""The gate passes only on samples that nothing was fitted to, and on runtimes that did run."""

import numpy as np
import onnx
import pytest
from nets import ALL_STATIC, Net, metadata, residual_net, session

import ptqflow
from ptqflow import InputError
from ptqflow.cli import main
from ptqflow.data.samples import Batch, Frame, Samples
from ptqflow.export.gate import check_gate, check_runtime
from ptqflow.export.options import ExportOptions

NET, MODEL = residual_net()
ROWS = np.concatenate([feed["x"] for feed in NET.feeds(40)])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.save("calibration.npy", ROWS[:20])

    def run(evaluation, *flags):
        flags += "--effort", "fast", "-Sevaluate.latency_runs=1", "--evaluation", evaluation
        main(["quantize", "m.onnx", "calibration.npy", "-o", "o.onnx", "--force", *flags])
        return capsys.readouterr().out

    return run


def test_samples_that_calibrated_are_not_evaluated(command):
    np.save("some.npy", ROWS[13:])
    assert " 20 samples;" in command("some.npy")


def test_one_source_for_both_is_split(command):
    assert " 10 samples;" in command("./calibration.npy")


def test_a_copy_of_the_calibration_data_is_refused(command, capsys, tmp_path):
    np.save("copy.npy", ROWS[:20][::-1])
    with pytest.raises(SystemExit):
        command("copy.npy")
    assert "would prove nothing" in capsys.readouterr().err and not (tmp_path / "o.onnx").exists()


def test_fixed_shapes_are_part_of_a_models_uuid(command):
    found = set()
    for shapes in ("[]", "[[1,3,12,12]]", "[[4,3,12,12]]"):
        command("calibration.npy", f"-Sexport.input_shapes={shapes}")
        found.add(metadata(onnx.load("o.onnx"))["ptqflow.uuid"])
    assert len(found) == 3


def test_a_recording_that_only_starts_like_a_calibrated_one_stays_whole():
    def recordings(*sequences):
        return Samples.write(
            Batch({"x": np.float32([level])}, [f"{n}"], [None], frame=Frame(n, step, {}))
            for n, levels in enumerate(sequences)
            for step, level in enumerate(levels)
        )

    unseen = recordings([0, 1, 2, 3], [0, 5, 6, 7]).apart_from(recordings([0, 1, 2]))
    assert unseen.names == ["1"] * 4


@pytest.mark.parametrize(
    ("kind", "found", "passes"),
    [
        ("runtime", {}, False),
        ("emulator", {"accepted": True}, False),
        ("build", {}, False),
        ("build", {"accepted": True}, True),
        ("emulator", {"accepted": True, "sqnr_db": 30, "simulated_sqnr_db": 31}, True),
    ],
)
def test_a_vendors_runtime_that_gave_no_result_closes_the_gate(kind, found, passes):
    figures = {"runtime": {"kind": kind, "name": "The runtime"} | found}
    if passes:
        check_runtime(figures, 3)
    else:
        with pytest.raises(InputError, match=r"no result in time.*\n.*runtime_seconds"):
            check_runtime(figures, 3)


def test_a_good_score_on_one_output_does_not_vouch_for_another():
    net = Net((16,))
    scores, phases = (
        net.linear(net.x, 16, 4),
        net.op("MatMul", net.x, net.normal(16, 64, spread=200)),
    )
    model, feeds = net.model(scores, net.op("Sin", phases)), net.feeds(96)
    labelled = [(feed, int(session(model).run(None, feed)[0].argmax())) for feed in feeds[32:]]
    module = ptqflow.quantize(model, feeds[:32], operators=ALL_STATIC, min_sqnr_db=None)
    figures = module.evaluate(labelled, latency_runs=1)
    assert figures["top1"] > 90 and not figures["near_chance"]
    with pytest.raises(InputError, match=r'output "Sin\w+" the SQNR is'):
        check_gate(figures, ExportOptions(max_drop=10))
