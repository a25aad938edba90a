"""Gradient rules for the fused operators of language models, as onnxruntime-genai exports them.

These operators have many options, and gain more with each release. So each rule first recomputes
the node's output. If that differs, the node has an option that the rule lacks, and is probed.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import scipy

from ptqflow.graph import edit

# Float rounding changes an output by far less than this share of its peak.
TOLERANCE = 1e-3


def group_query_attention(
    node: ir.Node, x: list[Any], y: np.ndarray, g: np.ndarray, index: int
) -> np.ndarray | None:
    """softmax(Q K^T) V, causal. Arrays are (batch, key heads, group, tokens, head size)."""
    heads, key_heads = edit.attribute(node, "num_heads"), edit.attribute(node, "kv_num_heads")
    (batch, tokens, width), is_packed = y.shape, x[1] is None
    size, start = width // heads, x[6].item() - tokens
    positions, keys = start + np.arange(tokens), np.arange(start + tokens)

    def split(array: np.ndarray) -> np.ndarray:
        return array.reshape(batch, tokens, key_heads, -1, size).transpose(0, 2, 3, 1, 4)

    def rotate(array: np.ndarray, direction: int) -> np.ndarray:
        if not edit.attribute(node, "do_rotary"):
            return array
        cos, sin = x[7][positions], direction * x[8][positions]
        return _rotate(array, cos, sin, edit.attribute(node, "rotary_interleaved"))

    def after(cache: np.ndarray | None, new: np.ndarray) -> np.ndarray:
        return new if cache is None else np.concatenate([cache[:, :, None, :start], new], 3)

    packed = np.split(x[0], [width, width + key_heads * size], -1)
    Q, K, V = map(split, packed if is_packed else x[:3])
    Q, K, V = rotate(Q, 1), after(x[3], rotate(K, 1)), after(x[4], V)
    scale, ages = edit.attribute(node, "scale") or size**-0.5, positions[:, None] - keys
    window = edit.attribute(node, "local_window_size", -1)
    is_seen = (ages >= 0) & (ages < (window if window > 0 else len(keys)))
    P = scipy.special.softmax(np.where(is_seen, scale * Q @ K.mT, -np.inf), -1)
    if index > 2 or not _agree(P @ V, split(y)):
        return None
    at_scores = scale * P * (split(g) @ V.mT - split(g * y).sum(-1, keepdims=True))
    # The queries of a group share one key and one value, whose gradients thus add up.
    at_K, at_V = (a[..., start:].mT @ b for a, b in ((at_scores, Q), (P, split(g))))
    gradients = rotate(at_scores @ K, -1), rotate(at_K.sum(2, keepdims=True), -1), at_V.sum(2)
    joined = [np.moveaxis(part, -2, 1).reshape(batch, tokens, -1) for part in gradients]
    return np.concatenate(joined, -1) if is_packed else joined[index]


def rotary_embedding(
    node: ir.Node, x: list[Any], y: np.ndarray, g: np.ndarray, index: int
) -> np.ndarray | None:
    """A rotation's gradient is the opposite rotation. ONNX's operator takes its positions last."""
    positions, cos, sin = x[1:4] if node.domain else (x[3] if len(x) > 3 else None, x[1], x[2])
    if positions is not None:
        at = positions if positions.ndim == 2 else positions[:, None] + np.arange(y.shape[-2])
        cos, sin = cos[at], sin[at]
    # Four axes are (batch, heads, tokens, head size), and three (batch, tokens, all heads).
    heads = edit.attribute(node, "num_heads") or y.shape[-1] // (2 * cos.shape[-1])
    shape, axis = (y.shape, 1) if y.ndim == 4 else ((*y.shape[:2], heads, -1), 2)

    def rotate(array: np.ndarray, direction: int) -> np.ndarray:
        angles = np.expand_dims(cos, axis), direction * np.expand_dims(sin, axis)
        rotated = _rotate(array.reshape(shape), *angles, edit.attribute(node, "interleaved"))
        return rotated.reshape(y.shape)

    return rotate(g, -1) if not index and _agree(rotate(x[0], 1), y) else None


def _rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> np.ndarray:
    """Rotate pairs of channels. Any channels beyond the last angle stay as they are."""
    n, rotated = cos.shape[-1], x.copy()
    a, b = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    rotated[..., a] = x[..., a] * cos - x[..., b] * sin
    rotated[..., b] = x[..., b] * cos + x[..., a] * sin
    return rotated


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.abs(ours - theirs).max() <= TOLERANCE * np.abs(theirs).max())
