"""LSTM, GRU and RNN, and models that stream."""

import numpy as np
import onnx
import pytest
from nets import Net, decibels, kernels, precisions, recovered, session, size_share, sqnr

import ptqflow
from ptqflow.cli import main
from ptqflow.quantizer import main as quantizer
from ptqflow.quantizer.splits import count_independent

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
WIDTH = 96


def cell(net, kind, x, *states, directions=1, outputs=2, **attributes):
    shape = (directions, GATES[kind] * WIDTH, WIDTH)
    weights = [net.normal(*shape, spread=0.8 * WIDTH**-0.5) for _ in "WR"]
    inputs = x, *weights, net.normal(directions, 2 * shape[1], spread=0.1), "", *states
    return net.op(kind, *inputs, hidden_size=WIDTH, outputs=outputs, name="cell", **attributes)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_recurrent_layers_shrink_by_default(kind, direction, tmp_path):
    net = Net((1, WIDTH), batch=20)
    y, _ = cell(net, kind, net.x, directions=1 + (direction != "forward"), direction=direction)
    model = net.model(y)
    module = ptqflow.quantize(model, net.feeds())
    assert precisions(module) == {"cell": "dynamic" if kind == "LSTM" else "weights"}
    assert kernels(module.mod)["DynamicQuantizeLSTM"] == (kind == "LSTM")
    assert size_share(module.mod, model) < 0.3 and sqnr(model, module.mod, net.feeds()) > 32
    assert recovered(module, model, tmp_path)


def test_an_lstm_whose_input_would_not_survive_rounding_gets_weights_only():
    net = Net((1, WIDTH), batch=20)
    loud = np.where(np.arange(WIDTH), 1, 3000)
    model = net.model(cell(net, "LSTM", net.op("Mul", net.x, net.const(loud)))[0])
    weight = next(t for t in model.graph.initializer if len(t.dims) == 3)
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * (loud == 1)).tobytes()
    module = ptqflow.quantize(model, net.feeds())
    assert precisions(module) == {"cell": "weights"} and sqnr(model, module.mod, net.feeds()) > 35


def detector():
    """Its state leaks slowly, so that errors build up."""
    net = Net((WIDTH,), batch=1)
    state = net.input("state", ("batch", WIDTH))
    kept = net.op("Mul", state, net.const(0.98))
    after = net.op("Add", kept, net.op("Tanh", net.linear(net.x, WIDTH, WIDTH)))
    model = net.model(net.linear(after, WIDTH, 8), after)
    return net, model, {after: "state"}


def streamed(model, frames):
    loaded, state, results = session(model), np.zeros((1, WIDTH), np.float32), []
    for frame in frames:
        y, state = loaded.run(None, {"x": frame[None], "state": state})
        results.append((y, state))
    return [np.array(output) for output in zip(*results, strict=True)]


def test_states_are_carried_through_whole_sequences(tmp_path):
    net, model, states = detector()
    *calibration, first, second = net.rng.uniform(-1, 1, (6, 60, WIDTH)).astype(np.float32)
    module = ptqflow.quantize(model, calibration, states=states)
    figures = module.evaluate([first, second], latency_runs=2)
    runs = [
        [
            np.concatenate(parts)
            for parts in zip(streamed(m, first), streamed(m, second), strict=True)
        ]
        for m in (model, module.mod)
    ]
    assert figures["sqnr_db"] == pytest.approx(min(map(decibels, *runs)), abs=0.01)
    assert figures["longest_sequence"] == 60
    assert figures["one_step_sqnr_db"] > figures["sqnr_db"] > 25
    assert recovered(module, model, tmp_path)


def test_the_floor_is_judged_on_a_whole_sequence_as_one_sample(monkeypatch):
    net, model, states = detector()
    judged, honest = [], quantizer.make_goal
    monkeypatch.setattr(
        quantizer, "make_goal", lambda *given: judged.append(given[-1]) or honest(*given)
    )
    sequences = list(net.rng.uniform(-1, 1, (2, 40, WIDTH)).astype(np.float32))
    module = ptqflow.quantize(model, sequences, states=states)
    samples = judged[0].reference.samples
    assert module.summary["check"]["samples"] == 10 and len(samples) == 80
    assert count_independent(samples) == 2


def test_the_command_streams_a_folder_of_frames_in_counting_order(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net, model, states = detector()
    onnx.save(model, "m.onnx")
    (tmp_path / "frames").mkdir()
    frames = net.rng.uniform(-1, 1, (80, WIDTH)).astype(np.float32)
    for number, frame in enumerate(frames):
        np.save(f"frames/{number}.npy", frame)
    setting = f"model.states.{next(iter(states))}=state"
    main(["quantize", "m.onnx", "frames", "-o", "out.onnx", "-S", setting])
    text = capsys.readouterr().out
    wanted = min(
        map(decibels, *(streamed(onnx.load(m), frames[40:]) for m in ("m.onnx", "out.onnx")))
    )
    assert float(text.split("Output SQNR (dB)")[1].split()[0]) == pytest.approx(wanted, abs=0.06)
    assert "for up to 40 frames" in text and "a drift of" in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"states": {"state": "x"}}, "outputs to inputs, not the other way"),
        ({"states": {"Add4_0": "cache"}}, "no input of the model"),
        ({"states": {"Add6_0": "state"}}, "cannot take it"),
        ({"states": "state"}, "a mapping by name"),
        ({"pin": {"rate": 1}}, "no input of the model"),
        ({"pin": {"state": "loud"}}, "Give a number"),
        ({"pin": {"state": [1, 2]}}, "Give a number"),
        ({"pin": {"state": 0, "x": 0}}, "no input for data"),
    ],
)
def test_wrong_states_and_pins_are_named(settings, message):
    net, model, _ = detector()
    with pytest.raises(ptqflow.InputError, match=message):
        ptqflow.quantize(model, net.feeds(), **settings)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_state_with_two_free_sizes_starts_from_the_one_in_the_data(is_stacked):
    net = Net((WIDTH,), batch="batch")
    state = net.input("state", ("layers", "batch", WIDTH))
    after = net.op("Tanh", net.op("Add", state, net.linear(net.x, WIDTH, WIDTH)))
    model, settings = net.model(after), {"states": {after: "state"}, "effort": "fast"}
    frames, first = net.feeds(20), {"state": np.full((3, 1, WIDTH), 0.5, np.float32)}
    stacked = {"x": np.concatenate([frame["x"] for frame in frames])} | first
    data = stacked if is_stacked else [frames[0] | first, *frames[1:]]
    samples = ptqflow.quantize(model, data, **settings)._samples
    loaded, wanted = session(model), first["state"]
    for frame, batch in zip(frames, samples, strict=True):
        np.testing.assert_allclose(batch.feed["state"], wanted, atol=1e-6, strict=True)
        (wanted,) = loaded.run(None, frame | {"state": wanted})
    with pytest.raises(ptqflow.InputError, match="sizes that the model does not determine"):
        ptqflow.quantize(model, frames, **settings)
