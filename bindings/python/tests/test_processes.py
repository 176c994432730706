"""Forks, multiprocessing, garbage collection and the interpreter's exit."""

import gc
import multiprocessing
import threading
import time

import pytest
from support import PATIENCE, eventually, output_of, python

import ringway

# More than the kernel's buffers take, so that its delivery needs the sender.
LARGE = 32 << 20
BURST = 1000


def send_and_leave(conn):
    conn.send(bytes(LARGE))
    for number in range(BURST):
        conn.send(b"%d" % number)


def assert_all_arrives(conn):
    # The sender reaches its exit first. The test holds without that too.
    time.sleep(0.1)
    assert conn.recv() == bytes(LARGE)
    assert list(conn) == [b"%d" % number for number in range(BURST)]


SENDER = f"""
import sys, threading, ringway
conn = ringway.connect(sys.argv[1])
conn.send(bytes({LARGE}))
for number in range({BURST}):
    conn.send(b"%d" % number)
"""


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "sys.exit()",
        "cycle = [conn]; cycle.append(cycle); del conn, cycle",
        "threading.Thread(target=conn.recv, daemon=True).start()",
        "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(conn))",
    ],
)
def test_an_exit_delivers_everything_and_ends_in_order(host_address, ending):
    with (
        ringway.listen(host_address) as listener,
        python(SENDER + ending, listener.address) as peer,
    ):
        assert_all_arrives(listener.accept())
        output_of(peer)


def test_an_uncaught_exception_does_not_look_like_the_end(host_address):
    program = "import sys, ringway; conn = ringway.connect(sys.argv[1]); 1 / 0"
    with ringway.listen(host_address) as listener, python(program, listener.address) as peer:
        with pytest.raises(ringway.PeerLostError):
            listener.accept().recv()
        output_of(peer, status=1)


def test_handlers_of_atexit_can_still_send():
    program = """
        import atexit, sys
        atexit.register(lambda: conn.send(b"goodbye"))
        import ringway
        conn = ringway.connect(sys.argv[1])
    """
    with ringway.listen("shm://") as listener, python(program, listener.address) as peer:
        assert list(listener.accept()) == [b"goodbye"]
        output_of(peer)


def test_the_exit_is_clean_while_threads_use_everything():
    program = """
        import threading, time, numpy as np, ringway
        from ringway import pubsub, rma, rpc

        def repeat(call):
            def run():
                while True:
                    call()
            threading.Thread(target=run, daemon=True).start()

        for address in ["shm://", "tcp://127.0.0.1:0"]:
            a, b = ringway.pair(address, linger=0.1)
            repeat(lambda a=a: a.send(np.zeros(100_000)))
            repeat(b.recv)
        repeat(ringway.listen("shm://").accept)
        publisher = pubsub.Publisher.bind("shm://")
        repeat(pubsub.Subscriber.connect(publisher.address, "", "latest").recv)
        repeat(lambda: publisher.publish("topic", b"sample"))
        server = rpc.Server.bind("shm://", {1: lambda call: call})
        client = rpc.Client.connect(server.address)
        repeat(lambda: client.call(1, b"request"))
        owner, reader = map(rma.Endpoint, ringway.pair())
        grant = owner.grant("array", rma.Region.register(np.zeros(512)))
        remote, region = reader.remote("array"), rma.Region(4096)
        repeat(lambda: reader.read(remote, (0, 4096), region, (0, 4096)).wait())
        time.sleep(0.1)
    """
    with python(program) as process:
        assert output_of(process) == ""


def child_that_returns(address):
    send_and_leave(ringway.connect(address))


def child_that_keeps_its_connection(address):
    global kept
    kept = ringway.connect(address)
    send_and_leave(kept)


def child_whose_thread_sends_late(address):
    def send_late(conn):
        threading.main_thread().join()
        send_and_leave(conn)

    threading.Thread(target=send_late, args=[ringway.connect(address)]).start()


def child_that_fails(address):
    with ringway.connect(address):
        raise ZeroDivisionError


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize(
    "child", [child_that_returns, child_that_keeps_its_connection, child_whose_thread_sends_late]
)
def test_a_child_of_multiprocessing_delivers_everything(method, child):
    with ringway.listen("tcp://127.0.0.1:0") as listener:
        process = multiprocessing.get_context(method).Process(target=child, args=[listener.address])
        process.start()
        assert_all_arrives(listener.accept(PATIENCE))
        process.join(PATIENCE)
        assert process.exitcode == 0


def test_a_child_that_fails_does_not_look_like_the_end():
    with ringway.listen("shm://") as listener:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=child_that_fails, args=[listener.address])
        process.start()
        with pytest.raises(ringway.PeerLostError):
            listener.accept(PATIENCE).recv()
        process.join(PATIENCE)


