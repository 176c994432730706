"""A stream of bytes over a connection, which behaves as Dask expects of its TCP streams.

The bytes travel in chunks, each one Ringway message. The reader copies a chunk out and releases it
at once. So the same few buffers are used again while they are in the cache, no size is too large,
and nothing that Dask keeps refers to the sender's memory.
"""

import asyncio
import resource
from collections import deque
from collections.abc import Iterable
from time import monotonic

from .._errors import (
    ClosedError,
    Error,
    LockedMemoryError,
    PeerLostError,
    PoolExhaustedError,
    ResourceLimitError,
    TimedOutError,
)
from .._records import Info
from ..aio import Connection
from ._copying import copy

# With several on their way, the sender fills one chunk while the reader empties another.
_CHUNKS_IN_FLIGHT = 4

# On RDMA at least this many chunks fit into the memory that may be locked.
_CHUNKS_IN_LOCKED_MEMORY = 32

# The seconds between attempts to receive a chunk for which memory or a file descriptor is lacking.
_RETRY_INTERVAL = 0.02

_EMPTY = memoryview(b"")


def _chunk_size(info: Info) -> int:
    size = max(info.max_in_flight // _CHUNKS_IN_FLIGHT, info.max_ring_message_size)
    lockable, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if info.backend == "rdma" and lockable != resource.RLIM_INFINITY:
        size = min(size, max(lockable // _CHUNKS_IN_LOCKED_MEMORY, info.max_ring_message_size))
    return min(size, info.max_message_size)


class Stream:
    """A write never waits for the peer, and the peer's end is noticed even while nobody reads.

    `patience` is the seconds for which it waits for a peer that takes nothing when closing, and for
    the memory or the file descriptor that a chunk needs to be received.
    """

    def __init__(self, connection: Connection, patience: float) -> None:
        info = connection.info
        self._connection = connection
        self._patience = patience
        self._loop = asyncio.get_running_loop()
        self._end_reason: str | None = None

        self._chunk_size = _chunk_size(info)
        self._ring_chunk_size = min(self._chunk_size, info.max_ring_message_size)
        self._unsent: deque[memoryview] = deque()
        self._chunks_sent = 0
        self._all_sent = asyncio.Event()
        self._all_sent.set()
        self._sender: asyncio.Task[None] | None = None

        self._unread = _EMPTY
        self._read_ahead: asyncio.Task[None] | None = self._loop.create_task(self._receive_ahead())

    @property
    def closed(self) -> bool:
        """Whether either end has closed it, or it has failed. It then takes no more writes."""
        return self._end_reason is not None

    async def write(self, parts: Iterable[memoryview]) -> None:
        """Sends what the peer has room for, and leaves the rest to a task.

        All of `parts` is queued in one step, so other writes and a cancellation cannot divide it.
        """
        if self.closed:
            raise ClosedError(self._end_reason)
        self._unsent.extend(parts)
        if not self._all_sent.is_set():
            return
        self._all_sent.clear()
        try:
            await self._send_unsent(timeout=0)
        except TimedOutError:
            pass
        finally:
            if self._unsent:
                self._sender = self._loop.create_task(self._send_later())
            else:
                self._all_sent.set()

    async def _send_later(self) -> None:
        try:
            await self._send_unsent(timeout=None)
        except Error:
            pass  # The stream has ended, and the next call reports why.
        finally:
            if self._unsent:
                self.abort("the task that was sending has been stopped")
            self._all_sent.set()

    async def _send_unsent(self, timeout: float | None) -> None:
        size = self._chunk_size
        while unsent := self._unsent:
            chunk = _peek(unsent, size)
            try:
                await self._connection.send(chunk, timeout)
            except (ClosedError, PeerLostError) as error:
                # What the peer sent before its end can still be read.
                self._end(str(error))
                raise
            except Error as error:
                if isinstance(error, TimedOutError) and timeout is not None:
                    raise
                if not _is_shortage(error) or size == self._ring_chunk_size:
                    self.abort(str(error))
                    raise
                # A chunk that travels in the ring needs no further memory or file descriptor.
                size = self._ring_chunk_size
            else:
                _remove(unsent, chunk)
                self._chunks_sent += 1

    async def read_into(self, buffer: memoryview) -> None:
        """Fills `buffer`. Only one task may read at a time, and it must abort if this raises."""
        read_ahead, self._read_ahead = self._read_ahead, None
        if read_ahead is not None and not read_ahead.done():
            await read_ahead
        while buffer:
            if not self._unread:
                await self._receive()
            size = min(len(buffer), len(self._unread))
            copy(self._unread[:size], buffer[:size])
            buffer = buffer[size:]
            self._unread = self._unread[size:] or _EMPTY

    def watch(self) -> None:
        """Notices the peer's end until the next read, so that Dask's pool drops a dead comm."""
        if not self._unread and not self._connection.closed:
            self._read_ahead = self._loop.create_task(self._receive_ahead())

    async def _receive_ahead(self) -> None:
        try:
            await self._receive()
        except Error:
            pass  # The stream has ended, and the next call reports why.
        except asyncio.CancelledError:
            self.abort("the task that was receiving has been stopped")
            raise

    async def _receive(self) -> None:
        deadline = None
        while not self._connection.closed:
            try:
                chunk = await self._connection.recv()
            except ResourceLimitError as error:
                deadline = deadline or monotonic() + self._patience
                if monotonic() >= deadline:
                    self.abort(str(error))
                await asyncio.sleep(_RETRY_INTERVAL)
            except Error as error:
                self._abort_unless_closed(str(error))
            else:
                if chunk is None:
                    self._abort_unless_closed("the peer has closed the connection")
                elif len(chunk) > 0:
                    self._unread = memoryview(chunk)
                    return
        raise ClosedError(self._end_reason)

    def _abort_unless_closed(self, reason: str) -> None:
        if not self._connection.closed:
            self.abort(reason)

    async def close(self) -> None:
        """Delivers what was written, unless the peer has gone or takes nothing for too long."""
        self._end_reason = self._end_reason or "this end has closed the connection"
        try:
            await self._wait_until_sent()
            self._unread = _EMPTY
            await self._connection.close()
        except BaseException as error:
            self.abort(str(error))
            raise

    async def _wait_until_sent(self) -> None:
        while not self._all_sent.is_set():
            sent_before = self._chunks_sent
            try:
                await asyncio.wait_for(self._all_sent.wait(), self._patience)
            except TimeoutError:
                if self._chunks_sent == sent_before:
                    raise TimedOutError(f"the peer took nothing for {self._patience} s") from None

    def abort(self, reason: str) -> None:
        """Ends it at once. Any thread may call this, since destructors do."""
        self._end(reason)
        try:
            is_in_loop = asyncio.get_running_loop() is self._loop
        except RuntimeError:
            is_in_loop = False
        if is_in_loop or not self._loop.is_running():
            self._release()
            return
        try:
            self._loop.call_soon_threadsafe(self._release)
        except RuntimeError:  # The loop has been closed meanwhile.
            self._release()

    def _end(self, reason: str) -> None:
        self._end_reason = self._end_reason or reason
        # A send that is under way keeps the old queue.
        self._unsent = deque()

    def _release(self) -> None:
        self._unread = _EMPTY
        self._connection.abort()


def _is_shortage(error: Error) -> bool:
    return isinstance(error, LockedMemoryError | PoolExhaustedError | ResourceLimitError)


def _peek(queue: deque[memoryview], size: int) -> list[memoryview]:
    """The first `size` bytes of `queue`, or all if it has fewer."""
    parts = []
    for part in queue:
        parts.append(part[:size])
        size -= len(part)
        if size <= 0:
            break
    return parts


def _remove(queue: deque[memoryview], parts: list[memoryview]) -> None:
    """Takes what `_peek` gave out of `queue`."""
    for part in parts:
        whole = queue.popleft()
        if len(part) < len(whole):
            queue.appendleft(whole[len(part) :])
