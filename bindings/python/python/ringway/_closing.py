"""What a `with` block does at its end."""

from abc import abstractmethod
from types import TracebackType
from typing import Self

from ._errors import is_failure


class Closing:
    """Closes at the end of a `with` block, or aborts if an exception has cut that short."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        value: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None:
        if is_failure(kind):
            self.abort()
        else:
            self.close()


class AlwaysClosing:
    """Closes at the end of a `with` block, for a class whose `close` never waits."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
