"""Interleaved timing, and the table that every benchmark prints."""

import argparse
import importlib.util
import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Without these, glibc returns large blocks to the system and ratios swing fivefold.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": "1000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",  # The arenas of XLA's threads ignore the other two for large blocks.
}

Call = Callable[[], Any]


@dataclass(frozen=True)
class Row:
    """One measurement. Give `at_most` to bound ours / other, or `at_least` for other / ours."""

    name: str
    backend: str
    ours: float
    other_name: str
    other: float
    at_most: float | None = None
    at_least: float | None = None
    tenfold: float | None = None  # Our cost at ten times the size.
    unit: str = "s"  # Or "B" for bytes, "ops" for a count of operations, or a relative "error".

    @property
    def met(self) -> bool:
        if self.at_least is not None:
            return self.other / self.ours >= self.at_least
        return self.at_most is None or self.ours / self.other <= self.at_most

    def cells(self, targets: bool = True) -> list[str]:
        if self.at_least is not None:
            ratio, target = f"{self.other / self.ours:.2f}x faster", f">= {self.at_least:g}"
        else:
            ratio = f"{self.ours / self.other:.2f}x"
            target = "none" if self.at_most is None else f"<= {self.at_most:.3g}"
        cells = [
            self.name,
            self.backend,
            self._amount(self.ours),
            f"{self._amount(self.other)} {self.other_name}",
            ratio,
        ]
        internal = [
            target if self.met else f"{target} MISSED",
            "" if self.tenfold is None else self._amount(self.tenfold),
        ]
        return cells + internal * targets

    def _amount(self, value: float) -> str:
        if self.unit == "ops":
            return f"{value:g}"
        if self.unit == "error":
            return f"{value:.2%}"
        scales = [(1e6, "MB")] if self.unit == "B" else [(1, "s"), (1e-3, "ms"), (1e-6, "us")]
        scale, suffix = next((pair for pair in scales if value >= pair[0]), scales[-1])
        return f"{value / scale:.{3 if value / scale < 999.5 else 5}g} {suffix}"


def wait(result: Any) -> None:
    """Block until the device has finished, so that queued work is counted."""
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.synchronize()


def measure(
    calls: Mapping[str, Call], *, rounds: int = 15, seconds: float = 0.03
) -> dict[str, float]:
    """The median seconds per call. Calls take turns, so that noise reaches all of them alike.

    A turn repeats its call for about `seconds`. Each call returns the arrays that it computed.
    """

    def turn(call: Call, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, call in calls.items():
        turn(call, 1)  # Compiles.
        once = turn(call, 1)
        if once < seconds / 10:
            once = turn(call, 10)
        repeats[name] = max(1, round(seconds / once))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(turn(call, repeats[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def compare(
    name: str,
    backend: str,
    ours: Call,
    others: Mapping[str, Call],
    *,
    tenfold: Call | None = None,
    at_most: float | None = None,
    at_least: float | None = None,
    rounds: int = 15,
) -> Row:
    """Time `ours` against the fastest of `others`; `tenfold` is ours at ten times the size."""
    times = measure({"ours": ours, **others}, rounds=rounds)
    best = min(others, key=times.__getitem__)
    large = tenfold and measure({"ours": tenfold}, rounds=min(rounds, 5))["ours"]
    return Row(name, backend, times["ours"], best, times[best], at_most, at_least, large)


def place(values: Any, backend: str, device: str) -> Any:
    """NumPy values, or a tree of them, as `backend`'s arrays on "cpu" or "cuda"."""
    import dualutils as du
    from dualutils._core import trees

    arrays = du.convert(values, backend)
    if backend == "jax":
        import jax

        return jax.device_put(arrays, jax.local_devices(backend=device)[0])
    return trees.map_leaves(lambda _, x: x.to(device), arrays) if backend == "torch" else arrays


def timm_file(name: str) -> dict[str, Any]:
    """The names in one of timm's utility files. Importing timm itself needs torchvision."""
    spec = importlib.util.find_spec("timm")
    if spec is None or spec.origin is None:
        raise SystemExit("this benchmark needs timm; `make bench` installs it")
    return runpy.run_path(str(Path(spec.origin).parent / "utils" / f"{name}.py"))


def print_table(rows: Iterable[Row], *, targets: bool = True) -> None:
    header = ["Benchmark", "Backend", "Ours", "Peer or floor", "Ratio"]
    header += ["Target", "Ours at 10x"] * targets
    lines = [header, *(row.cells(targets) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")


def restart_with_settings(device: str) -> None:
    """The allocator reads its settings at start-up, so set them and start again."""
    wanted = {**ALLOCATOR, "JAX_PLATFORMS": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if any(os.environ.get(name) != value for name, value in wanted.items()):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **wanted})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time dualutils against its peers and floors.")
    parser.add_argument("topics", nargs="*", help="for example ema or tokens; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--manual", type=Path, help="also write the table, without targets, here")
    return parser.parse_args()
