"""Dask listens on every interface, so these tests run only where no network can reach them."""

import importlib.util
import os
import socket

import pytest
from support import cannot_run


@pytest.fixture(autouse=True, scope="session")
def isolated():
    if importlib.util.find_spec("distributed") is None:
        cannot_run("needs Dask: install ringway[dask]")
    has_only_loopback = [name for _, name in socket.if_nameindex()] == ["lo"]
    if not has_only_loopback and "RINGWAY_TEST_GUEST" not in os.environ:
        cannot_run("needs a network namespace: run scripts/loopback-only pytest ...")


@pytest.fixture(params=["shm", "tcp"])
def backend(request, monkeypatch):
    """On one host `auto://` takes shared memory, unless the listener offers only TCP."""
    if request.param == "tcp":
        monkeypatch.setattr(
            "ringway.dask._listener.ringway_address", lambda host, port: f"tcp://{host}:{port}"
        )
    return request.param
