"""What the blocking and the asyncio forms of calls share."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from . import _native, _rpc_errors
from ._errors import TimedOutError
from ._native import Call, Pool
from ._pubsub import to_list
from ._records import ServerStats
from ._settings import Settings
from ._types import ByteString, Data, Seconds

_log = logging.getLogger("ringway.rpc")

# The kinds that a handler can give its caller.
_STATUSES = (
    _rpc_errors.ApplicationError,
    _rpc_errors.InvalidArgumentError,
    _rpc_errors.NotFoundError,
    _rpc_errors.OverloadedError,
    _rpc_errors.PermissionDeniedError,
    _rpc_errors.UnauthenticatedError,
    _rpc_errors.UnavailableError,
)


@dataclass(frozen=True)
class Response:
    """What a handler returns to send more than a body. `metadata` may take 16 KiB."""

    body: Data = b""
    attachment: Data | None = None
    metadata: Mapping[str, ByteString] | None = None


class ClientSettings(Settings, total=False):
    """The keyword arguments of `Client.connect`: those of `ringway.Settings`, and these.

    call_timeout: The seconds that a call with no `timeout` may take. By default no limit.
    window: The most calls that are sent and not yet answered; 256 by default.
    reconnect: Whether a call that finds the connection gone connects again. None is sent twice.
    """

    call_timeout: Seconds | None
    window: int
    reconnect: bool


class ServerSettings(Settings, total=False):
    """The keyword arguments of `Server.bind`: those of `ringway.Settings`, and these.

    grace: The seconds that `close` waits for the calls in flight; 10 by default.
    max_running: How many calls it passes on to handlers at once. Set it to about twice what they
      can run, and a call that cannot be in time fails quickly with `OverloadedError`.
    max_pending: How many calls of one connection may be unanswered; 1,024 by default.
    max_total_calls, max_total_bytes: The same for all connections; 65,536 and 512 MiB by default.
    """

    grace: Seconds
    max_running: int
    max_pending: int
    max_total_calls: int
    max_total_bytes: int


def start_client(
    address: str | Iterable[str], settings: ClientSettings
) -> _native.Job[_native.Client]:
    options = (
        settings.pop("call_timeout", None),
        settings.pop("window", None),
        settings.pop("reconnect", False),
    )
    return _native.connect_client(to_list(address), _native.Config(settings, "client"), *options)


def start_server(
    address: str, handlers: Mapping[int, object], settings: ServerSettings, is_async: bool
) -> _native.Job[tuple[_native.Server, _native.CallReceiver]]:
    for method, handler in handlers.items():
        if not callable(handler):
            raise TypeError(f"the handler of method {method} is not callable")
    rest: dict[str, object] = dict(settings)
    names = ServerSettings.__optional_keys__ - Settings.__optional_keys__
    limits = {name: rest.pop(name, None) for name in names}
    return _native.serve(
        address, list(handlers), _native.Config(rest, "listener"), limits, is_async
    )


def reply(call: Call, result: Response | Data | None) -> None:
    """Answers `call` with what its handler has returned."""
    if isinstance(result, Response):
        call._reply(result.body, result.attachment, result.metadata)
    else:
        call._reply(b"" if result is None else result, None, None)


def fail(call: Call, error: BaseException) -> None:
    """Answers `call` with what its handler has raised. It raises nothing itself."""
    # A subclass of a status may lack its fields, or fail to print.
    with contextlib.suppress(Exception):
        if isinstance(error, _rpc_errors.ApplicationError):
            return call._fail(error._kind, _encodable(error.message), error.code)
        # The status of a call that the handler has made itself says nothing of this call.
        if isinstance(error, _STATUSES) and "may_have_run" not in vars(error):
            return call._fail(error._kind, _encodable(error), 0)
    call._fail("Internal", "", 0)
    _log.error("the handler of method %d has failed", call.method, exc_info=error)


def _encodable(text: object) -> str:
    return str(text).encode(errors="replace").decode()


class BaseClient:
    def __init__(self, client: _native.Client) -> None:
        self._client = client

    @property
    def pool(self) -> Pool:
        """The pool whose buffers it attaches with no copy. A reconnect brings a new one."""
        return self._client.pool

    def _try_notify(
        self,
        method: int,
        body: Data,
        attachment: Data | None,
        metadata: Mapping[str, ByteString] | None,
    ) -> None:
        try:
            self._client.try_notify((method, body, attachment, metadata, None))
        except TimedOutError as error:
            error.may_have_run = False
            raise

    def abort(self) -> None:
        """Cancels the calls that are open, and does not wait."""
        self._client.abort()


class BaseServer:
    def __init__(self, server: _native.Server) -> None:
        self._server = server

    @property
    def address(self) -> str:
        """Where it listens, with the port or the name that was picked."""
        return self._server.address

    def stats(self) -> ServerStats:
        """Its counters."""
        return self._server.stats()

    def __repr__(self) -> str:
        return f"<Server at {self.address}>"
