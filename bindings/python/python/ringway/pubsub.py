"""One feed to many readers, with no broker. Only a lossless subscriber can slow the publisher."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self, Unpack

from . import _arrays, _native, _pickles, _pubsub
from ._closing import AlwaysClosing, Closing
from ._native import Buffer, Sample
from ._pubsub import PublisherSettings, SubscriberSettings
from ._records import SubscriberStatus
from ._types import Data, Seconds, SupportsDLPack

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

__all__ = [
    "Publisher",
    "PublisherSettings",
    "Sample",
    "Subscriber",
    "SubscriberSettings",
    "SubscriberStatus",
]


class Publisher(_pubsub.BasePublisher, Closing):
    """Publishes samples to the subscribers that connect to its address; from `Publisher.bind`."""

    @classmethod
    def bind(cls, address: str, **settings: Unpack[PublisherSettings]) -> Self:
        """Listens for subscribers. With `auto://` they may be on any mix of back ends."""
        return cls(_pubsub.start_publisher(address, settings).wait())

    def publish(self, topic: str, data: Data, timeout: Seconds | None = None) -> None:
        """Publishes what `Connection.send` takes, to the subscribers whose prefix starts `topic`.

        It waits only while a lossless one is behind. After an exception none gets the sample.
        """
        self._publisher.publish(topic, data, timeout)

    def publish_array(
        self, topic: str, array: ArrayLike | SupportsDLPack, timeout: Seconds | None = None
    ) -> None:
        """Publishes an array with its dtype and shape, for `ringway.as_array`."""
        self.publish(topic, _arrays.to_data(array), timeout)

    def publish_pickle(self, topic: str, value: object, timeout: Seconds | None = None) -> None:
        """Publishes any object that can be pickled, for `ringway.unpickle`."""
        self.publish(topic, _pickles.to_parts(value), timeout)

    def alloc(self, size: int, timeout: Seconds | None = None) -> Buffer:
        """Allocates a buffer of `size` bytes, to fill and then publish with no copy."""
        return self.pool.alloc(size, timeout)

    def alloc_array(
        self, shape: _arrays.Shape, dtype: DTypeLike = float, timeout: Seconds | None = None
    ) -> Buffer:
        """Like `alloc`, for a buffer that both ends view through `ringway.as_array`."""
        header, size = _arrays.plan(shape, dtype)
        return _arrays.with_header(self.alloc(size, timeout), header)

    def flush(self) -> None:
        """Transmits the end of a burst at once, as `Connection.flush` does."""
        self._publisher.flush()

    def close(self) -> None:
        """Frees the address, and waits until each subscriber can get the rest of its samples.

        It gives up after 1 second on a lossy one, and raises `UndeliveredError` if a lossless one
        makes no progress for 10 seconds.
        """
        self._publisher.close().wait()


class Subscriber(AlwaysClosing):
    """Receives the samples of one or more publishers; from `Subscriber.connect`.

    Iterating over it gives samples until every publisher has closed.
    """

    def __init__(self, subscriber: _native.Subscriber) -> None:
        self._subscriber = subscriber

    @classmethod
    def connect(
        cls,
        address: str | Iterable[str],
        prefix: str | Iterable[str] = "",
        delivery: _pubsub.Delivery = "lossless",
        **settings: Unpack[SubscriberSettings],
    ) -> Self:
        """Subscribes at each address to the topics that start with each prefix.

        It gets the history, and then all that is published after this has returned. `delivery` says
        what it gets if it is slow: "lossless" for every sample, which slows the publisher, "latest"
        for the latest of each topic, or a number for that many of the newest.
        """
        return cls(_pubsub.start_subscriber(address, prefix, delivery, settings).wait())

    def recv(self, timeout: Seconds | None = None) -> Sample | None:
        """Waits for the next sample. `None` means that every publisher has closed."""
        return self._subscriber.recv(timeout)

    def __iter__(self) -> Iterator[Sample]:
        return self

    def __next__(self) -> Sample:
        sample = self._subscriber.recv(None)
        if sample is None:
            raise StopIteration
        return sample

    def fileno(self) -> int:
        """A file descriptor for `select` and its like, as `Connection.fileno` is."""
        return self._subscriber.fileno()

    def close(self) -> None:
        """Ends its subscriptions."""
        self._subscriber.close()
