"""The exceptions. Each is also the built-in one that a socket would raise in its place."""

_BY_KIND: dict[str, type["Error"]] = {}


class Error(Exception):
    """The base of Ringway's exceptions. The text names the peer, the limit and the remedy."""

    reason: bytes | None = None
    """What the peer gave with a rejection or an abort."""

    may_have_run: bool = True
    """For a remote call: unless this is false, its handler may have run."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            _BY_KIND[cls.__name__.removesuffix("Error")] = cls
            cls.__module__ = "ringway"


Error.__module__ = "ringway"


class InvalidInputError(Error, ValueError):
    """An address, a setting or an argument is not valid."""


class TooLargeError(Error, ValueError):
    """The message or the user data is over its limit. The connection goes on working."""


class ForeignBufferError(Error, ValueError):
    """The buffer is not from this connection's pool."""


class UnavailableError(Error, OSError):
    """This machine lacks what the address needs, such as an RDMA device."""


class InUseError(Error, OSError):
    """Someone else holds the address, or those bytes of a region."""


class ResourceLimitError(Error, OSError):
    """The process or the device is out of file descriptors, memory or queues."""


class PermissionDeniedError(Error, PermissionError):
    """This user may not do that, or the two ends' secrets or certificates do not match."""


class TimedOutError(Error, TimeoutError):
    """The time ran out. Nothing was sent or consumed."""


class PoolExhaustedError(Error, MemoryError):
    """The pool is at its limit, and no buffer is about to come back."""


class LockedMemoryError(Error, MemoryError):
    """The locked-memory limit (`ulimit -l`) is reached."""


class UnreachableError(Error, ConnectionError):
    """The host name does not resolve, or no path leads to the peer."""


class RefusedError(Error, ConnectionRefusedError):
    """Nobody listens at the address, or the listener could not take the connection."""


class RejectedError(Error, ConnectionRefusedError):
    """The listener's application declined the connection, and said why in `reason`."""


class IncompatibleError(Error, ConnectionError):
    """The peer is not Ringway, or lacks a feature that is required."""


class ClosedError(Error, BrokenPipeError):
    """The peer takes no more messages, or this end has finished or been closed."""


class PeerLostError(Error, ConnectionResetError):
    """The peer crashed or aborted, or the link to it is dead. An abort may have a `reason`."""


class EvictedError(Error, ConnectionResetError):
    """The publisher has ended this subscription."""


class AbortedError(Error, ConnectionAbortedError):
    """This end aborted the connection."""


class ProtocolError(Error, ConnectionError):
    """The peer broke the protocol."""


class DeviceRemovedError(Error, ConnectionError):
    """The RDMA device was removed."""


class UndeliveredError(Error, ConnectionError):
    """The connection was closed before the peer had all that was sent."""


class ForkedError(Error, RuntimeError):
    """The object was made before a fork, and belongs to the parent process."""


class _OtherError(Error, OSError):
    """Any other failure of the system."""


# A call that may not wait has timed out.
_BY_KIND["Full"] = TimedOutError
_OtherError.__module__ = __name__


def from_kind(kind: str, text: str, errno: int | None, reason: bytes | None) -> Error:
    """Makes the exception for an error of the native module."""
    error = _BY_KIND.get(kind, _OtherError)(text)
    if reason is not None:
        error.reason = reason
    if errno is not None and isinstance(error, OSError):
        error.errno = errno
    return error


def is_failure(exception: type[BaseException] | None) -> bool:
    """Whether leaving a `with` block by `exception` means that its work is incomplete."""
    return exception is not None and not issubclass(exception, SystemExit | GeneratorExit)
