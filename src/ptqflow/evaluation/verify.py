"""The checks that every quantized model must pass: it loads, runs and gives finite outputs."""

import functools
import logging

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import arithmetic_for
from ptqflow.core.goal import FLOOR_DB
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Figures, Reference
from ptqflow.evaluation.fidelity import MIN_VALUES, judged_db
from ptqflow.graph import edit, roles
from ptqflow.graph.decisions import downstream_of_decisions
from ptqflow.graph.layer import Layer
from ptqflow.runtime.draws import draws, repeatable
from ptqflow.runtime.observe import observe, outputs_of
from ptqflow.runtime.session import Session
from ptqflow.utils.errors import FaultyResultError, InputError, listing

log = logging.getLogger(__name__)

# The lowest SQNR that the normalized float model may have against the original. Exact rewrites give
# 100 dB or more, but a float16 model that now computes in float32 gives only about 50.
MIN_NORMALIZED_DB = 35.0
# How many samples to run besides the held-out ones, since a NaN or a kernel's error may be rare.
EXTRA_SAMPLES = 32
SQNR_KEYS = ("sqnr_db", "varying_sqnr_db", "read_sqnr_db", "judged_sqnr_db")


def check_normalized(original: ir.Model, model: ir.Model, samples: Samples) -> None:
    """Check that the rewritten float `model` still computes what the `original` does.

    A last-bit difference can flip a TopK on one sample, so a mismatch is retried on a second.
    """
    for index in range(min(len(samples), 2)):
        reference = Reference(original, samples.select([index]))
        try:
            sqnr_db = reference.compare(model)["sqnr_db"]
        except InputError as error:
            # If the original model fails too, raise that error instead.
            reference.compare(original)
            cause = str(error).partition("\n")[0]
            break
        # A model with random nodes (`draws`) passes at any SQNR. Removing an unused random node
        # changes the seeds of the remaining ones, so even a correct rewrite changes the outputs.
        if sqnr_db >= MIN_NORMALIZED_DB or draws(original):
            return
        cause = f"Its outputs keep only {sqnr_db:.0f} dB."
    raise FaultyResultError(
        f"ptqflow's own rewrites (a later opset, folded constants) broke the model. {cause}\n"
        "The fault is not your model's. A float32 export with opset 17 needs the fewest rewrites."
    )


def verify(
    float_model: ir.Model, model: ir.Model, plan: Plan, held_out: Reference, extra: Samples
) -> Figures:
    """Refuse a model that fails or gives NaN, and return the summary's figures under "check".

    The SQNR is measured on `held_out`. Some of the `extra` samples are also checked for NaN.
    """
    if draws(model):
        # The runs below use a copy with seeded random nodes, so check that the original loads too.
        Session(model)
    # The comparison may simulate the target, so the model must also run in a default session.
    default_session = functools.cache(lambda: Session(repeatable(model)))
    if (arithmetic := arithmetic_for(plan.target)) == "native":
        runs = outputs_of(default_session(), held_out.samples, "Quantized model")
        comparison = held_out.compare_runs(runs)
    else:
        comparison = held_out.compare_in_detail(model, arithmetic)

    non_finite = held_out.samples.select(comparison.non_finite)
    extra = extra.at_most(EXTRA_SAMPLES)
    runs = outputs_of(default_session(), extra, "Checking")
    are_finite = (all(np.isfinite(array).all() for array in run.values()) for run in runs)
    suspects = extra.select(index for index, is_finite in enumerate(are_finite) if not is_finite)
    if suspects and not non_finite:
        # An infinity that the float model gives too, such as a masked logit, is no fault.
        on_suspects = Reference(float_model, suspects).compare_in_detail(model, "native")
        non_finite = suspects.select(on_suspects.non_finite)
    if non_finite:
        cure = _cure_for_nan(float_model, model, plan, non_finite.select([0]))
        raise non_finite_error(listing(non_finite.names, 3), cure)

    figures = comparison.figures
    gives_only_indices = all("agreement" in output for output in figures["outputs"].values())
    if gives_only_indices and comparison.values < MIN_VALUES and figures["sqnr_db"] < FLOOR_DB:
        # With so few predicted indices, one flipped class ruins the SQNR. Use the extra samples.
        figures = Reference(float_model, extra).compare(model, arithmetic)
    warn_if_unfaithful(figures, "held-out")
    keys = ["samples", *(key for key in figures if key in SQNR_KEYS), "changed_length"]
    check = {key: round(figures[key], 2) for key in keys}
    if judged_db(figures) < FLOOR_DB and _follows_decision(figures, float_model, plan):
        check["follows_decision"] = True
    return check


