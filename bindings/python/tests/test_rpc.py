"""Calls, with the blocking and the asyncio client and server."""

import asyncio
import os
import queue
import threading

import pytest
from support import PATIENCE, eventually, in_thread, pattern

import ringway
from ringway import aio, rpc

ECHO, RAISE, HOLD, NOTE = range(1, 5)


def echo(call):
    return rpc.Response(call, call.attachment, call.metadata)


def test_bodies_attachments_and_metadata_go_both_ways(address):
    with (
        rpc.Server.bind(address, {ECHO: echo}) as server,
        rpc.Client.connect(server.address) as client,
    ):
        for size in [0, 100, 300_000]:
            reply = client.call(ECHO, pattern(1, size))
            assert (reply, reply.attachment, reply.metadata) == (pattern(1, size), None, {})
        buf = client.pool.alloc(100_000)
        buf[:] = pattern(2, 100_000)
        for attachment in [bytes(buf), buf]:
            reply = client.call(
                ECHO, [b"a", b"b"], attachment=attachment, metadata={"key": "value"}
            )
            assert (reply, reply.attachment) == (b"ab", pattern(2, 100_000))
            assert reply.metadata == {"key": b"value"}
        with pytest.raises(BufferError):
            memoryview(buf)
        assert server.stats().calls == 5


def test_a_handler_sees_who_calls_and_how_long_it_has():
    calls = []
    with rpc.Server.bind("shm://", {7: calls.append}) as server:
        client = rpc.Client.connect(server.address, user_data=b"guest", call_timeout=1000)
        assert client.call(7) == client.call(7, timeout=500) == b""
    first, second = calls
    assert 500 < first.time_left < 1000 and second.time_left < 500
    assert (first.method, first.connection_id) == (7, second.connection_id)
    assert (first.info.peer_data, first.info.peer_credentials.pid) == (b"guest", os.getpid())


def test_a_handlers_exception_fails_its_call_alone(caplog):
    def fail(_):
        raise raised

    handlers = {RAISE: fail, ECHO: lambda _: "text", HOLD: lambda _: inner.call(RAISE)}
    with rpc.Server.bind("shm://", handlers, threads=2) as server:
        client, inner = rpc.Client.connect(server.address), rpc.Client.connect(server.address)
        raised = rpc.ApplicationError(22, "no\x1b[31m")
        with pytest.raises(rpc.ApplicationError) as caught:
            client.call(RAISE)
        assert caught.value.code == 22 and "\x1b" not in str(caught.value)
        for kind in [rpc.NotFoundError, rpc.OverloadedError, rpc.PermissionDeniedError]:
            raised = kind("the reason")
            with pytest.raises(kind, match="the reason") as caught:
                client.call(RAISE)
            assert caught.value.may_have_run == (kind is not rpc.OverloadedError)
        with pytest.raises(rpc.InternalError):
            client.call(HOLD)
        raised = KeyError("a private detail")
        for method in [RAISE, ECHO]:
            with pytest.raises(rpc.InternalError) as caught:
                client.call(method)
            assert "private" not in str(caught.value)
        with pytest.raises(rpc.UnknownMethodError) as caught:
            client.call(99)
        assert not caught.value.may_have_run
        with pytest.raises(ValueError):
            client.call(65536)
    eventually(lambda: "a private detail" in caplog.text and "encode it" in caplog.text)


def test_threads_share_a_client_and_a_slow_call_holds_up_no_other(address):
    held, release = queue.Queue(), threading.Event()

    def hold(call):
        held.put(call)
        release.wait()
        return b"slow"

    def call_many(seed):
        for size in range(0, 60_000, 3000):
            assert client.call(ECHO, pattern(seed, size)) == pattern(seed, size)

    with rpc.Server.bind(address, {ECHO: echo, HOLD: hold}, threads=3) as server:
        client = rpc.Client.connect(server.address)
        slow = in_thread(client.call, HOLD)
        held.get(timeout=PATIENCE)
        for calling in [in_thread(call_many, seed) for seed in range(4)]:
            calling.result(PATIENCE)
        with pytest.raises(TimeoutError):
            client.call(HOLD, timeout=0.05)
        closing = in_thread(server.close)
        release.set()
        assert slow.result(PATIENCE) == b"slow"
        closing.result(PATIENCE)
        server.serve_forever()


