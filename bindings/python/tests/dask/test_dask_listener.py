"""Addresses, listening and connecting."""

import asyncio
import errno

import pytest
from dask_support import (
    LOOPBACK,
    check_a_comm_works,
    comm_pair,
    connect_without_dask,
    fail_twice,
    listening,
)
from distributed import Scheduler, Worker
from distributed.comm import CommClosedError, addressing, connect, listen
from distributed.comm.core import FatalCommClosedError
from distributed.comm.registry import get_backend

import ringway.aio


def test_addresses_are_parsed_and_resolved():
    assert addressing.get_address_host_port("ringway://[::1]:80") == ("::1", 80)
    assert addressing.get_address_host("ringway://localhost:80") == "localhost"
    assert addressing.resolve_address("ringway://localhost:80") == "ringway://127.0.0.1:80"
    assert addressing.get_local_address_for("ringway://127.0.0.1:80") == LOOPBACK


@pytest.mark.parametrize(
    ("given", "bound", "contact"),
    [
        ("", "0.0.0.0", "127.0.0.1"),
        ("0.0.0.0:0", "0.0.0.0", "127.0.0.1"),
        ("localhost", "127.0.0.1", "127.0.0.1"),
        ("[::]", "[::]", "[::1]"),
        ("[::1]:0", "[::1]", "[::1]"),
    ],
)
async def test_a_listener_can_be_reached_at_its_contact_address(given, bound, contact):
    default_host = contact.strip("[]")
    async with listening(f"ringway://{given}", default_host=default_host) as (listener, accepted):
        _, port = listener.get_host_port()
        assert listener.listen_address == f"ringway://{bound}:{port}"
        assert listener.contact_address == f"ringway://{contact}:{port}"
        client = await connect(listener.contact_address)
        server = await accepted.get()
        assert client.peer_address == server.local_address == listener.contact_address
        await client.close()
        await server.close()


async def test_a_worker_announces_the_address_that_faces_its_scheduler():
    async with (
        Scheduler(host="[::1]", protocol="ringway", port=0, dashboard_address=":0") as scheduler,
        Worker(scheduler.address) as worker,
    ):
        assert worker.address.startswith("ringway://[::1]:")
        assert await scheduler.broadcast(msg={"op": "ping"}) == {worker.address: b"pong"}


async def test_the_ends_agree_on_addresses_and_options(backend):
    async with comm_pair() as (client, server):
        assert client.local_address == server.peer_address
        assert client.peer_address == server.local_address
        assert client.local_address.startswith(LOOPBACK + ":")
        assert client.same_host and server.same_host
        assert client.handshake_options == {"compression": None, "pickle-protocol": 5}
        assert server.handshake_options == client.handshake_options


async def test_the_first_comm_on_tcp_says_why(backend, monkeypatch, caplog):
    monkeypatch.setattr("ringway.dask.RingwayConnector._has_reported_tcp", False)
    async with comm_pair(), comm_pair():
        assert caplog.text.count("uses TCP (shm: ") == (backend == "tcp")


async def test_a_port_is_in_use_until_its_listener_stops():
    async with listening() as (first, _):
        _, port = first.get_host_port()
        with pytest.raises(OSError) as raised:
            await listen(LOOPBACK, print, default_port=port)
        # A worker that was given a range of ports looks for this.
        assert raised.value.errno == errno.EADDRINUSE
    with pytest.raises(CommClosedError):
        await get_backend("ringway").get_connector().connect(f"127.0.0.1:{port}")
    async with listening(default_port=port) as (second, _):
        assert second.listen_address == first.listen_address


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:x", "127.0.0.1:70000", "::1:80"])
async def test_a_bad_address_is_refused(address):
    with pytest.raises(ValueError):
        await connect(f"ringway://{address}")


async def test_a_listener_survives_a_failed_accept(monkeypatch, caplog):
    fail_twice(monkeypatch, ringway.aio.Listener, "accept")
    await check_a_comm_works()
    assert "no files" in caplog.text


async def test_a_plain_handler_that_fails_ends_only_its_comm(caplog):
    def handler(comm):
        raise KeyError("a bug")

    async with listen(LOOPBACK, handler) as listener:
        for _ in range(2):
            with pytest.raises(CommClosedError):
                await (await connect(listener.contact_address)).read()
    assert caplog.text.count("KeyError: 'a bug'") == 2


async def test_a_silent_client_holds_up_nobody_and_can_be_aborted():
    async with listening() as (listener, accepted), connect_without_dask(listener) as silent:
        assert await silent.recv()
        await (await connect(listener.contact_address)).close()
        (await accepted.get()).abort()
        listener.abort_handshaking_comms()
        with pytest.raises(ringway.PeerLostError):
            await silent.recv()


async def test_a_program_that_is_not_dask_is_refused():
    async with ringway.aio.listen("auto://127.0.0.1:0") as listener:
        accepting = asyncio.create_task(listener.accept())
        with pytest.raises(FatalCommClosedError, match="dask-1"):
            await connect(listener.address.replace("auto", "ringway"))
        accepting.cancel()
