"""The blocking connection."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from . import _arrays, _native, _pickles
from ._closing import Closing
from ._native import Buffer
from ._settings import Settings
from ._types import Seconds, SupportsDLPack

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray


class Connection(_native.Connection, Closing):
    """A two-way channel for messages, from `connect`, `Listener.accept` or `pair`.

    Iterating over it gives messages until the peer has finished. Threads may share it. A `with`
    block closes it, or aborts it after an exception, so that the peer does not mistake a stream
    that was cut short for a complete one.
    """

    def alloc(self, size: int, timeout: Seconds | None = None) -> Buffer:
        """Allocates a buffer of `size` bytes, to fill and then send with no copy."""
        return self.pool.alloc(size, timeout)

    def alloc_array(
        self, shape: _arrays.Shape, dtype: DTypeLike = float, timeout: Seconds | None = None
    ) -> Buffer:
        """Like `alloc`, for a buffer to fill through `as_array`. `recv_array` receives it."""
        header, size = _arrays.plan(shape, dtype)
        return _arrays.with_header(self.alloc(size, timeout), header)

    def send_array(self, array: ArrayLike | SupportsDLPack, timeout: Seconds | None = None) -> None:
        """Sends an array with its dtype and shape, with one copy."""
        self.send(_arrays.to_data(array), timeout)

    def recv_array(
        self, timeout: Seconds | None = None, *, writable: bool = False
    ) -> NDArray[Any] | None:
        """Like `recv`, followed by `as_array`. It is read-only, unless `writable` is set."""
        message = self.recv(timeout, writable=writable)
        return None if message is None else _arrays.as_array(message)

    def send_pickle(self, value: object, timeout: Seconds | None = None) -> None:
        """Sends any object that can be pickled. The arrays in it are copied once."""
        self.send(_pickles.to_parts(value), timeout)

    def recv_pickle(self, timeout: Seconds | None = None, *, writable: bool = False) -> Any:
        """Like `recv`, followed by `unpickle`, which runs the peer's code.

        At the end it raises `EOFError`. Arrays are read-only, unless `writable` is set and they
        were writable at the sender.
        """
        return _pickles.unpickle_received(self.recv(timeout, writable=writable))

    def close(self, timeout: Seconds | None = None) -> None:
        """Finishes, discards input, and waits until the peer can receive everything without us.

        It raises `UndeliveredError` after `timeout`, or if the peer makes no progress for the
        `linger` time. Calls that wait in other threads raise `ClosedError`.
        """
        self._close(timeout).wait()

    def __repr__(self) -> str:
        return describe(self)


def describe(connection: _native.Connection) -> str:
    state = "closed " if connection.closed else ""
    return f"<{state}Connection to {connection.info.peer_addr}>"


def start_connecting(
    address: str, timeout: Seconds | None, settings: Settings
) -> _native.Connecting:
    if timeout is not None:
        settings["connect_timeout"] = timeout
    return _native.Connecting(address, _native.Config(settings, "client"))


def connect(
    address: str, timeout: Seconds | None = None, **settings: Unpack[Settings]
) -> Connection:
    """Connects to a listener, and waits until that has accepted: 10 seconds at most by default."""
    attempt = start_connecting(address, timeout, settings)
    try:
        return Connection(attempt.wait())
    finally:
        attempt.close()


def pair(address: str = "shm://", **settings: Unpack[Settings]) -> tuple[Connection, Connection]:
    """Makes two connected ends in this process, for tests and threads."""
    first, second = _native.pair(address, _native.Config(settings, "both")).wait()
    return Connection(first), Connection(second)


def rendezvous(local: str, remote: str, **settings: Unpack[Settings]) -> Connection:
    """Connects two peers. Each gives its own address and the other's, in any order or at once."""
    return Connection(_native.rendezvous(local, remote, _native.Config(settings, "both")).wait())
