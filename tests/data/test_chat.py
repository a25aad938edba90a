"""Conversations reach a model through its chat template."""

import json

import numpy as np
import pytest
from scoring import WORDS, ports_model, save_tokenizer

import ptqflow

TEMPLATE = (
    "{{ bos_token }} {% for turn in messages %}{{ marks[turn.role] }} {{ turn.content }} "
    "{% endfor %}"
)
MARKS = "{% set marks = {'system': 'é', 'user': ',', 'assistant': '.'} %}"
TURNS = [{"role": "user", "content": "the film"}, {"role": "assistant", "content": "is good"}]
RENDERED = "[CLS] , the film . is good"


def fed(folder, rows, template=MARKS + TEMPLATE, name="chat.jsonl", **options):
    settings = {"bos_token": {"content": "[CLS]"}, "chat_template": template}
    inputs = {"input_ids": (("batch", "tokens"), np.int64)}
    model = ports_model(folder, inputs, tokenizer_config=settings)
    save_tokenizer(folder)
    (folder / name).write_text("\n".join(map(json.dumps, rows)))
    options = {"recipe": {"task": "language"}} | options
    reader = ptqflow.CalibrationReader(model, folder / name, **options)
    return [" ".join(WORDS[n] for n in feed["input_ids"][0]) for feed in reader]


@pytest.mark.parametrize(
    "row",
    [
        {"id": 7, "prompt": "the film", "messages": TURNS},
        TURNS,
        {"dialogue": TURNS},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"instruction": "the", "input": "film", "output": "is good"},
        {"messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in TURNS]},
        {
            "conversations": [
                {"from": "human", "value": "the film"},
                {"from": "gpt", "value": "is good"},
            ]
        },
    ],
)
def test_each_form_is_rendered_with_one_bos(row, tmp_path):
    assert fed(tmp_path, [row, row]) == [RENDERED] * 2


def test_a_system_column_is_the_first_turn_and_a_classifier_gets_whole_conversations(tmp_path):
    rows = [{"system": "plot", "messages": TURNS}]
    wanted = "[CLS] é plot , the film . is good"
    assert fed(tmp_path, rows, recipe={"task": "classification"}) == [wanted]


def test_a_long_conversation_goes_on_in_passages_that_start_with_bos(tmp_path):
    passages = fed(tmp_path, [TURNS], recipe={"task": "language", "max_tokens": 4})
    assert passages == ["[CLS] , the film", "[CLS] . is good"]


@pytest.mark.parametrize("space", ["", " "])
def test_a_plain_prompt_goes_on_in_its_completion_for_a_language_model(space, tmp_path):
    rows = [{"prompt": "the film", "completion": f"{space}is good"}]
    assert fed(tmp_path, rows) == ["[CLS] the film is good"]
    assert fed(tmp_path, rows, recipe=None) == ["[CLS] the film"]


def test_the_templates_own_file_comes_first(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(MARKS + TEMPLATE)
    assert fed(tmp_path, [TURNS], "bad") == [RENDERED]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        (TURNS, None, "has no default chat template"),
        (TURNS, "{% if %}", "chat template is not valid"),
        (TURNS, "{{ raise_exception('Roles must alternate') }}", "line 1.*Roles must alternate"),
        (TURNS, "{{ messages.append(1) }}", "unsafe"),
        (TURNS, "{{ messages[0].text }} good", "leaves out the user's message"),
        ([{"from": "narrator", "value": "good"}], TEMPLATE, "'narrator'"),
        ([{"role": "user", "content": [{"type": "image"}]}], TEMPLATE, "other than text"),
        ({"chosen": TURNS, "rejected": TURNS}, TEMPLATE, "'chosen'.*'rejected'"),
        ({"text": ["good", "bad"]}, TEMPLATE, "a list or an object"),
        ({"text": json.dumps(TURNS)}, TEMPLATE, "conversation written as JSON"),
    ],
)
def test_json_is_never_fed(row, template, message, tmp_path):
    with pytest.raises(ptqflow.InputError, match=message):
        fed(tmp_path, [row], template)


def test_conversations_in_a_plain_text_file_are_refused(tmp_path):
    with pytest.raises(ptqflow.InputError, match="conversation written as JSON"):
        fed(tmp_path, [{"messages": TURNS}], name="chat.txt")


def test_one_bad_conversation_is_named_or_skipped(tmp_path):
    rows = [{"messages": TURNS}, {"messages": []}]
    with pytest.raises(ptqflow.InputError, match=r"1 of 2 (.|\n)*line 2"):
        fed(tmp_path, rows)
    assert fed(tmp_path, rows, skip_broken=True) == [RENDERED]
