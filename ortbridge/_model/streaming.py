"""A model's bytes piece by piece, so that its large tensors are never copied into a message."""

from __future__ import annotations

import mmap
import secrets
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

Bulk = Sequence[tuple[TensorProto, np.ndarray]]
_Piece = bytes | np.ndarray

# Protobuf's wire types.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_WAY_TO_DATA = (ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER, TensorProto.RAW_DATA_FIELD_NUMBER)
_LARGE_DATA = 2**14
_BYTES_AT_ONCE = 2**22


def raw_bytes(array: np.ndarray) -> bytes | memoryview:
    if array.dtype.isbuiltin == 1:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return numpy_helper.from_array(array).raw_data


def raw_pieces(array: np.ndarray) -> Iterator[bytes | memoryview]:
    """`raw_bytes` in parts, where they would be a copy of a large array, as for a transposed one."""
    if array.flags.c_contiguous or array.dtype.isbuiltin != 1:
        return iter([raw_bytes(array)])
    return map(raw_bytes, np.array_split(array, 1 + array.nbytes // _BYTES_AT_ONCE))


def serialised(model: ModelProto, bulk: Bulk) -> Iterator[bytes | memoryview]:
    """What `model.SerializeToString()` would give if its emptied tensors held these arrays.

    Each tensor gets a random marker as its data. In the message's bytes the markers are exchanged for the
    arrays, and the lengths of the fields around them corrected.
    """
    prefix, arrays = secrets.token_bytes(16), {}
    for number, (tensor, array) in enumerate(bulk):
        tensor.raw_data = marker = prefix + number.to_bytes(8)
        arrays[marker] = array
    for piece in _exchanged(model.SerializeToString(), prefix, arrays):
        yield from [piece] if isinstance(piece, bytes) else raw_pieces(piece)


def _exchanged(message: bytes, prefix: bytes, arrays: dict[bytes, np.ndarray]) -> list[_Piece]:
    if message in arrays:
        return [arrays[message]]
    pieces: list[_Piece] = []
    copied = end = 0
    marker = message.find(prefix)
    while marker >= 0:
        tag, after_tag = _read_varint(message, end)
        if tag & 7 == _VARINT:
            end = _read_varint(message, after_tag)[1]
        elif tag & 7 == _LENGTH_DELIMITED:
            length, start = _read_varint(message, after_tag)
            end = start + length
            if marker < end:
                inner = _exchanged(message[start:end], prefix, arrays)
                pieces += [message[copied:after_tag] + _varint(sum(map(_length, inner))), *inner]
                copied, marker = end, message.find(prefix, end)
        else:
            end = after_tag + _FIXED_BYTES[tag & 7]
    return [*pieces, message[copied:]]


def read_apart(file: BinaryIO) -> tuple[bytes, dict[int, np.ndarray]]:
    """A model's bytes with its large initializers emptied, and the bytes of those by their position in the graph.

    Parsing the file whole would hold every weight twice. Raises LookupError if the file is damaged.
    """
    places: list[tuple[int, int] | None] = []

    def emptied(start: int, end: int, depth: int) -> bytes:
        pieces, copied = [], start
        while start < end:
            tag, start = _read_varint(data, start)
            if tag & 7 != _LENGTH_DELIMITED:
                start = _read_varint(data, start)[1] if tag & 7 == _VARINT else start + _FIXED_BYTES[tag & 7]
                continue
            after_tag, (length, first) = start, _read_varint(data, start)
            if (start := first + length) > end:
                raise IndexError("a field is longer than its message")
            if tag >> 3 != _WAY_TO_DATA[depth]:
                continue
            if depth == 2:
                places[-1] = (first, length) if length >= _LARGE_DATA else None
                inner = b"" if places[-1] else data[first:start]
            else:
                places.extend([None] * depth)
                inner = emptied(first, start, depth + 1)
            pieces += [data[copied:after_tag], _varint(len(inner)), inner]
            copied = start
        return b"".join([*pieces, data[copied:end]])

    def read(offset: int, length: int) -> np.ndarray:
        file.seek(offset)
        return np.fromfile(file, np.uint8, length)

    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        message = emptied(0, len(data), 0)
    return message, {position: read(*place) for position, place in enumerate(places) if place}


def _length(piece: _Piece) -> int:
    if isinstance(piece, bytes):
        return len(piece)
    return piece.nbytes if piece.itemsize > 1 or piece.dtype.isbuiltin == 1 else len(raw_bytes(piece))


def _read_varint(data: bytes | mmap.mmap, position: int) -> tuple[int, int]:
    number = shift = 0
    while data[position] & 0x80:
        number |= (data[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if shift > 63:
            raise IndexError("a number has no end")
    return number | data[position] << shift, position + 1


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