def test_a_forked_child_cannot_disturb_its_parent(host_address):
    program = """
        import os, sys, threading, warnings, ringway
        from ringway import pubsub, rma, rpc
        warnings.simplefilter("ignore", DeprecationWarning)

        a, b = ringway.pair(sys.argv[1])
        listener = ringway.listen(sys.argv[1])
        buf = a.alloc(100_000)
        publisher = pubsub.Publisher.bind(sys.argv[1])
        subscriber = pubsub.Subscriber.connect(publisher.address)
        server = rpc.Server.bind(sys.argv[1], {1: lambda call: call})
        client = rpc.Client.connect(server.address)
        owner, reader = map(rma.Endpoint, ringway.pair(sys.argv[1]))
        region = rma.Region(4096)
        guard = region.lock()
        received = []
        waiting = threading.Thread(target=lambda: received.append(b.recv()))
        waiting.start()

        for _ in range(5):
            if os.fork() == 0:
                for call in [
                    b.recv, listener.accept, subscriber.recv, reader.recv_notice, region.lock,
                    lambda: a.send(b"child"), lambda: a.alloc(1), lambda: memoryview(buf),
                    lambda: publisher.publish("topic", b""), lambda: publisher.alloc(1),
                    lambda: client.call(1), lambda: memoryview(guard),
                ]:
                    try:
                        call()
                    except ringway.ForkedError:
                        continue
                    sys.exit("a call has not failed")
                for each in [a, listener, publisher, client, server, owner]:
                    each.close()
                own, other = ringway.pair(sys.argv[1])
                own.send(b"new")
                assert other.recv() == b"new"
                sys.exit()
            assert os.wait()[1] == 0

        a.send(b"parent")
        waiting.join()
        publisher.publish("topic", b"sample")
        owner.notify(b"notice")
        assert (received, subscriber.recv()) == ([b"parent"], b"sample")
        assert (client.call(1, b"call"), reader.recv_notice()) == (b"call", b"notice")
    """
    with python(program, host_address) as process:
        output_of(process)


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_forked_child_is_refused_the_messages_whose_memory_its_parent_reuses(size):
    program = """
        import os, sys, warnings, ringway
        from ringway import pubsub, rpc
        warnings.simplefilter("ignore", DeprecationWarning)

        data = bytes(int(sys.argv[1]))
        a, b = ringway.pair()
        a.send(data), a.send(data)
        publisher = pubsub.Publisher.bind("shm://")
        subscriber = pubsub.Subscriber.connect(publisher.address)
        publisher.publish("topic", data)
        calls = []
        handler = lambda call: calls.append(call) or rpc.Response(data, data)
        server = rpc.Server.bind("shm://", {1: handler})
        reply = rpc.Client.connect(server.address).call(1, data, attachment=data)
        sample = subscriber.recv()
        messages = [b.recv(), b.recv(writable=True), sample, reply, reply.attachment, *calls]

        def is_refused(use, *args):
            try:
                use(*args)
            except ringway.ForkedError:
                return True

        if os.fork() == 0:
            own, other = ringway.pair()
            for message in messages:
                for use in [bytes, memoryview, own.send, ringway.Message.decode]:
                    assert is_refused(use, message), (use, message)
                assert f"of {len(data)} bytes" in repr(message)
            for each, name in [(sample, "topic"), (reply, "attachment"), (*calls, "attachment")]:
                assert is_refused(getattr, each, name), (each, name)
            sys.exit()
        assert os.wait()[1] == 0
        assert all(message == data for message in messages)
    """
    with python(program, str(size)) as process:
        output_of(process)


def test_a_forked_childs_threads_can_share_a_connection_whatever_its_parents_were_doing():
    program = """
        import os, threading, time, warnings, ringway
        warnings.simplefilter("ignore", DeprecationWarning)

        server = ringway.rpc.Server.bind("shm://", {1: bytes}, threads=4)
        time.sleep(0.2)
        for _ in range(5):
            if os.fork() == 0:
                pairs = [ringway.pair() for _ in range(4)]
                threads = [threading.Thread(target=b.recv) for _, b in pairs * 3]
                for thread in threads:
                    thread.start()
                time.sleep(0.03)
                for a, _ in pairs:
                    a.finish()
                for thread in threads:
                    thread.join()
                os._exit(0)
            assert os.wait()[1] == 0
    """
    with python(program) as process:
        output_of(process)


def test_the_collector_ends_connections_in_cycles_on_any_thread():
    peers = []
    for _ in range(20):
        a, b = ringway.pair()
        a.cycle = [a, a.alloc(100_000)]
        peers.append(b)
    del a
    threading.Thread(target=gc.collect).start()
    assert [peer.recv(PATIENCE) for peer in peers] == [None] * 20


def test_a_dropped_server_leaves_no_thread():
    def handler_threads():
        return [each for each in threading.enumerate() if each.name == "ringway-rpc"]

    gc.collect()
    server = ringway.rpc.Server.bind("shm://", {1: bytes}, threads=3)
    assert len(handler_threads()) >= 3
    del server
    eventually(lambda: handler_threads() == [])
