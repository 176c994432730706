"""How a task waits. It makes a native call with a timeout of zero, and while that times out, it
waits in the event loop and makes the call again. So it can be cancelled only between attempts."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Generic, Protocol, TypeVar

from .. import _native
from .._errors import ResourceLimitError, TimedOutError
from .._times import RETRY_INTERVAL, pauses, to_deadline
from .._types import Seconds

T = TypeVar("T")
W = TypeVar("W", bound="Waiter")

_POLL_INTERVAL = 0.002

# Calls that never have to wait let the event loop run after this time.
_TIME_SLICE = 0.001


class Readiness:
    """Lets tasks wait until a file descriptor is readable. It is watched only meanwhile."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()
        self._watched: tuple[asyncio.AbstractEventLoop, int] | None = None

    async def wait(self, descriptor: int | None, seconds: float) -> None:
        """Returns when `descriptor` is readable, at `wake`, or after `seconds`."""
        loop = asyncio.get_running_loop()
        if descriptor is not None and self._watched is None:
            loop.add_reader(descriptor, self.wake)
            self._watched = (loop, descriptor)
        waiter = loop.create_future()
        self._waiters.add(waiter)
        timer = None if seconds == math.inf else loop.call_later(seconds, _resolve, waiter)
        try:
            await waiter
        finally:
            if timer is not None:
                timer.cancel()
            self._waiters.discard(waiter)
            if not self._waiters:
                self._stop_watching()

    def wake(self) -> None:
        """Ends all waits. Call it before the descriptor is closed."""
        self._stop_watching()
        for waiter in self._waiters:
            _resolve(waiter)

    def _stop_watching(self) -> None:
        if self._watched is not None:
            (loop, descriptor), self._watched = self._watched, None
            loop.remove_reader(descriptor)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done() and not waiter.get_loop().is_closed():
        waiter.set_result(None)


class Waiter(Protocol):
    async def wait(self, seconds: float) -> None:
        """Returns when an attempt that has timed out is worth repeating, or after `seconds`."""


class DescriptorWaiter:
    """Waits on the descriptor from `fileno`, which an attempt arms when it times out."""

    def __init__(self, fileno: Callable[[], int], *, may_lack_memory: bool = False) -> None:
        self._fileno = fileno
        self._descriptor: int | None = None
        self._longest_wait = RETRY_INTERVAL if may_lack_memory else math.inf
        self._readiness = Readiness()

    async def wait(self, seconds: float) -> None:
        if self._descriptor is None:
            try:
                self._descriptor = self._fileno()
            except ResourceLimitError:
                seconds = min(seconds, RETRY_INTERVAL)
        await self._readiness.wait(self._descriptor, min(seconds, self._longest_wait))

    def wake(self) -> None:
        """Ends the wait. Call it before the descriptor is closed."""
        self._descriptor = None
        self._readiness.wake()


class PollingWaiter:
    """For calls that no descriptor can wake."""

    async def wait(self, seconds: float) -> None:
        await asyncio.sleep(min(seconds, _POLL_INTERVAL))


class CallQueue(Generic[W]):
    """Runs the calls of one direction in the order in which they were made."""

    def __init__(self, waiter: W) -> None:
        self.waiter = waiter
        self._turn = asyncio.Lock()
        self._waiting_calls = 0
        self._yield_at = 0.0

    async def run(self, attempt: Callable[[], T], timeout: Seconds | None) -> T:
        """Repeats `attempt` while it times out, for `timeout` at most."""
        deadline = math.inf if timeout is None else to_deadline(timeout)
        has_tried = self._waiting_calls == 0 and monotonic() < self._yield_at
        if has_tried:
            try:
                return attempt()
            except TimedOutError:
                if deadline <= monotonic():
                    raise
        if self._waiting_calls == 0:
            # A lock belongs to the first event loop that has waited for it.
            self._turn = asyncio.Lock()
        self._waiting_calls += 1
        try:
            await self._take_turn(deadline)
            try:
                return await self._repeat(attempt, deadline, has_tried)
            finally:
                self._turn.release()
        finally:
            self._waiting_calls -= 1

    async def _take_turn(self, deadline: float) -> None:
        if self._waiting_calls == 1 or deadline == math.inf:
            await self._turn.acquire()
            return
        try:
            async with asyncio.timeout(deadline - monotonic()):
                await self._turn.acquire()
        except TimeoutError:
            raise TimedOutError("the time ran out behind another task's call") from None

    async def _repeat(self, attempt: Callable[[], T], deadline: float, has_tried: bool) -> T:
        if has_tried:
            await self._wait(deadline)
        elif monotonic() >= self._yield_at:
            await asyncio.sleep(0)
            self._yield_at = monotonic() + _TIME_SLICE
        while True:
            try:
                return attempt()
            except TimedOutError:
                if deadline <= monotonic():
                    raise
            await self._wait(deadline)

    async def _wait(self, deadline: float) -> None:
        await self.waiter.wait(deadline - monotonic())
        self._yield_at = monotonic() + _TIME_SLICE


async def poll(attempt: Callable[[], T], timeout: Seconds | None = None) -> T:
    """Repeats `attempt` while it times out, after pauses that grow. It is for rare calls."""
    each_pause = pauses(timeout)
    while True:
        pause = next(each_pause)
        try:
            return attempt()
        except TimedOutError:
            if pause is None:
                raise
        await asyncio.sleep(pause)


async def finish(job: "_native.Job[T]") -> T:
    """Waits for a job's result. If this is cancelled, the job goes on."""
    await poll(job.check_done)
    return job.wait()
