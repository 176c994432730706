"""Objects as messages: a pickle of protocol 5, with its large buffers beside it.

A message has the bytes `RWP1`, the number of parts as 32 bits, and each part's length as 64 bits,
all little-endian. The parts follow, each at a multiple of 64. The first is the pickle.
"""

import pickle
import struct
from typing import Any

from ._errors import InvalidInputError
from ._native import Message
from ._types import SupportsBuffer

_MAGIC = b"RWP1"
_START = struct.Struct("<4sI")
_ALIGNMENT = 64


def to_parts(value: object) -> list[bytes | memoryview]:
    """The parts of the message for `value`. Its buffers are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    contents: list[bytes | memoryview] = [pickled, *(buffer.raw() for buffer in buffers)]
    header = struct.pack(f"<4sI{len(contents)}Q", _MAGIC, len(contents), *map(len, contents))
    parts: list[bytes | memoryview] = [header]
    offset = len(header)
    for content in contents:
        padding = -offset % _ALIGNMENT
        parts += (bytes(padding), content)
        offset += padding + len(content)
    return parts


def unpickle(message: SupportsBuffer) -> Any:
    """Rebuilds the object in a message from `send_pickle`. Its arrays are views of the message.

    This runs whatever code the sender chose. Use it only for peers that you trust, and on a
    network keep others out with `secret` or TLS.
    """
    view = memoryview(message)
    magic, count = _START.unpack_from(view) if len(view) >= _START.size else (b"", 0)
    offset = _START.size + 8 * count
    if magic != _MAGIC or count == 0 or offset > len(view):
        raise InvalidInputError("this message is not from send_pickle")
    contents = []
    for length in struct.unpack_from(f"<{count}Q", view, _START.size):
        start = offset + -offset % _ALIGNMENT
        offset = start + length
        if offset > len(view):
            raise InvalidInputError("this pickled message is cut short")
        contents.append(view[start:offset])
    return pickle.loads(contents[0], buffers=contents[1:])


def unpickle_received(message: Message | None) -> Any:
    """Like `unpickle`, for the result of a receive. `None` is an object, so the end must raise."""
    if message is None:
        raise EOFError("the peer has finished")
    return unpickle(message)
