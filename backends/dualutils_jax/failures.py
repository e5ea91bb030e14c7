"""Ending the whole job soon after one of its processes raises.

Left to itself, that process would wait at JAX's shutdown barrier, and the others in their next
collective, until the timeout.
"""

import atexit
import contextlib
import os
import sys
import threading

import jax

from dualutils_jax import versions

# Time for ranks that fail together to print their errors and exit in good order.
GRACE_SECONDS = 5.0
_POLL_SECONDS = 1.0
_NOTES = "dualutils/failed"


class Watcher:
    """A thread that ends this process if it, or another rank, has raised and is still waiting."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._failure: str | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="dualutils-watcher", daemon=True)
        self._thread.start()
        # This runs before JAX's own handler, which was registered earlier.
        atexit.register(self._at_exit)

    def stop(self) -> None:
        atexit.unregister(self._at_exit)
        self._stopping.set()
        self._thread.join(GRACE_SECONDS)

    def _at_exit(self) -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if not isinstance(error, Exception):
            self.stop()
            return
        self._failure = f"rank {self._rank} raised {type(error).__name__}: {str(error)[:500]}"
        with contextlib.suppress(Exception):  # Without the store, the heartbeat tells the others.
            versions.coordinator().key_value_set(f"{_NOTES}/{self._rank}", self._failure)

    def _watch(self) -> None:
        while not (failure := self._failure or _reported_failure()):
            if self._stopping.wait(_POLL_SECONDS):
                return
        if self._stopping.wait(GRACE_SECONDS) or not jax.distributed.is_initialized():
            return
        with contextlib.suppress(OSError, ValueError):
            print(f"dualutils: ending rank {self._rank}, because {failure}", file=sys.stderr)
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(1)


def _reported_failure() -> str | None:
    with contextlib.suppress(Exception):
        for _, failure in versions.coordinator().key_value_dir_get(_NOTES):
            return str(failure)
    return None
