"""The records that pass along the main path: a graph to quantize, and a graph with its plan."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Samples
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.shared_weights import SharedByName, WeightPool
from ptqflow.quantizer.splits import Splits, split
from ptqflow.transforms.rescale import Rescale


class Parent(NamedTuple):
    """How a subgraph relates to the graph around it."""

    plan: Plan
    subgraph_name: str
    # How often the subgraph ran for each run of the parent.
    calls: float
    # Why the subgraph has no samples, if it has none.
    why_no_samples: str
    # How many different samples of the whole model must reach a subgraph to calibrate it.
    min_samples: int
    # Whether a run of the whole model may hold several samples, or padding.
    shares_runs: bool


@dataclass(frozen=True)
class Graph:
    """A model's main graph, or one of its subgraphs lifted out as a model of its own."""

    model: ir.Model
    options: QuantizeOptions
    samples: Samples | None = None
    # Samples to measure trials on. Without them, some of `samples` are held out.
    tuning: Samples | None = None
    calibrating: CalibrateOptions = field(default_factory=CalibrateOptions)
    # The calibration. If the caller passes one, the graph is not normalized or calibrated again.
    runs: FloatRuns | None = None
    # The graph's name, if the model has several.
    name: str = ""

    # The fields below are for graphs that may share weights with the graphs before them.
    parent: Parent | None = None
    pool: WeightPool = field(default_factory=WeightPool)
    shared: SharedByName = field(default_factory=dict)
    # The rescales, such as SmoothQuant's, copied from an earlier graph with the same weights.
    copied_rescales: list[Rescale] | None = None
    # For a decoder's cached steps: the plan of the graph that starts the cache.
    first_step: Plan | None = None

    @property
    def has_choices(self) -> bool:
        """True if the graph is calibrated and has weights, so that there are costs to weigh."""
        nodes = self.model.graph
        has_weights = bool(layers_of(nodes) or constants_of(nodes))
        return self.runs is not None and has_weights and self.first_step is None

    @property
    def float_runs(self) -> FloatRuns:
        assert self.runs is not None
        return self.runs

    @functools.cached_property
    def splits(self) -> Splits:
        assert self.samples is not None
        return split(self.samples, self.tuning, self.options)


@dataclass(frozen=True)
class Planned:
    # The float model, with the plan's rescales applied.
    model: ir.Model
    plan: Plan
    # What the selection predicted and measured, for the summary.
    findings: dict[str, Any] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)
    # The keys are `Subgraph.name`.
    subgraphs: dict[str, "Planned"] = field(default_factory=dict)
    # For a subgraph: how often it ran for each run of its parent, and a remark for the summary.
    calls: float = 1.0
    note: str = ""
    # The quantized model, if a trial has written it already.
    written: ir.Model | None = None
