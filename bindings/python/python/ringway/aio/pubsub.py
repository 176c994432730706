"""The asyncio forms of `ringway.pubsub`, which documents each call."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack

from .. import _arrays, _native, _pickles, _pubsub
from .._native import Buffer, Sample
from .._pubsub import PublisherSettings, SubscriberSettings
from .._types import Data, Seconds, SupportsDLPack
from ._closing import AlwaysClosing, Closing, opener
from ._waiting import CallQueue, DescriptorWaiter, finish, poll

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

__all__ = ["Publisher", "Subscriber"]


class Publisher(_pubsub.BasePublisher, Closing):
    """Publishes samples to the subscribers that connect to its address; from `Publisher.bind`."""

    def __init__(self, publisher: _native.Publisher) -> None:
        super().__init__(publisher)
        self._publishes = CallQueue(DescriptorWaiter(publisher.fileno, may_lack_memory=True))

    @staticmethod
    @opener
    async def bind(address: str, **settings: Unpack[PublisherSettings]) -> Publisher:
        """Listens for subscribers. With `auto://` they may be on any mix of back ends."""
        return Publisher(await finish(_pubsub.start_publisher(address, settings)))

    async def publish(self, topic: str, data: Data, timeout: Seconds | None = None) -> None:
        """Publishes to the subscribers whose prefix starts `topic`."""

        def attempt() -> None:
            nonlocal data
            data = self._publisher.stage(data)
            self._publisher.publish(topic, data, 0)

        await self._publishes.run(attempt, timeout)

    async def publish_array(
        self, topic: str, array: ArrayLike | SupportsDLPack, timeout: Seconds | None = None
    ) -> None:
        """Publishes an array with its dtype and shape, for `ringway.as_array`."""
        await self.publish(topic, _arrays.to_data(array), timeout)

    async def publish_pickle(
        self, topic: str, value: object, timeout: Seconds | None = None
    ) -> None:
        """Publishes any object that can be pickled, for `ringway.unpickle`."""
        await self.publish(topic, _pickles.to_parts(value), timeout)

    async def alloc(self, size: int, timeout: Seconds | None = None) -> Buffer:
        """Allocates a buffer of `size` bytes, to fill and then publish with no copy."""
        return await poll(partial(self.pool.alloc, size, 0), timeout)

    async def alloc_array(
        self, shape: _arrays.Shape, dtype: DTypeLike = float, timeout: Seconds | None = None
    ) -> Buffer:
        """Like `alloc`, for a buffer that both ends view through `ringway.as_array`."""
        header, size = _arrays.plan(shape, dtype)
        return _arrays.with_header(await self.alloc(size, timeout), header)

    async def flush(self) -> None:
        """Transmits the end of a burst at once."""
        await self._publishes.run(self._publisher.flush, None)

    async def close(self) -> None:
        """Frees the address, and waits until each subscriber can get the rest of its samples."""
        self._publishes.waiter.wake()
        await finish(self._publisher.close())

    def abort(self) -> None:
        """Ends it at once. Subscribers get a prefix of their samples, and then `PeerLostError`."""
        self._publishes.waiter.wake()
        super().abort()


class Subscriber(AlwaysClosing):
    """Receives the samples of one or more publishers; from `Subscriber.connect`.

    `async for` gives samples until every publisher has closed.
    """

    def __init__(self, subscriber: _native.Subscriber) -> None:
        self._subscriber = subscriber
        self._receives = CallQueue(DescriptorWaiter(subscriber.fileno))
        # Until it has a descriptor, a lossy subscriber may wait for the newest samples in place.
        subscriber.fileno()

    @staticmethod
    @opener
    async def connect(
        address: str | Iterable[str],
        prefix: str | Iterable[str] = "",
        delivery: _pubsub.Delivery = "lossless",
        **settings: Unpack[SubscriberSettings],
    ) -> Subscriber:
        """Subscribes at each address to the topics that start with each prefix."""
        job = _pubsub.start_subscriber(address, prefix, delivery, settings)
        return Subscriber(await finish(job))

    async def recv(self, timeout: Seconds | None = None) -> Sample | None:
        """Waits for the next sample. `None` means that every publisher has closed."""
        return await self._receives.run(partial(self._subscriber.recv, 0), timeout)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Sample:
        sample = await self.recv()
        if sample is None:
            raise StopAsyncIteration
        return sample

    async def close(self) -> None:
        """Ends its subscriptions."""
        self._receives.waiter.wake()
        self._subscriber.close()
