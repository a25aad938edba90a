"""The checks that every quantized model passes before anyone gets it."""

import functools
import logging
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import arithmetic_for
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.fidelity import FLOOR_DB, MIN_VALUES
from ptqflow.graph import edit, roles
from ptqflow.graph.decisions import downstream_of_decisions
from ptqflow.graph.layer import Layer
from ptqflow.runtime.draws import draws, repeatable
from ptqflow.runtime.observe import observe, outputs_of
from ptqflow.runtime.session import Session
from ptqflow.utils.errors import FaultyResultError, InputError, listing

log = logging.getLogger(__name__)

# Exact rewrites keep 100 dB or more, and a float16 model computed in float32 about 50.
MIN_NORMALIZED_DB = 35.0
# A NaN or a failing kernel may show on few samples, so this many more are run, and not scored.
FURTHER_SAMPLES = 32
CURE = "Set quantize.budget_sqnr_db to keep more in float, or try other calibration data."


def check_normalized(original: ir.Model, model: ir.Model, samples: Samples) -> None:
    """A sample may lie on the edge of a decision, so a second one has to agree on a fault."""
    for index in range(min(len(samples), 2)):
        reference = Reference(original, samples.select([index]))
        try:
            sqnr_db = reference.compare(model)["sqnr_db"]
        except InputError as error:
            # If the user's model fails as well, that is the error to tell.
            reference.compare(original)
            cause = str(error).partition("\n")[0]
            break
        # Where a rewrite dropped an unused draw, the others get new numbers.
        if sqnr_db >= MIN_NORMALIZED_DB or draws(original):
            return
        cause = f"Its outputs keep only {sqnr_db:.0f} dB."
    raise FaultyResultError(
        f"ptqflow's own rewrites (a later opset, folded constants) broke the model. {cause}\n"
        "The fault is not your model's. A float32 export with opset 17 needs the fewest rewrites."
    )


def check_loads(model: ir.Model) -> None:
    """In a session with ONNX Runtime's own settings, as a user will start it."""
    Session(model)


def verify(
    float_model: ir.Model, model: ir.Model, plan: Plan, held_out: Reference, further: Samples
) -> dict[str, Any]:
    """Refuse a model that fails or is not finite, warn of a poor one, and say what was seen."""
    if draws(model):
        check_loads(model)
    # As a user will start it, where the comparison may have to simulate the target.
    default_session = functools.cache(lambda: Session(repeatable(model)))
    if (arithmetic := arithmetic_for(plan.target)) == "native":
        runs = outputs_of(default_session(), held_out.samples, "Quantized model")
        comparison = held_out.compare_runs(runs)
    else:
        comparison = held_out.compare_in_detail(model, arithmetic)
    spoiled = held_out.samples.select(comparison.non_finite)
    further = further.at_most(FURTHER_SAMPLES)
    suspects = further.select(
        index
        for index, outputs in enumerate(outputs_of(default_session(), further, "Checking"))
        if not all(np.isfinite(array).all() for array in outputs.values())
    )
    if suspects and not spoiled:
        seen = Reference(float_model, suspects).compare_in_detail(model, "native")
        spoiled = suspects.select(seen.non_finite)
    if spoiled:
        cure = _cure_for_nan(float_model, model, plan, spoiled.select([0]))
        raise not_finite(listing(spoiled.names, 3), cure)
    figures = comparison.figures
    has_indices = all("agreement" in entry for entry in figures["outputs"].values())
    if has_indices and comparison.values < MIN_VALUES and figures["sqnr_db"] < FLOOR_DB:
        # Among so few classes, one that was in doubt would decide alone.
        figures = Reference(float_model, further).compare(model, arithmetic)
    warn_if_unfaithful(figures, "held-out")
    keys = ("samples", "sqnr_db", "changed_length")
    found = {key: round(figures[key], 2) for key in keys}
    if figures["sqnr_db"] < FLOOR_DB and _follows_decision(figures, float_model, plan):
        found["follows_decision"] = True
    return found


def _follows_decision(figures: dict[str, Any], float_model: ir.Model, plan: Plan) -> bool:
    """Whether rounding may have changed which rows the worst output holds."""
    picked = downstream_of_decisions(float_model.graph, lambda n: plan.precision(n) != "float")
    entries = (figures["outputs"].get(value.name, {}) for value in picked)
    return any(
        own.get("sqnr_db") == figures["sqnr_db"] and "agreement" not in own for own in entries
    )


def not_finite(where: str, cure: str = "") -> FaultyResultError:
    cure = cure or "Add such samples to the calibration data, and quantize again."
    return FaultyResultError(
        f"The quantized model gives NaN or infinity on {where}, where the float model is "
        f"finite.\n{cure}"
    )


def warn_if_unfaithful(figures: dict[str, Any], role: str) -> None:
    if changed := figures["changed_length"]:
        others = figures.get("same_length_sqnr_db")
        log.warning(
            "An output's length differs from the float model's on %d of %d %s samples. The SQNR "
            "counts what is missing or shifted as error%s.",
            changed,
            figures["samples"],
            role,
            "" if others is None else f"; on the other samples it is {others:.1f} dB",
        )
    if figures["sqnr_db"] < FLOOR_DB:
        log.warning(
            "The quantized model is far from the float one: %s has an SQNR of %.1f dB on %d %s "
            "sample(s), and under %g dB a model is seldom usable. %s",
            worst_output(figures),
            figures["sqnr_db"],
            figures["samples"],
            role,
            FLOOR_DB,
            CURE,
        )


def worst_output(figures: dict[str, Any]) -> str:
    """The output, or its part, that `sqnr_db` describes."""
    for name, entry in figures.get("outputs", {}).items():
        if entry["sqnr_db"] == figures["sqnr_db"]:
            parts = entry.get("parts", {}).values()
            part = min(parts, key=lambda part: part["sqnr_db"], default=None)
            piece = f'the part from "{part["origin"]}" of ' if part else ""
            return f'{piece}output "{name}"'
    return "the output"


def _cure_for_nan(float_model: ir.Model, model: ir.Model, plan: Plan, sample: Samples) -> str:
    """Name the first node that is no longer finite, and the quantized layers that feed it."""
    values, kept = edit.values_of(float_model.graph), edit.values_of(model.graph)
    names = [n for n, v in values.items() if n in kept and v.dtype == ir.DataType.FLOAT]

    def spoiled(which: ir.Model) -> dict[str, int]:
        (arrays,) = observe(which, names, sample, lambda _, arrays: arrays, "Searching")
        return {name: int((~np.isfinite(array)).sum()) for name, array in arrays.items()}

    before, after = spoiled(float_model), spoiled(model)
    first = next((values[name] for name in after if after[name] > before[name]), None)
    node = first.producer() if first else None
    if node is None:
        return "Keep the layers in front of that output float, with quantize.exclude."
    ahead, layers = [node], []
    for current in ahead:
        if Layer.of(current) and plan.precision(current) != "float":
            layers.append(current.name)
        elif edit.kind(current) not in roles.SHAPE_OPERATORS:
            ahead += [earlier for earlier in current.predecessors() if earlier not in ahead]
    return (
        f"It starts at {node.name} ({edit.kind(node)}). Keep what feeds it float: add "
        f"{listing(layers or [node.name], 4)} to quantize.exclude."
    )
