"""From the same logits and configs, we pick the same tokens as transformers' greedy `generate`."""

import numpy as np
import pytest

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.folders.folder import DecodingOptions
from ptqflow.folders.runners.rules import Rules
from ptqflow.folders.runners.whisper import whisper_prompt

pytestmark = pytest.mark.full

RULES = "plain forced ends short bad_words ngrams copies penalty suppressed after_bos".split()
STEPS = 20


def opened(folder):
    rules = Rules(ModelConfig(folder / "model.onnx"), DecodingOptions())
    return rules, dict(np.load(folder / "wanted.npz"))


@pytest.mark.parametrize("case", RULES)
def test_the_same_tokens_are_picked(case, references):
    rules, wanted = opened(references / case)
    sequence = [rules.start_token]
    for logits in wanted["logits"]:
        assert sequence[-1] not in rules.end_tokens
        sequence.append(rules.choose(logits, sequence, 1, 1 + STEPS, wanted["source"]))
    assert sequence == wanted["tokens"].tolist()
    assert (sequence[1:] == wanted["logits"].argmax(1).tolist()) == (case == "plain")


@pytest.mark.parametrize("case", ["detected", "bare", "named", "token", "task", "old", "english"])
def test_whisper_gets_the_same_prompt(case, references):
    rules, wanted = opened(references / case)
    assert whisper_prompt(rules, lambda: wanted["logits"]) == wanted["tokens"].tolist()
