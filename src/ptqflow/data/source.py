"""The interface for reading one kind of file, and the settings that all such readers share."""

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
from ptqflow.data.images.scaling import Scaling
from ptqflow.data.images.transform import Transform
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.genai import with_cache_sizes
from ptqflow.data.recipe import Recipe
from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.graph.signature import Port


@dataclasses.dataclass
class ReadContext:
    """One model's inputs, and the settings for reading its data."""

    ports: list[Port]
    recipe: Recipe | None = None
    # If false, arrays and dumps are raw pixels that go through the recipe.
    normalized: bool = True
    skip_broken: bool = False
    # The user's preprocessing function, which takes a file's path and returns a sample.
    function: Callable[[Path], Any] | None = None
    # The most samples to read.
    limit: int | None = None
    recipe_origin: RecipeOrigin = "settings"
    # Runs the float model, to compute the states and KV caches that the data leaves out.
    run: supply.Run | None = None
    model_config: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    # If true, the recipe came from the model's config files, whose class names then apply too.
    is_auto: bool = False
    # If true, look for a folder of masks or target images near the images, to infer the task.
    looks_for_labels: bool = False
    # True if the user gave a metric or postprocess function. Labels then need not be classes, and
    # label tables in the data folder are not read.
    has_custom_scoring: bool = False

    def __post_init__(self) -> None:
        # `accepted` is all of the model's inputs. `ports` omits the optional and pinned inputs.
        self.accepted = self.ports
        fed = [port for port in self.accepted if port.role not in ("pinned", "optional")]
        self.ports = [with_cache_sizes(port, self.model_config) for port in fed]
        # A streaming model carries states between runs, so its samples are frames in time order.
        self.streams = any(port.role == "state" for port in self.ports)
        # The messages that were logged already, so that each split does not repeat them.
        self.logged: set[object] = set()

    @functools.cached_property
    def transform(self) -> Transform:
        assert self.recipe is not None  # `Loader.check_recipe` comes first.
        return Transform(self.recipe, self.ports)

    def ports_of(self, arrays: Arrays) -> list[Port]:
        optional = (port for port in self.accepted if port.role == "optional")
        ports = [port for port in (*self.ports, *optional) if port.name in arrays]
        # If a decoder takes one token per run, allow any length: `supply` splits the text later.
        if supply.takes_one_token(self.ports) and not any(port.source for port in ports):
            return [dataclasses.replace(p, shape=p.shape and (*p.shape[:-1], "?")) for p in ports]
        return ports

    def checked(self, arrays: Arrays, row: int | None, name: str, label: Any) -> Batch:
        sample = batching.take_row(arrays, self.ports_of(arrays), row)
        ports = self.ports_of(sample)
        batch = batching.as_batch(sample, ports, name, label, arrays)
        # Copy the arrays, since a user's generator may reuse its buffer before the batch is full.
        feed = {p.name: np.array(feeds.with_dtype(sample[p.name], p, name)) for p in ports}
        return dataclasses.replace(batch, feed=feed)


class Source(ABC):
    """Reads one split's files of one kind."""

    # True if `load` is thread-safe and gains from threads.
    is_parallel = False
    # Set by a source whose samples are stored as pixels, to be normalized when they are read.
    scaling: Scaling | None = None

    def __init__(self, context: ReadContext) -> None:
        self.context = context

    def expand(self, entries: list[Entry], as_running_text: bool) -> list[Entry]:
        """Replace each file that holds several samples by one entry for each sample.

        With `as_running_text`, a long text is split into passages for a language model, instead of
        being truncated.
        """
        return entries

    @abstractmethod
    def load(self, entry: Entry) -> Batch: ...

    def conclude(self, samples: Samples) -> None:  # noqa: B027
        """Report the problems that show only once all samples are read."""


class FunctionSource(Source):
    """Reads files of any kind with the user's preprocessing function."""

    def load(self, entry: Entry) -> Batch:
        context = self.context
        assert context.function is not None
        arrays, _ = feeds.unpack(context.function(entry.path), context.accepted, entry.name)
        return context.checked(arrays, None, entry.name, entry.transformed_label(None))
