"""Task scores and SQNR, computed with none of ptqflow's code."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.signal import welch
from scipy.special import log_softmax

Outputs = list[np.ndarray]


@dataclass(frozen=True)
class Score:
    """A metric. `compute` gets the outputs and the labels (float outputs if `against_float`)."""

    name: str
    compute: Callable[[list[Outputs], list[Any]], float]
    tolerance: float
    against_float: bool = False


def worst_sqnr_db(runs: list[Outputs], float_runs: list[Outputs]) -> float:
    signal, noise = np.zeros((2, len(runs[0])))
    for outputs, wanted in zip(runs, float_runs, strict=True):
        signal += [np.square(want, dtype=float).sum() for want in wanted]
        noise += [np.square(a - b, dtype=float).sum() for a, b in zip(outputs, wanted, strict=True)]
    return float(np.min(10 * np.log10(np.maximum(signal, 1e-30) / np.maximum(noise, 1e-30))))


def worst_part_db(runs: list[Outputs], float_runs: list[Outputs]) -> float:
    """The lower of two SQNRs of a detector's output: the 4 box columns, and the probabilities."""
    parts = ([np.split(outputs[0], [4], -1) for outputs in side] for side in (runs, float_runs))
    return worst_sqnr_db(*parts)


def top1(runs: list[Outputs], labels: list[Any]) -> float:
    return 100 * np.mean(np.equal([outputs[0].argmax() for outputs in runs], labels))


def agreement(runs: list[Outputs], float_runs: list[Outputs]) -> float:
    return top1(runs, [outputs[0].argmax() for outputs in float_runs])


def cosine(runs: list[Outputs], float_runs: list[Outputs]) -> float:
    """The mean cosine similarity between the quantized and the float model's embeddings."""
    got, want = (np.array([outputs[0] for outputs in side]) for side in (runs, float_runs))
    lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(want, axis=-1)
    return np.mean((got * want).sum(-1) / lengths)


def frame_accuracy(runs: list[Outputs], is_speech: list[bool]) -> float:
    return 100 * np.mean(np.equal([outputs[0].item() > 0.5 for outputs in runs], is_speech))


def mask_iou(runs: list[Outputs], masks: list[np.ndarray]) -> float:
    predicted = np.array([outputs[0][0, 0] for outputs in runs]) > 0.3  # DBNet's threshold.
    return 100 * np.sum(predicted & masks) / np.sum(predicted | masks)


def log_probabilities(outputs: Outputs) -> np.ndarray:
    return log_softmax(outputs[0][0].astype(float), axis=-1)


def perplexity(runs: list[Outputs], passages: list[np.ndarray]) -> float:
    likelihoods = [
        log_probabilities(outputs)[np.arange(len(ids) - 1), ids[1:]]
        for outputs, ids in zip(runs, passages, strict=True)
    ]
    return np.exp(-np.concatenate(likelihoods).mean())


def divergence(runs: list[Outputs], float_runs: list[Outputs]) -> float:
    """The next token's mean Kullback-Leibler divergence from the float model's, in nats."""
    pairs = zip(map(log_probabilities, runs), map(log_probabilities, float_runs), strict=True)
    return np.mean([(np.exp(want) * (want - got)).sum(-1).mean() for got, want in pairs])


def edit_distance(heard: list[str], said: list[str]) -> int:
    row = list(range(len(said) + 1))
    for word in heard:
        above, row = row, [row[0] + 1]
        for at, other in enumerate(said):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def word_error_rate(runs: list[Outputs], truth: list[tuple[str, list[str]]]) -> float:
    """The word error rate after greedy CTC decoding. Class 0 is the blank, and | ends a word."""
    errors = 0
    for outputs, (text, alphabet) in zip(runs, truth, strict=True):
        classes = [index for index, _ in itertools.groupby(outputs[0][0].argmax(-1)) if index]
        heard = "".join(alphabet[index] for index in classes).replace("|", " ")
        errors += edit_distance(heard.lower().split(), text.split())
    return 100 * errors / sum(len(text.split()) for text, _ in truth)


def spectral_distance_db(runs: list[Outputs], float_runs: list[Outputs]) -> float:
    """The RMS distance from the float model's mean spectrum, which works for unequal lengths."""

    def spectra(runs: list[Outputs]) -> np.ndarray:
        return 10 * np.log10([welch(outputs[0].ravel())[1] + 1e-20 for outputs in runs])

    return np.sqrt(np.square(spectra(runs) - spectra(float_runs)).mean(-1)).mean()


WORST_PART = Score("worst_part_db", worst_part_db, 1, against_float=True)
TOP1 = Score("top1", top1, 3.5)
AGREEMENT = Score("agreement", agreement, 3.5, against_float=True)
COSINE = Score("cosine", cosine, 0.002, against_float=True)
FRAME_ACCURACY = Score("frame_accuracy", frame_accuracy, 1)
MASK_IOU = Score("mask_iou", mask_iou, 1.5)
PERPLEXITY = Score("perplexity", perplexity, 2)
DIVERGENCE = Score("divergence", divergence, 0.005, against_float=True)
WORD_ERROR_RATE = Score("wer", word_error_rate, 3)
SPECTRAL_DISTANCE = Score("spectral_distance_db", spectral_distance_db, 0.5, against_float=True)
