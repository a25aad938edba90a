"""What every kind of source is given, and what it does."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ptqflow.data.arrays.scale_checks import RecipeOrigin
from ptqflow.data.entries import Entry
from ptqflow.data.feeding import batching, feeds, supply
from ptqflow.data.images.transform import Transform
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.genai import with_cache_sizes
from ptqflow.data.recipe import Recipe
from ptqflow.data.samples import Arrays, Batch, Samples, Scaling
from ptqflow.graph.signature import Port


@dataclasses.dataclass
class ReadContext:
    """One model's inputs, and the settings for reading its data."""

    ports: list[Port]
    recipe: Recipe | None = None
    # Whether arrays and dumps are the model's inputs as they are, or pixels for the recipe.
    normalized: bool = True
    skip_broken: bool = False
    # The user's own way from a file to a sample.
    function: Callable[[Path], Any] | None = None
    # No sample past this many is read.
    limit: int | None = None
    recipe_origin: RecipeOrigin = "settings"
    # The float model, for the states and caches that the data leaves out.
    run: supply.Run | None = None
    model_config: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    # Whether the recipe is the card's. Its class names then count too.
    is_auto: bool = False
    # Whether masks or targets beside the pictures may set the task.
    looks_for_labels: bool = False
    # A user's own metric may count on getting the samples' names, or labels that are no classes.
    has_custom_scoring: bool = False

    def __post_init__(self) -> None:
        self.accepted = self.ports
        fed = [port for port in self.accepted if port.role not in ("pinned", "optional")]
        self.ports = with_cache_sizes(fed, self.model_config)
        self.streams = any(port.role == "state" for port in self.ports)
        # So that the splits do not repeat each other's remarks.
        self.logged: set[object] = set()

    @functools.cached_property
    def transform(self) -> Transform:
        assert self.recipe is not None  # `Loader.check_recipe` comes first.
        return Transform(self.recipe, self.ports)

    def given(self, arrays: Arrays) -> list[Port]:
        """The ports of these arrays. A decoder of single tokens is given whole texts."""
        optional = (port for port in self.accepted if port.role == "optional")
        ports = [port for port in (*self.ports, *optional) if port.name in arrays]
        if supply.takes_one_token(self.ports) and not any(port.source for port in ports):
            return [dataclasses.replace(p, shape=p.shape and (*p.shape[:-1], "?")) for p in ports]
        return ports

    def checked(self, arrays: Arrays, row: int | None, name: str, label: Any) -> Batch:
        """One sample of these arrays, in the model's shapes and types."""
        sample = batching.take_row(arrays, self.given(arrays), row)
        ports = self.given(sample)
        batch = batching.as_batch(sample, ports, name, label, arrays)
        # A copy, because a generator may fill the same buffer again while this waits for a batch.
        feed = {p.name: np.array(feeds.with_dtype(sample[p.name], p, name)) for p in ports}
        return dataclasses.replace(batch, feed=feed)


class Source(ABC):
    """Reads one split's files of one kind."""

    # Whether `load` gains from threads, and is safe on them.
    is_parallel = False
    # Of samples that are stored as pixels.
    scaling: Scaling | None = None

    def __init__(self, context: ReadContext) -> None:
        self.context = context

    def expand(self, entries: list[Entry], as_running_text: bool) -> list[Entry]:
        """One entry for each sample, in files that hold several."""
        return entries

    @abstractmethod
    def load(self, entry: Entry) -> Batch: ...

    def conclude(self, samples: Samples) -> None:  # noqa: B027
        """Say what the samples show only together."""


class FunctionSource(Source):
    """Files of any kind, which the user's function reads."""

    def load(self, entry: Entry) -> Batch:
        context = self.context
        assert context.function is not None
        arrays, _ = feeds.unpack(context.function(entry.path), context.accepted, entry.name)
        return context.checked(arrays, None, entry.name, entry.transformed_label(None))
