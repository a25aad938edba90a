"""Whether enough samples exercise a subgraph, or an optional input, to calibrate on them."""

import logging

import onnx_ir as ir

from ptqflow.base.errors import listing
from ptqflow.data.checks import FEW_SAMPLES
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.feeding import TOKENS
from ptqflow.graph.uncalibrated import mark_uncalibrated, why_uncalibrated

log = logging.getLogger(__name__)


def count_different(samples: Samples) -> int:
    """A loop's iterations have the name of the sample that they came from, and count once."""
    return min(len(samples), len(set(samples.names)), len(set(samples.digests)))


def min_samples(samples: Samples) -> int:
    """What a whole model needs to get no warning, or for a small data set more than half of it."""
    total = count_different(samples)
    if samples.longest_sequence:
        # A decoder's steps through one text are one sample.
        total = min(
            total, sum(not (b.frame and b.frame.number and TOKENS in b.feed) for b in samples)
        )
    return min(FEW_SAMPLES, total // 2 + 1)


def mark_unseen_inputs(model: ir.Model, samples: Samples) -> None:
    """A user may give an optional input later, and then its default's ranges do not hold."""
    optional = [value for value in model.graph.inputs if value.is_initializer() and value.uses()]
    if not optional or why_uncalibrated(*optional):
        return
    needed, shapes = min_samples(samples), samples.shapes
    if unseen := [v for v in optional if sum(v.name in own for own in shapes) < needed]:
        mark_uncalibrated(model.graph, unseen)
        log.warning(
            "Few or no samples give the optional inputs %s, so the layers that depend on them "
            "get no static ranges, and may be slower. Give them in the data, or set model.pin.",
            listing(map(edit.name, unseen), 3),
        )
