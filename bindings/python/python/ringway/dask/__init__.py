"""The comm back end that Dask's `distributed` loads for `ringway://`. See `docs/dask.md`."""

from typing import Any

from distributed.comm.tcp import BaseTCPBackend

from ._connector import RingwayConnector
from ._listener import Handler, RingwayListener

__all__ = ["RingwayBackend"]


class RingwayBackend(BaseTCPBackend):
    """Its addresses are a host and a TCP port, so it inherits how those are parsed and resolved."""

    def get_connector(self) -> RingwayConnector:
        return RingwayConnector()

    def get_listener(
        self, loc: str, handle_comm: Handler, deserialize: bool, **connection_args: Any
    ) -> RingwayListener:
        return RingwayListener(loc, handle_comm, deserialize, **connection_args)
