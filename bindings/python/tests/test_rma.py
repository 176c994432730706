"""One-sided access."""

import asyncio
import sys

import numpy as np
import pytest
from support import PATIENCE, eventually, in_thread, pattern

import ringway
from ringway import aio
from ringway.rma import Endpoint, Layout, Region

PAGE = 4096


@pytest.fixture
def endpoints(ends):
    owner, peer = map(Endpoint, ends)
    yield owner, peer
    owner.abort()
    peer.abort()


def numbered_pages(count):
    region = Region(count * PAGE)
    with region.lock() as guard:
        np.frombuffer(guard, np.uint8).reshape(count, PAGE)[:] = np.arange(count)[:, None]
    return region


def test_scattered_pages_are_read_and_written(endpoints):
    owner, peer = endpoints
    arena, mine = numbered_pages(32), Region(3 * PAGE)
    with owner.grant("kv", arena, writable=True):
        remote = peer.remote("kv")
        assert remote.writable and remote.layout.tolist() == [(0, 32 * PAGE)]
        transfer = peer.read(
            remote, Layout.pages(PAGE, np.array([9, 2, 30])), mine, range(3 * PAGE)
        )
        transfer.wait()
        assert transfer.done() and list(mine.lock_shared()[::PAGE]) == [9, 2, 30]
        peer.write(remote, Layout.ranges([(0, 1), slice(5, 6)]), mine, (PAGE - 1, PAGE + 1))
        peer.notify("written")
        assert owner.recv_notice() == b"written"
        with pytest.raises(ringway.InUseError):
            arena.lock()
    assert arena.read_at(0, 6) == bytes([9, 0, 0, 0, 0, 2])
    arena.lock().release()
    closing = in_thread(peer.close)
    assert owner.recv_notice() is None
    closing.result(PATIENCE)


def test_a_mistake_fails_that_call_alone(endpoints):
    owner, peer = endpoints
    mine = Region(PAGE)
    _grant = owner.grant("kv", numbered_pages(4), (PAGE, 2 * PAGE))
    remote = peer.remote("kv")
    with pytest.raises(PermissionError):
        peer.write(remote, (PAGE, 2 * PAGE), mine, (0, PAGE))
    for there in [(0, PAGE), (PAGE, PAGE + 1), (2, 1), (-1, 5), range(0, 8, 2)]:
        with pytest.raises(ValueError):
            peer.read(remote, there, mine, (0, PAGE))
    with pytest.raises(ValueError):
        peer.read(remote, Layout.pages(1 << 62, [7]), mine, (0, PAGE))
    with pytest.raises(TimeoutError):
        peer.remote("other", 0.01)
    peer.read(remote, (PAGE, 2 * PAGE), mine, (0, PAGE)).wait()
    assert mine.read_at(0, 1) == b"\x01"


def test_an_array_of_ones_own_is_a_region_until_nothing_uses_it(endpoints):
    owner, peer = endpoints
    source, target = bytearray(pattern(1, PAGE)), np.zeros(PAGE, np.uint8)
    grant = owner.grant("array", Region.register(source))
    with pytest.raises(BufferError):
        source.clear()
    references = sys.getrefcount(target)
    peer.read(peer.remote("array"), (0, PAGE), Region.register(target), (0, PAGE)).wait()
    assert target.tobytes() == source
    grant.revoke()
    # A call into the module releases what a thread of the library has dropped.
    eventually(lambda: peer.info and sys.getrefcount(target) == references)


def test_regions_check_their_memory():
    read_only = Region.register(b"constant")
    assert read_only.read_at(3, 5) == b"stant"
    with pytest.raises(PermissionError):
        read_only.write_at(0, b"x")
    for bad in [
        lambda: Region(0),
        lambda: Region.register(np.eye(4)[:, 1]),
        lambda: read_only.lock_shared(9),
        lambda: read_only.read_at(0, 1 << 60),
    ]:
        with pytest.raises(ValueError):
            bad()


def test_a_guard_holds_its_bytes_as_long_as_a_view_lives():
    region = Region(PAGE)
    guard = region.lock(0, 8)
    array = np.from_dlpack(guard)
    with pytest.raises(BufferError, match="`del` that first"):
        guard.release()
    del guard
    with pytest.raises(ringway.InUseError):
        region.lock(7, 9)
    array[:] = 1
    del array
    with region.lock_shared() as guard:
        assert guard[7] == 1 and memoryview(guard).readonly
    with pytest.raises(BufferError, match="released"):
        memoryview(guard)


def test_a_connection_becomes_an_endpoint_after_its_messages(ends):
    a, b = ends
    a.send(b"first a message")
    assert b.recv() == b"first a message"
    owner, peer = Endpoint(a), Endpoint(b)
    owner.notify(b"then a notice")
    assert peer.recv_notice() == b"then a notice"
    for use in [ringway.Connection.recv, Endpoint]:
        with pytest.raises(ringway.ClosedError):
            use(a)


async def test_tasks_wait_for_different_events_of_one_endpoint(address):
    owner, peer = map(aio.rma.Endpoint, await aio.pair(address))
    arena, mine = numbered_pages(20), Region(20 * PAGE)

    async def read(page):
        here = (page * PAGE, (page + 1) * PAGE)
        transfer = await peer.read(await peer.remote("kv"), here, mine, here)
        await transfer.wait()

    notice = asyncio.create_task(peer.recv_notice())
    reads = asyncio.gather(*map(read, range(20)))
    await asyncio.sleep(0.01)
    async with owner.grant("kv", arena):
        await reads
    assert bytes(mine.lock()) == bytes(arena.lock())
    await owner.notify(b"revoked")
    assert await notice == b"revoked"
    with pytest.raises(TimeoutError):
        await peer.recv_notice(0.01)
    notice = asyncio.create_task(peer.recv_notice())
    await owner.close()
    assert await notice is None


async def test_notices_wait_for_room_in_the_order_of_their_calls(host_address):
    owner, peer = map(aio.rma.Endpoint, await aio.pair(host_address))
    notices = [pattern(seed, 10 if seed % 2 else 1 << 20) for seed in range(16)]
    sending = asyncio.gather(*map(owner.notify, notices))
    await asyncio.sleep(0.02)
    assert [await peer.recv_notice() for _ in notices] == notices
    await sending
