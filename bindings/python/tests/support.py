"""What several test files use."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest
from peer import pattern as pattern

HOST_ADDRESSES = {"shm": "shm://", "tcp": "tcp://127.0.0.1:0"}
REPOSITORY = Path(__file__).parents[3]

# Only a hang takes this many seconds, on a busy emulated machine too.
PATIENCE = 60


def cannot_run(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def in_thread(function, *args, **kwargs):
    """Starts a call on a thread that does not hold up the exit, and gives its future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def fill(conn, message=bytes(1000)):
    """Sends until the connection stays full, and returns how many messages that took."""
    count = 0
    with contextlib.suppress(TimeoutError):
        while True:
            conn.send(message, timeout=0.1)
            count += 1
    return count


@contextlib.contextmanager
def python(program, *args):
    """Runs a file or a text in another interpreter, which is killed if it outlives the block."""
    source = [program] if isinstance(program, Path) else ["-c", textwrap.dedent(program)]
    command = [sys.executable, *source, *args]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process, status=0):
    """Waits for a process from `python`, which must have printed no error unless it has failed."""
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, errors
    assert status != 0 or errors == ""
    return output


def manual_programs(page):
    text = (REPOSITORY / page).read_text()
    programs = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert programs
    return programs
