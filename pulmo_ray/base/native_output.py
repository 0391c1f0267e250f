"""Catch what native libraries print, which bypasses `sys.stdout` and `logging`."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None)


@contextmanager
def capture_native_output() -> Iterator[bytearray]:
    """Divert the process's stdout and stderr. The buffer holds what was written once the block has ended."""
    heard = bytearray()
    sys.stdout.flush()
    _LIBC.fflush(None)
    # Capturing must not fail for a full disk, so memory is used where the system offers it.
    with (
        open(os.memfd_create("capture_native_output"), "rb")
        if sys.platform == "linux"
        else tempfile.TemporaryFile() as sink
    ):
        saved = {stream: os.dup(stream) for stream in (1, 2)}
        try:
            for stream in saved:
                os.dup2(sink.fileno(), stream)
            yield heard
        finally:
            _LIBC.fflush(None)  # C buffers its stdout.
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
            sink.seek(0)
            heard += sink.read()
