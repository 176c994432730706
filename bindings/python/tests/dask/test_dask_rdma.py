"""One small job over RDMA. This file does not import Dask, which takes long in the guest."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from support import PATIENCE, cannot_run


@pytest.mark.rdma
def test_workers_exchange_more_than_they_may_lock():
    if "RINGWAY_TEST_RDMA" not in os.environ or os.getuid() != 0:
        cannot_run("needs an RDMA device, and root to change users: run scripts/test")
    job = Path(__file__).with_name("rdma_job.py")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        command = [sys.executable, job, os.environ["RINGWAY_TEST_RDMA"], folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as process:
            try:
                output, _ = process.communicate(timeout=4 * PATIENCE)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    report = json.loads(output)
    workers = report["workers"].values()
    assert report["is_equal"]
    assert sum(worker["fetched"] for worker in workers) > 8 << 20
    assert [set(worker["backends"]) for worker in workers] == [{"rdma"}, {"rdma"}]
