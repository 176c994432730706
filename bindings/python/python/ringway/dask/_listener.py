"""Accepting comms at an address."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from typing import Any

from distributed.comm.addressing import get_address_host, parse_host_port
from distributed.comm.core import BaseListener, Comm, CommClosedError
from distributed.comm.utils import ensure_concrete_host
from distributed.utils import get_ip
from distributed.worker import Worker

from .. import aio
from ._comm import PREFIX, RingwayComm, dask_address, logger, ringway_address
from ._config import load_settings

Handler = Callable[[Comm], object]

# The seconds between a failed accept and the next, so that a lasting shortage takes little CPU.
_PAUSE_AFTER_FAILURE = 0.1


def _host_facing_scheduler(handler: Handler) -> str | None:
    """What a worker passes as `default_host`, though only for tcp:// and tls://.

    Without it, a worker on a wildcard address would announce that of its default route.
    """
    server = getattr(handler, "__self__", None)
    if not isinstance(server, Worker):
        return None
    return str(get_ip(get_address_host(server.scheduler.address)))


class RingwayListener(BaseListener):
    # A worker reads this to log its address.
    prefix = PREFIX

    def __init__(
        self,
        address: str,
        handler: Handler,
        deserialize: bool = True,
        *,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        require_encryption: bool = False,
        **other_connection_args: Any,
    ) -> None:
        super().__init__()
        self._settings = load_settings(require_encryption)
        host, port = parse_host_port(address, default_port)
        if host in ("", "0.0.0.0", "::"):
            default_host = default_host or _host_facing_scheduler(handler)
        wildcard = "::" if default_host and ":" in default_host else "0.0.0.0"
        self._requested = ringway_address(host or wildcard, port)
        self._handler = handler
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._default_host = default_host
        self._listener: aio.Listener | None = None
        # The event loop refers to its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._listener = await aio.listen(self._requested, **self._settings)
        self._spawn(self._accept_all(self._listener))

    def stop(self) -> None:
        if self._listener is not None:
            self._listener._close_now()

    def get_host_port(self) -> tuple[str, int]:
        """The address that it is bound to. A server reads its port from this."""
        if self._listener is None:
            raise ValueError(f"the listener for {self._requested} has not been started")
        return parse_host_port(self._listener.address)

    @property
    def listen_address(self) -> str:
        return dask_address(*self.get_host_port())

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        return dask_address(ensure_concrete_host(host, self._default_host), port)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept_all(self, listener: aio.Listener) -> None:
        async with listener:
            while not listener.closed:
                try:
                    self._spawn(self._serve(listener, self._to_comm(await listener.accept())))
                except Exception as error:
                    if not listener.closed:
                        logger.warning("An accept at %s failed: %s", self.listen_address, error)
                        await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    def _to_comm(self, connection: aio.Connection) -> RingwayComm:
        info = connection.info
        if info.backend == "shm":
            # The client is on this host, and has no port of its own.
            local = parse_host_port(self.contact_address)
            peer = (local[0], 0)
        else:
            local = parse_host_port(info.local_addr)
            peer = parse_host_port(info.peer_addr)
        comm = RingwayComm(
            connection, self._settings, dask_address(*local), dask_address(*peer), self._deserialize
        )
        comm.allow_offload = self._allow_offload
        return comm

    async def _serve(self, listener: aio.Listener, comm: RingwayComm) -> None:
        if listener.closed:
            # `abort_handshaking_comms` has missed this one, and its client would wait for ever.
            comm.abort()
            return
        try:
            await self.on_connection(comm)
        except Exception as error:
            comm.abort()
            log = logger.info if isinstance(error, CommClosedError) else logger.warning
            log("The handshake with %s failed: %r", comm.peer_address, error)
            return
        try:
            result = self._handler(comm)
            if inspect.isawaitable(result):
                await result
        except Exception:
            comm.abort()
            logger.exception("The handler of %r failed", comm)
