"""The types of arguments."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from typing_extensions import Buffer as _Buffer
else:
    _Buffer = object


class _SupportsArray(Protocol):
    """Before Python 3.12, NumPy's types do not declare the buffer protocol."""

    @property
    def __array_interface__(self) -> Any: ...


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Seconds: TypeAlias = float | timedelta
SupportsBuffer: TypeAlias = _Buffer
Bytes: TypeAlias = SupportsBuffer | _SupportsArray | SupportsDLPack
Data: TypeAlias = Bytes | list[Any] | tuple[Bytes, ...]
ByteString: TypeAlias = SupportsBuffer | str


def to_seconds(time: Seconds) -> float:
    """Converts and checks `time` as the native module does."""
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    if not seconds >= 0:
        raise ValueError(f"a time must be zero or more seconds, and not {seconds}")
    return seconds
