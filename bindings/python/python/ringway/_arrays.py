"""Arrays as messages. The format is NumPy's own `.npy`, so a peer in any language can read it.

NumPy is imported only when it is first needed.
"""

from __future__ import annotations

import ast
import copy
import functools
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeAlias

from ._errors import InvalidInputError
from ._native import Buffer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from ._types import Data, SupportsBuffer, SupportsDLPack

Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

_MAGIC = b"\x93NUMPY"
_ALIGNMENT = 64
_MAX_HEADER = 64 << 10


class _Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool


@functools.lru_cache(maxsize=64)
def _encode(dtype: np.dtype[Any], shape: tuple[int, ...], is_fortran: bool) -> bytes:
    """The bytes before the array's own. They are padded, so that those are aligned."""
    from numpy.lib import format as npy

    try:
        description = None if dtype.hasobject else npy.dtype_to_descr(dtype)
    except ValueError:
        # Its fields overlap, or are out of order.
        description = None
    if description is None or npy.descr_to_dtype(description) != dtype:
        raise TypeError(f"an array of {dtype} has no .npy form; send it with send_pickle")
    fields = {"descr": description, "fortran_order": is_fortran, "shape": shape}
    text = repr(fields).encode()
    text += b" " * (-(len(_MAGIC) + 6 + len(text) + 1) % _ALIGNMENT) + b"\n"
    if len(text) > _MAX_HEADER:
        raise InvalidInputError("this dtype has too many fields; send it with send_pickle")
    version = b"\x02\x00" if text.isascii() else b"\x03\x00"
    return _MAGIC + version + len(text).to_bytes(4, "little") + text


@functools.lru_cache(maxsize=64)
def _decode(text: bytes, version: int) -> _Header:
    from numpy.lib import format as npy

    try:
        fields = ast.literal_eval(text.decode("utf-8" if version == 3 else "latin-1"))
        dtype = npy.descr_to_dtype(fields["descr"])
        header = _Header(dtype, _to_shape(fields["shape"]), bool(fields["fortran_order"]))
    except Exception as cause:
        raise InvalidInputError("this array's header is malformed") from cause
    if dtype.hasobject or dtype.shape:
        raise InvalidInputError("this array's items are not plain bytes")
    return header


def _to_shape(shape: Shape) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(length < 0 for length in lengths):
        raise InvalidInputError(f"the shape {lengths} has a negative length")
    return lengths


def to_data(array: ArrayLike | SupportsDLPack) -> Data:
    """The message for `array`. It copies nothing that is an array already."""
    import numpy as np

    if isinstance(array, Buffer):
        # This checks that it is from `alloc_array`.
        as_array(array)
        return array
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; send it with send_pickle")
    is_tensor = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
    plain = np.from_dlpack(array) if is_tensor else np.asarray(array)  # type: ignore[arg-type]
    is_fortran = plain.ndim > 1 and plain.flags.f_contiguous and not plain.flags.c_contiguous
    return _encode(plain.dtype, plain.shape, is_fortran), plain.T if is_fortran else plain


def plan(shape: Shape, dtype: DTypeLike) -> tuple[bytes, int]:
    """The header of such an array, and the size of its whole message."""
    import numpy as np

    item = np.dtype(dtype)
    lengths = _to_shape(shape) + item.shape
    header = _encode(item.base, lengths, False)
    return header, len(header) + math.prod(lengths) * item.base.itemsize


def with_header(buffer: Buffer, header: bytes) -> Buffer:
    """Writes the header from `plan`."""
    buffer[: len(header)] = header
    return buffer


def as_array(message: SupportsBuffer) -> NDArray[Any]:
    """Views a message from `send_array`, or a buffer from `alloc_array`, as its array.

    It copies nothing, and the array is writable if `message` is. For plain bytes use
    `numpy.frombuffer`.
    """
    import numpy as np

    with memoryview(message) as view:
        size = len(view)
        if size < 12 or view[:6] != _MAGIC or view[6] not in (1, 2, 3):
            raise InvalidInputError(
                "this message is not from send_array or alloc_array; use numpy.frombuffer"
            )
        version = view[6]
        start = 10 if version == 1 else 12
        offset = start + int.from_bytes(view[8:start], "little")
        if offset > min(size, start + _MAX_HEADER):
            raise InvalidInputError("this array's header is too long")
        dtype, shape, is_fortran = _decode(view[start:offset].tobytes(), version)
    if math.prod(shape) * dtype.itemsize != size - offset:
        raise InvalidInputError("this message's length is not that of its array")
    if dtype.names is not None:
        # The names of fields can be changed, and this dtype is cached.
        dtype = copy.deepcopy(dtype)
    # Unlike `frombuffer`, `ndarray` takes any dtype, but holds no view of its own.
    held = np.frombuffer(message, np.uint8)  # type: ignore[call-overload]
    return np.ndarray(shape, dtype, held, offset, order="F" if is_fortran else "C")
