"""Which files of a folder are read, and which the result holds."""

import json
import shutil
from pathlib import Path

import folder_nets
import onnx
import pytest
from folder_nets import as_sentence_model, as_web, decoder, embedder, genai, t5

from ptqflow import InputError
from ptqflow.folders.open import folder_files, is_folder, open_folder
from ptqflow.folders.write import write_folder
from ptqflow.graph import files

TOKENIZER = {"tokenizer.json", "tokenizer_config.json"}
MERGED = ["encoder_model.onnx", "decoder_model_merged.onnx"]
STRAYS = """.env .git/config .cache/huggingface/token data/texts.txt notes.txt secrets.json train.py
model.safetensors pytorch_model.bin openvino/openvino_model.xml ort_config.json""".split()


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def content(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def rewrite(source, out, **options):
    folder = open_folder(source)
    models = {name: files.load_model(path) for name, path in folder.graphs.items()}
    write_folder(folder, models, out, **options)
    return content(out)


def edit(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    return path.parent


def web_settings(folder):
    return json.loads((folder / "config.json").read_text())["transformers.js_config"]


def renamed(folder, **names):
    for old, new in names.items():
        (folder / f"{old}.onnx").rename(folder / f"{new}.onnx")
    return folder


def without(folder, *patterns):
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        path.unlink()
    return folder


def reranker(folder):
    return edit(as_web(embedder(folder)) / "config.json", {"sentence_transformers": {}})


@pytest.mark.parametrize(
    ("make", "layout", "kind", "graphs"),
    [
        (folder_nets.whisper, "optimum", "encoder-decoder", MERGED),
        (
            lambda folder: t5(folder, merged=False),
            "optimum",
            "encoder-decoder",
            ["encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"],
        ),
        (decoder, "optimum", "decoder", ["model.onnx"]),
        (genai, "genai", "decoder", ["model.onnx"]),
        (
            lambda f: renamed(without(embedder(f), "*.json"), model="a"),
            "optimum",
            "encoder",
            ["a.onnx"],
        ),
        (lambda f: as_sentence_model(embedder(f)), "optimum", "encoder", ["onnx/model.onnx"]),
        (reranker, "optimum", "encoder", ["onnx/model.onnx"]),
        (
            lambda folder: as_web(t5(folder)),
            "transformers.js",
            "encoder-decoder",
            ["onnx/encoder_model_quantized.onnx", "onnx/decoder_model_merged_quantized.onnx"],
        ),
    ],
)
def test_the_result_has_the_loaders_files_and_no_others(make, layout, kind, graphs, tmp_path):
    source = add(make(tmp_path / "float"), "README.md", "LICENSE.txt", "source.spm")
    settings = {name for name in content(source) if ".onnx" not in name}
    entry = open_folder(source).entry
    endings = "quantized", "fp16", "O2", "q4f16", "qint8_avx512_vnni"
    add(entry.parent, *(f"{entry.stem}_{ending}.onnx" for ending in endings))
    before = content(add(source, *STRAYS))
    folder, written = open_folder(source), rewrite(source, tmp_path / "out")
    assert (folder.layout, folder.kind, folder.entry) == (layout, kind, entry)
    assert written.keys() == settings | set(graphs) and content(source) == before
    changed = {name for name in settings if written[name] != before[name]}
    assert changed == ({"config.json"} if layout == "transformers.js" else set())
    assert sorted(tmp_path.iterdir()) == [source, tmp_path / "out"]


def test_a_sentence_models_later_layers_keep_their_weights(tmp_path):
    source = add(as_sentence_model(embedder(tmp_path / "float")), "model.safetensors")
    modules = json.loads((source / "modules.json").read_text())
    modules.append({"path": "3_Dense", "type": "sentence_transformers.models.Dense"})
    (source / "modules.json").write_text(json.dumps(modules))
    add(source / "3_Dense", "config.json", "model.safetensors", "pytorch_model.bin")
    weights = [n for n in rewrite(source / "onnx", tmp_path / "out") if "json" not in n]
    assert sorted(weights) == ["3_Dense/model.safetensors", "onnx/model.onnx"]


def vision_language(folder):
    model = onnx.load(path := decoder(folder) / "model.onnx")
    model.graph.input[0].name = "inputs_embeds"
    onnx.save(model, path)
    return add(renamed(folder, model="decoder_model_merged"), "embed_tokens.onnx")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda f: add(f, "model.safetensors"), "no .onnx file.\n.*optimum-cli"),
        (lambda f: add(f, "encoder.onnx", "joiner.onnx"), "cannot tell.*\n.*ptqflow.record"),
        (lambda f: add(f, "unet/model.onnx", "vae/model.onnx"), "unet/model.onnx.*\nGive the sub"),
        (lambda f: add(f, "onnx/model_q4.onnx", "onnx/model_int8.onnx"), "no float model"),
        (lambda f: add(f, "encoder_model.onnx", "decoder_model_merged_q4.onnx"), "cannot tell"),
        (lambda f: without(t5(f), "encoder*"), "no encoder_model.onnx"),
        (lambda f: without(t5(f), "decoder*"), "no decoder_model"),
        (vision_language, "takes no input_ids.\n.*ptqflow.record"),
        (lambda f: edit(genai(f) / "genai_config.json", {"model": {"vision": {"a": 1}}}), "vision"),
        (lambda f: without(genai(f), "model.onnx"), "names model.onnx, which is not"),
    ],
)
def test_folders_that_cannot_be_run_are_refused(make, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        open_folder(make(tmp_path / "float"))


def test_a_snapshot_of_links_gives_real_files(tmp_path):
    source = genai(tmp_path / "models--me--net/snapshots/5e5e")
    wanted = rewrite(source, tmp_path / "wanted")
    (blobs := source.parent.with_name("blobs")).mkdir()
    for number, path in enumerate(list(source.iterdir())):
        path.symlink_to(path.rename(blobs / str(number)))
    assert rewrite(source, tmp_path / "out") == wanted
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())
    assert source / "model.onnx.data" in folder_files(open_folder(source))
    (source / "tokenizer.json").resolve().unlink()
    with pytest.raises(InputError, match="a link to nothing"):
        open_folder(source)


