"""The settings of connections, for type checkers and for `help`."""

from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address
from os import PathLike
from typing import Literal, TypedDict

from ._native import Pool
from ._records import Backend
from ._types import ByteString, Seconds


class Settings(TypedDict, total=False):
    """The keyword arguments of every call that connects or listens.

    Times are in seconds and sizes in bytes. Where two ends set different sizes, both use the
    smaller. They are those of the Rust type `Config`, whose documentation has the details.

    Who may connect:
      secret: 16 or more bytes that both ends must have. It encrypts nothing.
      tls_cert, tls_key: PEM files with this end's certificate chain and key.
      tls_ca: A PEM file with the authorities that are trusted. A listener that has it requires a
        certificate of each client.
      tls_server_name: The name to expect in the listener's certificate; by default the host.
      untrusted: Copies what the peer could still change after sending it.
      socket_file_mode: The permissions of the socket file at `shm:///path`, such as 0o660.
      user_data: Bytes for the listener to see before it accepts.
      offer_features, require_features: Named values of your own protocol; see
        `Connection.peer_feature`.
      min_backend: The slowest back end to use, so "rdma" means never TCP.
      backlog: How many requests a listener keeps waiting.

    Sizes:
      ring_size: A power of two, 128 KiB by default. A message of up to a quarter travels in it.
      max_message_size: 1 GiB by default, and under 4 GiB.
      max_in_flight: The bytes of large messages on their way: a power of two, 256 MiB by default.
        On shared memory further ones are copied while you hold half of that.
      pool: A `Pool` to share, in place of a private one.
      pool_limit, pool_idle_timeout, pool_huge_pages: A private pool's settings; see `Pool`.

    Times:
      connect_timeout: How long connecting may take, 10 by default.
      liveness: The time within which a dead host or link is noticed, 10 by default.
      linger: How long closing waits for a peer that makes no progress, 10 by default.
      wait: "adaptive" spins briefly and then sleeps, "spin" never sleeps, "sleep" never spins.
      spin_time: The longest that "adaptive" spins.
      coalesce_sends: Whether the sends of a burst may share a system call, as by default.

    The network:
      source: The local IP address to connect from.
      traffic_class: The traffic-class byte of outgoing packets.
      device: The RDMA device, such as "mlx5_0".
      rdma_mode: "write_ring", or "send_receive" for no memory that is open to remote writes.
      receive_buffer_size: The size of each posted receive in that second mode.
      relaxed_ordering: Whether the card may use PCIe relaxed ordering, as by default.
      require_roce_version: Fails unless the connection uses this version.
      completion_vector: The interrupt that wakes this connection.
    """

    secret: ByteString | None
    tls_cert: str | PathLike[str] | None
    tls_key: str | PathLike[str] | None
    tls_ca: str | PathLike[str] | None
    tls_server_name: str | None
    untrusted: bool
    socket_file_mode: int
    user_data: ByteString
    offer_features: Mapping[str, ByteString]
    require_features: Mapping[str, ByteString]
    min_backend: Backend
    backlog: int
    ring_size: int
    max_message_size: int
    max_in_flight: int
    pool: Pool | None
    pool_limit: int
    pool_idle_timeout: Seconds | None
    pool_huge_pages: bool
    connect_timeout: Seconds
    liveness: Seconds
    linger: Seconds
    wait: Literal["adaptive", "spin", "sleep"]
    spin_time: Seconds
    coalesce_sends: bool
    source: str | IPv4Address | IPv6Address | None
    traffic_class: int
    device: str | None
    rdma_mode: Literal["write_ring", "send_receive"]
    receive_buffer_size: int
    relaxed_ordering: bool
    require_roce_version: Literal[1, 2]
    completion_vector: int
