"""Parses a model without its large tensors. Protobuf would copy every one of them into memory.

This walks protobuf's wire format just far enough to find them, and leaves a reference to external data in their place.
"""

import math
from collections.abc import Container, Iterator

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, TensorProto

from tensmith.errors import ModelError
from tensmith.frontend.external_data import bits_per_element, is_external

# A shorter message is left to protobuf.
_SMALLEST = 1 << 14
# Protobuf itself refuses anything nested deeper.
_DEEPEST = 100
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# Packed floats are laid out just as raw data is.
_LIKE_RAW = {TensorProto.FLOAT: TensorProto.FLOAT_DATA_FIELD_NUMBER}
_LISTS = (AttributeProto.FLOATS_FIELD_NUMBER, AttributeProto.INTS_FIELD_NUMBER, AttributeProto.STRINGS_FIELD_NUMBER)


def outline(data: memoryview, location: str) -> bytes:
    """The serialized model `data`, with its large tensors as references into it, under the name `location`."""

    def stripped(kind: Descriptor, start: int, end: int, depth: int) -> bytes:
        if kind is TensorProto.DESCRIPTOR:
            return _reference(data, start, end, location)
        pieces: list[bytes | memoryview] = []
        # A forest's attributes list millions of numbers one by one, and an attribute with a list holds no tensor.
        lists = _LISTS if kind is AttributeProto.DESCRIPTOR else ()
        for number, head, first, last in _large_fields(data, start, end, lists):
            field = kind.fields_by_number.get(number)
            if field and field.message_type and depth < _DEEPEST:
                inner = stripped(field.message_type, first, last, depth + 1)
                pieces += [data[start:head], _encoded(number << 3 | _SIZED), _encoded(len(inner)), inner]
                start = last
        return b"".join([*pieces, data[start:end]])

    return stripped(ModelProto.DESCRIPTOR, 0, len(data), 0)


def _reference(data: memoryview, start: int, end: int, location: str) -> bytes:
    """A tensor that is odd in any way stays as it is, and gets the usual treatment."""
    for number, head, first, last in _large_fields(data, start, end):
        tensor = TensorProto.FromString(b"".join([data[start:head], data[last:end]]))
        holds_values = number in (TensorProto.RAW_DATA_FIELD_NUMBER, _LIKE_RAW.get(tensor.data_type))
        alone = not (tensor.raw_data or tensor.float_data or tensor.external_data or is_external(tensor))
        if holds_values and alone and _bytes_needed(tensor) == last - first:
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", location), ("offset", first), ("length", last - first):
                tensor.external_data.add(key=key, value=str(value))
            return bytes(tensor.SerializeToString())
        break
    return bytes(data[start:end])


def _bytes_needed(tensor: TensorProto) -> int | None:
    try:
        bits = math.prod(tensor.dims) * bits_per_element(tensor)
        return None if tensor.data_type == TensorProto.STRING else -(-bits // 8)
    except ModelError:
        return None


def _large_fields(
    data: memoryview, place: int, end: int, until: Container[int] = ()
) -> Iterator[tuple[int, int, int, int]]:
    """The number of each, where its tag starts, and where its contents start and end. It stops at any of `until`."""
    while end - place >= _SMALLEST:
        head = place
        tag, place = _decoded(data, place)
        if tag >> 3 in until:
            return
        if tag & 7 in _FIXED_BYTES:
            place += _FIXED_BYTES[tag & 7]
        elif tag & 7 == _VARINT:
            _, place = _decoded(data, place)
        elif tag & 7 == _SIZED:
            length, first = _decoded(data, place)
            if (place := first + length) > end:
                raise DecodeError("a field is cut short")
            if length >= _SMALLEST:
                yield tag >> 3, head, first, place
        else:
            return


def _decoded(data: memoryview, place: int) -> tuple[int, int]:
    number = 0
    for n, byte in enumerate(data[place : place + 10]):
        number |= (byte & 0x7F) << 7 * n
        if byte < 0x80:
            return number, place + n + 1
    raise DecodeError("a number does not end")


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
