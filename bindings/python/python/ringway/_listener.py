"""The blocking listener, and the requests of both kinds of listener."""

from collections.abc import Iterator
from typing import Unpack

from . import _native
from ._closing import AlwaysClosing
from ._connection import Connection
from ._errors import ClosedError
from ._records import Credentials
from ._settings import Settings
from ._types import ByteString, Seconds


class BaseRequest:
    def __init__(self, request: _native.Request, settings: Settings) -> None:
        self._request = request
        self._settings = settings

    @property
    def user_data(self) -> bytes:
        """The bytes that the client gave as `user_data`."""
        return self._request.user_data

    @property
    def peer_addr(self) -> str:
        """The client's address."""
        return self._request.peer_addr

    @property
    def peer_credentials(self) -> Credentials | None:
        """Who the client is, on shared memory."""
        return self._request.peer_credentials

    @property
    def peer_certificates(self) -> tuple[bytes, ...]:
        """With TLS, the client's chain in DER, its own first."""
        return self._request.peer_certificates

    def _accept(self, reply: ByteString, settings: Settings) -> _native.Established:
        config = _native.Config({**self._settings, **settings}, "listener") if settings else None
        return self._request.accept(reply, config)


class Request(BaseRequest):
    """A client that waits for its answer, from `Listener.request`. Dropping it refuses that."""

    def accept(self, reply: ByteString = b"", **settings: Unpack[Settings]) -> Connection:
        """Accepts the client, which finds `reply` in `info.peer_data`.

        `settings` replace the listener's for this connection, but not its secret, TLS or features.
        """
        return Connection(self._accept(reply, settings))

    def reject(self, reason: ByteString = b"") -> None:
        """Rejects the client, whose `RejectedError` has this `reason`."""
        self._request.reject(reason)


class BaseListener:
    def __init__(self, listener: _native.Listener, settings: Settings) -> None:
        self._listener = listener
        self._settings = settings

    @property
    def address(self) -> str:
        """Where it listens, with the port or the name that was picked."""
        return self._listener.address

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._listener.closed

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}Listener at {self.address}>"


class Listener(BaseListener, AlwaysClosing):
    """Takes connections at one address, from `listen`. Iterating accepts until it is closed."""

    def accept(self, timeout: Seconds | None = None) -> Connection:
        """Waits for the next client, and accepts it."""
        return Connection(self._listener.accept(timeout))

    def request(self, timeout: Seconds | None = None) -> Request:
        """Waits for the next client, and shows its request before it is answered."""
        return Request(self._listener.request(timeout), self._settings)

    def __iter__(self) -> Iterator[Connection]:
        try:
            while True:
                yield self.accept()
        except ClosedError:
            return

    def fileno(self) -> int:
        """A file descriptor that is readable while a client waits. Never read it."""
        return self._listener.fileno()

    def close(self) -> None:
        """Frees the address. Its connections go on, and a waiting `accept` raises `ClosedError`."""
        self._listener.close()


def listen(address: str, **settings: Unpack[Settings]) -> Listener:
    """Listens at `address`. With the port 0, or plain `shm://`, it picks a free one.

    `settings` are those of every connection that it accepts.
    """
    return Listener(_native.listen(address, _native.Config(settings, "listener")).wait(), settings)
