"""Ringway's settings in Dask's configuration."""

import shutil
import subprocess

import dask.config
import pytest
from dask_support import LOOPBACK, comm_pair, configured, listening
from distributed.comm import connect, listen
from distributed.comm.core import FatalCommClosedError
from support import cannot_run

from ringway.dask._config import load_settings

SECRET = "sixteen or more bytes"


def make_tls_settings(folder):
    """A certificate for loopback that is its own authority."""
    if shutil.which("openssl") is None:
        cannot_run("needs openssl")
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True)
    return {"tls-ca": cert, "tls-cert": cert, "tls-key": key}


def test_settings_come_from_the_environment():
    prefix = "DASK_DISTRIBUTED__COMM__RINGWAY__"
    values = {"SECRET": SECRET, "MIN_BACKEND": "rdma", "RING_SIZE": "64KiB", "LINGER": "2m"}
    found = dask.config.collect_env({prefix + name: value for name, value in values.items()})
    with configured(**found["distributed"]["comm"]["ringway"]):
        settings = load_settings(require_encryption=False)
    assert [settings[name.lower()] for name in values] == [SECRET, "rdma", 65536, 120]


def test_dasks_timeouts_are_the_defaults():
    with dask.config.set({"distributed.comm.timeouts": {"connect": "2m", "tcp": "45s"}}):
        settings = load_settings(require_encryption=False)
    assert (settings["connect_timeout"], settings["liveness"]) == (120, 45)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"secrett": SECRET}, "secrett is not a setting"),
        ({"secret": 12345678901234567890}, "must be text"),
        ({"secret": "short"}, "secret"),
        ({"secret": ""}, "secret"),
        ({"secret": None}, "secret has no value"),
        ({"secret-file": "/nowhere"}, "secret-file cannot be read"),
        ({"secret": SECRET, "secret-file": "/nowhere"}, "only one"),
        ({"ring-size": "big"}, "ring-size"),
        ({"linger": "long"}, "linger"),
        ({"min-backend": "fast"}, "min_backend"),
        ({"tls-cert": "/nowhere"}, "tls-ca"),
        ({"tls-cert": "/nowhere", "tls-ca": "/nowhere"}, "tls-ca cannot be read"),
    ],
)
async def test_a_bad_setting_is_named(settings, complaint):
    async with listening() as (listener, _):
        with configured(**settings):
            with pytest.raises(ValueError, match=complaint):
                await listen(LOOPBACK, print)
            with pytest.raises(ValueError, match=complaint):
                await connect(listener.contact_address)


async def test_only_a_client_with_the_secret_gets_in(tmp_path):
    (tmp_path / "secret").write_text(SECRET + "\n")
    with configured(secret_file=str(tmp_path / "secret")):
        async with listening() as (listener, accepted):
            for settings in ({}, {"secret": SECRET.upper()}):
                with configured(**settings), pytest.raises(FatalCommClosedError, match="secret"):
                    await connect(listener.contact_address)
            assert accepted.empty()
            with configured(secret=SECRET):
                await (await connect(listener.contact_address)).close()
            (await accepted.get()).abort()


@pytest.mark.parametrize("backend", ["tcp"], indirect=True)
async def test_a_back_end_below_the_floor_is_refused(backend):
    async with listening() as (listener, _):
        with configured(min_backend="rdma"), pytest.raises(FatalCommClosedError, match="min_back"):
            await connect(listener.contact_address)


async def test_required_encryption_is_refused_without_tls():
    async with listening() as (listener, _):
        with configured(secret=SECRET):
            with pytest.raises(RuntimeError, match="encryption required"):
                listen(LOOPBACK, print, require_encryption=True)
            with pytest.raises(RuntimeError, match="encryption required"):
                await connect(listener.contact_address, require_encryption=True)


@pytest.mark.parametrize(("scheme", "chosen"), [("auto", "shm"), ("tls", "tcp")])
async def test_required_encryption_is_met_by_tls(scheme, chosen, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ringway.dask._listener.ringway_address", lambda host, port: f"{scheme}://{host}:{port}"
    )
    with configured(**make_tls_settings(tmp_path)):
        async with comm_pair(require_encryption=True) as (client, server):
            await client.write("hello")
            assert await server.read() == "hello"
            for comm in (client, server):
                assert comm.extra_info["backend"] == chosen
                assert len(comm.extra_info["peer_certificates"]) == 1


async def test_a_client_with_another_certificate_is_refused(tmp_path_factory):
    ours, theirs = (make_tls_settings(tmp_path_factory.mktemp("tls")) for _ in range(2))
    with configured(**ours):
        async with listening(require_encryption=True) as (listener, accepted):
            stranger = {**theirs, "tls-ca": ours["tls-ca"]}
            with configured(**stranger), pytest.raises(FatalCommClosedError):
                await connect(listener.contact_address)
            assert accepted.empty()
