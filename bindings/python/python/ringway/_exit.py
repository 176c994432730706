"""What happens to open connections when Python exits.

After a normal exit the native module ends them in order, and waits for their messages to be
delivered. This module adds two cases: an uncaught exception, and a child of `multiprocessing`,
which leaves by `os._exit`.
"""

import atexit
import multiprocessing.util
import sys
import threading

from . import _native
from ._errors import is_failure

# Lower than any of the standard library's, so that it runs last.
_EXIT_PRIORITY = -1000


def install_hooks() -> None:
    atexit.register(_abort_after_crash)
    _add_finalizer(_native)
    # A new child forgets its parent's finalizers.
    multiprocessing.util.register_after_fork(_native, _add_finalizer)


def _add_finalizer(_: object) -> None:
    multiprocessing.util.Finalize(None, _leave_child, exitpriority=_EXIT_PRIORITY)


def _abort_after_crash() -> None:
    """Keeps peers from mistaking a stream that an exception has cut short for a complete one."""
    is_interactive = hasattr(sys, "ps1")
    if not is_interactive and is_failure(getattr(sys, "last_type", None)):
        _native.end_all(True)


def _leave_child() -> None:
    if multiprocessing.parent_process() is None:
        return
    has_failed = is_failure(sys.exc_info()[0])
    if _other_threads():
        # The child waits for its threads after this, and so for this one too.
        threading.Thread(target=_end_last, args=(has_failed,), name="ringway-exit").start()
    else:
        _end_last(has_failed)


def _other_threads() -> list[threading.Thread]:
    current = threading.current_thread()
    threads = threading.enumerate()
    return [each for each in threads if each is not current and not each.daemon and each.is_alive()]


def _end_last(has_failed: bool) -> None:
    while threads := _other_threads():
        threads[0].join()
    _native.end_all(has_failed)
    _native.prepare_exit()