def test_one_way_calls_wait_for_room_and_all_run(host_address):
    notes, release = [], threading.Event()

    def note(call):
        release.wait()
        notes.append(int.from_bytes(call))

    with rpc.Server.bind(host_address, {NOTE: note}, max_pending=4) as server:
        with rpc.Client.connect(server.address) as client:
            count = 0
            with pytest.raises(TimeoutError) as caught:
                while True:
                    client.notify(NOTE, count.to_bytes(20_000), timeout=0.2 if count else 0)
                    count += 1
            assert not caught.value.may_have_run
            sending = in_thread(client.notify, NOTE, (10**6).to_bytes(20_000))
            release.set()
            sending.result(PATIENCE)
        eventually(lambda: notes[-1:] == [10**6])
    assert notes == [*range(count), 10**6]


def test_a_lost_server_is_a_connection_error_and_a_client_can_reconnect():
    name = f"shm://restarts-{os.getpid()}"
    with rpc.Server.bind(name, {ECHO: echo}) as server:
        plain, client = (
            rpc.Client.connect(name),
            rpc.Client.connect(["shm://none", name], reconnect=True),
        )
    for _ in range(2):
        with pytest.raises(ConnectionError):
            plain.call(ECHO)
    with pytest.raises((ConnectionError, TimeoutError)):
        client.call(ECHO, timeout=0.05)
    calling = in_thread(client.call, ECHO, b"again")
    with rpc.Server.bind(name, {ECHO: echo}):
        assert calling.result(PATIENCE) == b"again"
    with pytest.raises(ringway.ClosedError):
        server.stats()


async def test_many_tasks_call_at_once(address):
    async def slow_echo(call):
        await asyncio.sleep(0.001 * (len(call) % 3))
        return call

    bodies = [pattern(seed, 30_000 if seed % 10 == 0 else seed) for seed in range(300)]
    async with (
        aio.rpc.Server.bind(address, {ECHO: slow_echo, NOTE: echo}) as server,
        aio.rpc.Client.connect(server.address, window=64) as client,
    ):
        assert await asyncio.gather(*(client.call(ECHO, body) for body in bodies)) == bodies
        await client.notify(NOTE)
        assert (await client.call(NOTE, attachment=b"plain")).attachment == b"plain"
        with pytest.raises(rpc.UnknownMethodError):
            await client.call(99)


async def test_a_cancelled_or_late_call_cancels_its_handler(address):
    events = asyncio.Queue()

    async def hold(_):
        events.put_nowait("started")
        try:
            await asyncio.Event().wait()
        finally:
            events.put_nowait("cancelled")

    async with aio.rpc.Server.bind(address, {HOLD: hold}) as server:
        client = await aio.rpc.Client.connect(server.address)
        calling = asyncio.create_task(client.call(HOLD))
        assert await events.get() == "started"
        calling.cancel()
        assert await events.get() == "cancelled"
        calling = asyncio.create_task(client.call(HOLD))
        assert await events.get() == "started"
        with pytest.raises(rpc.DeadlineExceededError):
            await client.call(HOLD, timeout=0.03)
        await client.close()
        with pytest.raises(ringway.ClosedError):
            await calling


async def test_one_way_calls_keep_their_order_and_outlast_their_client(host_address):
    notes = []

    async def note(call):
        await asyncio.sleep(0.01 if int.from_bytes(call) == 99 else 0)
        notes.append(int.from_bytes(call))

    async with (
        aio.rpc.Server.bind(host_address, {NOTE: note}, max_pending=4) as server,
        aio.rpc.Client.connect(server.address) as client,
    ):
        bodies = [number.to_bytes(1 if number % 2 else 20_000) for number in range(100)]
        await asyncio.gather(*(client.notify(NOTE, body) for body in bodies))
        while server.stats().calls < 100:
            await asyncio.sleep(0)
    assert notes == list(range(100))
