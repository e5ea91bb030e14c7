"""An event file that is written at once, and whose failures never stop a run.

tensorboardX's own writer feeds a thread through a short queue. A kill loses what is buffered, and
when a write fails the thread dies and the caller waits for good. Only its encoders are used here.
"""

import contextlib
import io
import os
import platform
import struct
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from dualutils._core import validation

_SYNC_SECONDS = 5


class EventFile:
    """Opens a new file in `directory` at the first event, and again after `close`."""

    def __init__(self, directory: Path) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import masked_crc32c

        self._directory, self._event, self._checksum = directory, Event, masked_crc32c
        self._file: io.FileIO | None = None
        self._size = 0
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._start = SessionLog(status=SessionLog.START)

    def write(self, step: int, summary: Any, first_new_step: int | None) -> bool:
        """Whether the event was written. Earlier events from `first_new_step` on are hidden."""
        events = [{"step": step, "summary": summary}]
        if first_new_step is not None:
            # Twice, as TensorBoard takes the first marker that it sees for the run's own start.
            events[:0] = [{"step": first_new_step, "session_log": self._start}] * 2
        with self._lock:
            if self._size == 0:
                events.insert(0, {"file_version": "brain.Event:2"})
            try:
                self._append(b"".join(map(self._record, events)))
            except OSError as error:
                self._warn(error)
                return False
            if self._timer is None:  # On a network mount, other hosts see only what is synced.
                self._timer = threading.Timer(_SYNC_SECONDS, self.flush)
                self._timer.daemon = True
                self._timer.start()
        return True

    def flush(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, file = None, self._file
        try:
            with contextlib.suppress(ValueError):  # Closed meanwhile, and so synced.
                if file is not None:
                    os.fsync(file.fileno())
        except OSError as error:
            self._warn(error)

    def close(self) -> None:
        with self._lock:
            self.flush()
            file, self._file, self._size = self._file, None, 0
            with contextlib.suppress(OSError):
                if file is not None:
                    file.close()

    def _record(self, fields: dict[str, Any]) -> bytes:
        """An event in TFRecord framing: its length and its bytes, each with a checksum."""
        data: bytes = self._event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(data)), data
        return b"".join(part + struct.pack("<I", self._checksum(part)) for part in parts)

    def _append(self, data: bytes) -> None:
        file, written = self._file or self._open(), 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            try:  # Half a record would hide all the later ones from a reader.
                file.truncate(self._size)
            except OSError:
                self.close()
            raise
        self._size += len(data)

    def _open(self) -> io.FileIO:
        self._directory.mkdir(parents=True, exist_ok=True)
        now = time.time_ns()  # TensorBoard reads a run's files in the order of their names.
        name = f"events.out.tfevents.{now // 10**9}.{platform.node()}.{now}.{os.getpid()}"
        self._file = io.FileIO(self._directory / name, "a")
        weakref.finalize(self, self._file.close).atexit = False
        return self._file

    def _warn(self, error: OSError) -> None:
        validation.warn_once(
            ("events", self._directory, error.errno),
            f"TensorBoard events are being dropped until {self._directory} can be written: {error}",
        )
