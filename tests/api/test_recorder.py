"""`ptqflow.record` gives each model's feeds, however the pipeline runs its sessions."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from nets import residual_net, sqnr

import ptqflow
from ptqflow.cli.commands import main

ADD = "(float[n] file, float[m] past) => (float[n] y) {y = Add(file, file)}"


def model_bytes(graph=ADD):
    header = '<ir_version: 8, opset_import: ["": 18]> g '
    return onnx.parser.parse_model(header + graph).SerializeToString()


@pytest.fixture
def session():
    return ort.InferenceSession(model_bytes())


def feed_of(number, size=2, past=1):
    return {"file": np.full(size, number, np.float32), "past": np.ones(past, np.float32)}


def numbers(feeds):
    return [int(feed["file"][0]) for feed in feeds]


def test_a_pipeline_is_quantized_from_its_recording_and_from_the_saved_folder(tmp_path):
    net, model = residual_net()
    paths, feeds = [tmp_path / side / "net.onnx" for side in "ab"], net.feeds(24)
    for path in paths:
        path.parent.mkdir()
        onnx.save(model, path)
    first = ort.InferenceSession(paths[0])
    with ptqflow.record() as recording:
        second = ort.InferenceSession(str(paths[1]))
        for feed in feeds:
            first.run(None, feed)
        second.run(input_feed=feeds[0], output_names=None)
    found = [(f.name, f.model, f.runs, len(f)) for f in recording]
    assert found == [("net", paths[0], 24, 24), ("net_2", paths[1], 1, 1)]
    assert recording[first] is recording[paths[0]] is recording[str(paths[0])] is recording["net"]
    module = ptqflow.quantize(paths[0], recording[first], effort="fast")
    assert module.mod.graph == ptqflow.quantize(paths[0], feeds, effort="fast").mod.graph
    recording.save(tmp_path / "feeds")
    out = tmp_path / "int8.onnx"
    main(["quantize", str(paths[0]), str(tmp_path / "feeds/net"), "-o", str(out), "--effort=fast"])
    assert sqnr(model, onnx.load(out), feeds) > 25
    with pytest.raises(ptqflow.InputError, match="in use"):
        recording.save(tmp_path / "feeds")
    with pytest.raises(ptqflow.InputError, match="The recording has net"):
        recording["other.onnx"]


def test_every_way_to_run_is_seen_and_a_reused_buffer_is_copied(session):
    feed, binding, done = feed_of(0), session.io_binding(), threading.Event()
    buffer, values = feed["file"], {k: ort.OrtValue.ortvalue_from_numpy(a) for k, a in feed.items()}
    binds = [
        lambda: binding.bind_cpu_input("file", buffer),
        lambda: binding.bind_ortvalue_input("file", values["file"]),
        lambda: binding.bind_input("file", "cpu", 0, np.float32, (2,), buffer.ctypes.data),
        lambda: binding.bind_input("file", "cpu", 0, 1, [2], buffer_ptr=buffer.ctypes.data),
    ]
    with ptqflow.record() as recording:
        session.run(None, feed)
        buffer += 1
        session.run_with_ort_values(None, values)
        buffer[:] = 2
        binding.bind_cpu_input("past", feed["past"])
        # Each run overwrites its own input with twice its value.
        binding.bind_ortvalue_output("y", values["file"])
        for bind in binds:
            bind()
            session.run_with_iobinding(binding)
        options = ort.SessionOptions()
        options.intra_op_num_threads = 2
        twin = ort.InferenceSession(model_bytes(), options)
        twin.run_async(None, feed, lambda *_: done.set(), None)
        assert done.wait(60)
    assert numbers(recording[session]) == [0, 1, 2, 4, 8, 16, 32]
    assert recording[session].model.SerializeToString() == model_bytes()


def test_the_sample_is_even_seeded_and_bounded_and_has_the_rare_branch(session):
    def sample(**limits):
        with ptqflow.record(**limits) as recording:
            for number in range(600):
                session.run(None, feed_of(number, 2500, past=int(number != 300)))
        assert len(list(recording[session]._folder.iterdir())) == len(recording[session])
        return numbers(recording[session])

    kept = sample(max_runs=60)
    assert len(kept) == 60 and kept == sorted(kept) and 300 in kept
    assert all(12 <= count <= 28 for count in np.histogram(kept, 3, (0, 600))[0])
    assert sample(max_runs=60, seed=1) != kept
    small = sample(max_mb=0.2)
    assert len(small) == 19 and 300 in small and set(small) < set(kept)


def test_threads_share_a_recording_whose_files_end_with_it(session):
    with ptqflow.record(max_runs=50) as recording, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: session.run(None, feed_of(n))[0][0], range(400)))
    assert results == list(range(0, 800, 2))
    assert recording[session].runs == 400 and len(set(numbers(recording[session]))) == 50
    folder = recording[session]._folder
    del recording
    gc.collect()
    assert not folder.exists()


def test_everything_is_restored_and_a_failed_run_is_not_kept(session):
    classes = ort.InferenceSession, ort.IOBinding
    before = [dict(vars(owner)) for owner in classes]
    with pytest.raises(ValueError, match="past"), ptqflow.record() as recording:
        session.run(None, feed_of(1))
        with pytest.raises(ptqflow.InputError, match="already"), ptqflow.record():
            pass
        with pytest.raises(Exception, match="Invalid rank"):
            session.run(None, feed_of(2, (2, 2)))
        session.run(None, {"file": feed_of(3)["file"]})
    session.run(None, feed_of(4))
    assert numbers(recording[session]) == [1]
    assert [dict(vars(owner)) for owner in classes] == before
    with pytest.raises(ptqflow.InputError, match=r"C\+\+"), ptqflow.record():
        pass


def test_what_cannot_be_seen_is_refused_and_does_not_stop_the_pipeline(session, tmp_path):
    binding, feed = session.io_binding(), feed_of(1)
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    graphs = "(seq(float[n]) s) => (int64 y) {y = SequenceLength(s)}"
    graphs = graphs, "(string[n] s) => (string[n] y) {y = Identity(s)}"
    sequences, strings = (ort.InferenceSession(model_bytes(graph)) for graph in graphs)
    with ptqflow.record() as recording:
        session.run_with_iobinding(binding)
        assert sequences.run(None, {"s": list(feed.values())}) == [2]
        strings.run(None, {"s": np.array(["a", "bc"], object)})
    for refused, cause in (session, "bound before"), (sequences, "no tensor"):
        with pytest.raises(ptqflow.InputError, match=cause):
            list(recording[refused])
    assert [feed["s"].tolist() for feed in recording[strings]] == [["a", "bc"]]
    recording.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model_3"]
