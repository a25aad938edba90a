"""Each pass order gives the graphs that stored plans were made for.

If a fingerprint differs, follow the rule in `transforms/released.py`. Never edit one that a
release has shipped.
"""

import json
from pathlib import Path

import onnx
import pytest
from released import models
from released.frozen import RELEASES

from ptqflow.core.plan import CURRENT_PASSES
from ptqflow.graph.files import load_model
from ptqflow.graph.fingerprint import fingerprint
from ptqflow.transforms.released import RELEASED_ORDERS, rebuild

PINNED = json.loads(Path(__file__).with_name("fingerprints.json").read_text())
FROZEN = ("cnn", "fused", "masked", "recurrent", "streaming", "subgraphs", "tied", "transformer")
BUILT = {
    "late_opset": lambda: models.with_ones(models.late_opset()[1]),
    "irregular": lambda: models.with_ones(models.irregular()),
}


def float_model(name):
    return BUILT[name]() if name in BUILT else onnx.load(RELEASES["0.2.0"] / f"{name}.onnx")


@pytest.mark.parametrize("name", [*FROZEN, *BUILT])
@pytest.mark.parametrize("passes", [*RELEASED_ORDERS, CURRENT_PASSES])
def test_an_order_gives_its_pinned_result(passes, name):
    assert fingerprint(rebuild(load_model(float_model(name)), passes, [])) == PINNED[passes][name]


def test_every_order_is_kept_and_differs_from_the_others_on_these_models():
    assert sorted(PINNED) == sorted([*RELEASED_ORDERS, CURRENT_PASSES])
    assert len({tuple(results.values()) for results in PINNED.values()}) == len(PINNED)
