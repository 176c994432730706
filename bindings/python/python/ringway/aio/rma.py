"""The asyncio forms of `ringway.rma`, which documents each call, and has regions and layouts."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self, TypeAlias

from .. import _native
from .._errors import ClosedError, is_failure
from .._native import Region, Remote
from .._rma import AnyLayout, BaseEndpoint, BaseTransfer
from .._times import RETRY_INTERVAL
from .._types import ByteString, Seconds
from ._closing import Closing
from ._connection import Connection
from ._waiting import CallQueue, Readiness, Waiter, finish

__all__ = ["Endpoint", "Grant", "Transfer"]

_Event: TypeAlias = Literal["completion", "notice", "room"]


class _Events:
    """Lets any number of tasks wait for the different events of one endpoint."""

    def __init__(self, endpoint: _native.Endpoint) -> None:
        self._endpoint = endpoint
        self._descriptor = endpoint.fileno()
        self._awaited: Counter[_Event] = Counter()
        self.readiness = Readiness()

    def queue(self, event: _Event) -> CallQueue[Waiter]:
        """A new queue, for calls that wait for `event`."""
        return CallQueue(_EventWaiter(self, event))

    async def wait(self, event: _Event, seconds: float) -> None:
        self._awaited[event] += 1
        try:
            if self._endpoint.arm(self._awaited["notice"] > 0, self._awaited["room"] > 0):
                # Each completion is reported once, and may be another task's.
                self.readiness.wake()
                await asyncio.sleep(0)
            else:
                await self.readiness.wait(self._descriptor, seconds)
        except ClosedError:
            # A transfer or a revocation can outlast its endpoint, and so its descriptor.
            await asyncio.sleep(min(seconds, RETRY_INTERVAL))
        finally:
            self._awaited[event] -= 1


@dataclass
class _EventWaiter:
    events: _Events
    event: _Event

    async def wait(self, seconds: float) -> None:
        await self.events.wait(self.event, seconds)


class Transfer(BaseTransfer):
    """A read or a write that has started. Dropping it, or cancelling `wait`, cancels nothing."""

    def __init__(self, transfer: _native.Transfer, events: _Events) -> None:
        super().__init__(transfer)
        self._events = events

    async def wait(self, timeout: Seconds | None = None) -> None:
        """Waits until it has completed."""
        await self._events.queue("completion").run(partial(self._transfer.wait, 0), timeout)


class Grant:
    """Bytes that the peer may use. Keep it: the end of `async with`, or dropping it, revokes."""

    def __init__(self, grant: _native.Grant, events: _Events) -> None:
        self._grant = grant
        self._events = events

    async def revoke(self, timeout: Seconds | None = None) -> None:
        """Revokes it, and waits until the peer can no longer reach its bytes."""
        await self._events.queue("completion").run(partial(self._grant.revoke, 0), timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            await self.revoke(0 if is_failure(kind) else None)
        except TimeoutError:
            # The revocation goes on, and the exception is not held up by a stopped peer.
            return


class Endpoint(BaseEndpoint, Closing):
    """One end of one-sided access. It uses up `connection`, and the peer must make one too."""

    def __init__(self, connection: Connection) -> None:
        connection._wake()
        super().__init__(connection._connection)
        self._events = _Events(self._endpoint)
        self._starts = self._events.queue("room")
        self._notices = self._events.queue("notice")

    def grant(
        self, name: str, region: Region, layout: AnyLayout | None = None, *, writable: bool = False
    ) -> Grant:
        """Lets the peer read `region`, or its bytes in `layout`, and write them if `writable`."""
        return Grant(self._grant(name, region, layout, writable), self._events)

    async def remote(self, name: str, timeout: Seconds | None = None) -> Remote:
        """Waits until the peer has a grant called `name`."""
        attempt = partial(self._endpoint.remote, name, 0)
        return await self._events.queue("completion").run(attempt, timeout)

    async def read(
        self,
        remote: Remote,
        there: AnyLayout,
        region: Region,
        here: AnyLayout,
        timeout: Seconds | None = None,
    ) -> Transfer:
        """Starts to copy from `there` in the peer's region to `here` in `region`."""
        attempt = partial(self._endpoint.transfer, False, remote, there, region, here, 0)
        return Transfer(await self._starts.run(attempt, timeout), self._events)

    async def write(
        self,
        remote: Remote,
        there: AnyLayout,
        region: Region,
        here: AnyLayout,
        timeout: Seconds | None = None,
    ) -> Transfer:
        """Like `read` in the other direction."""
        attempt = partial(self._endpoint.transfer, True, remote, there, region, here, 0)
        return Transfer(await self._starts.run(attempt, timeout), self._events)

    async def notify(self, notice: ByteString, timeout: Seconds | None = None) -> None:
        """Sends up to 1 MiB, which arrives after the transfers before it have taken effect."""
        attempt = partial(self._endpoint.notify, notice, 0)
        await self._starts.run(attempt, timeout)

    async def recv_notice(self, timeout: Seconds | None = None) -> bytes | None:
        """Waits for the peer's next notice. `None` means that the peer has closed."""
        attempt = partial(self._endpoint.recv_notice, 0)
        return await self._notices.run(attempt, timeout)

    async def close(self, timeout: Seconds | None = None) -> None:
        """Revokes all grants, and waits until the transfers of both ends have completed."""
        self._events.readiness.wake()
        await finish(self._endpoint.close(timeout))

    def abort(self) -> None:
        """Ends the connection at once. Transfers in flight fail at both ends."""
        self._events.readiness.wake()
        super().abort()
