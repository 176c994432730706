"""What the tests of comms share."""

import asyncio
import contextlib
import os

import dask.config
from distributed.comm import connect, listen
from support import PATIENCE

import ringway.aio
from ringway.dask._config import FEATURE

LOOPBACK = "ringway://127.0.0.1"


def configured(**settings):
    return dask.config.set({"distributed.comm.ringway": settings})


@contextlib.asynccontextmanager
async def listening(address=LOOPBACK, **arguments):
    """Gives a listener, and a queue of the comms that it accepts."""
    accepted = asyncio.Queue()
    async with listen(address, accepted.put, **arguments) as listener:
        yield listener, accepted


@contextlib.asynccontextmanager
async def comm_pair(address=LOOPBACK, **arguments):
    async with listening(address, **arguments) as (listener, accepted):
        client = await connect(listener.contact_address, **arguments)
        server = await accepted.get()
    try:
        yield client, server
    finally:
        client.abort()
        server.abort()


@contextlib.asynccontextmanager
async def connect_without_dask(listener):
    """A bare connection that the listener takes for a Dask client."""
    address = listener.contact_address.replace("ringway://", "auto://")
    connection = await ringway.aio.connect(address, require_features={FEATURE: b""})
    try:
        yield connection
    finally:
        connection.abort()


async def check_a_comm_works():
    async with comm_pair() as (client, server):
        await client.write("hello")
        assert await server.read() == "hello"


def fail_twice(monkeypatch, owner, name):
    """Has the next two calls of a method lack a file descriptor. Gives the errors still to come."""
    method, errors = getattr(owner, name), [ringway.ResourceLimitError("no files")] * 2

    async def failing(self):
        if errors:
            raise errors.pop()
        return await method(self)

    monkeypatch.setattr(owner, name, failing)
    return errors


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)


def count_descriptors():
    return len(os.listdir("/proc/self/fd"))
