"""What the blocking and the asyncio forms of publish and subscribe share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Literal, TypeAlias, TypedDict

from . import _native
from ._native import Pool
from ._records import SubscriberStatus
from ._settings import Settings
from ._types import Seconds

Delivery: TypeAlias = Literal["lossless", "latest"] | int


class _QueueSettings(TypedDict, total=False):
    max_queue_bytes: int


class PublisherSettings(Settings, _QueueSettings, total=False):
    """The keyword arguments of `Publisher.bind`: those of `ringway.Settings`, and these.

    history: How many samples of each topic it keeps for those who join later; none by default.
    evict_after: Evicts a lossless subscriber that keeps samples waiting for so many seconds.
    evict_at_bytes: Never waits, but queues so much for a lossless subscriber and then evicts it.
    max_queue_bytes: Bounds the history, and each lossy subscriber's queue; 256 MiB by default.
    max_subscribers: 4,096 by default.
    """

    history: int
    evict_after: Seconds | None
    evict_at_bytes: int | None
    max_subscribers: int


class SubscriberSettings(Settings, _QueueSettings, total=False):
    """The keyword arguments of `Subscriber.connect`: those of `ringway.Settings`, and these.

    name: What publishers call it in their lists and errors.
    reconnect: For how many seconds to keep trying to connect, at first and whenever a publisher
      is gone. `True` and `math.inf` are for ever. By default it tries once.
    max_queue_bytes: Bounds what waits in a lossy subscriber; 256 MiB by default.
    """

    name: str
    reconnect: Seconds | None


def start_publisher(address: str, settings: PublisherSettings) -> _native.Job[_native.Publisher]:
    history = settings.pop("history", 0)
    limits = (
        settings.pop("evict_after", None),
        settings.pop("evict_at_bytes", None),
        settings.pop("max_queue_bytes", None),
        settings.pop("max_subscribers", None),
    )
    return _native.publish(address, _native.Config(settings, "listener"), history, *limits)


def start_subscriber(
    address: str | Iterable[str],
    prefix: str | Iterable[str],
    delivery: Delivery,
    settings: SubscriberSettings,
) -> _native.Job[_native.Subscriber]:
    subscriptions = list(itertools.product(to_list(address), to_list(prefix)))
    name = settings.pop("name", "")
    reconnect = settings.pop("reconnect", None)
    if isinstance(reconnect, bool):
        reconnect = float("inf") if reconnect else None
    max_queue_bytes = settings.pop("max_queue_bytes", None)
    config = _native.Config(settings, "client")
    return _native.subscribe(subscriptions, config, delivery, name, reconnect, max_queue_bytes)


def to_list(texts: str | Iterable[str]) -> list[str]:
    if isinstance(texts, bytes):
        raise TypeError(f"{texts!r} must be a str")
    return [texts] if isinstance(texts, str) else list(texts)


class BasePublisher:
    def __init__(self, publisher: _native.Publisher) -> None:
        self._publisher = publisher

    @property
    def address(self) -> str:
        """Where it listens, with the port or the name that was picked."""
        return self._publisher.address

    @property
    def pool(self) -> Pool:
        """The pool whose buffers it publishes with no copy."""
        return self._publisher.pool

    def subscribers(self) -> list[SubscriberStatus]:
        """Its subscribers, in the order of joining, each with its lag and losses."""
        return self._publisher.subscribers()

    def abort(self) -> None:
        """Ends it at once. Subscribers get a prefix of their samples, and then `PeerLostError`."""
        self._publisher.abort()

    def __repr__(self) -> str:
        return f"<Publisher at {self.address}>"
