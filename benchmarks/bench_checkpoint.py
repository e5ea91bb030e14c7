"""Saving and loading 400 MB, with checksums, against torch.save with fsync and torch.load.

For a background save, the time is how long the call holds up the loop. Files go to the temporary
folder (set TMPDIR to measure another disk), and loads find them in the page cache.
"""

import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dualutils as du
import harness

ROUNDS = 5
LARGE = (100, 10**6)

Start = Callable[[Path], Callable[[], object]]
"""Starts a save to a new path, and returns the call that waits for its end."""


def make_tree(backend: str, device: str, arrays: int, size: int) -> dict[str, Any]:
    values = np.random.default_rng(0).random(size, np.float32)
    return {f"layer{i}.weight": harness.place(values + i, backend, device) for i in range(arrays)}


def torch_save(tree: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        torch.save(tree, file)
        file.flush()
        os.fsync(file.fileno())


def time_rows(
    label: str, backend: str, device: str, shape: tuple[int, int], at_most: float | None = None
) -> Iterator[harness.Row]:
    tree, tensors = make_tree(backend, device, *shape), make_tree("torch", device, *shape)
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.safetensors"), Path(folder, "theirs.pt")
        yield harness.compare(
            f"checkpoint.save, {label}",
            backend,
            lambda: du.checkpoint.save(ours, tree),
            {"torch.save + fsync": lambda: torch_save(tensors, theirs)},
            at_most=at_most,
            rounds=ROUNDS,
        )
        yield harness.compare(
            f"checkpoint.load, {label}",
            backend,
            lambda: du.checkpoint.load(ours, like=None if device == "cpu" else tree),
            {"torch.load": lambda: torch.load(theirs)},
            at_most=at_most,
            rounds=2 * ROUNDS,
        )


def blocked_seconds(starts: dict[str, Start]) -> dict[str, float]:
    """The median time in each call. Every write ends before the next call is timed."""
    times: dict[str, list[float]] = {name: [] for name in starts}
    for _, (name, start) in itertools.product(range(1 + ROUNDS), starts.items()):
        with tempfile.TemporaryDirectory() as folder:
            before = time.perf_counter()
            finish = start(Path(folder, "checkpoint"))
            times[name].append(time.perf_counter() - before)
            finish()
            del finish
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def peer_of(backend: str, tree: dict[str, Any]) -> tuple[str, Start]:
    if backend == "torch":
        import torch.distributed.checkpoint as dcp

        warnings.filterwarnings("ignore", "torch.distributed is")
        return "dcp.async_save", lambda path: dcp.async_save(tree, checkpoint_id=path).result

    import orbax.checkpoint as ocp

    checkpointer = ocp.StandardCheckpointer()

    def start(path: Path) -> Callable[[], object]:
        checkpointer.save(path, tree)
        return checkpointer.wait_until_finished

    return "Orbax, asynchronous", start


def background_rows(backend: str, device: str) -> Iterator[harness.Row]:
    tree = make_tree(backend, device, *LARGE)

    def copy(_: Path) -> Callable[[], object]:
        if backend == "torch":
            return [x.to("cpu", copy=True) for x in tree.values()].clear
        # On a GPU, an array keeps its first host copy, so each round needs a new array.
        return [np.array(x if device == "cpu" else x.copy()) for x in tree.values()].clear

    peer, start_peer = peer_of(backend, tree)
    times = blocked_seconds(
        {
            "ours": lambda path: du.checkpoint.save(path, tree, wait=False).result,
            "copy": copy,
            "peer": start_peer,
        }
    )
    name = "checkpoint.save(wait=False), 400 MB, time blocked"
    yield harness.Row(name, backend, times["ours"], "one copy", times["copy"], at_most=1.5)
    yield harness.Row(name, backend, times["ours"], peer, times["peer"])


def part_rows() -> Iterator[harness.Row]:
    arrays = list(make_tree("torch", "cpu", *LARGE).values())
    with tempfile.TemporaryDirectory() as folder:
        whole, part = Path(folder, "whole"), Path(folder, "part")
        du.checkpoint.save(whole, {"ema": arrays[:10], "rest": arrays[10:]})
        du.checkpoint.save(part, {"ema": arrays[:10]})
        yield harness.compare(
            "checkpoint.load(only=), 40 of 400 MB",
            "torch",
            lambda: du.checkpoint.load(whole, only=["ema"]),
            {"a file of just those 40 MB": lambda: du.checkpoint.load(part)},
            tenfold=lambda: du.checkpoint.load(whole),
            at_most=1.5,
        )


def peak_bytes() -> int:
    scale = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * scale


def extra_memory(backend: str, device: str) -> int:
    """How far a save raises the peak memory of a process that has only built the tree."""
    tree = make_tree(backend, device, *LARGE)
    harness.wait(tree)
    before = peak_bytes()
    with tempfile.TemporaryDirectory() as folder:
        du.checkpoint.save(Path(folder, "ours.safetensors"), tree)
    return peak_bytes() - before


def rows(device: str) -> Iterator[harness.Row]:
    # First, and each in a new process: a peak never falls, and a child inherits its parent's.
    for backend in ("torch", "jax"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            extra = pool.submit(extra_memory, backend, device).result()
        name = "checkpoint.save, 400 MB, extra memory"
        yield harness.Row(name, backend, extra, "one copy", 400e6, at_most=1, unit="B")
    for backend in ("torch", "jax"):
        yield from time_rows("400 MB in 100 arrays", backend, device, LARGE, at_most=1.5)
        yield from background_rows(backend, device)
    yield from part_rows()
    yield from time_rows("8 MB in 2,000 arrays", "torch", device, (2000, 1000))