def _follows_decision(figures: Figures, float_model: ir.Model, plan: Plan) -> bool:
    """Whether the worst output follows a node, such as TopK, that picks by quantized scores.

    That output's SQNR may then be low only because its rows changed places.
    """
    picked = downstream_of_decisions(float_model.graph, lambda n: plan.precision(n) != "float")
    outputs = (figures["outputs"].get(value.name) for value in picked)
    return any(o and judged_db(o) == judged_db(figures) and "agreement" not in o for o in outputs)


def non_finite_error(samples: str, cure: str) -> FaultyResultError:
    cause = f"The quantized model gives NaN or infinity on {samples}"
    return FaultyResultError(f"{cause}, where the float model is finite.\n{cure}")


def warn_if_unfaithful(figures: Figures, split: str) -> None:
    count, sqnr_db = figures["samples"], judged_db(figures)
    if changed := figures["changed_length"]:
        others = figures.get("same_length_sqnr_db")
        rest = "" if others is None else f"; on the other samples it is {others:.1f} dB"
        log.warning(
            f"An output's length differs from the float model's on {changed} of {count} {split} "
            f"samples. The SQNR counts what is missing or shifted as error{rest}."
        )
    if sqnr_db < FLOOR_DB:
        log.warning(
            f"The quantized model is far from the float one: {name_worst_output(figures)} has an "
            f"SQNR of {sqnr_db:.1f} dB on {count} {split} sample(s), and under {FLOOR_DB:g} dB a "
            "model is seldom usable. Set quantize.budget_sqnr_db, or try other calibration data."
        )


def name_worst_output(figures: Figures, limit_db: float | None = None) -> str:
    """Name what has the lowest judged SQNR: an output, a part of it, or an aspect of either."""
    sqnr_db = judged_db(figures, limit_db)
    for name, output in figures.get("outputs", {}).items():
        if judged_db(output, limit_db) == sqnr_db:
            if "moved_probability" in output:
                return "the next token's distribution"
            if sqnr_db == output.get("read_sqnr_db"):
                return f'what the task reads in output "{name}"'
            parts = output.get("parts", {}).values()
            part = min(parts, key=lambda part: judged_db(part, limit_db), default=output)
            aspect = "" if sqnr_db == part["sqnr_db"] else "what varies between samples in "
            origin = f'the part from "{part["origin"]}" of ' if parts else ""
            return f'{aspect}{origin}output "{name}"'
    return "the output"


def _cure_for_nan(float_model: ir.Model, model: ir.Model, plan: Plan, sample: Samples) -> str:
    """Name the first node that is no longer finite, and the quantized layers that feed it."""
    values, in_quantized = edit.values_of(float_model.graph), edit.values_of(model.graph)
    names = [n for n, v in values.items() if n in in_quantized and v.dtype == ir.DataType.FLOAT]

    def count_non_finite(observed: ir.Model) -> dict[str, int]:
        (arrays,) = observe(observed, names, sample, lambda _, arrays: arrays, "Searching")
        return {name: int((~np.isfinite(array)).sum()) for name, array in arrays.items()}

    before, after = count_non_finite(float_model), count_non_finite(model)
    first = next((values[name] for name in after if after[name] > before[name]), None)
    node = first.producer() if first else None
    if node is None:
        return "Keep the layers in front of that output float, with quantize.exclude."
    # Search upstream, breadth first, and stop at each quantized layer.
    queue, layers = [node], []
    for current in queue:
        if Layer.of(current) and plan.precision(current) != "float":
            layers.append(current.name)
        elif edit.kind(current) not in roles.SHAPE_OPERATORS:
            queue += [producer for producer in current.predecessors() if producer not in queue]
    start, culprits = f"{node.name} ({edit.kind(node)})", listing(layers or [node.name], 4)
    return f"It starts at {start}. Keep what feeds it float: add {culprits} to quantize.exclude."
