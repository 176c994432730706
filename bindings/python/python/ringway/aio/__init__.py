"""Ringway for asyncio: the same calls as in `ringway`, awaited.

A task waits on the connection's file descriptor, in its own event loop. A call that is cancelled or
times out has sent or consumed nothing. Calls that wait on one connection take turns in the order in
which they were made. Use each object from one event loop at a time.
"""

from . import pubsub, rma, rpc
from ._connection import Connection, connect, pair, rendezvous
from ._listener import Listener, Request, listen

__all__ = [
    "Connection",
    "Listener",
    "Request",
    "connect",
    "listen",
    "pair",
    "pubsub",
    "rendezvous",
    "rma",
    "rpc",
]
