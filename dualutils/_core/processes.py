"""The running process group, and steps that all of its ranks pass or fail together.

A mismatch inside gloo or NCCL hangs or aborts. So each collective call opens with one message of
a fixed size, which carries the call's name, a digest of its layout and any local error.
"""

import builtins
import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dualutils._core.backends import imported_frameworks, load_hooks

OPENING_BYTES = 1024

Layout: TypeAlias = dict[str, str]
"""What every rank must agree on: a description of each leaf or setting, by name."""


class Group(Protocol):
    """A framework's process group: the `group` submodule of its backend."""

    def is_running(self) -> bool:
        """Never communicates, nor starts a device unless `discover` found a TPU."""

    def discover(self) -> None:
        """Look for a job that has no launcher, as a TPU pod's."""

    def start(self, rank: int, size: int, local_rank: int, url: str, timeout: float) -> None: ...

    def stop(self) -> None: ...

    def rank(self) -> int: ...

    def size(self) -> int: ...

    def all_gather_bytes(self, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """A row for each rank. Every rank sends as many bytes."""

    def broadcast_bytes(self, data: NDArray[np.uint8], root: int) -> NDArray[np.uint8]:
        """The root's bytes. Other ranks pass a scratch buffer of the same length."""

    def start_max(self, values: NDArray[np.int32]) -> Callable[[], NDArray[np.int32]]:
        """Begin to find each element's maximum over the ranks. Only the result's call waits."""


@functools.cache
def group_of(framework: str) -> Group:
    group: Group = load_hooks(framework, "group")
    return group


def running() -> Group | None:
    """The group in use: torch's if both frameworks have one."""
    for group in map(group_of, imported_frameworks()):
        if group.is_running():
            return group
    return None


@dataclass
class Meeting:
    """What this rank tells the others at the end of a block, and then what they all said."""

    layout: Layout = field(default_factory=dict)
    note: Any = None  # Anything that JSON can hold.
    notes: list[Any] = field(default_factory=list)  # Every rank's, in order.


@contextlib.contextmanager
def failing_together(call: str, collective: bool = True) -> Iterator[Meeting]:
    """A block at whose end all ranks meet. An error in it, on any rank, is raised on all.

    So is a difference in `call` or in the meeting's layout. Unless `collective`, or with one
    process, nothing communicates.
    """
    meeting, group = Meeting(), running() if collective else None
    if group is None or group.size() == 1:
        yield meeting
        meeting.notes = [meeting.note]
        return
    try:
        yield meeting
    except Exception as error:  # An interrupt must not wait for anyone.
        shared = _first_failure(_exchange(group, _describe_error(call, error)))
        if shared is None or type(error).__module__ != "builtins":
            raise  # The others could not rebuild this class, but its own rank may catch it.
        raise shared from error
    layout = repr(sorted(meeting.layout.items())).encode()
    digest = hashlib.blake2b(layout, digest_size=16).hexdigest()
    messages = _exchange(group, {"call": call, "layout": digest, "note": meeting.note})
    if (shared := _first_failure(messages)) is not None:
        raise shared
    for rank, message in enumerate(messages):
        if message["call"] != messages[0]["call"]:
            raise ValueError(
                f"rank 0 called {messages[0]['call']} while rank {rank} called {message['call']}; "
                "every rank must make the same collective calls in the same order"
            )
    if any(message["layout"] != digest for message in messages):
        difference = _first_difference(_exchange(group, meeting.layout))
        raise ValueError(f"ranks disagree in {call}: {difference}")
    meeting.notes = [message["note"] for message in messages]


def _describe_error(call: str, error: Exception) -> dict[str, Any]:
    # The nearest built-in class, so that one `except` clause acts alike on every rank.
    bases = [base for base in type(error).__mro__ if base.__module__ == "builtins"]
    kind = next(base for base in bases if not issubclass(base, (UnicodeError, BaseExceptionGroup)))
    name = "" if kind is type(error) else f"{type(error).__name__}: "
    return {
        "call": call,
        "error": kind.__name__ if issubclass(kind, Exception) else "Exception",
        "errno": error.errno if isinstance(error, OSError) else None,
        "text": f"{name}{error}",
    }


def _first_failure(messages: list[Any]) -> Exception | None:
    for rank, message in enumerate(messages):
        if "error" in message:
            text = f"{message['call']} failed on rank {rank}: {message['text']}"
            kind: type[Exception] = getattr(builtins, message["error"])
            return kind(text) if message["errno"] is None else kind(message["errno"], text)
    return None


def _first_difference(layouts: list[Layout]) -> str:
    return next(
        f"{name} is {layouts[0].get(name, 'absent')} on rank 0 "
        f"but {layout.get(name, 'absent')} on rank {rank}"
        for rank, layout in enumerate(layouts)
        for name in sorted({*layouts[0], *layout})
        if layout.get(name) != layouts[0].get(name)
    )


def _exchange(group: Group, message: Any) -> list[Any]:
    text = json.dumps(message, separators=(",", ":")).encode()
    framed = len(text).to_bytes(8, "little") + text

    def send(size: int) -> list[bytes]:
        data = np.frombuffer(bytearray(framed[:size].ljust(size, b"\0")), np.uint8)
        return [row.tobytes() for row in group.all_gather_bytes(data)]

    rows = send(OPENING_BYTES)
    ends = [8 + int.from_bytes(row[:8], "little") for row in rows]
    if max(ends) > OPENING_BYTES:
        rows = send(1 << (max(ends) - 1).bit_length())
    return [json.loads(row[8:end]) for row, end in zip(rows, ends, strict=True)]
