"""Messages on one comm, and its end."""

import asyncio
import gc
import resource
import struct
import threading

import numpy as np
import pytest
from dask_support import (
    check_a_comm_works,
    comm_pair,
    configured,
    connect_without_dask,
    count_descriptors,
    fail_twice,
    listening,
    until,
)
from distributed.comm import CommClosedError, connect
from distributed.protocol import Serialized, deserialize, to_serialize
from distributed.protocol.serialize import ToPickle

import ringway
from ringway.dask import _frames

# More than a connection has in flight, and than the kernel buffers for TCP.
LARGE = 32 << 20


def numbers(size, start=0):
    return np.arange(start, start + size // 8)


async def test_messages_of_every_size_arrive(backend):
    async with comm_pair() as (client, server):
        assert client.extra_info["backend"] == server.extra_info["backend"] == backend
        for size in [0, 8, 8 << 10, 16 << 10, (4 << 20) - 8, 4 << 20, LARGE + 8]:
            sent = numbers(size)
            assert await client.write({"x": to_serialize(sent)}) > size
            np.testing.assert_array_equal((await server.read())["x"], sent)
            await server.write({"size": size})
            assert await client.read() == {"size": size}


async def test_a_message_may_be_longer_than_ringways_longest(backend):
    with configured(max_message_size="64 KiB"):
        async with comm_pair() as (client, server):
            await client.write(to_serialize(numbers(1 << 20)))
            np.testing.assert_array_equal(await server.read(), numbers(1 << 20))


async def test_a_message_may_have_very_many_frames(backend):
    sent = [bytes([index % 256]) * (index % 7) for index in range(5000)]
    async with comm_pair() as (client, server):
        await client.write([to_serialize(each) for each in sent])
        assert list(await server.read()) == sent


@pytest.mark.parametrize("wrap", [to_serialize, ToPickle])
async def test_arrays_are_writable_aligned_and_independent(wrap):
    grid = numbers(1 << 17).reshape(128, 128)
    sent = [np.ones(3, "u1"), numbers(24), grid, grid.T, grid[::2, ::3], np.ones(0)]
    async with comm_pair() as (client, server):
        await client.write([wrap(each) for each in sent])
        received = await server.read()
    for array, original in zip(received, sent, strict=True):
        np.testing.assert_array_equal(array, original)
        assert array.flags.writeable and array.flags.aligned
        array[...] = 7


async def test_shards_come_back_in_one_buffer_and_other_arrays_in_their_own():
    sent = numbers((64 << 20) + 800)
    async with comm_pair(deserialize=False) as (client, server):
        await client.write([to_serialize(sent), to_serialize(numbers(1 << 20))])
        sharded, other = await server.read()
    assert isinstance(sharded, Serialized)
    first, second = sharded.frames
    assert first.obj is second.obj and not first.readonly
    assert first.obj.nbytes == sent.nbytes
    np.testing.assert_array_equal(first.obj.view(sent.dtype), sent)
    np.testing.assert_array_equal(deserialize(other.header, other.frames), numbers(1 << 20))


async def test_received_arrays_hold_none_of_the_senders_memory():
    with configured(pool_limit="63 MiB"):
        async with comm_pair() as (client, server):
            pool = client._stream._connection.pool
            await client.write(to_serialize(numbers(LARGE)))
            received = await server.read()
            assert pool.limit == 63 << 20
            await until(lambda: pool.trim() or pool.stats().used_bytes == 0)
    np.testing.assert_array_equal(received, numbers(LARGE))


async def test_both_ends_can_write_before_either_reads(backend):
    async with comm_pair() as comms:
        for comm in comms:
            await comm.write(to_serialize(numbers(LARGE)))
        for comm in comms:
            np.testing.assert_array_equal(await comm.read(), numbers(LARGE))


async def test_concurrent_writes_and_reads_keep_messages_whole(backend):
    sizes = [9 << 20, 8, 7 << 20, 80_000, 8 << 20, 800]
    async with comm_pair() as (client, server):
        writes = [client.write(to_serialize(numbers(size, size))) for size in sizes]
        results = await asyncio.gather(*[server.read() for _ in sizes], *writes)
    for array, size in zip(results, sizes, strict=False):
        np.testing.assert_array_equal(array, numbers(size, size))


async def test_a_cancelled_write_sends_all_or_nothing(backend):
    async with comm_pair() as (client, server):
        client.allow_offload = False
        cancelled = []
        for steps in range(4):
            # After a pause, the first send gives the event loop a turn.
            await asyncio.sleep(0.005)
            write = asyncio.create_task(client.write(to_serialize(numbers(LARGE, steps))))
            for _ in range(steps):
                await asyncio.sleep(0)
            cancelled.append(write.cancel())
            await asyncio.wait([write])
            await client.write("end")
            if steps > 0:
                np.testing.assert_array_equal(await server.read(), numbers(LARGE, steps))
            assert await server.read() == "end"
        assert cancelled[1]


@pytest.mark.parametrize("has_begun", [False, True])
async def test_a_cancelled_read_closes_the_comm(backend, has_begun):
    async with comm_pair() as (client, server):
        if has_begun:
            await client._stream.write([memoryview(struct.pack("<QQ", 1, 100) + b"a part")])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(server.read(), 0.02)
        assert server.closed()
        for comm in (client, server):
            with pytest.raises(CommClosedError):
                await comm.read()


async def test_a_message_that_cannot_be_serialized_leaves_the_comm_working():
    async with comm_pair() as (client, server):
        with pytest.raises(TypeError):
            await client.write(to_serialize(threading.Lock()), on_error="raise")
        await client.write("next")
        assert await server.read() == "next"


async def test_close_delivers_what_was_written(backend):
    async with comm_pair() as (client, server):
        await client.write(to_serialize(numbers(LARGE)))
        await client.write("last")
        closing = asyncio.gather(client.close(), client.close())
        np.testing.assert_array_equal(await server.read(), numbers(LARGE))
        assert await server.read() == "last"
        with pytest.raises(CommClosedError, match="closed"):
            await server.read()
        await closing
        assert client.closed() and server.closed()


async def test_close_gives_up_on_a_peer_that_reads_nothing(backend):
    with configured(linger="50ms"):
        async with comm_pair() as (client, server):
            await client.write(to_serialize(numbers(LARGE)))
            await client.close()
            with pytest.raises(CommClosedError):
                await server.read()


async def end(comm, how):
    if how == "close":
        await comm.close()
    elif how == "abort":
        comm.abort()
    else:
        await asyncio.to_thread(comm.abort)


@pytest.mark.parametrize("how", ["close", "abort", "abort on a thread"])
async def test_the_end_of_a_comm_fails_calls_at_both_ends(backend, how):
    async with comm_pair() as comms:
        reads = [asyncio.create_task(comm.read()) for comm in comms]
        await asyncio.sleep(0.005)
        await end(comms[0], how)
        for comm, read in zip(comms, reads, strict=True):
            for call in (read, comm.read(), comm.write("late")):
                with pytest.raises(CommClosedError):
                    await call
            assert comm.closed()
            await comm.close()


@pytest.mark.parametrize("how", ["close", "abort"])
async def test_an_idle_comm_notices_the_peers_end(backend, how):
    async with comm_pair() as (client, server):
        await server.write("reply")
        await end(server, how)
        assert await client.read() == "reply"
        await until(client.closed)


async def test_the_peers_last_message_can_be_read_after_a_write_has_failed(backend):
    async with comm_pair() as (client, server):
        await server.write("goodbye")
        await server.close()
        with pytest.raises(CommClosedError):
            for _ in range(5000):
                await client.write("anyone there?")
                await asyncio.sleep(0.002)
        assert await client.read() == "goodbye"


async def test_a_dropped_comm_is_aborted_with_a_warning(caplog):
    async with listening() as (listener, accepted):
        await connect(listener.contact_address)
        server = await accepted.get()
        gc.collect()
        with pytest.raises(CommClosedError):
            await server.read()
    assert "dropped without being closed" in caplog.text


async def test_a_full_pool_only_slows_a_message(backend):
    with configured(pool_limit="8 MiB"):
        async with comm_pair() as (client, server):
            pool = client._stream._connection.pool
            _all_of_it = pool.alloc(pool.limit)
            await client.write(to_serialize(numbers(3 << 20)))
            np.testing.assert_array_equal(await server.read(), numbers(3 << 20))


async def test_a_read_waits_for_a_file_descriptor(monkeypatch):
    shortages = fail_twice(monkeypatch, ringway.aio.Connection, "recv")
    await check_a_comm_works()
    assert not shortages


async def test_many_comms_fit_the_usual_limit_and_give_their_descriptors_back():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        async with listening() as (listener, accepted):
            before = count_descriptors()
            clients = await asyncio.gather(*[connect(listener.contact_address) for _ in range(100)])
            servers = [await accepted.get() for _ in clients]
            for client in clients:
                await client.write(to_serialize(numbers(1 << 18)))
            for server in servers:
                np.testing.assert_array_equal(await server.read(), numbers(1 << 18))
            await asyncio.gather(*[client.close() for client in clients])
            # The pool and the library's thread keep a few.
            await until(lambda: count_descriptors() < before + 20)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        ([0], "no frames"),
        ([2**64 - 1], "needs"),
        ([1, 2**62], "needs"),
        ([3, 2**63 - 1, 2**64 - 1, 2**64 - 1], "needs"),
    ],
)
async def test_impossible_counts_and_lengths_end_the_comm(header, complaint, caplog):
    async with comm_pair() as (client, server):
        await client._stream.write([memoryview(struct.pack(f"<{len(header)}Q", *header))])
        with pytest.raises(CommClosedError, match=complaint):
            await server.read()
        assert server.closed()
    assert complaint in caplog.text


@pytest.mark.parametrize("message", [b"junk" * 4, _frames.encode([b"\xc1"])[0]])
async def test_a_bad_handshake_ends_only_that_connection(message):
    async with listening() as (listener, accepted):
        async with connect_without_dask(listener) as stranger:
            await stranger.send(message)
            with pytest.raises(ringway.PeerLostError):
                while await stranger.recv():
                    pass
        await (await connect(listener.contact_address)).close()
        (await accepted.get()).abort()
        assert accepted.empty()


def test_the_format_of_a_message_is_stable():
    shared = memoryview(b"0123456789abcdefXY")
    (encoded,) = _frames.encode([b"a", shared[:16], shared[16:], b""])
    assert encoded == struct.pack("<5Q", 4, 1, 16, 2 | 1 << 63, 0) + b"a0123456789abcdefXY"
