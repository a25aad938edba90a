"""Choose the task that scores a model: the user's own metric, or the one that fits the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from ptqflow.data.facts import DataFacts
from ptqflow.tasks.classification import Classification
from ptqflow.tasks.custom import CUSTOM_RESAMPLES, CustomTask
from ptqflow.tasks.registry import DEFAULT, task_type
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError
from ptqflow.utils.functions import load_function
from ptqflow.utils.options import Between


@dataclass(frozen=True)
class CustomMetricOptions:
    lower_is_better: bool = False
    # Bootstrap resamples for the metric's confidence interval. 0 turns the interval off.
    resamples: Annotated[int, Between(0, 10_000)] = CUSTOM_RESAMPLES


@dataclass(frozen=True)
class TaskOptions(CustomMetricOptions):
    """The `task` section of params.yaml, which names functions as file.py:function."""

    postprocess: str | None = None
    metric: str | None = None


def choose_task(options: TaskOptions, facts: DataFacts) -> Task[Any]:
    postprocess = load_function(options.postprocess) if options.postprocess else None
    metric = load_function(options.metric) if options.metric else None
    return task_for(facts, postprocess, metric, options)


def task_for(
    facts: DataFacts,
    postprocess: Callable[..., Any] | None,
    metrics: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None,
    options: CustomMetricOptions,
) -> Task[Any]:
    if metrics:
        by_name = metrics if isinstance(metrics, Mapping) else {"metric": metrics}
        return CustomTask(facts, by_name, postprocess, options.lower_is_better, options.resamples)
    if options.lower_is_better:
        raise InputError("lower_is_better is for a metric of your own.\nGive one, or leave it out.")
    decodes_boxes = facts.recipe and facts.recipe.decoder != "none"
    name = facts.task or ("detection" if decodes_boxes else DEFAULT)
    if name == DEFAULT:
        return Classification(facts, postprocess)
    if postprocess:
        raise InputError(f"For {name}, task.postprocess needs task.metric.\nSet both, or neither.")
    return task_type(name)(facts)
