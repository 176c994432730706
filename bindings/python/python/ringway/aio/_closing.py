"""`async with`, on an object and on the call that makes it."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Generator
from types import TracebackType
from typing import Any, Generic, ParamSpec, Self, TypeVar

from .._errors import is_failure


class Closing:
    """Closes at the end of an `async with` block, or aborts if an exception has cut that short."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        value: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None:
        if is_failure(kind):
            self.abort()
        else:
            await self.close()


class AlwaysClosing:
    """Closes at the end of an `async with` block, for a class whose `close` never waits."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


P = ParamSpec("P")
T = TypeVar("T", bound=Closing | AlwaysClosing)


class Opening(Coroutine[Any, Any, T], Generic[T]):
    """A coroutine whose result can be entered by `async with`, with no `await`."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> T:
        self._opened = await self._coroutine
        return self._opened

    async def __aexit__(self, *exception: Any) -> None:
        await self._opened.__aexit__(*exception)


def opener(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Opening[T]]:
    """Makes both `await function()` and `async with function()` work."""

    @functools.wraps(function)
    def open_it(*args: P.args, **kwargs: P.kwargs) -> Opening[T]:
        return Opening(function(*args, **kwargs))

    return open_it
