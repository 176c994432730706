"""NIXL with its UCX back end. UCX_TLS chooses the transports."""

from collections.abc import Callable

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config

import driver

# Enough that the owner's check for a command takes a negligible share of its time.
POLLS_PER_CHECK = 1000


class Nixl:
    def __init__(self, role: str, arena: driver.Arena, page_size: int) -> None:
        self.arena = arena
        self.page_size = page_size
        # The progress thread spins even between turns, so `serve` polls in its place.
        self.agent = nixl_agent(role, nixl_agent_config(enable_prog_thread=False, backends=[]))
        # UCX's shared-memory transports are refused under the default, which detects a failed peer.
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self.agent.register_memory([(arena.ctypes.data, arena.size, 0, "")], "DRAM")

    def address(self) -> str:
        return f"{self.arena.ctypes.data} {self.agent.get_agent_metadata().hex()}"

    def serve(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            for _ in range(POLLS_PER_CHECK):
                self.agent.get_new_notifs()

    def connect(self, address: str) -> None:
        base, metadata = address.split()
        owner = self.agent.add_remote_agent(bytes.fromhex(metadata))
        self.local_list = self.prepare_list("NIXL_INIT_AGENT", self.arena.ctypes.data)
        self.remote_list = self.prepare_list(owner, int(base))

    def prepare_list(self, agent: str, base: int) -> object:
        """Prepares a descriptor for each page of the arena at `base`, as one strided entry."""
        count = self.arena.size // self.page_size
        pages = np.array([(base, self.page_size, 0, self.page_size, count)], np.uint64)
        return self.agent.prep_xfer_dlist(agent, pages, "DRAM")

    def transfer(self, is_read: bool, local: driver.Pages, remote: driver.Pages) -> None:
        operation = "READ" if is_read else "WRITE"
        request = self.agent.make_prepped_xfer(
            operation, self.local_list, local, self.remote_list, remote
        )
        state = self.agent.transfer(request)
        while state == "PROC":
            state = self.agent.check_xfer_state(request)
        request.release()
        if state != "DONE":
            raise RuntimeError("the transfer failed")


if __name__ == "__main__":
    driver.main(Nixl)
