"""The exceptions of calls. `ringway.rpc` exports them."""

import operator

from . import _errors

_BY_KIND: dict[str, type[_errors.Error]] = {
    "InvalidInput": _errors.InvalidInputError,
    "TooLarge": _errors.TooLargeError,
    "Incompatible": _errors.IncompatibleError,
    "Protocol": _errors.ProtocolError,
}


class Error(_errors.Error):
    """A call has failed, and the connection has not. Such a failure is a `ringway.Error` too."""

    _kind = "Internal"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls._kind = cls.__name__.removesuffix("Error")
            cls.__module__ = "ringway.rpc"
            _BY_KIND[cls._kind] = cls


Error.__module__ = "ringway.rpc"


class ApplicationError(Error):
    """A failure with a `code` of your own, from 0 to 2**32 - 1. A handler may raise it."""

    def __init__(self, code: int, message: str) -> None:
        code = operator.index(code)
        if not 0 <= code < 2**32:
            raise ValueError(f"an error's code must be from 0 to 2**32 - 1, and not {code}")
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} (code {self.code})"


class InvalidArgumentError(Error, ValueError):
    """The request makes no sense. A handler may raise it."""


class NotFoundError(Error, LookupError):
    """What the request names does not exist. A handler may raise it."""


class UnauthenticatedError(Error, PermissionError):
    """The caller has not shown who it is. A handler may raise it."""


class PermissionDeniedError(Error, PermissionError):
    """The caller may not do that. A handler may raise it."""


class UnavailableError(Error):
    """The service cannot answer just now. A handler may raise it."""


class OverloadedError(Error):
    """There are too many calls, and this one did not run. A handler may raise it at its start."""


class UnknownMethodError(Error, LookupError):
    """The server has no method with that number."""


class DeadlineExceededError(Error, TimeoutError):
    """The time ran out."""


class ShuttingDownError(Error, ConnectionError):
    """The server is shutting down, and the call did not run."""


class InternalError(Error):
    """The handler raised some other exception, which only the server's log shows."""


def from_kind(
    kind: str, text: str, code: int | None, may_have_run: bool, cause: _errors.Error | None
) -> _errors.Error:
    """Makes the exception for an error of the native module. `cause` is the connection's."""
    error: _errors.Error
    if code is not None:
        error = ApplicationError(code, _printable(text))
    elif kind == "Transport" and cause is not None:
        error = cause
        error.args = (text or str(cause),)
    else:
        error = _BY_KIND.get(kind, Error)(_printable(text))
    error.may_have_run = may_have_run
    return error


def _printable(text: str) -> str:
    """Escapes the control characters of a server's text, since a traceback prints it."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
