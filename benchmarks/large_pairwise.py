"""PRDC and KID in time and memory: `python benchmarks/large_pairwise.py 50000 torch`.

It takes minutes at that size, so `run.py` leaves it out. The floor is the time of the matrix
products alone, from a sample of them that is timed before and after. Memory is the rise of the
process's resident size over what it holds with the features loaded, or on CUDA that of the device.
"""

import argparse
import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dualutils as du
import harness
from dualutils._core.backends import BACKENDS, load_backend
from dualutils._core.terminal import format_table

DIM = 2048
SAMPLE_ROWS = 2048


def features(count: int, seed: int) -> NDArray[np.float32]:
    """Like a network's: not negative, and near a space of few dimensions."""
    mixing = np.random.default_rng(0).standard_normal((64, DIM), np.float32) / 8
    codes = np.random.default_rng(seed).standard_normal((count, 64), np.float32)
    rows = codes @ mixing
    return np.maximum(rows, 0, out=rows)


def seconds_per_pair(backend: str, device: str) -> float:
    a, b = harness.place([features(SAMPLE_ROWS, 1), features(SAMPLE_ROWS, 2).T], backend, device)
    matmul = load_backend(backend).matmul
    return harness.measure({"floor": lambda: matmul(a, b)}, rounds=5)["floor"] / SAMPLE_ROWS**2


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def time_and_memory(call: Callable[[], Any], backend: str, device: str) -> tuple[Any, float, float]:
    """The result, the seconds and the extra bytes. JAX keeps no peak for a device that resets."""
    if device == "cpu":
        ctypes.CDLL(None).malloc_trim(0)  # Or earlier calls' freed memory would hide this one's.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_bytes("VmRSS")
    elif backend == "torch":
        import torch

        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    if device == "cpu":
        return result, seconds, resident_bytes("VmHWM") - before
    peak = torch.cuda.max_memory_allocated() - before if backend == "torch" else float("nan")
    return result, seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description="Time PRDC and KID on large sets. Needs Linux.")
    parser.add_argument("size", type=int, help=f"the rows in each set, of {DIM} features")
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--all-rows", action="store_true", help="also KID with subset_size=None")
    arguments = parser.parse_args()
    size, backend, device = arguments.size, arguments.backend, arguments.device
    harness.restart_with_settings(device)

    real, fake = (harness.place(features(size, seed), backend, device) for seed in (1, 2))
    harness.wait([real, fake])
    kid, prdc = du.generative.kernel_distance, du.generative.prdc
    # Two sets of n have n² pairs between them, and as many again within them.
    calls: dict[str, tuple[Callable[[], Any], int]] = {
        "prdc": (lambda: prdc(real, fake), 2 * size**2),
        "kernel_distance": (lambda: kid(real, fake), 2 * 1000**2 * 100),
    }
    if arguments.all_rows:
        calls["kernel_distance, all rows"] = lambda: kid(real, fake, subset_size=None), 2 * size**2
    rows = []
    for name, (call, pairs) in calls.items():
        rate = seconds_per_pair(backend, device)
        result, seconds, memory = time_and_memory(call, backend, device)
        floor = pairs * (rate + seconds_per_pair(backend, device)) / 2
        times = [f"{seconds:.3g} s", f"{floor:.3g} s", f"{seconds / floor:.2f}x"]
        rows.append([name, *times, f"{memory / 1e6:.0f} MB", " ".join(f"{x:.4g}" for x in result)])
    print(f"Two sets of {size:,} x {DIM:,} ({4 * size * DIM / 1e6:.0f} MB each), {backend}")
    print(format_table(["Call", "Time", "Floor", "Ratio", "Extra memory", "Result"], rows))


if __name__ == "__main__":
    main()
