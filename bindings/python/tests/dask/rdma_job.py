"""A small job on a scheduler and two workers at the RDMA address in the first argument.

`auto://` takes shared memory between processes of one user, so each process becomes another user,
with the usual limits. The workers are forked, since importing Dask takes long in the guest.
It prints the result, the bytes that the workers exchanged, and the back ends of all comms, as JSON.
"""

import asyncio
import json
import multiprocessing
import os
import resource
import sys

import dask.config
import numpy as np
from distributed import Client, Scheduler, Worker
from distributed.comm import Comm

import ringway.dask  # noqa: F401

HOST = sys.argv[1]
SIDE = 1100


def become_user(uid):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 << 20, 8 << 20))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)


def run_worker(uid, addresses):
    async def work():
        async with Worker(addresses.get(), host=HOST, nthreads=1, memory_limit=0) as worker:
            await worker.finished()

    become_user(uid)
    asyncio.run(work())


def describe(dask_worker):
    return {
        "fetched": sum(transfer["total"] for transfer in dask_worker.transfer_incoming_log),
        "backends": [comm.extra_info["backend"] for comm in Comm._instances],
    }


def make_block():
    return np.arange(SIDE**2).reshape(SIDE, SIDE)


async def run_job(addresses):
    async with Scheduler(protocol="ringway", host=HOST, port=0, dashboard=False) as scheduler:
        for _ in range(2):
            addresses.put(scheduler.address)
        async with Client(scheduler.address, asynchronous=True) as client:
            await client.wait_for_workers(2)
            first, second = scheduler.workers
            block = client.submit(make_block, workers=[first])
            is_equal = client.submit(
                lambda block: np.array_equal(block.T, make_block().T), block, workers=[second]
            )
            report = {"is_equal": await is_equal, "workers": await client.run(describe)}
    print(json.dumps(report))


def main():
    # Each process would import these to report their versions, which the job does not need.
    sys.modules.update(pandas=None, pyarrow=None)
    dask.config.set(
        {
            "distributed.admin.tick.limit": "1h",
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
            "distributed.worker.profile.enabled": False,
            "temporary-directory": sys.argv[2],
        }
    )
    context = multiprocessing.get_context("fork")
    addresses = context.SimpleQueue()
    workers = [context.Process(target=run_worker, args=(uid, addresses)) for uid in (60001, 60002)]
    for worker in workers:
        worker.start()
    become_user(60000)
    asyncio.run(run_job(addresses))
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
