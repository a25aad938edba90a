"""Find the inputs that a user's data need not hold, and give each its role.

Those are pinned inputs, optional inputs, recurrent states, and a decoder's mask, positions and KV
cache. The settings model.pin and model.states are kept in the model's metadata, so that every copy
of the model carries them.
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
# The names that Hugging Face's and ONNX Runtime's exporters use, with each role and allowed ranks.
DECODER_INPUTS: dict[str, tuple[Role, tuple[int, ...]]] = {
    "attention_mask": ("mask", (2,)),
    "position_ids": ("positions", (2,)),
    "cache_position": ("positions", (1,)),
    "use_cache_branch": ("branch", (0, 1)),
}
CACHE = re.compile(r"past(_key_values)?(?=$|[._\d])")


@dataclass(frozen=True)
class FeedingOptions:
    # The fixed value of each pinned input, by input name.
    pin: dict[str, Any] | None = None
    # For each state output, the name of the input that receives it in the next run.
    states: dict[str, str] | None = None


def with_feeding(original: ir.Model, options: FeedingOptions) -> ir.Model:
    """Return a copy with the pinned inputs as constants, or the model itself if nothing is set."""
    if not options.pin and not options.states:
        return original
    model = original.clone()
    ports = {port.name: port for port in (*inputs_of(original), *optional_ports(original))}
    pinned = {}
    for name, setting in (options.pin or {}).items():
        array = _pinned_value(_named_input(ports, name, "model.pin"), setting)
        value = next(value for value in model.graph.inputs if value.name == name)
        model.graph.inputs.remove(value)
        value.const_value, value.shape = ir.tensor(array, name=name), ir.Shape(array.shape)
        model.graph.register_initializer(value)
        pinned[name] = {"place": list(ports).index(name), "value": array.tolist()}
    free = {name: port for name, port in ports.items() if name not in pinned and not port.role}
    _check_states(options.states or {}, free, outputs_of(model))
    if not free.keys() - (options.states or {}).values():
        raise InputError("model.pin and model.states leave no input for data.\nName fewer inputs.")
    # Before IR version 4, each initializer had to be listed as an input.
    model.ir_version = max(model.ir_version, 4)
    model.metadata_props[FEEDING_KEY] = json.dumps({"pin": pinned, "states": options.states or {}})
    return model


def feeding_of(model: ir.Model) -> dict[str, Any]:
    """Return the fields of the `FeedingOptions` that `with_feeding` applied to the model."""
    if FEEDING_KEY not in model.metadata_props:
        return {}
    settings: dict[str, Any] = json.loads(model.metadata_props[FEEDING_KEY])
    return settings | {"pin": {name: entry["value"] for name, entry in settings["pin"].items()}}


def fed_ports(model: ir.Model) -> list[Port]:
    """Return all inputs with their roles. Pinned inputs keep their original positions."""
    settings = json.loads(model.metadata_props.get(FEEDING_KEY, '{"pin": {}, "states": {}}'))
    sources = {name: output for output, name in settings["states"].items()}
    ports = [
        dataclasses.replace(port, role="state", source=sources[port.name])
        if port.name in sources
        else port
        for port in _with_decoder_roles(inputs_of(model), outputs_of(model))
    ]
    for name, entry in sorted(settings["pin"].items(), key=lambda item: item[1]["place"]):
        array = np.asarray(entry["value"])
        port = Port(name, array.dtype.name, array.shape, "pinned", value=array)
        ports.insert(entry["place"], port)
    return ports + optional_ports(model)


def optional_ports(model: ir.Model) -> list[Port]:
    return [dataclasses.replace(port_of(v), role="optional") for v in optional_inputs(model)]


def is_encoder_cache(name: str) -> bool:
    """Return whether a cache holds a seq2seq decoder's cross-attention keys or values."""
    return bool(re.search("encoder|cross", name))


def _with_decoder_roles(ports: list[Port], outputs: list[Port]) -> list[Port]:
    """If the model is a language decoder, mark its cache, mask and position inputs."""
    if not any(port.name == TOKENS and len(port.shape or ()) == 2 for port in ports):
        return ports
    pasts = [port for port in ports if CACHE.match(port.name) and len(port.shape or ()) > 2]
    names = [port.name for port in outputs]
    presents = [
        next((name for name in _present_names(port.name) if name in names), "") for port in pasts
    ]
    # If the names do not pair up, assume the usual order: the logits, then one output per cache.
    if not all(presents) and len(outputs) == 1 + len(pasts):
        presents = names[1:]
    caches = dict(zip((port.name for port in pasts), presents, strict=True))
    gives_logits = "logits" in outputs[0].name and (
        not outputs[0].shape or len(outputs[0].shape) == 3
    )
    if not (pasts or gives_logits) or any(
        p.is_fixed and not is_encoder_cache(p.name) for p in pasts
    ):
        return ports

    def with_role(port: Port) -> Port:
        if port.name in caches:
            return dataclasses.replace(port, role="cache", source=caches[port.name])
        role, ranks = DECODER_INPUTS.get(port.name, ("", ()))
        return dataclasses.replace(port, role=role) if len(port.shape or ()) in ranks else port

    return list(map(with_role, ports))


def _present_names(past: str) -> tuple[str, ...]:
    return CACHE.sub("present", past), past.replace("past", "present")


def _named_input(ports: Mapping[str, Port], name: str, key: str) -> Port:
    if name not in ports:
        raise InputError(
            f"{key} has {name!r}, which is no input of the model.\n"
            f"Valid values: {listing(ports, 20)}."
        )
    return ports[name]


def _pinned_value(port: Port, setting: Any) -> np.ndarray:
    try:
        array = np.asarray(setting)
        value = array.astype(port.dtype)
        if port.shape and not array.ndim:
            value = np.full([n if isinstance(n, int) else 1 for n in port.shape], value)
        is_number = array.dtype.kind in "biuf" and bool(np.isfinite(array).all())
        # A float may be rounded, as far as float16 does. An integer must be exact.
        tolerance = 1e-3 if value.dtype.kind == "f" else 0
        if is_number and port.fits(value.shape) and np.allclose(value, array, tolerance, 0):
            return value
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"model.pin gives {setting!r:.60} for input {port}.\n"
        "Give a number, or nested lists of numbers, of that type and shape."
    )


def _check_states(states: Mapping[str, str], inputs: dict[str, Port], outputs: list[Port]) -> None:
    results = {port.name: port for port in outputs}
    for output, name in states.items():
        if output not in results:
            hint = " It maps outputs to inputs, not the other way." * (output in inputs)
            raise InputError(
                f"model.states has {output!r}, which is no output of the model.{hint}\n"
                f"Valid values: {listing(results, 20)}."
            )
        port, result = _named_input(inputs, name, "model.states"), results[output]
        sizes = zip(port.shape or (), result.shape or (), strict=False)
        sizes_differ = any(a != b and isinstance(a, int) and isinstance(b, int) for a, b in sizes)
        if sizes_differ or port.dtype != result.dtype or list(states.values()).count(name) > 1:
            raise InputError(
                f"model.states gives output {result} to input {port}, which cannot take it.\n"
                "Pair each state input with the one output of its type and shape."
            )
