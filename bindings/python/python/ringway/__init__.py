"""Zero-copy message passing over RDMA, shared memory and TCP.

`listen` and `connect` make connections, and the address picks the back end: `shm://name`,
`tcp://host:port`, `rdma://host:port`, `tls://host:port`, or `auto://host:port` for the best that
works. Messages arrive whole, once and in order, or the connection ends with an error.

`ringway.aio` has the same calls for asyncio. `ringway.pubsub`, `ringway.rpc` and `ringway.rma` have
publish and subscribe, calls, and one-sided access.
"""

import importlib
from typing import TYPE_CHECKING

from . import _exit, pubsub, rma, rpc
from ._arrays import as_array
from ._connection import Connection, connect, pair, rendezvous
from ._errors import (
    AbortedError,
    ClosedError,
    DeviceRemovedError,
    Error,
    EvictedError,
    ForeignBufferError,
    ForkedError,
    IncompatibleError,
    InUseError,
    InvalidInputError,
    LockedMemoryError,
    PeerLostError,
    PermissionDeniedError,
    PoolExhaustedError,
    ProtocolError,
    RefusedError,
    RejectedError,
    ResourceLimitError,
    TimedOutError,
    TooLargeError,
    UnavailableError,
    UndeliveredError,
    UnreachableError,
)
from ._listener import Listener, Request, listen
from ._native import Buffer, Message, Pool
from ._native import __version__ as __version__
from ._pickles import unpickle
from ._records import Credentials, Info, PoolStats, RdmaInfo, Stats
from ._settings import Settings

__all__ = [
    "AbortedError",
    "Buffer",
    "ClosedError",
    "Connection",
    "Credentials",
    "DeviceRemovedError",
    "Error",
    "EvictedError",
    "ForeignBufferError",
    "ForkedError",
    "InUseError",
    "IncompatibleError",
    "Info",
    "InvalidInputError",
    "Listener",
    "LockedMemoryError",
    "Message",
    "PeerLostError",
    "PermissionDeniedError",
    "Pool",
    "PoolExhaustedError",
    "PoolStats",
    "ProtocolError",
    "RdmaInfo",
    "RefusedError",
    "RejectedError",
    "Request",
    "ResourceLimitError",
    "Settings",
    "Stats",
    "TimedOutError",
    "TooLargeError",
    "UnavailableError",
    "UndeliveredError",
    "UnreachableError",
    "aio",
    "as_array",
    "connect",
    "listen",
    "pair",
    "pubsub",
    "rendezvous",
    "rma",
    "rpc",
    "unpickle",
]

if TYPE_CHECKING:
    from . import aio
else:

    def __getattr__(name: str) -> object:
        # Importing asyncio takes longer than all the rest.
        if name == "aio":
            return importlib.import_module(".aio", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_exit.install_hooks()
