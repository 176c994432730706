"""Deadlines, and pauses between attempts."""

import math
from collections.abc import Iterator
from datetime import timedelta
from time import monotonic

from ._types import Seconds

# How often a wait tries again if no descriptor tells when, as for memory of other connections.
RETRY_INTERVAL = 0.02


def to_seconds(time: Seconds) -> float:
    """Converts and checks `time` as the native module does."""
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    if not seconds >= 0:
        raise ValueError(f"a time must be zero or more seconds, and not {seconds}")
    return seconds


def to_deadline(timeout: Seconds | None) -> float:
    """When `timeout` ends, by `time.monotonic`."""
    return math.inf if timeout is None else monotonic() + to_seconds(timeout)


def pauses(timeout: Seconds | None) -> Iterator[float | None]:
    """For each attempt, how long to pause if it fails. `None` means that it is the last."""
    deadline = to_deadline(timeout)
    pause = 0.0002
    while (left := deadline - monotonic()) > 0:
        yield min(pause, left)
        pause = min(2 * pause, RETRY_INTERVAL)
    yield None
