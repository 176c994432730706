"""Threads that share a connection, and signals during a wait."""

import math
import re
import signal
import struct
import threading
import time
from concurrent.futures import as_completed
from pathlib import Path

import pytest
from support import PATIENCE, eventually, fill, in_thread, output_of, pattern, python

import ringway
from ringway import pubsub, rma, rpc


def test_many_threads_send_and_receive_on_one_connection(ends):
    a, b = ends
    senders, count = 3, 100

    def body(sender, number):
        return pattern(sender + number, 300_000 if number % 50 == 7 else number)

    def send(sender):
        for number in range(count):
            a.send([struct.pack("HH", sender, number), body(sender, number)])

    def receive():
        received = []
        for message in b:
            received.append(struct.unpack_from("HH", message))
            assert message[4:] == body(*received[-1])
        return received

    receiving = [in_thread(receive) for _ in range(3)]
    for sending in [in_thread(send, sender) for sender in range(senders)]:
        sending.result(PATIENCE)
    a.finish()
    shares = [each.result(PATIENCE) for each in receiving]
    for share in shares:
        assert sorted(share, key=lambda each: each[0]) == sorted(share)
    assert sorted(sum(shares, [])) == [(s, n) for s in range(senders) for n in range(count)]


def test_one_thread_sends_while_another_waits_to_receive(ends):
    a, b = ends
    receiving = in_thread(a.recv)
    eventually(lambda: a.stats().sleeps > 0)
    with pytest.raises(TimeoutError):
        a.recv(0.03)
    a.send(b"ping")
    b.send(b.recv())
    assert receiving.result(PATIENCE) == b"ping"


def test_closing_ends_the_waits_of_other_threads(ends):
    a, _b = ends
    fill(a)
    waits = [in_thread(a.recv), in_thread(a.recv), in_thread(a.send, bytes(1000))]
    eventually(lambda: a.stats().sleeps > 1)
    a.abort()
    assert [type(each.exception(PATIENCE)) for each in waits] == [ringway.ClosedError] * 3


def test_idle_threads_sleep_until_they_are_needed(host_address):
    def switches(thread):
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
        return re.findall(r"ctxt_switches:\s+(\d+)", status)

    def are_asleep():
        before = [switches(each) for each in threads if each.is_alive()]
        time.sleep(0.1)
        return before == [switches(each) for each in threads if each.is_alive()]

    a, b = ringway.pair(host_address)
    listener = ringway.listen(host_address)
    earlier = set(threading.enumerate())
    server = rpc.Server.bind(host_address, {1: bytes}, threads=2)
    waits = [in_thread(call) for call in [b.recv, b.recv, listener.accept, listener.accept]]
    threads = set(threading.enumerate()) - earlier
    eventually(are_asleep)
    assert b.stats().messages_received == 0
    eventually(are_asleep)
    a.send(b"wake up")
    assert next(as_completed(waits, PATIENCE)).result() == b"wake up"
    eventually(lambda: sum(each.is_alive() for each in threads) == 5)
    eventually(are_asleep)
    b.close(), listener.close(), server.close()
    assert sum(isinstance(each.exception(PATIENCE), ringway.ClosedError) for each in waits) == 3


def with_signal(handler, wait, then=lambda: None):
    """Calls `wait`, and has `handler` run during that. Another thread calls `then` just after."""
    is_due = threading.Event()

    def send_signal():
        is_due.wait()
        time.sleep(0.025)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.002)
        return then()

    signal.signal(signal.SIGUSR1, handler)
    in_thread(send_signal)
    is_due.set()
    return wait()


def interrupt(wait, *args, then=lambda: None, **kwargs):
    with pytest.raises(KeyboardInterrupt):
        with_signal(signal.default_int_handler, lambda: wait(*args, **kwargs), then)


def test_an_interrupted_call_sends_and_consumes_nothing(ends):
    a, b = ends
    interrupt(b.recv)
    interrupt(list, b)
    count = fill(a)
    interrupt(a.send, bytes(1000))
    a.finish()
    assert sum(1 for _ in b) == count


def test_what_arrives_just_after_ctrl_c_is_not_lost(host_address):
    def receive_again(receive, send):
        interrupt(receive, then=send)
        return receive(PATIENCE)

    a, b = ringway.pair(host_address)
    owner, peer = map(rma.Endpoint, ringway.pair(host_address))
    listener, publisher = ringway.listen(host_address), pubsub.Publisher.bind(host_address)
    subscriber = pubsub.Subscriber.connect(publisher.address)
    assert receive_again(b.recv, lambda: a.send(b"message")) == b"message"
    assert receive_again(peer.recv_notice, lambda: owner.notify(b"notice")) == b"notice"
    assert receive_again(subscriber.recv, lambda: publisher.publish("a", b"sample")) == b"sample"
    assert not receive_again(listener.accept, lambda: ringway.connect(listener.address)).closed


def test_ctrl_c_ends_a_wait_that_spins():
    _a, b = ringway.pair(wait="spin")
    interrupt(b.recv)


def test_ctrl_c_ends_every_other_wait():
    long = {"connect_timeout": 3600, "linger": 3600}
    with ringway.listen("tcp://127.0.0.1:0") as listener:
        interrupt(listener.accept)
        interrupt(listener.request)
        interrupt(ringway.connect, listener.address, **long)
        interrupt(rpc.Client.connect, listener.address, **long)
    interrupt(ringway.rendezvous, "shm://here", "shm://nobody-there", connect_timeout=20)

    a, _b = ringway.pair("tcp://127.0.0.1:0", pool_limit=32 << 20, **long)
    a.send(a.alloc(24 << 20))
    interrupt(a.alloc, 24 << 20)
    interrupt(a.close)

    a, b = ringway.pair(**long)
    endpoint = rma.Endpoint(a)
    interrupt(endpoint.remote, "nothing")
    interrupt(endpoint.recv_notice)
    interrupt(endpoint.grant("pages", rma.Region(4096)).revoke)
    interrupt(endpoint.close)
    b.abort()

    publisher = pubsub.Publisher.bind("shm://")
    subscriber = pubsub.Subscriber.connect(publisher.address)
    interrupt(subscriber.recv)
    with pytest.raises(TimeoutError):
        while True:
            publisher.publish("topic", bytes(1000), 0.05)
    interrupt(publisher.publish, "topic", bytes(1000))
    interrupt(publisher.close)
    interrupt(pubsub.Subscriber.connect, "shm://nobody-there", reconnect=20)

    release = threading.Event()
    server = rpc.Server.bind("shm://", {1: lambda _: release.wait() and None}, grace=math.inf)
    client = rpc.Client.connect(server.address)
    interrupt(client.call, 1)
    interrupt(server.serve_forever)
    release.set()


def test_a_signal_handler_may_use_the_connection_that_it_has_interrupted():
    a, b = ringway.pair()
    assert with_signal(lambda *_: a.send(b"from the handler"), b.recv) == b"from the handler"
    with pytest.raises(ringway.ClosedError):
        with_signal(lambda *_: b.close(), b.recv)


@pytest.mark.parametrize("call", ["receive(conn)", "asyncio.run(receive_async())"])
def test_ctrl_c_ends_a_program(call):
    program = f"""
        import asyncio, signal, ringway
        signal.signal(signal.SIGINT, signal.default_int_handler)
        conn, peer = ringway.pair()

        def receive(conn):
            print(flush=True)
            conn.recv()

        async def receive_async():
            conn, peer = await ringway.aio.pair()
            print(flush=True)
            await conn.recv()

        {call}
    """
    with python(program) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        output_of(process, status=-signal.SIGINT)
