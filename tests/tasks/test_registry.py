"""The table of tasks is what the settings accept."""

import pytest

from ptqflow import InputError
from ptqflow.data.recipe import load_recipe
from ptqflow.tasks.registry import TASKS, stated_task
from ptqflow.workflow.config import build_config


@pytest.mark.parametrize("name", TASKS)
def test_a_task_may_be_named_in_any_letter_case(name):
    assert stated_task(load_recipe({"task": f" {name.title()}"})) == name


def test_the_settings_refuse_an_unknown_task():
    values = {"model": {"path": "m.onnx"}, "recipe": "imagenet", "preprocess": {"task": "boxes"}}
    with pytest.raises(InputError, match=r"task cannot be 'boxes'.\nValid values: classification"):
        build_config(values)
