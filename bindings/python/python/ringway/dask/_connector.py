"""Making a comm to a listener."""

from typing import Any, ClassVar

from distributed.comm.addressing import parse_host_port
from distributed.comm.core import CommClosedError, Connector, FatalCommClosedError

from .. import aio
from .._errors import (
    Error,
    IncompatibleError,
    InvalidInputError,
    PermissionDeniedError,
    UnavailableError,
)
from .._records import Info
from ._comm import PREFIX, RingwayComm, dask_address, logger, ringway_address
from ._config import load_settings


class RingwayConnector(Connector):
    _has_reported_tcp: ClassVar[bool] = False

    async def connect(
        self, address: str, deserialize: bool = True, **connection_args: Any
    ) -> RingwayComm:
        settings = load_settings(bool(connection_args.get("require_encryption")))
        host, port = parse_host_port(address)
        try:
            connection = await aio.connect(ringway_address(host, port), **settings)
        except InvalidInputError:
            raise
        except (IncompatibleError, PermissionDeniedError, UnavailableError) as error:
            # Dask tries again after any other `OSError`, and shows the cause only at its timeout.
            raise FatalCommClosedError(f"cannot connect to {PREFIX}{address}: {error}") from error
        except Error as error:
            raise CommClosedError(f"cannot connect to {PREFIX}{address}: {error}") from error
        info = connection.info
        self._report_tcp(info, address)
        # A client on shared memory has no port of its own.
        local = (host, 0) if info.backend == "shm" else parse_host_port(info.local_addr)
        return RingwayComm(
            connection, settings, dask_address(*local), PREFIX + address, deserialize
        )

    @classmethod
    def _report_tcp(cls, info: Info, address: str) -> None:
        """Says once in each process why a comm has fallen back to TCP."""
        if info.backend == "tcp" and not cls._has_reported_tcp:
            cls._has_reported_tcp = True
            reasons = "; ".join(f"{name}: {reason}" for name, reason in info.passed_over.items())
            logger.warning("The comm to %s%s uses TCP (%s)", PREFIX, address, reasons)
