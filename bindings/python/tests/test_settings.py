"""The keyword arguments of connecting and listening."""

import ipaddress
import re
import shutil
import stat
import subprocess

import pytest
from support import PATIENCE, REPOSITORY, cannot_run, in_thread

import ringway

EXAMPLES = {
    "backlog": 8,
    "coalesce_sends": False,
    "completion_vector": 0,
    "connect_timeout": 5,
    "device": "rxe0",
    "linger": 1.5,
    "liveness": 3,
    "max_in_flight": 1 << 20,
    "max_message_size": 1 << 21,
    "min_backend": "TCP",
    "offer_features": {"compression": "lz4"},
    "pool": None,
    "pool_huge_pages": True,
    "pool_idle_timeout": None,
    "pool_limit": 1 << 24,
    "rdma_mode": "send-receive",
    "receive_buffer_size": 1024,
    "relaxed_ordering": False,
    "require_features": {"version": b"\x02"},
    "require_roce_version": 2,
    "ring_size": 1 << 14,
    "secret": "sixteen letters!",
    "socket_file_mode": 0o600,
    "source": ipaddress.ip_address("127.0.0.2"),
    "spin_time": 0.00001,
    "tls_ca": None,
    "tls_cert": None,
    "tls_key": None,
    "tls_server_name": None,
    "traffic_class": 32,
    "untrusted": True,
    "user_data": b"hello",
    "wait": "sleep",
}


def test_every_setting_is_taken_and_documented():
    assert set(EXAMPLES) == ringway.Settings.__optional_keys__
    assert [name for name in EXAMPLES if name not in ringway.Settings.__doc__] == []
    client, server = ringway.pair("tcp://127.0.0.1:0", **EXAMPLES)
    info = server.info
    assert (info.ring_size, info.max_in_flight, info.max_message_size) == (
        1 << 14,
        1 << 20,
        1 << 21,
    )
    assert (info.peer_data, server.pool.limit) == (b"hello", 1 << 24)
    assert info.peer_addr.startswith("tcp://127.0.0.2:")
    assert [client.peer_feature(name) for name in ["compression", "version", "other"]] == [
        b"lz4",
        b"\x02",
        None,
    ]


def test_no_setting_of_the_rust_library_is_missing():
    listing = (REPOSITORY / "tests/api/ringway.txt").read_text()
    setters = set(re.findall(r"pub fn ringway::Config::(\w+)\(self,", listing))
    assert setters - set(EXAMPLES) == {
        # These have other names.
        "offer_feature",
        "require_feature",
        "tls_client",
        "tls_server",
        # Python has no Poller.
        "share_completion_queue",
    }


@pytest.mark.parametrize(
    ("name", "value", "kind", "text"),
    [
        ("ringsize", 4096, TypeError, "ringsize: there is no such setting"),
        ("ring_size", "big", TypeError, "ring_size"),
        ("ring_size", -1, ValueError, "ring_size: -1"),
        ("ring_size", 5000, ValueError, "such as 8192"),
        ("traffic_class", 256, ValueError, "traffic_class: 256"),
        ("linger", -1, ValueError, "linger"),
        ("wait", "busy", ValueError, "adaptive, spin, sleep"),
        ("source", "here", ValueError, "source"),
        ("secret", "short", ValueError, "16"),
        ("tls_key", "key.pem", ValueError, "tls_cert"),
        ("tls_cert", "/no/such.pem", ValueError, "such.pem|tls_ca"),
    ],
)
def test_a_bad_setting_is_named(name, value, kind, text):
    for call in [ringway.listen, ringway.connect]:
        with pytest.raises(kind, match=text):
            call("shm://nobody-listens", **{name: value})


def test_a_client_without_the_secret_is_never_accepted(address):
    with ringway.listen(address, secret=b"any bytes, at least 16 of them") as listener:
        with pytest.raises(PermissionError):
            ringway.connect(listener.address)
        with pytest.raises(TimeoutError):
            listener.request(0)


def test_auto_takes_shared_memory_on_one_host():
    client, _ = ringway.pair("auto://127.0.0.1:0", min_backend="rdma")
    assert client.info.backend == "shm"


def test_a_socket_file_has_its_mode(tmp_path):
    with ringway.listen(f"shm://{tmp_path}/socket", socket_file_mode=0o640):
        assert stat.S_IMODE((tmp_path / "socket").stat().st_mode) == 0o640


def make_certificate(folder, name):
    if shutil.which("openssl") is None:
        cannot_run("needs the command openssl")
    files = {"tls_cert": folder / f"{name}.pem", "tls_key": folder / f"{name}.key"}
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -days 2"
    extensions = [f"subjectAltName=DNS:{name}", "basicConstraints=critical,CA:FALSE"]
    options = [word for each in extensions for word in ["-addext", each]]
    outputs = ["-out", files["tls_cert"], "-keyout", files["tls_key"]]
    subprocess.run([*command.split(), *options, *outputs], check=True, capture_output=True)
    return files


def test_tls_checks_both_ends(tmp_path):
    server, client = make_certificate(tmp_path, "server"), make_certificate(tmp_path, "client")
    trust = {"tls_ca": server["tls_cert"], "tls_server_name": "server"}
    with ringway.listen("tls://127.0.0.1:0", **server, tls_ca=client["tls_cert"]) as listener:
        with pytest.raises(PermissionError):
            ringway.connect(listener.address, **trust)
        connecting = in_thread(ringway.connect, listener.address, **trust, **client)
        request = listener.request()
        assert len(request.peer_certificates) == 1
        request.accept(ring_size=4096).send(b"for your eyes only")
        assert connecting.result(PATIENCE).recv() == b"for your eyes only"
