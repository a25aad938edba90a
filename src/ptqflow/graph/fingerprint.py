"""Identify a model by its content."""

import hashlib
import uuid

import onnx_ir as ir

from ptqflow.graph.storage import stored_tensors

UUID_KEY = "ptqflow.uuid"
# `fingerprint` skips attributes of these types, since it hashes all tensors and inner nodes anyway.
HASHED_APART = (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def stamp(model: ir.Model, input_shapes: str = "") -> ir.Model:
    """Give a model a UUID that is derived from its content and from any fixed input shapes."""
    content = fingerprint(model) + input_shapes
    model.metadata_props[UUID_KEY] = str(uuid.uuid5(uuid.NAMESPACE_OID, content))
    return model


def fingerprint(model: ir.Model) -> str:
    """Hash the model's nodes, names and weights. Saving and loading keep the hash.

    A saved plan identifies its float model by this hash, so never change how it is computed.
    """
    digest = hashlib.sha256(repr(sorted(model.opset_imports.items())).encode())
    for node in model.graph.all_nodes():
        tensors = [value.name if value else "" for value in (*node.inputs, *node.outputs)]
        digest.update(repr((node.name or "", node.domain, node.op_type, tensors)).encode())
        for _, entry in sorted(node.attributes.items()):
            if entry.type not in HASHED_APART:
                digest.update(ir.serde.serialize_attribute(entry).SerializeToString())
    for tensor in stored_tensors(model):
        digest.update(repr((tensor.dtype.name, tensor.shape.numpy())).encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()