@pytest.mark.parametrize(
    ("address", "needed"),
    [
        ("me/net@v1/cpu/fp32", {"genai_config.json", "model.onnx", "model.onnx.data"}),
        ("me/net@v1", {"config.json", "onnx/model.onnx"}),
        ("me/net@v1/onnx/", {"config.json", "onnx/model.onnx"}),
    ],
)
def test_only_the_needed_files_are_downloaded(address, needed, tmp_path, monkeypatch):
    remote, asked = add(as_web(embedder(tmp_path / "hub")), *STRAYS, "onnx/model_q4.onnx"), set()
    genai(remote / "cpu/fp32")

    def download(repository, member, revision, local_dir):
        assert (repository, revision) == ("me/net", "v1")
        asked.add(member.removeprefix("cpu/fp32/"))
        (local_dir / member).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(remote / member, local_dir / member)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: list(content(remote)))
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    assert is_folder(f"hf://{address}") and not is_folder("hf://me/net/onnx/model.onnx")
    folder = open_folder(f"hf://{address}")
    assert asked == needed | TOKENIZER
    assert {path.relative_to(folder.root).as_posix() for path in folder_files(folder)} == asked
    monkeypatch.setattr("huggingface_hub.list_repo_files", None)
    with pytest.raises(InputError, match="cannot be listed"):
        open_folder(f"hf://{address}")
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: True)
    assert open_folder(f"hf://{address}") == folder


@pytest.mark.parametrize("name", ["float", "float/int8", "link/int8", ".", "a.onnx", "file/out"])
def test_the_float_folder_and_files_are_no_destination(name, tmp_path):
    (tmp_path / "link").symlink_to(source := embedder(tmp_path / "float"))
    before = content(add(tmp_path, "file"))
    with pytest.raises(InputError, match=r"never written to|no name for a folder"):
        rewrite(source, tmp_path / name, overwrite=True)
    assert content(tmp_path) == before


