"""Decoding with a cache gives what one run over the whole sequence gives, in every layout."""

import dataclasses
import json

import folder_nets
import numpy as np
import onnx
import pytest

import ptqflow
from ptqflow.folders.folder import DecodingOptions
from ptqflow.folders.open import open_folder
from ptqflow.folders.runners import runner_for


def requests_for(folder, tmp_path):
    if "whisper" in folder.root.name:
        data = folder_nets.write_recordings(tmp_path / "data", 3)
    else:
        data = folder_nets.texts(3)
    return list(ptqflow.CalibrationReader(folder.entry, data))


def made(tmp_path, family, settings=None, **arguments):
    root = getattr(folder_nets, family)(tmp_path / family, **arguments)
    if settings:
        file = root / "generation_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return open_folder(root)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        *((name, {"merged": merged}) for name in ("whisper", "t5") for merged in (True, False)),
        ("decoder", {}),
        ("genai", {}),
    ],
)
def test_cached_steps_equal_one_run_over_all_tokens(family, arguments, tmp_path):
    folder = made(tmp_path, family, **arguments)
    runner = runner_for(folder)
    for feed in requests_for(folder, tmp_path):
        prompt, tokens, logits = runner.generate(feed, 8)
        assert len(tokens) == 8 or tokens[-1] in runner.rules.end_tokens
        (whole,) = runner.force(feed, tokens[-1:], prompt + tokens[:-1])
        np.testing.assert_allclose(logits, whole[len(prompt) - 1 :], atol=1e-3)
        np.testing.assert_allclose(np.concatenate([*runner.force(feed, tokens)]), whole, atol=1e-3)
        if family != "whisper":
            assert tokens == np.argmax(logits, 1).tolist()


def test_a_decoder_without_a_cache_gives_the_same_tokens(tmp_path):
    folder = made(tmp_path, "t5", merged=False)
    feed = requests_for(folder, tmp_path)[0]
    graphs = {name: folder.graphs[name] for name in ("encoder", "decoder")}
    runner = runner_for(dataclasses.replace(folder, graphs=graphs))
    tokens = runner.generate(feed, 8).tokens
    assert len(tokens) > 2 and tokens == runner_for(folder).generate(feed, 8).tokens
    assert runner.text([0, 3, 4, 1]) == " ".join(folder_nets.LEXICON[:2])


def test_a_decoder_that_takes_one_token_gets_its_prompt_in_steps(tmp_path):
    folder = made(tmp_path, "decoder")
    feed = requests_for(folder, tmp_path)[0]
    wanted, model = runner_for(folder).generate(feed, 4), onnx.load(folder.entry)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, folder.entry)
    np.testing.assert_allclose(
        runner_for(folder).generate(feed, 4).logits, wanted.logits, atol=1e-3
    )


def test_whisper_detects_its_language_unless_it_is_set_and_copies_no_cache(tmp_path):
    folder, runs = made(tmp_path, "whisper", {"min_new_tokens": 4}), []
    feed = requests_for(folder, tmp_path)[0]
    first = folder_nets.WORDS - len(folder_nets.WHISPER_TOKENS)
    ids = {name: token for token, name in enumerate(folder_nets.WHISPER_TOKENS, first)}

    def prompt(language):
        runs.clear()
        chosen = dataclasses.replace(folder, decoding=DecodingOptions(language, 4))
        runner = runner_for(chosen, watch=lambda graph, feed: runs.append(feed))
        return [folder_nets.WHISPER_TOKENS[token - first] for token in runner.generate(feed).prompt]

    logits = next(runner_for(folder).force(feed, [0], [ids["startoftranscript"]]))[-1]
    assert prompt(None)[1] == max("en", "de", key=lambda code: logits[ids[code]])
    assert len(runs) == 6
    assert prompt("German") == ["startoftranscript", "de", "transcribe", "notimestamps"]
    assert [run["use_cache_branch"].item() for run in runs[1:]] == [False, True, True, True]
    assert len({id(run["past_key_values.0.encoder.key"]) for run in runs[2:]}) == 1
    with pytest.raises(ptqflow.InputError, match="Valid values: en, de"):
        prompt("klingon")


@pytest.mark.parametrize(
    ("settings", "limit", "count"),
    [
        ({"max_length": 30}, None, 29),
        ({"max_length": 30}, 40, 40),
        ({"max_new_tokens": 5}, None, 5),
        ({"max_length": 20}, None, 128),
        ({"max_position_embeddings": 10}, 40, 9),
    ],
)
def test_a_decoder_that_never_ends_is_stopped(settings, limit, count, tmp_path):
    folder = made(tmp_path, "t5", settings | {"suppress_tokens": [1]})
    folder = dataclasses.replace(folder, decoding=DecodingOptions(max_new_tokens=limit))
    assert len(runner_for(folder).generate(requests_for(folder, tmp_path)[0]).tokens) == count


def test_what_decoding_cannot_follow_is_refused_by_name(tmp_path):
    folder = made(tmp_path, "t5", {"sequence_bias": [[[5], 2.0]]})
    feed = requests_for(folder, tmp_path)[0]
    with pytest.raises(ptqflow.InputError, match="sequence_bias"):
        runner_for(folder).generate(feed)
    model = onnx.load(folder.graphs["decoder"])
    model.graph.input.append(onnx.helper.make_tensor_value_info("speaker", 1, [1]))
    onnx.save(model, folder.graphs["decoder"])
    with pytest.raises(ptqflow.InputError, match="speaker"):
        next(runner_for(folder).force(feed, [0], [0]))
