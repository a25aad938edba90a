"""A model is evaluated only on samples that it was not calibrated on."""

import numpy as np
import onnx
import pytest
from nets import metadata, residual_net

from ptqflow.cli import main
from ptqflow.data.samples import Batch, Frame, Samples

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


def test_calibration_samples_are_not_evaluated(command):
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
    uuids = set()
    for shapes in ("[]", "[[1,3,12,12]]", "[[4,3,12,12]]"):
        command("calibration.npy", f"-Sexport.input_shapes={shapes}")
        uuids.add(metadata(onnx.load("o.onnx"))["ptqflow.uuid"])
    assert len(uuids) == 3


def test_a_recording_that_only_starts_like_a_calibrated_one_stays_whole():
    def recordings(*sequences):
        return Samples.write(
            Batch({"x": np.float32([level])}, [f"{n}"], [None], frame=Frame(n, step, {}))
            for n, levels in enumerate(sequences)
            for step, level in enumerate(levels)
        )

    unseen = recordings([0, 1, 2, 3], [0, 5, 6, 7]).apart_from(recordings([0, 1, 2]))
    assert unseen.names == ["1"] * 4
