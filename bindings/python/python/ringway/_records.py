"""The plain records that the native module fills in."""

from dataclasses import dataclass
from typing import Literal

Backend = Literal["shm", "rdma", "tcp"]


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """Who a shared-memory peer is, by the kernel's word."""

    uid: int
    gid: int
    pid: int | None


@dataclass(frozen=True, kw_only=True)
class RdmaInfo:
    """The path of an RDMA connection."""

    device: str
    port: int
    mtu: int
    mode: Literal["write_ring", "send_receive"]
    roce_version: int | None
    max_inline: int
    completion_vector: int
    traffic_class: int


@dataclass(frozen=True, kw_only=True)
class Info:
    """What the two ends of a connection agreed on, and the path that they use."""

    backend: Backend
    passed_over: dict[Backend, str]
    """With `auto://`, why each better back end is not used."""
    local_addr: str
    peer_addr: str
    peer_data: bytes
    """The client's `user_data`, or the listener's reply."""
    peer_credentials: Credentials | None
    peer_certificates: tuple[bytes, ...]
    """With TLS, the peer's chain in DER, its own first."""
    ring_size: int
    max_ring_message_size: int
    """A longer message travels in a pool buffer."""
    max_message_size: int
    max_in_flight: int
    rdma: RdmaInfo | None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A connection's counters."""

    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    copies: int
    """Of payloads. It leaves out those for a strided array and for `writable=True`."""
    stalls: int
    """How often a send has found no room."""
    sleeps: int
    doorbells: int
    backlog_bytes: int
    buffers_in_flight: int


@dataclass(frozen=True, kw_only=True)
class PoolStats:
    """A pool's counters."""

    reserved_bytes: int
    """What it has taken from the system."""
    used_bytes: int
    growths: int
    registrations: int


@dataclass(frozen=True, kw_only=True)
class SubscriberStatus:
    """One subscriber, as its publisher sees it."""

    id: int
    name: str
    prefix: str
    delivery: Literal["lossless", "latest"] | int
    backend: Backend
    peer_addr: str
    peer_credentials: Credentials | None
    received: int
    missed: int
    lag: int
    """How many samples it has yet to receive."""


@dataclass(frozen=True, kw_only=True)
class ServerStats:
    """A server's counters."""

    connections: int
    refused_connections: int
    calls: int
    failed_calls: int
    overloaded_calls: int
    waiting_calls: int
    pending_calls: int
    pending_bytes: int
