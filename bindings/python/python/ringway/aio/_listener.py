"""The listener for asyncio."""

from functools import partial
from typing import Self, Unpack

from .. import _native
from .._errors import ClosedError
from .._listener import BaseListener, BaseRequest
from .._settings import Settings
from .._types import ByteString, Seconds
from ._closing import AlwaysClosing, opener
from ._connection import Connection
from ._waiting import CallQueue, DescriptorWaiter, finish


class Request(BaseRequest):
    """The asyncio form of `ringway.Request`."""

    async def accept(self, reply: ByteString = b"", **settings: Unpack[Settings]) -> Connection:
        """Accepts the client, which finds `reply` in `info.peer_data`."""
        return Connection(self._accept(reply, settings))

    async def reject(self, reason: ByteString = b"") -> None:
        """Rejects the client, whose `RejectedError` has this `reason`."""
        self._request.reject(reason)


class Listener(BaseListener, AlwaysClosing):
    """The asyncio form of `ringway.Listener`. `async for` accepts until it is closed."""

    def __init__(self, listener: _native.Listener, settings: Settings) -> None:
        super().__init__(listener, settings)
        self._accepts = CallQueue(DescriptorWaiter(listener.fileno))

    async def accept(self, timeout: Seconds | None = None) -> Connection:
        """Waits for the next client, and accepts it."""
        return Connection(await self._accepts.run(partial(self._listener.accept, 0), timeout))

    async def request(self, timeout: Seconds | None = None) -> Request:
        """Waits for the next client, and shows its request before it is answered."""
        request = await self._accepts.run(partial(self._listener.request, 0), timeout)
        return Request(request, self._settings)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except ClosedError:
            raise StopAsyncIteration from None

    async def close(self) -> None:
        """Frees the address. Its connections go on, and a waiting `accept` raises `ClosedError`."""
        self._close_now()

    def _close_now(self) -> None:
        """`close`, for the Dask listener, whose `stop` is not a coroutine."""
        self._accepts.waiter.wake()
        self._listener.close()


@opener
async def listen(address: str, **settings: Unpack[Settings]) -> Listener:
    """Listens at `address`. With the port 0, or plain `shm://`, it picks a free one."""
    listener = await finish(_native.listen(address, _native.Config(settings, "listener")))
    return Listener(listener, settings)
