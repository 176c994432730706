"""Sending, receiving, connecting and ending, with blocking calls."""

import array
import ctypes
import math
import os
import pickle
import select
from datetime import timedelta

import pytest
from support import PATIENCE, eventually, fill, in_thread, pattern

import ringway

SIZES = [0, 1, 128, 129, 32768, 32769, 262144, 262145, 1 << 20]


def test_messages_of_every_size_arrive_whole_and_in_order(ends):
    a, b = ends

    def send_all():
        for seed, size in enumerate(SIZES):
            a.send(pattern(seed, size))
        a.finish()

    sending = in_thread(send_all)
    assert list(b) == [pattern(seed, size) for seed, size in enumerate(SIZES)]
    assert b.recv() is None
    sending.result(PATIENCE)


def test_anything_with_the_buffer_protocol_can_be_sent():
    a, b = ringway.pair()
    numbers = array.array("H", [0x6261, 0x6463])
    a.send(b"abcd")
    message = b.recv()
    for data in [
        bytearray(b"abcd"),
        memoryview(b"a.b.c.d.")[::2],
        memoryview(b"dcba")[::-1],
        numbers,
        ctypes.create_string_buffer(b"abcd", 4),
        message,
        [b"a", bytearray(b"bc"), b"", memoryview(b"d.")[::2]],
        (numbers,),
    ]:
        a.send(data)
        assert b.recv() == b"abcd"


@pytest.mark.parametrize(
    ("data", "remedy"), [("text", "encode"), (7, "send_pickle"), ([1, 2], "send_pickle")]
)
def test_other_objects_are_refused_with_the_remedy(data, remedy):
    a, b = ringway.pair()
    with pytest.raises(TypeError, match=remedy):
        a.send(data)
    assert a.stats().messages_sent == 0


def test_a_message_acts_as_read_only_bytes_and_is_true_even_if_empty():
    a, b = ringway.pair()
    a.send("né".encode())
    a.send(b"")
    message, empty = b.recv(), b.recv()
    assert (len(message), message[0], message[-1], message[1:]) == (3, 110, 0xA9, "é".encode())
    assert bytes(message) == message.tobytes() == bytes(list(message)) == "né".encode()
    assert message.decode() == "né"
    assert message == "né".encode() and message != b"n" and message != "né"
    assert repr(message) == r"<Message of 3 bytes: b'n\xc3\xa9'>"
    assert empty and len(empty) == 0
    with pytest.raises(TypeError):
        memoryview(message)[0] = 1


def test_a_receive_that_times_out_consumes_nothing(ends):
    a, b = ends
    for timeout in [0, 0.03, timedelta(milliseconds=1)]:
        with pytest.raises(TimeoutError):
            b.recv(timeout)
    a.send(b"late")
    assert b.recv(math.inf) == b"late"


def test_a_send_that_times_out_sends_nothing(ends):
    a, b = ends
    count = fill(a, bytes(30000))
    finishing = in_thread(a.finish)
    assert sum(1 for _ in b) == count
    finishing.result(PATIENCE)


@pytest.mark.parametrize("timeout", [-1, math.nan, "1"])
def test_a_bad_timeout_is_refused_before_anything_is_consumed(timeout):
    a, b = ringway.pair()
    a.send(b"kept")
    with pytest.raises((ValueError, TypeError)):
        b.recv(timeout)
    assert b.recv() == b"kept"


def test_an_abort_gives_the_peer_its_reason(ends):
    a, b = ends
    a.abort("out of patience")
    with pytest.raises(ConnectionResetError) as caught:
        b.recv()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.reason) == (ringway.PeerLostError, b"out of patience")


def test_an_exception_in_a_with_block_does_not_look_like_the_end(ends):
    a, b = ends
    with pytest.raises(ZeroDivisionError), a:
        raise ZeroDivisionError
    with pytest.raises(ringway.PeerLostError):
        b.recv()


def test_sys_exit_in_a_with_block_ends_in_order(ends):
    a, b = ends
    with pytest.raises(SystemExit), a:
        a.send(b"last")
        raise SystemExit
    assert list(b) == [b"last"]


