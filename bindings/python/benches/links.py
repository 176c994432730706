"""One end of a two-way link, by each library that is compared. Each is set up at its best."""

import ctypes
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import iceoryx2
import numpy as np
import zmq
import zmq.asyncio
from numpy.typing import NDArray

import ringway

SMALL = 64
ARRAY_BYTES = 16 << 20
ARRAY_LENGTH = ARRAY_BYTES // 8

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Place:
    """Where the two ends meet."""

    is_tcp: bool
    name: str
    port: int


@dataclass(frozen=True)
class Link:
    send: Callable[[bytes], object]
    recv: Callable[[], object]
    send_array: Callable[[float], object]
    """Fills an array with that number, and sends it."""
    recv_array: Callable[[], Array]


@dataclass(frozen=True)
class AsyncLink:
    send: Callable[[bytes], Awaitable[object]]
    recv: Callable[[], Awaitable[object]]


# The listening end calls this once the other may connect.
Ready = Callable[[], object] | None


def _ringway_address(place: Place) -> str:
    return f"tcp://127.0.0.1:{place.port}" if place.is_tcp else f"shm://{place.name}"


def _ringway_connection(place: Place, ready: Ready) -> ringway.Connection:
    if ready is None:
        return ringway.connect(_ringway_address(place))
    with ringway.listen(_ringway_address(place)) as listener:
        ready()
        return listener.accept()


def _as_array(message: Any) -> Array:
    return np.frombuffer(message, np.float64)


def by_ringway(place: Place, ready: Ready) -> Link:
    """Arrays are filled in the pool."""
    conn = _ringway_connection(place, ready)

    def send_array(value: float) -> None:
        buf = conn.alloc(ARRAY_BYTES)
        _as_array(buf).fill(value)
        conn.send(buf)

    return Link(conn.send, conn.recv, send_array, lambda: _as_array(conn.recv()))


def by_ringway_with_copy(place: Place, ready: Ready) -> Link:
    """Arrays are the application's own."""
    conn = _ringway_connection(place, ready)
    array = np.empty(ARRAY_LENGTH)

    def send_array(value: float) -> None:
        array.fill(value)
        conn.send(array)

    return Link(conn.send, conn.recv, send_array, lambda: _as_array(conn.recv()))


async def by_ringway_async(place: Place, ready: Ready) -> AsyncLink:
    if ready is None:
        conn = await ringway.aio.connect(_ringway_address(place))
    else:
        async with ringway.aio.listen(_ringway_address(place)) as listener:
            ready()
            conn = await listener.accept()
    return AsyncLink(conn.send, conn.recv)


def _attach(socket: zmq.Socket[Any], place: Place, ready: Ready) -> None:
    address = f"tcp://127.0.0.1:{place.port}" if place.is_tcp else f"ipc://@{place.name}"
    socket.hwm = 100_000
    if ready is None:
        socket.connect(address)
    else:
        socket.bind(address)
        ready()


def by_pyzmq(place: Place, ready: Ready) -> Link:
    """Arrays are not copied by pyzmq. A few take turns, each reused once it has been sent."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
    _attach(socket, place, ready)
    arrays = [(np.empty(ARRAY_LENGTH), zmq.MessageTracker()) for _ in range(3)]

    def send_array(value: float) -> None:
        array, tracker = arrays.pop(0)
        tracker.wait()
        array.fill(value)
        arrays.append((array, socket.send(array.data, copy=False, track=True)))

    return Link(socket.send, socket.recv, send_array, lambda: _as_array(socket.recv(copy=False)))


async def by_pyzmq_async(place: Place, ready: Ready) -> AsyncLink:
    socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
    _attach(socket, place, ready)
    return AsyncLink(socket.send, socket.recv)


def by_iceoryx2(place: Place, ready: Ready) -> Link:
    """Both ends spin, and drop nothing. Payloads are reached by address, which is the fastest."""
    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
    outward, inward = ("up", "down") if ready is None else ("down", "up")

    def ports(size: int, depth: int) -> tuple[Any, Callable[[], Any]]:
        class Payload(ctypes.Structure):
            _fields_ = [("words", ctypes.c_uint64 * (size // 8))]

        def service(direction: str) -> Any:
            name = iceoryx2.ServiceName.new(f"{place.name}/{size}/{direction}")
            builder = node.service_builder(name).publish_subscribe(Payload)
            builder = builder.max_publishers(1).max_subscribers(1).enable_safe_overflow(False)
            return builder.subscriber_max_buffer_size(depth).open_or_create()

        publisher = service(outward).publisher_builder().create()
        receive = service(inward).subscriber_builder().create().receive

        def spin() -> Any:
            while (sample := receive()) is None:
                pass
            return sample

        return publisher, spin

    (small, recv), (large, recv_large) = ports(SMALL, 1024), ports(ARRAY_BYTES, 2)
    if ready is not None:
        ready()

    def view(sample: Any) -> Array:
        memory: Any = (ctypes.c_char * ARRAY_BYTES).from_address(sample.payload_ptr)
        memory.sample = sample
        return _as_array(memory)

    def send(data: bytes) -> None:
        sample = small.loan_uninit()
        ctypes.memmove(sample.payload_ptr, data, SMALL)
        sample.assume_init().send()

    def send_array(value: float) -> None:
        sample = large.loan_uninit()
        view(sample).fill(value)
        sample.assume_init().send()

    return Link(send, recv, send_array, lambda: view(recv_large()))
