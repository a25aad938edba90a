"""Generate text: labelled film reviews for DistilBERT, and plain sentences for other models."""

import itertools
import random

SUBJECTS = [
    "the film",
    "this sequel",
    "her performance",
    "the script",
    "the final act",
    "his direction",
    "the documentary",
    "this comedy",
]
BLAME = (
    "dull, a mess, forgettable, overlong, thin, predictable, flat, not worth the ticket, "
    "hardly original, too clever by half"
).split(", ")
PRAISE = (
    "moving, a delight, sharp, quietly powerful, never boring, better than it should be, assured, "
    "hard to resist, not bad at all, oddly charming"
).split(", ")
FRAMES = [
    "{subject} is {verdict} .",
    "{subject} looks {opposite} at first , but it is {verdict} .",
    "some will call it {opposite} , yet {subject} is {verdict} and {echo} .",
    "i expected something {opposite} ; {subject} turned out to be {verdict} .",
    "although the opening half hour is {opposite} , and the cast seems to know it , "
    "{subject} is in the end {verdict} .",
]


def reviews(count: int) -> dict[str, int]:
    """Film reviews of mixed length and difficulty, each with 1 if it is positive."""
    rng, words = random.Random(0), (BLAME, PRAISE)
    labels: dict[str, int] = {}
    while len(labels) < count:
        label = len(labels) % 2
        verdict, echo = rng.sample(words[label], 2)
        frame, subject = rng.choice(FRAMES), rng.choice(SUBJECTS)
        opposite = rng.choice(words[1 - label])
        text = frame.format(subject=subject, verdict=verdict, echo=echo, opposite=opposite)
        labels.setdefault(text, label)
    return labels


def sentences(count: int) -> list[str]:
    """Up to 216 different sentences of common words."""
    parts = (
        ["the doctor", "my brother", "a young girl", "the captain", "our teacher", "the old man"],
        ["opened", "found", "painted", "carried", "wanted", "watched"],
        ["the window", "a small boat", "the letter", "her garden", "the black horse", "some water"],
    )
    chosen = random.Random(0).sample(list(itertools.product(*parts)), count)
    return [" ".join(words) for words in chosen]