def test_a_closed_connection_says_so_and_its_messages_stay(ends):
    a, b = ends
    sending = in_thread(a.send, pattern(1, 1 << 20))
    message = b.recv()
    sending.result(PATIENCE)
    b.close()
    b.close()
    assert b.closed and "closed" in repr(b)
    for call in [b.recv, b.finish, b.fileno, b.stats, lambda: b.send(b""), lambda: b.alloc(1)]:
        with pytest.raises(ringway.ClosedError, match="this connection is closed"):
            call()
    a.close()
    assert message == pattern(1, 1 << 20)


def test_sending_to_a_peer_that_has_closed_is_a_broken_pipe(ends):
    a, b = ends
    b.close()
    with pytest.raises(BrokenPipeError):
        while True:
            a.send(b"anyone there?")


def test_a_dropped_connection_ends_in_order(address):
    a, b = ringway.pair(address)
    a.send(b"last")
    del a
    assert list(b) == [b"last"]


def test_closing_frees_the_descriptors_of_objects_that_still_live(host_address):
    def count():
        return len(os.listdir("/proc/self/fd"))

    def use():
        a, b = ringway.pair(host_address)
        a.send(bytes(100_000))
        b.recv(), b.fileno()
        a.close(), b.close()
        return a, b

    kept = [use()]
    before = count()
    kept += [use() for _ in range(10)]
    eventually(lambda: count() <= before)


def test_the_descriptor_works_with_select(ends):
    a, b = ends
    b.fileno()
    with pytest.raises(TimeoutError):
        b.recv(0)
    a.send(b"wake up")
    assert select.select([b], [], [], PATIENCE)[0] == [b]
    assert b.recv() == b"wake up"


def test_a_listener_sees_requests_and_answers_them(address):
    with ringway.listen(address, ring_size=1 << 16) as listener:
        with pytest.raises(TimeoutError):
            listener.accept(0.01)
        guest = in_thread(ringway.connect, listener.address, user_data="guest")
        request = listener.request()
        assert request.user_data == b"guest"
        request.reject("members only")
        assert isinstance(guest.exception(PATIENCE), ConnectionRefusedError)
        assert guest.exception().reason == b"members only"
        with pytest.raises(ringway.ClosedError):
            request.accept()

        member = in_thread(ringway.connect, listener.address)
        accepted = listener.request().accept(b"welcome", max_message_size=1 << 20)
        info = member.result(PATIENCE).info
        assert (info.peer_data, info.max_message_size) == (b"welcome", 1 << 20)
        assert accepted.info.ring_size == 1 << 16
        assert address.startswith(info.backend)
        assert (info.rdma is not None) == (info.backend == "rdma")
    with pytest.raises(ConnectionRefusedError):
        ringway.connect(listener.address)


def test_a_connect_that_is_not_accepted_times_out(host_address):
    with ringway.listen(host_address) as listener, pytest.raises(TimeoutError):
        ringway.connect(listener.address, timeout=0.05)


def test_closing_a_listener_ends_the_loop_over_it(host_address):
    listener = ringway.listen(host_address)
    accepting = in_thread(list, listener)
    ringway.connect(listener.address)
    listener.close()
    assert len(accepting.result(PATIENCE)) == 1


def test_two_peers_meet():
    left, right = (f"shm://{side}-{os.getpid()}" for side in ["left", "right"])
    other = in_thread(ringway.rendezvous, right, left)
    ringway.rendezvous(left, right).send(b"hello")
    assert other.result(PATIENCE).recv() == b"hello"


def test_errors_fit_the_built_in_ones():
    with pytest.raises(ValueError, match="shm"):
        ringway.connect("smh://typo")
    with ringway.listen("tcp://127.0.0.1:0") as listener:
        with pytest.raises(OSError) as caught:
            ringway.listen(listener.address)
        assert (type(caught.value), caught.value.errno) == (ringway.InUseError, 98)
    a, _b = ringway.pair(max_message_size=1000, pool_limit=1 << 20)
    with pytest.raises(ValueError, match="1000"):
        a.send(bytes(1001))
    with pytest.raises(MemoryError):
        a.alloc(2 << 20)
