"""The connection for asyncio."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from .. import _arrays, _native, _pickles
from .._connection import describe, start_connecting
from .._native import Buffer, Message, Pool
from .._records import Info, Stats
from .._settings import Settings
from .._types import ByteString, Data, Seconds, SupportsDLPack
from ._closing import Closing, opener
from ._waiting import CallQueue, DescriptorWaiter, Readiness, finish, poll

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray


class Connection(Closing):
    """The asyncio form of `ringway.Connection`, which documents each call.

    `async for` gives messages until the peer has finished.
    """

    def __init__(self, established: _native.Established) -> None:
        self._connection = connection = _native.Connection(established)
        self._sends = CallQueue(DescriptorWaiter(connection._send_fileno, may_lack_memory=True))
        self._receives = CallQueue(DescriptorWaiter(connection.fileno))
        self._recv_read_only = partial(connection._recv_soon, False)

    async def send(self, data: Data, timeout: Seconds | None = None) -> None:
        """Sends one message. A long copy releases the GIL, but holds up the event loop."""
        await self._sends.run(partial(self._connection.send, data, 0), timeout)

    async def recv(
        self, timeout: Seconds | None = None, *, writable: bool = False
    ) -> Message | None:
        """Waits for the next message. `None` means that the peer has finished."""
        attempt = partial(self._connection._recv_soon, True) if writable else self._recv_read_only
        return await self._receives.run(attempt, timeout)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        message = await self._receives.run(self._recv_read_only, None)
        if message is None:
            raise StopAsyncIteration
        return message

    async def alloc(self, size: int, timeout: Seconds | None = None) -> Buffer:
        """Allocates a buffer of `size` bytes, to fill and then send with no copy."""
        return await poll(lambda: self.pool.alloc(size, 0), timeout)

    async def alloc_array(
        self, shape: _arrays.Shape, dtype: DTypeLike = float, timeout: Seconds | None = None
    ) -> Buffer:
        """Like `alloc`, for a buffer to fill through `as_array`. `recv_array` receives it."""
        header, size = _arrays.plan(shape, dtype)
        return _arrays.with_header(await self.alloc(size, timeout), header)

    async def send_array(
        self, array: ArrayLike | SupportsDLPack, timeout: Seconds | None = None
    ) -> None:
        """Sends an array with its dtype and shape, with one copy."""
        await self.send(_arrays.to_data(array), timeout)

    async def recv_array(
        self, timeout: Seconds | None = None, *, writable: bool = False
    ) -> NDArray[Any] | None:
        """Like `recv`, followed by `as_array`. It is read-only, unless `writable` is set."""
        message = await self.recv(timeout, writable=writable)
        return None if message is None else _arrays.as_array(message)

    async def send_pickle(self, value: object, timeout: Seconds | None = None) -> None:
        """Sends any object that can be pickled. The arrays in it are copied once."""
        await self.send(_pickles.to_parts(value), timeout)

    async def recv_pickle(self, timeout: Seconds | None = None, *, writable: bool = False) -> Any:
        """Like `recv`, followed by `unpickle`, which runs the peer's code."""
        return _pickles.unpickle_received(await self.recv(timeout, writable=writable))

    async def flush(self) -> None:
        """Transmits the end of a burst at once."""
        await self._sends.run(self._connection.flush, None)

    async def finish(self) -> None:
        """Ends this direction, after the sends that wait. Receiving goes on."""
        await self._sends.run(self._connection.finish, None)

    async def close(self, timeout: Seconds | None = None) -> None:
        """Waits until the peer can receive everything. Calls that wait raise `ClosedError`."""
        self._wake()
        await finish(self._connection._close(timeout))

    def abort(self, reason: ByteString | None = None) -> None:
        """Ends both directions at once."""
        self._wake()
        self._connection.abort(reason)

    def _wake(self) -> None:
        self._sends.waiter.wake()
        self._receives.waiter.wake()

    @property
    def closed(self) -> bool:
        """Whether it has been closed or aborted at this end."""
        return self._connection.closed

    @property
    def pool(self) -> Pool:
        """The pool whose buffers it sends with no copy."""
        return self._connection.pool

    @property
    def info(self) -> Info:
        """What the two ends agreed on, and the path that they use."""
        return self._connection.info

    def peer_feature(self, name: str) -> bytes | None:
        """The peer's value for a feature that both ends have offered, or else `None`."""
        return self._connection.peer_feature(name)

    def stats(self) -> Stats:
        """Its counters."""
        return self._connection.stats()

    def __repr__(self) -> str:
        return describe(self._connection)


@opener
async def connect(
    address: str, timeout: Seconds | None = None, **settings: Unpack[Settings]
) -> Connection:
    """Connects to a listener, and waits until that has accepted: 10 seconds at most by default."""
    attempt = start_connecting(address, timeout, settings)
    try:
        descriptor, readiness = attempt.fileno(), Readiness()
        while (established := attempt.try_wait()) is None:
            await readiness.wait(descriptor, math.inf)
        return Connection(established)
    finally:
        attempt.close()


async def pair(
    address: str = "shm://", **settings: Unpack[Settings]
) -> tuple[Connection, Connection]:
    """Makes two connected ends in this process, for tests."""
    first, second = await finish(_native.pair(address, _native.Config(settings, "both")))
    return Connection(first), Connection(second)


@opener
async def rendezvous(local: str, remote: str, **settings: Unpack[Settings]) -> Connection:
    """Connects two peers. Each gives its own address and the other's, in any order or at once."""
    config = _native.Config(settings, "both")
    return Connection(await finish(_native.rendezvous(local, remote, config)))
