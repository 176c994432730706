"""Measures the package beside pyzmq and iceoryx2, between two processes.

Each round runs every library once on the same work, in new processes. It prints medians, and the
range of the rounds' ratios. Arguments select the rows whose title contains one of them.
"""

import argparse
import asyncio
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from typing import Any, Literal

import links
from links import ARRAY_BYTES, ARRAY_LENGTH, SMALL, AsyncLink, Link, Place, Ready

Work = Literal["round trip", "stream", "arrays"]
Libraries = dict[str, Callable[[Place, Ready], Any]]

MESSAGE = bytes(SMALL)
# A measurement that takes longer than this has hung.
PATIENCE = 120


def drive(link: Link, work: Work, count: int) -> None:
    """The timed end. It returns when the other has received everything."""
    send, recv = link.send, link.recv
    if work == "round trip":
        for _ in range(count):
            send(MESSAGE)
            recv()
        return
    if work == "stream":
        for _ in range(count):
            send(MESSAGE)
    else:
        for number in range(count):
            link.send_array(number)
    recv()


def serve(link: Link, work: Work, count: int) -> None:
    send, recv = link.send, link.recv
    if work == "round trip":
        for _ in range(count):
            recv()
            send(MESSAGE)
        return
    if work == "stream":
        for _ in range(count):
            recv()
    else:
        for number in range(count):
            array = link.recv_array()
            if array.sum() != number * ARRAY_LENGTH:
                raise RuntimeError("an array has not arrived as it was sent")
    send(MESSAGE)


async def drive_async(link: AsyncLink, work: Work, count: int) -> None:
    for _ in range(count):
        await link.send(MESSAGE)
        if work == "round trip":
            await link.recv()
    if work == "stream":
        await link.recv()


async def serve_async(link: AsyncLink, work: Work, count: int) -> None:
    for _ in range(count):
        await link.recv()
        if work == "round trip":
            await link.send(MESSAGE)
    if work == "stream":
        await link.send(MESSAGE)


@dataclass(frozen=True)
class Row:
    title: str
    work: Work
    count: int
    libraries: Libraries
    """Ringway's plain form is the first."""

    def describe(self, seconds: float) -> str:
        if self.work == "round trip":
            return f"{seconds * 1e6:.3g} µs"
        if self.work == "stream":
            return f"{1e-6 / seconds:.3g} M/s"
        return f"{ARRAY_BYTES * 1e-9 / seconds:.3g} GB/s"


NETWORK: Libraries = {"Ringway": links.by_ringway, "pyzmq": links.by_pyzmq}
LOCAL: Libraries = NETWORK | {"iceoryx2": links.by_iceoryx2}
COPYING: Libraries = {"Ringway with a copy": links.by_ringway_with_copy}
ASYNC: Libraries = {"Ringway": links.by_ringway_async, "pyzmq": links.by_pyzmq_async}

ROWS = [
    Row("shm, 64 B round trip", "round trip", 20_000, LOCAL),
    Row("shm, 64 B stream", "stream", 500_000, LOCAL),
    Row("shm, 16 MiB arrays", "arrays", 100, LOCAL | COPYING),
    Row("TCP, 64 B round trip", "round trip", 10_000, NETWORK),
    Row("TCP, 64 B stream", "stream", 500_000, NETWORK),
    Row("TCP, 16 MiB arrays", "arrays", 100, NETWORK | COPYING),
    Row("asyncio on shm, 64 B round trip", "round trip", 5000, ASYNC),
    Row("asyncio on shm, 64 B stream", "stream", 100_000, ASYNC),
    Row("asyncio on TCP, 64 B round trip", "round trip", 5000, ASYNC),
    Row("asyncio on TCP, 64 B stream", "stream", 100_000, ASYNC),
]


async def run_end(row: Row, library: str, place: Place, pipe: Pipe, listens: bool) -> None:
    """Does the work twice, and reports the time of one message in the second pass."""
    is_async = row.title.startswith("asyncio")
    link = row.libraries[library](place, (lambda: pipe.send("ready")) if listens else None)
    link = await link if is_async else link
    for count in [row.count // 2, row.count]:
        start = time.perf_counter()
        if is_async:
            await (serve_async if listens else drive_async)(link, row.work, count)
        else:
            (serve if listens else drive)(link, row.work, count)
    pipe.send((time.perf_counter() - start) / row.count)
    # Until the other end has everything.
    pipe.recv()


def process_main(row: Row, library: str, place: Place, pipe: Pipe, listens: bool) -> None:
    asyncio.run(run_end(row, library, place, pipe, listens))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def measure(row: Row, library: str) -> float:
    place = Place("TCP" in row.title, f"ringway-bench-{os.urandom(8).hex()}", free_port())
    pipes = []
    processes = []
    for listens in [True, False]:
        pipe, other_end = multiprocessing.Pipe()
        arguments = (row, library, place, other_end, listens)
        processes.append(multiprocessing.Process(target=process_main, args=arguments, daemon=True))
        processes[-1].start()
        other_end.close()
        pipes.append(pipe)
        if not pipe.poll(PATIENCE):
            raise TimeoutError(f"{library} has hung in: {row.title}")
        report = pipe.recv()
    for pipe in pipes:
        pipe.send("done")
    for process in processes:
        process.join()
    return float(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    for row in ROWS:
        if not any(text in row.title for text in arguments.filters):
            continue
        rounds = [
            {name: measure(row, name) for name in row.libraries} for _ in range(arguments.rounds)
        ]
        print(row.title)
        for name in row.libraries:
            median = row.describe(statistics.median(each[name] for each in rounds))
            ratios = sorted(each[name] / each["Ringway"] for each in rounds)
            spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            comparison = "" if name == "Ringway" else f"Ringway's speed against this: {spread}"
            print(f"  {name:20} {median:>12}  {comparison}", flush=True)


if __name__ == "__main__":
    main()
