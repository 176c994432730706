"""Times `(x + x.T).sum()` on two Dask workers, with each block's mirror on the other worker.

Each round runs the same sum over tcp://, over ringway://, and with each block beside its mirror,
which moves nothing. Dask listens on every interface, so this runs only in a network namespace that
has loopback alone. Ringway's settings come from the environment; see docs/dask.md.
"""

import argparse
import logging
import math
import socket
import statistics
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import dask.config
import numpy as np
from distributed import Client, LocalCluster, Worker, wait
from numpy.typing import NDArray

MIB = 1 << 20


@dataclass(frozen=True)
class Matrix:
    """A square of `blocks` by `blocks` blocks, each of `side` by `side` numbers."""

    blocks: int
    side: int

    def block(self, row: int, column: int) -> NDArray[np.float64]:
        """Whole numbers, so that their sum is exact in any order."""
        numbers = np.arange(self.side**2, dtype=np.float64) + (row * self.blocks + column)
        return numbers.reshape(self.side, self.side)

    @property
    def sum(self) -> int:
        per_block, count = self.side**2, self.blocks**2
        return count * math.comb(per_block, 2) + per_block * math.comb(count, 2)

    @property
    def bytes_above_diagonal(self) -> int:
        return math.comb(self.blocks, 2) * self.side**2 * 8


def place(client: Client, matrix: Matrix, mirrors_apart: bool) -> Any:
    """Makes the array anew, since workers keep the blocks that they have fetched."""
    workers = list(client.nthreads())
    name = f"x-{uuid.uuid4().hex}"
    futures = {}
    for row in range(matrix.blocks):
        for column in range(matrix.blocks):
            if row == column:
                owner = row % 2
            else:
                owner = (row + column + (mirrors_apart and row < column)) % 2
            key = (name, row, column)
            futures[key] = client.submit(matrix.block, row, column, key=key, workers=workers[owner])
    wait(list(futures.values()))
    return da.Array(futures, name, ((matrix.side,) * matrix.blocks,) * 2, dtype=np.float64)


def warm_free_memory(size: int) -> None:
    """A virtual machine may give free pages back to its host within seconds. Their next use then
    takes several times as long, and a case's time would depend on which case ran before it."""
    np.ones(size, np.uint8)


def take_bytes_fetched(dask_worker: Worker) -> int:
    """What this worker has fetched from the other since the last call."""
    total = sum(transfer["total"] for transfer in dask_worker.transfer_incoming_log)
    dask_worker.transfer_incoming_log.clear()
    return int(total)


def count_results(dask_worker: Worker) -> int:
    return len(dask_worker.data)


def backends_in_use(dask_worker: Worker) -> set[str]:
    comms = [comm for comms in dask_worker.rpc.available.values() for comm in comms]
    return {comm.extra_info.get("backend", "tcp") for comm in comms}


@dataclass
class Case:
    name: str
    client: Client
    mirrors_apart: bool
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    bytes_moved: list[int] = field(default_factory=list)

    def cpu_time(self) -> float:
        """Of the workers, and of this process, which has the scheduler."""
        return time.process_time() + float(sum(self.client.run(time.process_time).values()))

    def run(self, matrix: Matrix) -> None:
        with self.client.as_current():
            self.measure(matrix)
        # Freeing the blocks must not fall into the next case's time.
        while any(self.client.run(count_results).values()):
            time.sleep(0.01)

    def measure(self, matrix: Matrix) -> None:
        x = place(self.client, matrix, self.mirrors_apart)
        warm_free_memory(2 * x.nbytes)
        cpu_start, start = self.cpu_time(), time.perf_counter()
        result = self.client.compute((x + x.T).sum()).result()
        self.seconds.append(time.perf_counter() - start)
        self.cpu_seconds.append(self.cpu_time() - cpu_start)
        moved = sum(self.client.run(take_bytes_fetched).values())
        self.bytes_moved.append(moved)
        if result != 2 * matrix.sum:
            sys.exit(f"{self.name}: the sum is {result}, and should be {2 * matrix.sum}")
        if self.mirrors_apart and moved < matrix.bytes_above_diagonal:
            sys.exit(f"{self.name}: only {moved} bytes have moved between the workers")
        if not self.mirrors_apart and moved >= matrix.side**2 * 8:
            sys.exit(f"{self.name}: {moved} bytes have moved between the workers")


@contextmanager
def start_cluster(protocol: str) -> Iterator[Client]:
    with (
        LocalCluster(
            protocol=protocol,
            n_workers=2,
            threads_per_worker=1,
            dashboard_address=":0",
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def report(cases: list[Case]) -> None:
    """Leaves out the first round, which has warmed up."""
    print(f"{'':18}{'median':>8}{'least':>8}{'most':>8}{'CPU':>8}{'moved':>11}  back end")
    for case in cases:
        seconds = case.seconds[1:]
        times = [statistics.median(seconds), min(seconds), max(seconds)]
        times.append(statistics.median(case.cpu_seconds[1:]))
        moved = statistics.median(case.bytes_moved[1:]) / MIB
        backends = set().union(*case.client.run(backends_in_use).values())
        columns = "".join(f"{each:7.3f}s" for each in times)
        print(f"{case.name:18}{columns}{moved:7.0f} MiB  {', '.join(sorted(backends))}")
    tcp, *others = cases
    for case in others:
        ratio = statistics.median(tcp.seconds[1:]) / statistics.median(case.seconds[1:])
        print(f"{case.name} is {ratio:.2f} times as fast as {tcp.name}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--mib", type=positive, default=1024, help="the size of x")
    parser.add_argument("--blocks", type=positive, default=8, help="along each side of x")
    arguments = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Dask listens on every interface; run this by `scripts/compare dask`")
    matrix = Matrix(arguments.blocks, math.isqrt(arguments.mib * MIB // 8) // arguments.blocks)
    # A stolen task would move blocks in the case that has nothing to move.
    dask.config.set({"distributed.scheduler.work-stealing": False})
    with start_cluster("tcp://") as tcp, start_cluster("ringway://") as ringway:
        cases = [
            Case("tcp://", tcp, mirrors_apart=True),
            Case("ringway://", ringway, mirrors_apart=True),
            Case("nothing to move", tcp, mirrors_apart=False),
        ]
        for number in range(arguments.rounds + 1):
            first = number % len(cases)
            for case in cases[first:] + cases[:first]:
                case.run(matrix)
        report(cases)


if __name__ == "__main__":
    main()
