"""Optimum and onnxruntime-genai load the command's result by its folder's name, and run it."""

import json
import shutil
import subprocess
from pathlib import Path

import folder_nets as nets
import pytest
from chip_nets import python_of
from nets import decibels

from ptqflow.cli import main

pytestmark = pytest.mark.full

INT4 = "-Squantize.mode=weights", "-Squantize.weight_dtype=int4"
# Each folder's maker, if Optimum does not export it, its settings, and its lowest SQNR.
CASES = {
    "bart": (None, (), 20),
    "llama": (None, (), 20),
    "whisper": (lambda folder: nets.whisper(folder, tied=True), (), 20),
    "unmerged": (lambda folder: nets.t5(folder, merged=False), (), 20),
    "genai": (nets.genai, (), 20),
    # Random weights keep about 20 dB a layer in 4 bits, and ten layers' errors add up.
    "genai-int4": (nets.genai, INT4, 7),
    "web": (lambda folder: nets.as_web(nets.embedder(folder)), (), 25),
}


def in_loaders(*words):
    script = Path(__file__).with_name("loaders.py")
    subprocess.run([python_of("loaders"), script, *words], check=True)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The outputs of each float folder and of its result. PyTorch is imported only twice."""
    root, folders = tmp_path_factory.mktemp("loaders"), {}
    texts, recordings = nets.write_texts(root / "texts"), nets.write_recordings(root / "sounds")
    in_loaders("export", root)
    for name, (make, settings, _) in CASES.items():
        source, out = folders[name] = root / name, root / f"{name}-quantized"
        if make:
            make(source)
        else:
            for file in nets.t5(root / "tokenizer").glob("tokenizer*"):
                shutil.copy(file, source)
        data = recordings if name == "whisper" else texts
        words = [source, data, "-o", out, "--effort", "fast", "--max-drop", "100", *settings]
        main(["quantize", *map(str, words), "-Sevaluate.latency_runs=2", "--min-sqnr-db", "5"])
    requests = nets.texts(3, seed=1), sorted(map(str, recordings.glob("*.wav")))[:3]
    (root / "requests.json").write_text(json.dumps(requests))
    every = [folder for pair in folders.values() for folder in pair]
    in_loaders("run", root / "requests.json", root / "results.json", *every)
    found = json.loads((root / "results.json").read_text())
    return {name: [found[str(folder)] for folder in pair] for name, pair in folders.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_library_gives_nearly_the_float_folders_outputs(name, results):
    # Equal outputs would mean that the library had found a float model.
    assert CASES[name][2] < decibels(*results[name]) < 70
