"""Publish and subscribe."""

import asyncio
import os
import subprocess

import numpy as np
import pytest
from support import PATIENCE, REPOSITORY, cannot_run, eventually, in_thread, pattern

import ringway
from ringway import aio
from ringway.pubsub import Publisher, Subscriber


def test_a_subscriber_gets_the_history_and_then_its_topics(address):
    with Publisher.bind(address, history=1) as publisher:
        publisher.publish("frames/left", b"old")
        publisher.publish("frames/left", b"kept")
        subscriber = Subscriber.connect(publisher.address, "frames/", name="viewer")
        receiving = in_thread(list, subscriber)
        publisher.publish("other", b"unwanted")
        publisher.publish("frames/right", pattern(1, 300_000))
        publisher.publish("frames/right", [b"two ", b"parts"])
        (status,) = publisher.subscribers()
        assert (status.name, status.prefix, status.delivery) == ("viewer", "frames/", "lossless")
    assert [
        (sample.topic, sample.missed, bytes(sample)) for sample in receiving.result(PATIENCE)
    ] == [
        ("frames/left", 0, b"kept"),
        ("frames/right", 0, pattern(1, 300_000)),
        ("frames/right", 0, b"two parts"),
    ]


def test_arrays_buffers_and_pickles(address):
    array = np.arange(90_000).reshape(300, 300)
    with Publisher.bind(address) as publisher, Subscriber.connect(publisher.address) as subscriber:
        buf = publisher.alloc_array(array.shape, array.dtype)
        ringway.as_array(buf)[:] = array
        for data, expected in [(buf, array), (array, array), (array[::99], array[::99])]:
            publisher.publish_array("array", data)
            assert (ringway.as_array(subscriber.recv()) == expected).all()
        with pytest.raises(BufferError, match="has been sent"):
            publisher.publish("array", buf)
        publisher.publish_pickle("object", {"a": 1})
        assert ringway.unpickle(subscriber.recv()) == {"a": 1}


@pytest.mark.parametrize("delivery", ["latest", 3])
def test_a_lossy_subscriber_never_slows_the_publisher(host_address, delivery):
    with Publisher.bind(host_address) as publisher:
        subscriber = Subscriber.connect(publisher.address, "", delivery)
        for number in range(5000):
            publisher.publish("tick", number.to_bytes(1000), timeout=0)
    samples = list(subscriber)
    assert int.from_bytes(samples[-1]) == 4999
    assert len(samples) < 5000 == len(samples) + sum(sample.missed for sample in samples)


def test_a_lossless_subscriber_that_is_behind_is_named_or_evicted(host_address):
    publisher = Publisher.bind(host_address)
    with Subscriber.connect(publisher.address, name="sleeper"):
        for timeout in [0, 0.03]:
            with pytest.raises(TimeoutError, match="sleeper"):
                while True:
                    publisher.publish("tick", bytes(1000), timeout)
    with Publisher.bind(host_address, evict_at_bytes=1 << 20) as publisher:
        subscriber = Subscriber.connect(publisher.address)
        while publisher.subscribers():
            publisher.publish("tick", bytes(10_000))
        with pytest.raises(ringway.EvictedError):
            list(subscriber)


def test_an_exception_does_not_look_like_the_end(host_address):
    with pytest.raises(ZeroDivisionError), Publisher.bind(host_address) as publisher:
        subscriber = Subscriber.connect(publisher.address)
        raise ZeroDivisionError
    with pytest.raises(ringway.PeerLostError):
        subscriber.recv()


def test_a_subscriber_follows_several_publishers_and_reconnects():
    late = f"shm://late-{os.getpid()}"
    with Publisher.bind("shm://") as first:
        connecting = in_thread(
            Subscriber.connect, [first.address, late], ["a", "b"], reconnect=True
        )
        with Publisher.bind(late) as second:
            subscriber = connecting.result(PATIENCE)
            second.publish("a", b"")
            assert subscriber.recv().subscription == 2
        with Publisher.bind(late, history=1) as second:
            second.publish("b", b"")
            sample = subscriber.recv()
            assert (sample.subscription, sample.follows_reconnect) == (3, True)


def test_bad_input_is_a_value_error():
    with Publisher.bind("shm://") as publisher:
        for arguments in [("frames/*",), ("", "newest"), ("", 0), ("", -1), ([],)]:
            with pytest.raises(ValueError):
                Subscriber.connect(publisher.address, *arguments)
        with pytest.raises(ValueError):
            publisher.publish("", b"")
    with pytest.raises(ringway.ClosedError):
        publisher.publish("topic", b"")


async def test_tasks_publish_and_subscribe_through_back_pressure(address):
    sizes = [100_000 if number % 100 == 0 else 3000 for number in range(400)]

    async def publish_all(publisher):
        async with publisher:
            for seed, size in enumerate(sizes):
                await publisher.publish("tick", pattern(seed, size))

    publisher = await aio.pubsub.Publisher.bind(address)
    async with aio.pubsub.Subscriber.connect(publisher.address, ring_size=1 << 16) as subscriber:
        with pytest.raises(TimeoutError):
            await subscriber.recv(0.01)
        publishing = asyncio.create_task(publish_all(publisher))
        await asyncio.sleep(0.05)
        samples = [sample async for sample in subscriber]
    await publishing
    assert samples == [pattern(seed, size) for seed, size in enumerate(sizes)]


def test_the_command_subscribes_to_python(address):
    command = REPOSITORY / "target/languages/ringway"
    if not command.exists():
        cannot_run("needs the command: run tests/languages/build")
    with Publisher.bind(address) as publisher:
        process = subprocess.Popen([command, "sub", publisher.address], stdout=subprocess.PIPE)
        eventually(publisher.subscribers)
        publisher.publish("greetings", b"hello from Python")
    assert b"hello from Python" in process.communicate(timeout=PATIENCE)[0]
