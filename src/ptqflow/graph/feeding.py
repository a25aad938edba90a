"""Find the model inputs that the user's data may leave out, and give each a `Role`.

These are inputs that the setting model.pin fixes to a constant, recurrent states that the setting
model.states names, inputs with a default, and a decoder's mask, positions and KV cache. The two
settings are kept in the model's metadata, so that every copy of the model carries them.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.signature import Port, Role, inputs_of, outputs_of, port_of
from ptqflow.utils.errors import InputError, listing

FEEDING_KEY = "ptqflow.inputs"
TOKENS = "input_ids"
# The role and allowed ranks of decoder inputs, by their names in Hugging Face and ONNX Runtime.
DECODER_INPUTS: dict[str, tuple[Role, tuple[int, ...]]] = {
    "attention_mask": ("mask", (2,)),
    "position_ids": ("positions", (2,)),
    "cache_position": ("positions", (1,)),
    "use_cache_branch": ("branch", (0, 1)),
}
CACHE = re.compile(r"past(_key_values)?(?=$|[._\d])")
PRESENT = re.compile(r"(presents?|past_key_values)(?=$|[._\d])")
# Before IR version 4, every initializer had to be listed as an input, and none could be overridden.
MIN_IR_VERSION = 4
# A matrix that only these operators read is a mask or an offset, not a layer's weights.
ELEMENTWISE = frozenset({"Add", "Concat", "Div", "Mul", "Sub", "Where"})


@dataclass(frozen=True)
class FeedingOptions:
    # The fixed value of each pinned input, by input name.
    pin: dict[str, Any] | None = None
    # For each state output, the name of the input that receives it in the next run.
    states: dict[str, str] | None = None


def with_feeding(original: ir.Model, options: FeedingOptions) -> ir.Model:
    """Return a copy with the pinned inputs as constants, or `original` if no option is set."""
    if not options.pin and not options.states:
        return original
    model = original.clone()
    ports = {port.name: port for port in (*inputs_of(original), *optional_ports(original))}
    pinned = {}
    for name, setting in (options.pin or {}).items():
        array = _pinned_value(_named_port(ports, name, "model.pin", "input"), setting)
        value = next(value for value in model.graph.inputs if value.name == name)
        model.graph.inputs.remove(value)
        value.const_value, value.shape = ir.tensor(array, name=name), ir.Shape(array.shape)
        model.graph.register_initializer(value)
        pinned[name] = {"place": list(ports).index(name), "value": array.tolist()}
    free = {name: port for name, port in ports.items() if name not in pinned and not port.role}
    _check_states(options.states or {}, free, outputs_of(model))
    if not free.keys() - (options.states or {}).values():
        raise InputError("model.pin and model.states leave no input for data.\nName fewer inputs.")
    model.ir_version = max(model.ir_version, MIN_IR_VERSION)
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
        replace(port, role="state", source=sources[port.name]) if port.name in sources else port
        for port in _with_decoder_roles(inputs_of(model), outputs_of(model))
    ]
    for name, entry in sorted(settings["pin"].items(), key=lambda item: item[1]["place"]):
        array = np.asarray(entry["value"])
        port = Port(name, array.dtype.name, array.shape, "pinned", value=array)
        ports.insert(entry["place"], port)
    return ports + optional_ports(model)


def optional_ports(model: ir.Model) -> list[Port]:
    return [replace(port_of(v), role="optional") for v in optional_inputs(model)]


def optional_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the inputs that have an initializer as their default, and may be overridden.

    Some exporters list all weights as inputs, though nobody will feed them. So if the inputs of
    fixed shape hold over half of the weight bytes, only the inputs of dynamic shape are optional.
    """
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    if not listed or model.ir_version < MIN_IR_VERSION:
        return []
    fixed = {v for v in listed if all(isinstance(n, int) and n >= 0 for n in v.shape or ())}
    weights = _weight_bytes(model.graph)
    if 2 * sum(weights.get(value, 0) for value in fixed) > sum(weights.values()):
        return [value for value in listed if value not in fixed]
    return listed


def _weight_bytes(graph: ir.Graph) -> dict[ir.Value, int]:
    nodes = (node for node in graph.all_nodes() if edit.kind(node) not in ELEMENTWISE)
    tensors = {v: ir.convenience.get_const_tensor(v) for node in nodes for v in node.inputs if v}
    return {
        value: tensor.nbytes
        for value, tensor in tensors.items()
        if tensor is not None and len(tensor.shape) > 1 and tensor.dtype != ir.DataType.STRING
    }


def scored_outputs(graph: ir.Graph) -> list[ir.Value]:
    """Return the outputs but for a decoder's KV caches, whose errors matter only in its result."""
    names = list(map(edit.name, graph.outputs))
    # An embedder that was made from a language model has a cache too, but no logits.
    embeds = "last_hidden_state" in names and any(CACHE.match(edit.name(v)) for v in graph.inputs)
    is_decoder = embeds or any("logits" in name for name in names)
    return [v for v in graph.outputs if not (is_decoder and PRESENT.match(edit.name(v)))]


def is_encoder_cache(name: str) -> bool:
    """Return whether a cache holds a seq2seq decoder's cross-attention keys or values."""
    return bool(re.search("encoder|cross", name))


def _with_decoder_roles(ports: list[Port], outputs: list[Port]) -> list[Port]:
    if not any(port.name == TOKENS and len(port.shape or ()) == 2 for port in ports):
        return ports
    pasts = [port for port in ports if CACHE.match(port.name) and len(port.shape or ()) > 2]
    names = [port.name for port in outputs]
    presents = [present_name(port.name, names) for port in pasts]
    # If the names do not pair up, assume the usual order: the logits, then one output per cache.
    if not all(presents) and len(outputs) == 1 + len(pasts):
        presents = names[1:]
    caches = dict(zip((port.name for port in pasts), presents, strict=True))
    gives_logits = "logits" in names[0] and len(outputs[0].shape or ()) in (0, 3)
    has_fixed_cache = any(port.is_fixed and not is_encoder_cache(port.name) for port in pasts)
    if not (pasts or gives_logits) or has_fixed_cache:
        return ports

    def with_role(port: Port) -> Port:
        if port.name in caches:
            return replace(port, role="cache", source=caches[port.name])
        role, ranks = DECODER_INPUTS.get(port.name, ("", ()))
        return replace(port, role=role) if len(port.shape or ()) in ranks else port

    return list(map(with_role, ports))


def present_name(past: str, outputs: list[str]) -> str:
    candidates = CACHE.sub("present", past), past.replace("past", "present")
    return next((name for name in candidates if name in outputs), "")


def _named_port(ports: Mapping[str, Port], name: str, key: str, kind: str, hint: str = "") -> Port:
    if name not in ports:
        raise InputError(
            f"{key} has {name!r}, which is no {kind} of the model.{hint}\n"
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
        # The cast may round a float, as to float16. An integer input must get its exact value.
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
        hint = " It maps outputs to inputs, not the other way." if output in inputs else ""
        result = _named_port(results, output, "model.states", "output", hint)
        port = _named_port(inputs, name, "model.states", "input")
        sizes = zip(port.shape or (), result.shape or (), strict=False)
        sizes_differ = any(a != b and isinstance(a, int) and isinstance(b, int) for a, b in sizes)
        if sizes_differ or port.dtype != result.dtype or list(states.values()).count(name) > 1:
            raise InputError(
                f"model.states gives output {result} to input {port}, which cannot take it.\n"
                "Pair each state input with the one output of its type and shape."
            )
