"""One established comm: Dask's messages over a stream."""

import asyncio
import logging
import weakref
from typing import Any

from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import Comm, CommClosedError
from distributed.comm.utils import from_frames, to_frames

from .._errors import ClosedError, Error, PeerLostError, ProtocolError
from .._records import Info
from .._settings import Settings
from .._times import to_seconds
from ..aio import Connection
from . import _frames
from ._stream import Stream

logger = logging.getLogger("distributed.comm.ringway")

PREFIX = "ringway://"


def dask_address(host: str, port: int) -> str:
    return PREFIX + unparse_host_port(host, port)


def ringway_address(host: str, port: int) -> str:
    return "auto://" + unparse_host_port(host, port)


class RingwayComm(Comm):
    """`local_address` and `peer_address` are Dask's addresses of the two ends."""

    def __init__(
        self,
        connection: Connection,
        settings: Settings,
        local_address: str,
        peer_address: str,
        deserialize: bool,
    ) -> None:
        super().__init__(deserialize=deserialize)
        # `distributed.comm.connect` reads these two attributes by name.
        self._local_addr = local_address
        self._peer_addr = peer_address
        self._info: Info = connection.info
        self._stream = Stream(connection, to_seconds(settings["linger"]))
        self._reading = asyncio.Lock()
        finalizer = weakref.finalize(self, _abort_dangling, self._stream, repr(self))
        finalizer.atexit = False

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames = await self._read_frames()
            return await from_frames(
                frames,
                deserialize=self.deserialize,
                deserializers=deserializers,
                allow_offload=self.allow_offload,
            )
        except EOFError as error:
            self.abort()
            raise CommClosedError(f"in {self!r}: a message is truncated") from error
        except asyncio.CancelledError:
            # As on Dask's TCP. The next reader would get the reply to someone else's request.
            self.abort()
            raise

    async def _read_frames(self) -> list[memoryview]:
        async with self._reading:
            try:
                frames = await _frames.read_frames(self._stream)
            except Error as error:
                if isinstance(error, ProtocolError):
                    logger.warning("Aborting %r: %s", self, error)
                self._stream.abort(str(error))
                raise CommClosedError(f"in {self!r}: {error}") from error
            except BaseException:
                self.abort()
                raise
            self._stream.watch()
            return frames

    async def write(
        self, msg: Any, serializers: Any = None, on_error: str | None = "message"
    ) -> int:
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **self.handshake_options,
            },
        )
        parts = _frames.encode(frames)
        try:
            await self._stream.write(parts)
        except Error as error:
            raise CommClosedError(f"in {self!r}: {error}") from error
        return sum(map(len, parts))

    async def close(self) -> None:
        try:
            await self._stream.close()
        except (ClosedError, PeerLostError) as error:
            logger.debug("The peer of %r had already gone: %s", self, error)
        except Error as error:
            logger.info("%r was closed before all was delivered: %s", self, error)

    def abort(self) -> None:
        self._stream.abort("this end has aborted the connection")

    def closed(self) -> bool:
        return self._stream.closed

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def same_host(self) -> bool:
        if self._info.backend == "shm":
            return True
        local_host, _ = parse_host_port(self._info.local_addr)
        peer_host, _ = parse_host_port(self._info.peer_addr)
        return local_host == peer_host

    @property
    def extra_info(self) -> dict[str, Any]:
        return {
            "backend": self._info.backend,
            "passed_over": self._info.passed_over,
            "peer_certificates": self._info.peer_certificates,
        }


def _abort_dangling(stream: Stream, name: str) -> None:
    if not stream.closed:
        logger.warning("Aborting %s, which was dropped without being closed", name)
        stream.abort("the comm was dropped")