def test_overwriting_keeps_the_users_files(tmp_path):
    source, out = add(embedder(tmp_path / "float"), "README.md"), tmp_path / "out"
    written = rewrite(source, add(out, "report.html", ".DS_Store"))
    (out / "README.md").write_text("Mine")
    own = content(add(out, ".git/HEAD", "notes.txt", "data/a.txt", "model.onnx"))
    with pytest.raises(FileExistsError):
        rewrite(source, out)
    assert rewrite(source, out, overwrite=True) == own | {"model.onnx": written["model.onnx"]}


@pytest.mark.parametrize("name", ["old/model.onnx", "model.safetensors", "generation_config.json"])
def test_files_that_the_loader_would_take_stop_an_overwrite(name, tmp_path):
    before = content(out := add(tmp_path / "out", name))
    with pytest.raises(InputError, match=f"holds {name}"):
        rewrite(embedder(tmp_path / "float"), out, overwrite=True)
    assert content(out) == before


def test_an_interruption_at_any_step_changes_nothing(tmp_path, monkeypatch):
    source, out, replace = embedder(tmp_path / "float"), tmp_path / "out", Path.replace
    add(out, *content(source))
    before = content(tmp_path)
    # The model is saved with one move. Then four files leave the folder, and four come in.
    for failing, place in [(0, tmp_path / "new"), *((step, out) for step in range(9))]:
        steps = iter(range(99))

        def move(path, destination, steps=steps, failing=failing):
            if next(steps) == failing:
                raise KeyboardInterrupt
            return replace(path, destination)

        monkeypatch.setattr(Path, "replace", move)
        with pytest.raises(KeyboardInterrupt):
            rewrite(source, place, overwrite=True)
        assert content(tmp_path) == before and sorted(tmp_path.iterdir()) == [source, out]


def test_dtypes_are_added_to_one_web_folder(tmp_path, monkeypatch):
    stale = {"dtype": "fp32", "kv_cache_dtype": "float16", "use_external_data_format": True}
    stated = stale | {"device_config": {"webnn": stale | {"free_dimension_overrides": {"n": 1}}}}
    source = edit(decoder(tmp_path / "float") / "config.json", {"transformers.js_config": stated})
    out, web = tmp_path / "out", {"layout": "transformers.js"}
    with monkeypatch.context() as patch:
        patch.setattr(files, "MAX_EMBEDDED_BYTES", 0)
        rewrite(source, out, dtype="q4", **web)
    written = rewrite(source, out, dtype="q8", **web)
    models = {name.removeprefix("onnx/") for name in written if name.startswith("onnx/")}
    assert models == {"model_q4.onnx", "model_q4.onnx_data", "model_quantized.onnx"}
    assert web_settings(out) == {
        "dtype": "q4",
        "use_external_data_format": {"model_q4.onnx": 1, "model_quantized.onnx": 0},
        "device_config": {"webnn": {"free_dimension_overrides": {"n": 1}}},
    }
    onnx.checker.check_model(out / "onnx/model_q4.onnx")
    with pytest.raises(FileExistsError):
        rewrite(source, out, dtype="q4", **web)
    assert "onnx/model_q4.onnx_data" not in rewrite(source, out, dtype="q4", overwrite=True, **web)
    assert not any(web_settings(out)["use_external_data_format"].values())
    with pytest.raises(InputError, match=r"holds onnx/model_q4\.onnx"):
        rewrite(edit(source / "config.json", {"n_layer": 3}), out, overwrite=True, **web)


@pytest.mark.parametrize("make", [genai, lambda folder: t5(folder, merged=False)])
def test_what_transformers_js_cannot_open_is_refused(make, tmp_path):
    with pytest.raises(InputError, match="merged decoder"):
        rewrite(make(tmp_path / "float"), tmp_path / "out", layout="transformers.js")


@pytest.mark.parametrize(("make", "data"), [(genai, ".data"), (decoder, "_data")])
def test_large_weights_get_the_loaders_name(make, data, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_EMBEDDED_BYTES", 0)
    rewrite(make(tmp_path / "float"), out := tmp_path / "out")
    assert files.model_files(out / "model.onnx")[1:] == [out / f"model.onnx{data}"]
