"""How the frames of one Dask message are laid out in a stream.

A message is the number of frames, an entry for each frame, and then the frames' bytes. The number
and the entries are little-endian 64-bit integers. An entry is the frame's length, with `_JOINED`
set if the frame must lie in memory directly after the one before it. Dask cuts a large buffer into
several frames, and copies them all again unless it gets them back in that way.
"""

import struct
from collections.abc import Iterator, Sequence

from distributed.protocol.utils import host_array
from distributed.system import MEMORY_LIMIT
from distributed.utils import ensure_memoryview

from .._errors import ProtocolError
from ._stream import Stream

_COUNT = struct.Struct("<Q")
_JOINED = 1 << 63

# About what the Python objects of one frame take. It counts towards the limit on a message.
_FRAME_OVERHEAD = 512

# What an allocation is aligned to. A frame that would lose that alignment is not joined.
_ALIGNMENT = 16

# A shorter message is copied into one buffer, which is quicker than handling its parts.
_MAX_SMALL_SIZE = 16 << 10


def encode(frames: Sequence[bytes | bytearray | memoryview]) -> list[memoryview]:
    """The byte strings to write for one message. None is empty."""
    views = [ensure_memoryview(frame) for frame in frames]
    entries = [len(view) for view in views]
    size = sum(entries)
    for index in range(1, len(frames)):
        if _is_next_shard(frames[index - 1], frames[index]):
            entries[index] |= _JOINED
    header = struct.pack(f"<Q{len(entries)}Q", len(entries), *entries)
    if size <= _MAX_SMALL_SIZE:
        return [memoryview(b"".join([header, *views]))]
    return [memoryview(header), *filter(len, views)]


def _is_next_shard(previous: object, frame: object) -> bool:
    return (
        isinstance(previous, memoryview)
        and isinstance(frame, memoryview)
        and previous.obj is frame.obj
        and previous.nbytes % _ALIGNMENT == 0
    )


async def read_frames(stream: Stream) -> list[memoryview]:
    """Reads one message into writable memory of this process.

    Each buffer is allocated by itself, so that it is freed when the object that uses it is.
    """
    (count,) = _COUNT.unpack(await _read(stream, _COUNT.size))
    if count == 0:
        raise ProtocolError("the peer sent a message with no frames")
    _check_size(count, 0)
    entries = struct.unpack(f"<{count}Q", await _read(stream, count * _COUNT.size))
    buffers = list(_lengths_by_buffer(entries))
    _check_size(count, sum(map(sum, buffers)))
    frames = []
    for lengths in buffers:
        buffer = await _read(stream, sum(lengths))
        start = 0
        for length in lengths:
            frames.append(buffer[start : start + length])
            start += length
    return frames


def _lengths_by_buffer(entries: Sequence[int]) -> Iterator[list[int]]:
    lengths: list[int] = []
    for entry in entries:
        if lengths and not entry & _JOINED:
            yield lengths
            lengths = []
        lengths.append(entry & ~_JOINED)
    yield lengths


def _check_size(count: int, size: int) -> None:
    needed = count * _FRAME_OVERHEAD + size
    if needed > MEMORY_LIMIT:
        raise ProtocolError(
            f"the peer's message of {count} frames needs {needed} bytes, and this machine or "
            f"container has {MEMORY_LIMIT}"
        )


async def _read(stream: Stream, size: int) -> memoryview:
    buffer = memoryview(bytearray(size)) if size <= _MAX_SMALL_SIZE else host_array(size)
    await stream.read_into(buffer)
    return buffer
