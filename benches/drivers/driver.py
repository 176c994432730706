"""Runs one end of a library's one-sided transfers for the `compare` program.

    python3 LIBRARY_driver.py owner|initiator ARENA_FILE PAGE_SIZE

`compare` fills the arenas, draws the pages and checks the result. It writes commands on standard
input, and gets one line on standard output for each.

    owner      (at the start)                     -> its address
               serve                              -> "serving"
               stop                               -> "stopped"
    initiator  the owner's address                -> "connected"
               read|write, then the requests      -> the nanoseconds of each request

Requests are separated by ";". Each is the local page numbers, ",", and the remote page numbers.
"""

import mmap
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from typing import Protocol, TextIO

import numpy as np
from numpy.typing import NDArray

Arena = NDArray[np.uint8]
Pages = NDArray[np.int32]


class Library(Protocol):
    """One end of a library, with its arena registered."""

    def address(self) -> str:
        """What the initiator needs to reach this end's arena, in one line."""

    def serve(self, is_over: Callable[[], bool]) -> None:
        """Does what the library needs from an owner, for no longer than until `is_over`."""

    def connect(self, address: str) -> None:
        """Prepares for transfers with the owner at `address`."""

    def transfer(self, is_read: bool, local: Pages, remote: Pages) -> None:
        """Makes one request, and waits until it has completed."""


def map_arena(path: str) -> Arena:
    with open(path, "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return np.frombuffer(mapping, np.uint8)


def has_command() -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable)


def run_owner(library: Library, answers: TextIO) -> None:
    print(library.address(), file=answers)
    while sys.stdin.readline():
        print("serving", file=answers)
        library.serve(has_command)
        if sys.stdin.readline():
            print("stopped", file=answers)


def parse_request(text: str) -> tuple[Pages, Pages]:
    local, remote = text.split(",")
    return np.array(local.split(), np.int32), np.array(remote.split(), np.int32)


def run_initiator(library: Library, answers: TextIO) -> None:
    library.connect(input())
    print("connected", file=answers)
    for line in sys.stdin:
        direction, text = line.split(maxsplit=1)
        requests = [parse_request(request) for request in text.split(";")]
        times = []
        for local, remote in requests:
            start = time.perf_counter_ns()
            library.transfer(direction == "read", local, remote)
            times.append(time.perf_counter_ns() - start)
        print(*times, file=answers)


def main(open_library: Callable[[str, Arena, int], Library]) -> None:
    """Runs the library that `open_library` makes from a role, an arena and a page size."""
    role, arena_path, page_size = sys.argv[1:]
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this library listens on every interface, so there must be none but loopback")
    # The libraries log to standard output, so that is redirected to standard error.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    arena = map_arena(arena_path)
    library = open_library(role, arena, int(page_size))
    if role == "owner":
        run_owner(library, answers)
    else:
        run_initiator(library, answers)
