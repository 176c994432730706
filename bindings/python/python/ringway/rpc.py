"""Remote calls. A method is a number from 0 to 65535, and its request and reply are bytes."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Self, TypeAlias, Unpack

from . import _native, _rpc
from ._closing import Closing
from ._errors import ForkedError, InvalidInputError, TimedOutError
from ._native import Call, Reply
from ._records import ServerStats
from ._rpc import ClientSettings, Response, ServerSettings
from ._rpc_errors import (
    ApplicationError,
    DeadlineExceededError,
    Error,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    ShuttingDownError,
    UnauthenticatedError,
    UnavailableError,
    UnknownMethodError,
)
from ._times import pauses
from ._types import ByteString, Data, Seconds

__all__ = [
    "ApplicationError",
    "Call",
    "Client",
    "ClientSettings",
    "DeadlineExceededError",
    "Error",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OverloadedError",
    "PermissionDeniedError",
    "Reply",
    "Response",
    "Server",
    "ServerSettings",
    "ServerStats",
    "ShuttingDownError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnknownMethodError",
]

_Handler: TypeAlias = Callable[[Call], Response | Data | None]


class Client(_rpc.BaseClient, Closing):
    """Makes calls on one connection; from `Client.connect`. Threads may call at the same time."""

    @classmethod
    def connect(cls, address: str | Iterable[str], **settings: Unpack[ClientSettings]) -> Self:
        """Connects to a server, or to the first of several that works."""
        return cls(_rpc.start_client(address, settings).wait())

    def call(
        self,
        method: int,
        body: Data = b"",
        timeout: Seconds | None = None,
        *,
        attachment: Data | None = None,
        metadata: Mapping[str, ByteString] | None = None,
    ) -> Reply:
        """Makes a call, and waits for its reply. The server learns how much time is left.

        The body is copied. An attachment that is a buffer of `pool` is not, and is consumed.
        """
        return self._client.call((method, body, attachment, metadata, timeout))

    def notify(
        self,
        method: int,
        body: Data = b"",
        timeout: Seconds | None = None,
        *,
        attachment: Data | None = None,
        metadata: Mapping[str, ByteString] | None = None,
    ) -> None:
        """Makes a call that gets no answer. It waits `timeout` for the connection to take it."""
        for pause in pauses(timeout):
            try:
                return self._try_notify(method, body, attachment, metadata)
            except TimedOutError:
                if pause is None:
                    raise
            time.sleep(pause)

    def close(self) -> None:
        """Cancels the calls that are open, and waits until the server can read the one-way ones."""
        self._client.close().wait()


class Server(_rpc.BaseServer, Closing):
    """Runs handlers on threads of its own; from `Server.bind`. Dropping it stops it."""

    def __init__(self, server: _native.Server) -> None:
        super().__init__(server)
        self._has_stopped = threading.Event()

    @classmethod
    def bind(
        cls,
        address: str,
        handlers: Mapping[int, _Handler],
        *,
        threads: int = 1,
        **settings: Unpack[ServerSettings],
    ) -> Self:
        """Starts to serve `handlers`, of which it runs `threads` at once.

        A handler takes a `Call`, and returns the reply's body, a `Response`, or `None` for an empty
        reply. To fail the call it raises one of the errors of this module that say so.
        """
        if threads < 1:
            raise InvalidInputError("a server needs at least one thread")
        handlers = dict(handlers)
        native, calls = _rpc.start_server(address, handlers, settings, is_async=False).wait()
        for _ in range(threads):
            threading.Thread(
                target=_run_handlers, args=(calls, handlers), name="ringway-rpc", daemon=True
            ).start()
        return cls(native)

    def serve_forever(self) -> None:
        """Waits until another thread has closed it. It serves without this call too."""
        self._has_stopped.wait()

    def close(self) -> None:
        """Stops listening, and waits for the calls in flight. So a handler must not call it."""
        try:
            self._server.close().wait()
        finally:
            self._has_stopped.set()

    def abort(self) -> None:
        """Stops at once, which fails the calls in flight."""
        self._server.abort()
        self._has_stopped.set()


def _run_handlers(calls: _native.CallReceiver, handlers: Mapping[int, _Handler]) -> None:
    # The calls are not bound to a name, which would keep the last one's memory while this waits.
    while _run_next_handler(calls, handlers):
        pass


def _run_next_handler(calls: _native.CallReceiver, handlers: Mapping[int, _Handler]) -> bool:
    """Returns false when the server has stopped."""
    try:
        call = calls.next(None)
    except ForkedError:
        return False
    if call is not None and not call.cancelled:
        try:
            _rpc.reply(call, handlers[call.method](call))
        except BaseException as error:
            _rpc.fail(call, error)
    return call is not None
