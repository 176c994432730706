"""Copying bytes without holding up the threads that run tasks."""

import importlib.util

# Up to this many bytes take less time to copy than getting the GIL back may take.
_MAX_QUICK_COPY = 256 << 10

_HAS_NUMPY = importlib.util.find_spec("numpy") is not None


def copy(source: memoryview, target: memoryview) -> None:
    """A `memoryview` copies with the GIL held, so a long copy is left to NumPy if that is there."""
    if len(source) <= _MAX_QUICK_COPY or not _HAS_NUMPY:
        target[:] = source
        return
    import numpy

    numpy.copyto(numpy.frombuffer(target, numpy.uint8), numpy.frombuffer(source, numpy.uint8))
