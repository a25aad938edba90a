"""Per-token scaling: give outlier tokens a scale of their own.

Transformers put values hundreds of times the usual size into a few tokens, and one scale for all
tokens then rounds the rest to zero. A MatMul is linear in each token, so

    x @ W = ((x / f) @ W) * f,  with f = max(peak of the token / usual peak, 1)

holds exactly, and one scale suits all the tokens of x / f.
"""

import numpy as np

from ptqflow.transforms.channel_groups import ChannelGroup


def can_scale(group: ChannelGroup) -> bool:
    return not group.folds and all(node.op_type == "MatMul" for node in group.consumers)


def scale_tokens(x: np.ndarray) -> tuple[np.ndarray, float]:
    """Return x / f and the usual peak, which is the median of the tokens' peaks in this batch."""
    peaks = np.maximum(x.max(-1, keepdims=True), -x.min(-1, keepdims=True))
    usual = float(np.median(peaks)) if peaks.size else 0.0
    if not 0 < usual < np.inf:
        return x, 0.0
    with np.errstate(invalid="ignore"):
        return x / np.maximum(peaks / usual, 1), usual
