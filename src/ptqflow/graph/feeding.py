"""The inputs that a user's data need not hold: pinned or optional ones, states, decoders' helpers.

What the user says of them is kept in the model's metadata, and so goes wherever the model does.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.graph.optional_inputs import optional_inputs
from ptqflow.graph.signature import Port, Role, inputs_of, outputs_of, port_of
from ptqflow.utils.errors import InputError, listing

FEEDING_KEY = "ptqflow.inputs"
TOKENS = "input_ids"
# As Hugging Face's exporters and ONNX Runtime's name them, with the ranks that they may have.
HELPERS: dict[str, tuple[Role, tuple[int, ...]]] = {
    "attention_mask": ("mask", (2,)),
    "position_ids": ("positions", (2,)),
    "cache_position": ("positions", (1,)),
    "use_cache_branch": ("branch", (0, 1)),
}
CACHE = re.compile(r"past(_key_values)?(?=$|[._\d])")


@dataclass(frozen=True)
class FeedingOptions:
    # By input name: the value that it always has.
    pin: dict[str, Any] | None = None
    # By output name: the input that takes it in the next run.
    states: dict[str, str] | None = None


def with_feeding(original: ir.Model, options: FeedingOptions) -> ir.Model:
    """A copy in which the pinned inputs are constants, or the model itself if nothing is set."""
    if not options.pin and not options.states:
        return original
    model = original.clone()
    ports = {port.name: port for port in (*inputs_of(original), *optional_ports(original))}
    pinned = {}
    for name, given in (options.pin or {}).items():
        array = _pinned_value(_input(ports, name, "model.pin"), given)
        value = next(value for value in model.graph.inputs if value.name == name)
        model.graph.inputs.remove(value)
        value.const_value, value.shape = ir.tensor(array, name=name), ir.Shape(array.shape)
        model.graph.register_initializer(value)
        pinned[name] = {"place": list(ports).index(name), "value": array.tolist()}
    free = {name: port for name, port in ports.items() if name not in pinned and not port.role}
    _check_states(options.states or {}, free, outputs_of(model))
    if not free.keys() - (options.states or {}).values():
        raise InputError("model.pin and model.states leave no input for data.\nName fewer inputs.")
    # Before that, an initializer had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    model.metadata_props[FEEDING_KEY] = json.dumps({"pin": pinned, "states": options.states or {}})
    return model


def feeding_of(model: ir.Model) -> dict[str, Any]:
    """The fields of the FeedingOptions that it was given."""
    if FEEDING_KEY not in model.metadata_props:
        return {}
    said: dict[str, Any] = json.loads(model.metadata_props[FEEDING_KEY])
    return said | {"pin": {name: entry["value"] for name, entry in said["pin"].items()}}


def fed_ports(model: ir.Model) -> list[Port]:
    """The inputs with their roles, and the pinned ones where they were."""
    said = json.loads(model.metadata_props.get(FEEDING_KEY, '{"pin": {}, "states": {}}'))
    sources = {name: output for output, name in said["states"].items()}
    ports = [
        dataclasses.replace(port, role="state", source=sources[port.name])
        if port.name in sources
        else port
        for port in _with_decoder_roles(inputs_of(model), outputs_of(model))
    ]
    for name, entry in sorted(said["pin"].items(), key=lambda item: item[1]["place"]):
        array = np.asarray(entry["value"])
        port = Port(name, array.dtype.name, array.shape, "pinned", value=array)
        ports.insert(entry["place"], port)
    return ports + optional_ports(model)


def optional_ports(model: ir.Model) -> list[Port]:
    return [dataclasses.replace(port_of(v), role="optional") for v in optional_inputs(model)]


def is_encoder_cache(name: str) -> bool:
    """Whether a cache holds a seq2seq decoder's cross-attention keys or values."""
    return bool(re.search("encoder|cross", name))


def _with_decoder_roles(ports: list[Port], outputs: list[Port]) -> list[Port]:
    if not any(port.name == TOKENS and len(port.shape or ()) == 2 for port in ports):
        return ports
    pasts = [port for port in ports if CACHE.match(port.name) and len(port.shape or ()) > 2]
    names = [port.name for port in outputs]
    presents = [
        next((name for name in _presents(port.name) if name in names), "") for port in pasts
    ]
    if not all(presents) and len(outputs) == 1 + len(pasts):
        presents = names[1:]
    caches = dict(zip((port.name for port in pasts), presents, strict=True))
    predicts = "logits" in outputs[0].name and len(outputs[0].shape or "???") == 3
    if not (pasts or predicts) or any(p.is_fixed and not is_encoder_cache(p.name) for p in pasts):
        return ports

    def with_role(port: Port) -> Port:
        if port.name in caches:
            return dataclasses.replace(port, role="cache", source=caches[port.name])
        role, ranks = HELPERS.get(port.name, ("", ()))
        return dataclasses.replace(port, role=role) if len(port.shape or ()) in ranks else port

    return list(map(with_role, ports))


def _presents(past: str) -> tuple[str, ...]:
    return CACHE.sub("present", past), past.replace("past", "present")


def _input(ports: Mapping[str, Port], name: str, key: str) -> Port:
    if name not in ports:
        raise InputError(
            f"{key} has {name!r}, which is no input of the model.\n"
            f"Valid values: {listing(ports, 20)}."
        )
    return ports[name]


def _pinned_value(port: Port, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
        value = array.astype(port.dtype)
        if port.shape and not array.ndim:
            value = np.full([n if isinstance(n, int) else 1 for n in port.shape], value)
        is_number = array.dtype.kind in "biuf" and bool(np.isfinite(array).all())
        if (
            is_number
            and port.fits(value.shape)
            and np.allclose(value, array, 1e-3 * (value.dtype.kind == "f"), 0)
        ):
            return value
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"model.pin gives {given!r:.60} for input {port}.\n"
        "Give a number, or nested lists of numbers, of that type and shape."
    )


def _check_states(states: Mapping[str, str], inputs: dict[str, Port], outputs: list[Port]) -> None:
    results = {port.name: port for port in outputs}
    for output, name in states.items():
        if output not in results:
            turned = " It maps outputs to inputs, not the other way." * (output in inputs)
            raise InputError(
                f"model.states has {output!r}, which is no output of the model.{turned}\n"
                f"Valid values: {listing(results, 20)}."
            )
        port, result = _input(inputs, name, "model.states"), results[output]
        sizes = zip(port.shape or (), result.shape or (), strict=False)
        is_unlike = any(a != b and isinstance(a, int) and isinstance(b, int) for a, b in sizes)
        if is_unlike or port.dtype != result.dtype or list(states.values()).count(name) > 1:
            raise InputError(
                f"model.states gives output {result} to input {port}, which cannot take it.\n"
                "Pair each state input with the one output of its type and shape."
            )
