"""Pool buffers, and the rule that no view dangles or sees reused memory."""

import gc

import numpy as np
import pytest
from support import PATIENCE, eventually, fill, in_thread, pattern

import ringway

SIZE = 1 << 18


def transfer(a, b, data, **options):
    sending = in_thread(a.send, data)
    message = b.recv(**options)
    sending.result(PATIENCE)
    return message


def filled(conn, value, size=SIZE):
    buf = conn.alloc(size)
    np.frombuffer(buf, np.uint8)[:] = value
    return buf


def test_a_buffer_is_sent_with_no_copy_and_consumed(ends):
    a, b = ends
    buf = filled(a, 7)
    assert transfer(a, b, buf) == bytes([7]) * SIZE
    assert a.stats().copies == 0
    for use in [a.send, memoryview, ringway.Buffer.freeze]:
        with pytest.raises(BufferError, match="has been sent"):
            use(buf)


@pytest.mark.parametrize(
    "view", [memoryview, np.from_dlpack, lambda buf: np.frombuffer(buf)[2:], lambda buf: buf[:1]]
)
def test_a_buffer_with_a_view_is_not_sent(view):
    a, b = ringway.pair()
    buf = filled(a, 7)
    held = view(buf)
    with pytest.raises(BufferError, match="`del` that first"):
        a.send(buf)
    del held
    a.send(buf)
    assert b.recv() == bytes([7]) * SIZE


def test_a_buffer_that_could_not_be_sent_stays_usable(ends):
    a, b = ends
    count = fill(a)
    buf = filled(a, 7, 100)
    with pytest.raises(TimeoutError):
        while True:
            a.send(buf, timeout=0.05)
            count, buf = count + 1, filled(a, 7, 100)
    buf[0] = 8
    sending = in_thread(a.send, buf)
    for _ in range(count):
        b.recv()
    assert b.recv() == b"\x08" + bytes([7]) * 99
    sending.result(PATIENCE)


def test_a_buffer_of_another_pool_is_refused_and_kept():
    a, b = ringway.pair()
    buf = filled(b, 7)
    with pytest.raises(ringway.ForeignBufferError):
        a.send(buf)
    b.send(buf)
    assert a.recv()[0] == 7


def test_a_buffer_can_be_cut_to_length():
    a, b = ringway.pair()
    buf = a.alloc(1000)
    buf[:5] = b"hello"
    with pytest.raises(ValueError, match="cannot grow"):
        buf.truncate(1001)
    buf.truncate(5)
    a.send(buf)
    assert b.recv() == b"hello"


def test_a_frozen_buffer_goes_to_all_that_share_its_pool(host_address):
    pool = ringway.Pool(64 << 20)
    pairs = [ringway.pair(host_address, pool=pool) for _ in range(2)]
    buf = pool.alloc(SIZE)
    buf[:] = pattern(3, SIZE)
    view = memoryview(buf.freeze())
    assert view.readonly and pairs[0][0].pool == pool
    for a, b in pairs * 2:
        assert transfer(a, b, buf) == view
        assert a.stats().copies == 0


@pytest.mark.parametrize(
    "view", [memoryview, np.from_dlpack, lambda message: np.ndarray(SIZE, np.uint8, message)]
)
def test_a_view_of_a_message_outlives_it_and_its_connection(ends, view):
    a, b = ends
    held = view(transfer(a, b, filled(a, 1)))
    for _ in range(4):
        transfer(a, b, filled(a, 2))
    a.close(), b.close()
    gc.collect()
    assert bytes(held) == bytes([1]) * SIZE


def test_an_array_that_holds_no_view_still_sees_no_reused_memory():
    a, b = ringway.pair()
    buf = filled(a, 1)
    # This constructor releases its view at once.
    untracked = np.ndarray(SIZE, np.uint8, buf)
    a.send(buf)
    b.recv()
    del buf
    for _ in range(4):
        transfer(a, b, filled(a, 2))
    assert (untracked == 1).all()


def test_memory_goes_back_to_the_pool_with_the_last_view():
    a, b = ringway.pair()
    a.send(filled(a, 1))
    tensor = np.from_dlpack(b.recv())
    assert a.pool.stats().used_bytes >= SIZE
    del tensor
    eventually(lambda: a.pool.trim() or a.pool.stats().used_bytes == 0)


def test_a_plain_loop_over_large_messages_copies_none():
    a, b = ringway.pair()
    for value in range(4):
        a.send(filled(a, value, 16 << 20))
    a.finish()
    assert [message[-1] for message in b] == [0, 1, 2, 3]
    assert b.stats().copies == 0


@pytest.mark.parametrize("size", [0, 10, 1000, 2 * SIZE])
def test_a_writable_message_is_memory_of_ones_own(ends, size):
    a, b = ends
    sent = filled(a, 1, size).freeze() if size > 10 else bytes([1]) * size
    message = transfer(a, b, sent, writable=True)
    array = np.from_dlpack(message)
    array += 1
    assert message == bytes([2]) * size and bytes(sent) == bytes([1]) * size
    assert size == 0 or array.ctypes.data % 16 == 0


def test_dlpack_marks_a_message_read_only_or_refuses_it():
    a, b = ringway.pair()
    a.send(filled(a, 1))
    message = b.recv()
    tensor = np.from_dlpack(message)
    assert not tensor.flags.writeable
    assert tensor.ctypes.data == np.frombuffer(message).ctypes.data
    with pytest.raises(BufferError):
        message.__dlpack__()
    assert np.from_dlpack(message, copy=True).flags.writeable


def test_a_full_pool_waits_only_for_buffers_in_flight():
    a, b = ringway.pair(pool_limit=4 * SIZE)
    kept = [a.alloc(SIZE) for _ in range(4)]
    with pytest.raises(ringway.PoolExhaustedError):
        a.alloc(SIZE)
    a.send(kept.pop())
    with pytest.raises(TimeoutError):
        a.alloc(SIZE, timeout=0.03)
    allocating = in_thread(a.alloc, SIZE)
    b.recv()
    assert len(allocating.result(PATIENCE)) == SIZE
