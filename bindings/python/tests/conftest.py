"""The fixtures. A test that takes `address` runs on every back end."""

import asyncio
import inspect
import os

import pytest
from support import HOST_ADDRESSES, cannot_run

import ringway


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs an `async def` test in an event loop of its own."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture(params=[*HOST_ADDRESSES, pytest.param("rdma", marks=pytest.mark.rdma)])
def address(request):
    if request.param != "rdma":
        return HOST_ADDRESSES[request.param]
    if "RINGWAY_TEST_RDMA" not in os.environ:
        cannot_run("needs an RDMA device: run scripts/test")
    return f"rdma://{os.environ['RINGWAY_TEST_RDMA']}:0"


@pytest.fixture(params=HOST_ADDRESSES)
def host_address(request):
    """For tests of the binding alone, and those that start too many interpreters for the guest."""
    return HOST_ADDRESSES[request.param]


@pytest.fixture
def ends(address):
    a, b = ringway.pair(address)
    yield a, b
    a.abort()
    b.abort()
