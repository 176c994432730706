"""Turning Dask's configuration into Ringway's settings."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from .._native import Pool
from .._settings import Settings

SECTION = "distributed.comm.ringway"

# Both ends require this feature, so a Ringway program that is not Dask is refused when it
# connects. A change to the format in `_frames` needs a new name.
FEATURE = "dask-1"

_DEFAULTS = {
    # A quarter of Ringway's default, since a process has many comms and RDMA locks their rings.
    "ring_size": 32 << 10,
    # Each comm that is sending takes this much. More is hardly faster.
    "max_in_flight": 16 << 20,
    # Polling takes the processor and the GIL from the threads that run tasks.
    "wait": "sleep",
}

_SIZES = {"max_in_flight", "max_message_size", "pool_limit", "receive_buffer_size", "ring_size"}
_TIMES = {"connect_timeout", "linger", "liveness", "pool_idle_timeout", "spin_time"}
_RESERVED = {"offer_features", "pool", "require_features", "socket_file_mode", "user_data"}
_NAMES = (Settings.__annotations__.keys() - _RESERVED) | {"secret_file"}


def load_settings(require_encryption: bool) -> Settings:
    """The settings for a listener or a connect, from Dask's configuration as it is now.

    It never raises `OSError`, after which Dask would try again until its timeout.
    """
    dead_peer_time = parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp"))
    settings: dict[str, Any] = {
        **_DEFAULTS,
        "connect_timeout": parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")),
        "linger": dead_peer_time,
        "liveness": dead_peer_time,
        **_read_section(),
        "require_features": {FEATURE: b""},
    }
    _load_secret(settings)
    _check_tls(settings, require_encryption)
    settings["pool"] = _shared_pool(
        os.getpid(),
        settings.pop("pool_limit", None),
        settings.pop("pool_idle_timeout", 10),
        settings.pop("pool_huge_pages", False),
    )
    return cast(Settings, settings)


def _key(name: str) -> str:
    return f"{SECTION}.{name.replace('_', '-')}"


def _read_section() -> dict[str, Any]:
    section = dask.config.get(SECTION, None)
    if section is None:
        return {}
    if not isinstance(section, Mapping):
        raise ValueError(f"{SECTION} must be a mapping from the names of settings to their values")
    settings = {}
    for key, value in section.items():
        name = str(key).replace("-", "_")
        if name not in _NAMES:
            known = ", ".join(sorted(_NAMES)).replace("_", "-")
            raise ValueError(f"{_key(name)} is not a setting. The settings are {known}")
        if value is None:
            # To ignore an empty `secret:` would leave the cluster open.
            raise ValueError(f"{_key(name)} has no value. Leave it out to get the default")
        settings[name] = _parse(name, value)
    return settings


def _parse(name: str, value: object) -> object:
    try:
        if name in _SIZES and isinstance(value, str):
            return parse_bytes(value)
        if name in _TIMES and isinstance(value, str):
            return parse_timedelta(value)
    except (ValueError, KeyError, IndexError):
        example = "4 MiB" if name in _SIZES else "10s"
        raise ValueError(f"{_key(name)} is {value!r}, and must be like {example!r}") from None
    return value


def _load_secret(settings: dict[str, Any]) -> None:
    if not isinstance(settings.get("secret", ""), str | bytes):
        raise ValueError(
            f"{_key('secret')} must be text, but Dask has read it as a Python value such as a "
            f"number. Put quotes into the value, or use {_key('secret_file')}"
        )
    if "secret_file" not in settings:
        return
    if "secret" in settings:
        raise ValueError(f"set only one of {_key('secret')} and {_key('secret_file')}")
    try:
        secret = Path(settings.pop("secret_file")).read_bytes()
    except (OSError, TypeError) as error:
        raise ValueError(f"{_key('secret_file')} cannot be read: {error}") from error
    settings["secret"] = secret.removesuffix(b"\n").removesuffix(b"\r")


def _check_tls(settings: dict[str, Any], require_encryption: bool) -> None:
    """Requires both ends to have a certificate, as Dask's own TLS does."""
    uses_tls = any(name.startswith("tls_") for name in settings)
    if require_encryption and not uses_tls:
        raise RuntimeError(
            "encryption required by Dask configuration, but ringway:// cannot use Dask's own TLS "
            f"settings. Set tls-ca, tls-cert and tls-key in {SECTION}"
        )
    if uses_tls and not {"tls_ca", "tls_cert"} <= settings.keys():
        raise ValueError(f"TLS needs both {_key('tls_ca')} and {_key('tls_cert')}")
    for name in sorted({"tls_ca", "tls_cert", "tls_key"} & settings.keys()):
        try:
            Path(settings[name]).open("rb").close()
        except (OSError, TypeError) as error:
            raise ValueError(f"{_key(name)} cannot be read: {error}") from error


@functools.cache
def _shared_pool(pid: int, limit: int | None, idle_timeout: float, huge_pages: bool) -> Pool:
    """One pool serves all comms, so its size follows the traffic and not the number of peers.

    Peers can read all of it, but Dask runs their code anyway. `pid` gives a forked child its own.
    """
    return Pool(limit, idle_timeout=idle_timeout, huge_pages=huge_pages)
