"""Whether two exports of a module compute the same, although they were called with different flags."""

import hashlib

import onnx

from tensmith.frontend.snapshot import Snapshot
from tensmith.frontend.source import Source, StoredSource


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def _unnamed(source: Source, tensor: onnx.TensorProto) -> bytes:
    array = source.array(tensor)
    return _digest(f"{array.dtype} {array.shape}".encode(), array.tobytes())


def output_digests(files: Snapshot) -> list[bytes]:
    """Outputs with equal digests are the same function of the inputs, whatever the names on the way."""
    source = StoredSource(files).outline
    graph = source.proto.graph
    digests = {"": b""} | {port.name: port.name.encode() for port in graph.input}
    digests |= {tensor.name: _unnamed(source, tensor) for tensor in graph.initializer}
    for node in graph.node:
        attributes = (_unnamed(source, a.t) if a.HasField("t") else a.SerializeToString() for a in node.attribute)
        # A subgraph may read any earlier value.
        inputs = digests if any(a.HasField("g") for a in node.attribute) else node.input
        own = _digest(f"{node.domain}.{node.op_type}".encode(), *attributes, *(digests[name] for name in inputs))
        digests |= {name: _digest(own, str(place).encode()) for place, name in enumerate(node.output) if name}
    return [digests[port.name] for port in graph.output]
