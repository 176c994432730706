"""The asyncio forms of `ringway.rpc`, which documents each call, and has the errors."""

from __future__ import annotations

import asyncio
import inspect
import math
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import TypeAlias, Unpack

from .. import _native, _rpc
from .._errors import Error
from .._native import Call, Reply
from .._rpc import ClientSettings, Response, ServerSettings
from .._rpc_errors import DeadlineExceededError
from .._times import RETRY_INTERVAL
from .._types import ByteString, Data, Seconds
from ._closing import Closing, opener
from ._waiting import CallQueue, DescriptorWaiter, PollingWaiter, Readiness, finish

__all__ = ["Client", "Server"]

_Result: TypeAlias = Response | Data | None
_Handler: TypeAlias = Callable[[Call], Awaitable[_Result] | _Result]


class Client(_rpc.BaseClient, Closing):
    """Makes calls on one connection; from `Client.connect`. Tasks may call at the same time."""

    def __init__(self, client: _native.Client) -> None:
        super().__init__(client)
        self._open_calls: dict[_native.CallId, asyncio.Future[Reply]] = {}
        self._notifies = CallQueue(PollingWaiter())
        self._readiness = Readiness()
        self._receiver: asyncio.Task[None] | None = None

    @staticmethod
    @opener
    async def connect(address: str | Iterable[str], **settings: Unpack[ClientSettings]) -> Client:
        """Connects to a server, or to the first of several that works."""
        return Client(await finish(_rpc.start_client(address, settings)))

    async def call(
        self,
        method: int,
        body: Data = b"",
        timeout: Seconds | None = None,
        *,
        attachment: Data | None = None,
        metadata: Mapping[str, ByteString] | None = None,
    ) -> Reply:
        """Makes a call, and waits for its reply. Cancelling this cancels the call."""
        loop = asyncio.get_running_loop()
        call_id = self._client.start((method, body, attachment, metadata, timeout))
        reply: asyncio.Future[Reply] = loop.create_future()
        self._open_calls[call_id] = reply
        if self._receiver is None or self._receiver.done():
            self._receiver = loop.create_task(self._receive_replies())
        self._readiness.wake()
        try:
            return await reply
        finally:
            if self._open_calls.pop(call_id, None) is not None:
                self._client.cancel(call_id)
                self._readiness.wake()

    async def notify(
        self,
        method: int,
        body: Data = b"",
        timeout: Seconds | None = None,
        *,
        attachment: Data | None = None,
        metadata: Mapping[str, ByteString] | None = None,
    ) -> None:
        """Makes a call that gets no answer. It waits `timeout` for the connection to take it."""

        def attempt() -> None:
            # It may receive the replies of other calls.
            self._readiness.wake()
            self._try_notify(method, body, attachment, metadata)

        await self._notifies.run(attempt, timeout)

    async def close(self) -> None:
        """Cancels the calls that are open, and waits until the server can read the one-way ones."""
        self._readiness.wake()
        await finish(self._client.close())

    def abort(self) -> None:
        """Cancels the calls that are open, and does not wait."""
        self._readiness.wake()
        super().abort()

    async def _receive_replies(self) -> None:
        """Runs while calls are open."""
        try:
            while self._deliver_outcomes():
                descriptor, seconds = self._client.arm()
                try:
                    await self._readiness.wait(descriptor, math.inf if seconds is None else seconds)
                finally:
                    if descriptor is not None:
                        os.close(descriptor)
        except Error as error:
            for call_id in list(self._open_calls):
                self._deliver(call_id, error)

    def _deliver_outcomes(self) -> bool:
        """Returns whether calls are still open."""
        for call_id, outcome in self._client.drain():
            self._deliver(call_id, outcome)
        return bool(self._open_calls)

    def _deliver(self, call_id: _native.CallId, outcome: Reply | Error) -> None:
        future = self._open_calls.pop(call_id, None)
        if future is None or future.done():
            return
        if isinstance(outcome, Error):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


class _Dispatcher:
    """Runs a task for each call. It does not refer to its `Server`, so that can be dropped."""

    def __init__(self, calls: _native.CallReceiver, handlers: Mapping[int, _Handler]) -> None:
        self._calls = calls
        self._handlers = handlers
        self._running: dict[asyncio.Task[None], Call] = {}
        self._sweep_timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        """Returns when the server has stopped, and its handlers have ended."""
        queue = CallQueue(DescriptorWaiter(self._calls.fileno))
        try:
            while self._start(await queue.run(partial(self._calls.next, 0), None)):
                pass
            # One-way calls go on after their connections have ended.
            while self._running:
                await asyncio.wait(list(self._running))
        finally:
            for task in self._running:
                task.cancel()

    def _start(self, call: Call | None) -> bool:
        if call is not None and not call.cancelled:
            task = asyncio.create_task(self._answer(call))
            self._running[task] = call
            task.add_done_callback(self._running.pop)
            self._schedule_sweep()
        return call is not None

    async def _answer(self, call: Call) -> None:
        try:
            result = self._handlers[call.method](call)
            _rpc.reply(call, await result if inspect.isawaitable(result) else result)
        except Exception as error:
            _rpc.fail(call, error)
        finally:
            # After a cancellation. A traceback could keep the call, and so its caller, waiting.
            call._fail("Internal", "", 0)

    def _schedule_sweep(self) -> None:
        if self._running and self._sweep_timer is None:
            self._sweep_timer = asyncio.get_running_loop().call_later(RETRY_INTERVAL, self._sweep)

    def _sweep(self) -> None:
        """Cancels the handlers whose answer is no longer wanted."""
        self._sweep_timer = None
        for task, call in self._running.items():
            if call.cancelled and not task.cancelling():
                task.cancel()
        self._schedule_sweep()


class Server(_rpc.BaseServer, Closing):
    """Runs each call as a task; from `Server.bind`. Dropping it stops it."""

    def __init__(self, server: _native.Server, dispatcher: _Dispatcher) -> None:
        super().__init__(server)
        self._dispatching = asyncio.create_task(dispatcher.run())

    @staticmethod
    @opener
    async def bind(
        address: str, handlers: Mapping[int, _Handler], **settings: Unpack[ServerSettings]
    ) -> Server:
        """Starts to serve `handlers`, which may be coroutine functions.

        A handler is cancelled soon after its client cancels or leaves, or its deadline passes.
        """
        handlers = dict(handlers)
        server, calls = await finish(_rpc.start_server(address, handlers, settings, is_async=True))
        return Server(server, _Dispatcher(calls, handlers))

    async def serve_forever(self) -> None:
        """Waits until another task has closed it. It serves without this call too."""
        await asyncio.wait([self._dispatching])

    async def close(self) -> None:
        """Stops listening, and waits for the calls in flight. So a handler must not await it."""
        try:
            await finish(self._server.close())
        except DeadlineExceededError:
            self._dispatching.cancel()
            raise
        await self.serve_forever()

    def abort(self) -> None:
        """Stops at once, which fails the calls in flight."""
        self._server.abort()
        self._dispatching.cancel()
