"""One-sided access: reading and writing pages of a peer's memory, with no call by that peer."""

from typing import Self

from . import _native
from ._closing import Closing
from ._connection import Connection
from ._errors import is_failure
from ._native import Guard, Layout, Region, Remote
from ._rma import AnyLayout, BaseEndpoint, BaseTransfer
from ._types import ByteString, Seconds

__all__ = ["Endpoint", "Grant", "Guard", "Layout", "Region", "Remote", "Transfer"]


class Transfer(BaseTransfer):
    """A read or a write that has started. Dropping it cancels nothing."""

    def wait(self, timeout: Seconds | None = None) -> None:
        """Waits until it has completed. After a `TimeoutError` it goes on."""
        self._transfer.wait(timeout)


class Grant:
    """Bytes that the peer may use. Keep it: the end of a `with` block, or dropping it, revokes."""

    def __init__(self, grant: _native.Grant) -> None:
        self._grant = grant

    def revoke(self, timeout: Seconds | None = None) -> None:
        """Revokes it, and waits until the peer can no longer reach its bytes."""
        self._grant.revoke(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            self.revoke(0 if is_failure(kind) else None)
        except TimeoutError:
            # The revocation goes on, and the exception is not held up by a stopped peer.
            return


class Endpoint(BaseEndpoint, Closing):
    """One end of one-sided access. It uses up `connection`, and the peer must make one too.

    Each end must first receive exactly the messages that the other has sent. Threads may share it.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)

    def grant(
        self, name: str, region: Region, layout: AnyLayout | None = None, *, writable: bool = False
    ) -> Grant:
        """Lets the peer read `region`, or its bytes in `layout`, and write them if `writable`.

        On RDMA and shared memory this trusts the peer with the whole region, at those rights.
        """
        return Grant(self._grant(name, region, layout, writable))

    def remote(self, name: str, timeout: Seconds | None = None) -> Remote:
        """Waits until the peer has a grant called `name`."""
        return self._endpoint.remote(name, timeout)

    def read(
        self,
        remote: Remote,
        there: AnyLayout,
        region: Region,
        here: AnyLayout,
        timeout: Seconds | None = None,
    ) -> Transfer:
        """Starts to copy the bytes at `there` in the peer's region to those at `here` in `region`.

        It waits only while 1,024 transfers are in flight.
        """
        return Transfer(self._endpoint.transfer(False, remote, there, region, here, timeout))

    def write(
        self,
        remote: Remote,
        there: AnyLayout,
        region: Region,
        here: AnyLayout,
        timeout: Seconds | None = None,
    ) -> Transfer:
        """Like `read` in the other direction.

        Tell the peer by `notify`, which may follow at once.
        """
        return Transfer(self._endpoint.transfer(True, remote, there, region, here, timeout))

    def notify(self, notice: ByteString, timeout: Seconds | None = None) -> None:
        """Sends up to 1 MiB, which arrives after the transfers before it have taken effect."""
        self._endpoint.notify(notice, timeout)

    def recv_notice(self, timeout: Seconds | None = None) -> bytes | None:
        """Waits for the peer's next notice. `None` means that the peer has closed."""
        return self._endpoint.recv_notice(timeout)

    def close(self, timeout: Seconds | None = None) -> None:
        """Revokes all grants, and waits until the transfers of both ends have completed."""
        self._endpoint.close(timeout).wait()
