"""Connections and listeners in asyncio."""

import asyncio
import random
import resource

import numpy as np
import pytest
from support import PATIENCE, output_of, pattern, python

import ringway
from ringway import aio


async def started(coroutine):
    """A task that has come to its wait."""
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0.01)
    assert not task.done()
    return task


async def fill(conn):
    count = 0
    with pytest.raises(TimeoutError):
        while True:
            await conn.send(bytes(1000), timeout=0.1)
            count += 1
    return count


async def test_an_echo_server_returns_mixed_sizes(address):
    messages = [pattern(size, size) for size in [0, 64, 40_000, 1 << 20, 5] * 2]

    async def serve(listener):
        async for conn in listener:
            async with conn:
                async for message in conn:
                    await conn.send(message)

    async def send_all(conn):
        for message in messages:
            await conn.send(message)
        await conn.finish()

    async with asyncio.TaskGroup() as tasks, aio.listen(address) as listener:
        tasks.create_task(serve(listener))
        async with await aio.connect(listener.address) as conn:
            tasks.create_task(send_all(conn))
            assert [message async for message in conn] == messages


async def test_arrays_buffers_and_pickles(address):
    a, b = await aio.pair(address)
    buf = await a.alloc_array((200, 200), "f4")
    ringway.as_array(buf)[:] = 3
    _, array = await asyncio.gather(a.send(buf), b.recv_array(writable=True))
    assert array.shape == (200, 200) and (array == 3).all() and array.flags.writeable
    await a.send_array(np.eye(2))
    await a.send_pickle({"a": 1})
    await a.flush()
    assert ((await b.recv_array()).trace(), await b.recv_pickle()) == (2, {"a": 1})
    assert a.stats().messages_sent == 3


async def test_a_cancelled_receive_consumes_nothing(address):
    a, b = await aio.pair(address)
    rng = random.Random(3)
    sizes = [rng.choice([8, 8, 50_000, 400_000]) for _ in range(40)]

    async def send_all():
        for seed, size in enumerate(sizes):
            await a.send(pattern(seed, size))
            await asyncio.sleep(rng.choice([0, 0.001]))

    sending, received, cancelled = asyncio.create_task(send_all()), [], 0
    while len(received) < len(sizes):
        task = asyncio.create_task(b.recv())
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
        task.cancel()
        try:
            received.append(await task)
        except asyncio.CancelledError:
            cancelled += 1
    await sending
    assert cancelled > 0
    assert received == [pattern(seed, size) for seed, size in enumerate(sizes)]


async def test_a_cancelled_send_sends_nothing_and_keeps_its_buffer(address):
    a, b = await aio.pair(address)
    count = await fill(a)
    buf = await a.alloc(5)
    buf[:] = b"later"
    tasks = [await started(a.send(data)) for data in [bytes(1000), buf]]
    for task in reversed(tasks):
        task.cancel()
    await asyncio.wait(tasks)
    sending = asyncio.gather(a.send(buf), a.finish())
    received = [message async for message in b]
    await sending
    assert (len(received), received[-1]) == (count + 1, b"later")


async def test_calls_take_turns_in_the_order_in_which_they_were_made(address):
    a, b = await aio.pair(address, ring_size=4096)
    messages = [pattern(seed, 40_000 if seed % 9 == 0 else 500) for seed in range(60)]
    receives = asyncio.gather(*(b.recv() for _ in messages))
    await asyncio.gather(*map(a.send, messages))
    assert await receives == messages


async def test_a_timeout_holds_behind_another_call(host_address):
    a, b = await aio.pair(host_address)
    first = await started(b.recv())
    for timeout in [0, 0.02]:
        with pytest.raises(ringway.TimedOutError):
            await b.recv(timeout)
    await a.send(b"for the first")
    assert await first == b"for the first"
    with pytest.raises(ringway.TimedOutError):
        await b.recv(0)


async def test_closing_ends_the_waits_of_other_tasks(address):
    a, _b = await aio.pair(address)
    await fill(a)
    tasks = [await started(each) for each in [a.recv(), a.recv(), a.send(bytes(1000))]]
    a.abort()
    # These may take the numbers of the closed descriptors.
    c, d = await aio.pair()
    receiving = await started(d.recv())
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert list(map(type, outcomes)) == [ringway.ClosedError] * 3
    await c.send(b"unharmed")
    assert await receiving == b"unharmed"


async def test_a_loop_that_never_waits_lets_other_tasks_run():
    a, b = await aio.pair()

    async def never_wait():
        while True:
            await a.send(b"again")
            await b.recv()

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(never_wait(), 0.02)


async def test_a_send_waits_for_memory_that_another_connection_holds():
    pool = ringway.Pool(4 << 20)
    (a, b), (c, d) = await aio.pair(pool=pool), await aio.pair(pool=pool)
    await a.send(await a.alloc(3 << 20))
    sending = await started(c.send(bytes(3 << 20)))
    await b.recv()
    await sending
    assert len(await d.recv()) == 3 << 20


async def test_requests_are_answered_and_a_cancelled_connect_gives_up(address):
    async with aio.listen(address) as listener:
        connecting = asyncio.create_task(aio.connect(listener.address, user_data=b"guest"))
        request = await listener.request()
        await request.reject(b"no " + request.user_data)
        with pytest.raises(ringway.RejectedError, match="no guest"):
            await connecting

        connecting = asyncio.create_task(aio.connect(listener.address))
        request = await listener.request()
        connecting.cancel()
        await asyncio.wait([connecting])
        with pytest.raises(ConnectionError):
            await (await request.accept()).recv(PATIENCE)


async def test_a_killed_peer_wakes_its_reader(host_address):
    program = "import sys, ringway; ringway.connect(sys.argv[1]).recv()"
    async with aio.listen(host_address) as listener:
        with python(program, listener.address) as peer:
            receiving = await started((await listener.accept()).recv())
            peer.kill()
            with pytest.raises(ConnectionResetError):
                await receiving


async def test_round_trips_with_another_process_lose_no_wake_up(host_address):
    program = """
        import random, sys, time, ringway
        rng = random.Random(1)
        with ringway.connect(sys.argv[1]) as conn:
            for message in conn:
                reply_at = time.perf_counter() + rng.random() * 0.0001
                while time.perf_counter() < reply_at:
                    pass
                conn.send(message)
    """
    async with aio.listen(host_address) as listener:
        with python(program, listener.address) as peer:
            async with await listener.accept() as conn:
                for number in range(3000):
                    await conn.send(b"%d" % number)
                    assert await conn.recv() == b"%d" % number
            output_of(peer)


async def test_a_wait_works_with_no_descriptor_to_spare():
    a, b = await aio.pair()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        receiving = await started(b.recv())
        await a.send(b"polled")
        assert await receiving == b"polled"
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_connection_outlives_its_event_loop():
    a, b = asyncio.run(aio.pair())

    async def exchange():
        receiving = [await started(b.recv()) for _ in range(2)]
        await a.send(b"one")
        await a.send(b"two")
        return await asyncio.gather(*receiving)

    for _ in range(2):
        assert asyncio.run(exchange()) == [b"one", b"two"]


async def test_the_asyncio_classes_have_the_calls_of_the_blocking_ones():
    def calls(kind):
        return {name for name in dir(kind) if not name.startswith("_")} - {"fileno"}

    for blocking, module in [
        (ringway, aio),
        *[(getattr(ringway, name), getattr(aio, name)) for name in ["pubsub", "rma", "rpc"]],
    ]:
        for name in module.__all__:
            if isinstance(getattr(module, name), type):
                assert calls(getattr(module, name)) == calls(getattr(blocking, name))
