"""The verdict on a model, in plain sentences. The report, the terminal and MLflow all show it.

`export/gate.py` makes the decision. A verdict is never stored, since the limits can change while
the evaluation stays cached.
"""

from typing import Literal, NamedTuple

from ptqflow.evaluation.accuracy import Figures
from ptqflow.evaluation.verify import name_worst_output
from ptqflow.tasks.generation import AGREEMENT, WER_TO_FLOAT
from ptqflow.tasks.language import LOGITS
from ptqflow.tasks.metrics import CUSTOM, Score, main_score

# Within this factor of the float model's time, a model is "no faster". Timings vary that much.
MIN_SPEEDUP = 1.05


class Verdict(NamedTuple):
    # "mixed" passes the gate, but with a doubt that the headline names.
    tone: Literal["good", "mixed", "bad"]
    headline: str
    # Why the gate refuses the model, or which limits it meets.
    reason: str
    # What to do about a refusal. Empty if the model passes.
    cure: str
    lost: str
    gained: str

    @property
    def ships(self) -> bool:
        return self.tone != "bad"

    @property
    def lines(self) -> list[str]:
        """The whole verdict as plain text."""
        cure = [self.cure] if self.cure else []
        return [self.headline, self.reason, f"Lost: {self.lost}", f"Gained: {self.gained}", *cure]

    @classmethod
    def passed(cls, figures: Figures, limits: list[str], is_unsure: bool = False) -> "Verdict":
        """`limits` has a sentence for each limit that the model meets, or may meet."""
        story = " ".join(limits) or "No limit applies.", "", *_trade(figures, ships=True)
        if not limits:
            return cls("mixed", "Unchecked: judge this model by its figures.", *story)
        if is_unsure:
            return cls("mixed", "Not refused, but evaluate it on more samples.", *story)
        if is_no_faster(figures):
            return cls("mixed", "Fit to ship, but not for speed.", *story)
        return cls("good", "Fit to ship.", *story)

    @classmethod
    def refused(cls, figures: Figures, message: str) -> "Verdict":
        """`message` is that of an InputError: the cause, and on its last line the cure."""
        reason, _, cure = message.rpartition("\n")
        headline = "Do not ship: refused by the gate."
        return cls("bad", headline, reason, cure, *_trade(figures, ships=False))


def is_no_faster(figures: Figures) -> bool:
    return bool(figures["speedup"] < MIN_SPEEDUP and not figures["latency_is_host_only"])


def is_significant_loss(score: Score) -> bool:
    return (score.loss_interval[0] if score.loss_interval else score.loss) > 0


def _trade(figures: Figures, ships: bool) -> tuple[str, str]:
    """Say what was lost, and what was gained."""
    lost, gained = [f"The output's SQNR is {figures['sqnr_db']:.1f} dB."], list[str]()
    if figures.get("decodes"):
        lost = [_decoding_change(figures)]
    if (judged := figures.get("judged_sqnr_db")) is not None:
        lost.append(f"For {name_worst_output(figures)} it is {judged:.1f} dB.")
    if (score := main_score(figures)) and not figures.get("near_chance"):
        if score.loss < 0:
            side, is_noise = gained, bool(score.loss_interval and score.loss_interval[1] >= 0)
        else:
            # A refused model gets no reassurance, even if another figure is what refused it.
            side, is_noise = lost, ships and score.loss > 0 and not is_significant_loss(score)
        side.insert(0, describe_change(score) + (", which may be chance." if is_noise else "."))
    ratio = round(figures["float_size_mb"] / figures["size_mb"], 1)
    sizes = f"{figures['float_size_mb']:.3g} to {figures['size_mb']:.3g} MB"
    gained.append(f"It is {ratio} times smaller ({sizes})." if ratio > 1 else "It is no smaller.")
    speedup = figures["speedup"]
    caveat = ", but the timing is noisy." if figures.get("latency_is_noisy") else "."
    if figures["latency_is_host_only"]:
        gained.append("Its speed must be measured on the target.")
    elif speedup < 1 / MIN_SPEEDUP:
        lost.append(f"It takes {1 / speedup:.2f} times as long{caveat}")
    elif speedup < MIN_SPEEDUP:
        gained.append(f"It is no faster ({speedup:.2f}x){caveat}")
    else:
        gained.append(f"It runs {speedup:.2f} times as fast{caveat}")
    return " ".join(lost), " ".join(gained)


def describe_moved(figures: Figures) -> str:
    moved = figures["outputs"][LOGITS]["moved_probability"]
    return f"{moved:.1f}% of the next token's probability moves"


def _decoding_change(figures: Figures) -> str:
    text = f"{describe_moved(figures)} (an SQNR of {figures['sqnr_db']:.1f} dB)."
    if (words := figures.get(WER_TO_FLOAT.key)) is not None:
        return f"{words:.1f}% of the words differ from the float model's. {text}"
    if (same := figures.get(AGREEMENT.key)) is not None:
        return f"{100 - same:.0f}% of the texts differ from the float model's. {text}"
    return text


def describe_change(score: Score) -> str:
    """The change in words, with as many digits as the table has."""
    metric, style = score.metric, score.metric.style
    title = "The metric" if metric.title == CUSTOM.title else metric.title
    if not score.change:
        return f"{title} stayed at {score.quantized:{style}}"
    verb = "rose" if score.change > 0 else "fell"
    # A limit of 0 refuses any loss, so one that the table rounds to 0 keeps its first digit.
    digits = style if float(format(score.change, style)) else ".1g"
    amount = f"{abs(score.change):{digits}} {metric.change_unit}".strip()
    return f"{title} {verb} by {amount}, from {score.of_float:{style}} to {score.quantized:{style}}"
