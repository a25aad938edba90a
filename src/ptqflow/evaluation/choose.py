"""Pick the task from the recipe, the labels and the user's functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ptqflow.base.errors import InputError
from ptqflow.base.functions import load_function
from ptqflow.data.splits import DataFacts
from ptqflow.evaluation.classification import Classification
from ptqflow.evaluation.detection import Detection
from ptqflow.evaluation.task import OwnTask, Task


@dataclass(frozen=True)
class TaskOptions:
    postprocess: str | None = None
    metric: str | None = None


def choose_task(options: TaskOptions, facts: DataFacts) -> Task:
    postprocess = load_function(options.postprocess) if options.postprocess else None
    metrics = {"metric": load_function(options.metric)} if options.metric else None
    return task_for(facts, postprocess, metrics)


def task_for(
    facts: DataFacts,
    postprocess: Callable[..., Any] | None,
    metrics: Mapping[str, Callable[..., Any]] | None,
) -> Task:
    count = len(facts.classes) if facts.classes else None
    if metrics:
        return OwnTask(metrics, postprocess)
    if facts.recipe and facts.recipe.decoder != "none":
        if postprocess:
            raise InputError(
                "task.postprocess is set, but the recipe's decoder does that job.\n"
                "Set task.metric as well, or unset one of the two."
            )
        return Detection(facts.recipe.decoder, facts.recipe.layout == "nchw", count)
    return Classification(count, postprocess)
