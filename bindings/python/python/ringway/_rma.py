"""What the blocking and the asyncio forms of one-sided access share."""

from typing import TypeAlias

from . import _native
from ._native import Layout, Region
from ._records import Info

AnyLayout: TypeAlias = Layout | range | slice | tuple[int, int]


class BaseEndpoint:
    def __init__(self, connection: _native.Connection) -> None:
        self._endpoint = _native.Endpoint(connection)

    @property
    def info(self) -> Info:
        """What the two ends of its connection agreed on."""
        return self._endpoint.info

    def _grant(
        self, name: str, region: Region, layout: AnyLayout | None, writable: bool
    ) -> _native.Grant:
        whole = (0, len(region))
        return self._endpoint.grant(name, region, whole if layout is None else layout, writable)

    def abort(self) -> None:
        """Ends the connection at once. Transfers in flight fail at both ends."""
        self._endpoint.abort()

    def __repr__(self) -> str:
        return f"<Endpoint to {self.info.peer_addr}>"


class BaseTransfer:
    def __init__(self, transfer: _native.Transfer) -> None:
        self._transfer = transfer

    def done(self) -> bool:
        """Whether it has completed. It raises the error of one that has failed."""
        return self._transfer.done()
