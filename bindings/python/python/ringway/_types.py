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
