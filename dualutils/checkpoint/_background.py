"""The one write that a process may have running in the background, and what became of it."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TextIO


class _Write(Future[Path]):
    """A future that knows whether its failure has been raised to anyone."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.was_raised = Path(os.path.realpath(path)), False
        self.folder = Path(os.path.realpath(path.parent))

    def result(self, timeout: float | None = None) -> Path:
        self.was_raised |= self.exception(timeout) is not None
        return super().result()


_latest: _Write | None = None
_starting = threading.RLock()


def start(path: Path, prepare: Callable[[], Callable[[], object]]) -> Future[Path]:
    """Call `prepare` here, then what it returns in a thread. The future's result is `path`."""
    global _latest
    with _starting:
        finish()  # Another thread may have started one since the caller looked.
        jobs, future = [prepare()], _Write(path)
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                jobs.pop()()  # Popped, so that the copy is freed before anyone is woken.
            except BaseException as error:
                _drop_local_variables(error)
                error.add_note(f"This is the failure of the background save of {path}.")
                future.set_exception(error)
            else:
                future.set_result(path)

        if threading.main_thread().is_alive():
            # Not a daemon, so the interpreter waits for it before it exits.
            threading.Thread(target=run, name="dualutils-save", daemon=False).start()
            _latest = future
        else:  # The interpreter is exiting, and may not wait for a thread or report its failure.
            run()
            future.result()
    return future


def _drop_local_variables(error: BaseException | None) -> None:
    """A traceback would keep the copy alive. On a full disk, closing the file raises a second."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def finish() -> None:
    """Wait for the pending write, and raise its failure unless that has been raised before."""
    if (write := _latest) is not None and not write.was_raised:
        write.result()


def wait_for(path: Path) -> None:
    """Wait if the pending write is to this file or into this folder. Never raises its failure."""
    write = _latest
    if write is not None and Path(os.path.realpath(path)) in (write.path, write.folder):
        write.exception()


@atexit.register
def _report_failure() -> None:
    try:
        finish()
    except Exception as error:
        print("dualutils: a checkpoint was not saved.", file=sys.stderr)
        traceback.print_exception(error)
        sys.stderr = _FailingExit(sys.stderr)


class _FailingExit:
    """Standard error, whose very last flush fails, which gives the exit status 120.

    An exit handler has no other way to set it but `os._exit`, which would skip the other handlers
    and lose what open files have buffered.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a checkpoint was not saved")


def _forget() -> None:
    global _latest, _starting
    _latest, _starting = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)  # The thread does not come along.
