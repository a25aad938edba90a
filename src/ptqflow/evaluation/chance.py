"""Notice labels on which the float model has no accuracy to lose, so that no drop can show."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ptqflow.evaluation.classification import Z_95

log = logging.getLogger(__name__)

# Accuracy within this share of the way from chance to 100% is suspect.
NEAR_CHANCE = 0.1
SUSPECT_MAP = 2.0


def is_near_chance(figures: dict[str, Any], wanted: Sequence[Any], labels: Sequence[Any]) -> bool:
    """Whether a ruined model could score as well, by luck or by naming the commonest class."""
    if "float_top1" not in figures:
        return bool(figures.get("float_map", SUSPECT_MAP) < SUSPECT_MAP)
    chance = 100 * max(1 / wanted[0].classes, max(Counter(labels).values()) / len(labels))
    luck = Z_95 * math.sqrt(chance * (100 - chance) / len(labels))
    return bool(figures["float_top1"] <= chance + max(NEAR_CHANCE * (100 - chance), luck))


def warn_of_wrong_labels(figures: dict[str, Any], wanted: Sequence[Any]) -> None:
    if figures.get("float_map", SUSPECT_MAP) < SUSPECT_MAP:
        log.warning(
            "The float model's mAP is %.1f. Most likely the recipe, its decoder or the class "
            "order is not this model's.",
            figures["float_map"],
        )
    if "float_top1" not in figures:
        return
    chance = 100 / wanted[0].classes
    if figures["float_top1"] < chance + NEAR_CHANCE * (100 - chance):
        log.warning(
            "The float model's top-1 is %.1f%%, and chance is %.1f%%. Most likely the recipe or "
            "the class order (data.classes, data.label_offset) is not this model's.",
            figures["float_top1"],
            chance,
        )
