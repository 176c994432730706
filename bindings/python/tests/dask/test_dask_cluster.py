"""Clusters of worker processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request

import dask.array as da
import dask.config
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, wait
from support import PATIENCE, eventually


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            protocol="ringway://",
            n_workers=2,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def bytes_fetched(client):
    def total(dask_worker):
        return sum(transfer["total"] for transfer in dask_worker.transfer_incoming_log)

    return sum(client.run(total).values())


def backends(client):
    def of_server(dask_worker):
        return {comm.extra_info["backend"] for comm in dask_worker._comms}

    return set().union(*client.run(of_server).values())


def check_transpose(client):
    """Each block of the result needs a block from the other worker."""
    first, second = client.nthreads()
    whole = np.random.default_rng(1).random((1200, 1200))
    rows = [
        client.scatter(half, workers=[worker], hash=False)
        for half, worker in zip(np.split(whole, 2), (first, second), strict=True)
    ]
    x = da.concatenate([da.from_delayed(row, (600, 1200), float) for row in rows]).rechunk(600)
    before = bytes_fetched(client)
    np.testing.assert_array_equal((x + x.T).compute(), whole + whole.T)
    assert bytes_fetched(client) - before >= whole.nbytes // 4


def test_an_array_is_transposed(client):
    check_transpose(client)
    assert backends(client) == {"shm"}


@pytest.mark.parametrize("method", ["p2p", "tasks"])
def test_a_dataframe_is_shuffled(client, method):
    values = np.arange(50_000)
    frame = pd.DataFrame({"key": values * 7919 % 101, "value": values, "text": values.astype(str)})
    shuffled = dd.from_pandas(frame, npartitions=6).shuffle("key", shuffle_method=method)
    parts = client.gather(client.compute(shuffled.to_delayed()))
    assert sum(part["key"].nunique() for part in parts) == 101
    together = pd.concat(parts).sort_values("value").reset_index(drop=True)
    pd.testing.assert_frame_equal(together, frame, check_dtype=False)


@pytest.mark.parametrize("direct", [False, True])
def test_data_is_scattered_and_gathered(client, direct):
    def increment_in_place(array):
        array += 1
        return array

    array = np.arange(3 << 20)
    future, small = client.scatter([array, {"a": b"b"}], direct=direct, broadcast=True, hash=False)
    assert client.gather(small, direct=direct) == {"a": b"b"}
    result = client.gather(client.submit(increment_in_place, future), direct=direct)
    np.testing.assert_array_equal(result, array + 1)


def test_the_dashboards_server_answers(client):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(client.dashboard_link.replace("status", "json/counts.json")) as response:
        assert json.load(response)["workers"] == 2


def test_a_worker_is_killed_while_it_sends(client):
    def die_during_next_large_send():
        from ringway.aio import Connection

        send, sizes = Connection.send, []

        async def send_and_die(connection, parts, timeout):
            await send(connection, parts, timeout)
            sizes.append(sum(map(len, parts)))
            if sum(sizes) > 16 << 20:
                os.kill(os.getpid(), signal.SIGKILL)

        Connection.send = send_and_die

    victim, survivor = client.nthreads()
    on_victim = {"workers": [victim], "allow_other_workers": True}
    fetched = client.submit(np.arange, 1 << 20, **on_victim)
    kept = client.submit(lambda array: array, fetched, workers=[survivor])
    large = client.submit(np.arange, 8 << 20, **on_victim)
    wait([kept, large])
    assert client.who_has([large])[large.key] == (victim,)
    client.run(die_during_next_large_send, workers=[victim])

    total = client.submit(np.sum, large, workers=[survivor])
    assert total.result(PATIENCE) == np.arange(8 << 20).sum()
    np.testing.assert_array_equal(kept.result(), np.arange(1 << 20))
    eventually(lambda: len(client.nthreads().keys() - {victim}) == 2)
    check_transpose(client)


@contextlib.contextmanager
def dask_command(*arguments, **options):
    with subprocess.Popen([sys.executable, "-m", "dask", *arguments], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_the_dask_command_makes_a_cluster_with_a_secret(tmp_path):
    secret = "sixteen or more bytes"
    environment = {**os.environ, "DASK_DISTRIBUTED__COMM__RINGWAY__SECRET": secret}
    options = {"env": environment, "cwd": tmp_path}
    common = ["--scheduler-file", str(tmp_path / "scheduler.json"), "--no-dashboard"]
    address = ["--protocol", "ringway", "--host", "127.0.0.1", "--port", "0"]
    with (
        dask_command("scheduler", *address, *common, **options),
        dask_command("worker", "--nthreads", "1", *common, **options) as worker,
        dask.config.set({"distributed.comm.ringway.secret": secret}),
        Client(scheduler_file=common[1], set_as_default=False) as client,
    ):
        assert client.submit(sum, [1, 2]).result(PATIENCE) == 3
        assert [each.split(":")[0] for each in client.nthreads()] == ["ringway"]
        assert backends(client) == {"shm"}
        client.shutdown()
        assert worker.wait(PATIENCE) == 0
