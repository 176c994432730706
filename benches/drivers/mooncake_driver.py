"""Mooncake's Transfer Engine over TCP, with no metadata server."""

from collections.abc import Callable

import numpy as np
from mooncake.engine import TransferEngine

import driver

HOST = "127.0.0.1"


def require_success(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake returned {status}")


class Mooncake:
    def __init__(self, _role: str, arena: driver.Arena, page_size: int) -> None:
        self.base = arena.ctypes.data
        self.page_size = page_size
        self.engine = TransferEngine()
        require_success(self.engine.initialize(HOST, "P2PHANDSHAKE", "tcp", ""))
        require_success(self.engine.register_memory(self.base, arena.size))

    def address(self) -> str:
        return f"{self.base} {HOST}:{self.engine.get_rpc_port()}"

    def serve(self, is_over: Callable[[], bool]) -> None:
        """Does nothing, since the engine's own threads serve."""

    def connect(self, address: str) -> None:
        base, self.owner = address.split()
        self.remote_base = int(base)

    def addresses(self, base: int, pages: driver.Pages) -> list[int]:
        addresses: list[int] = (pages.astype(np.int64) * self.page_size + base).tolist()
        return addresses

    def transfer(self, is_read: bool, local: driver.Pages, remote: driver.Pages) -> None:
        engine = self.engine
        call = engine.batch_transfer_sync_read if is_read else engine.batch_transfer_sync_write
        here = self.addresses(self.base, local)
        there = self.addresses(self.remote_base, remote)
        require_success(call(self.owner, here, there, [self.page_size] * len(local)))


if __name__ == "__main__":
    driver.main(Mooncake)
