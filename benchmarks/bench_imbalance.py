"""FDS and LDS against their floors."""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

import dualutils as du
from harness import Call, Row, compare, place

ROWS, WIDTH, BINS, LABELS = 256, 2048, 100, 1_000_000
EDGES, WINDOW = np.arange(BINS + 1), du.imbalance.kernel_window()
FDS = du.imbalance.FDS(EDGES, WINDOW)


def make_batch(rows: int, backend: str, device: str) -> Any:
    rng = np.random.default_rng(0)
    batch = rng.random((rows, WIDTH), np.float32), BINS * rng.random(rows, np.float32)
    return place(batch, backend, device)


def with_backward(backend: str, forward: Callable[..., Any], x: Any, *others: Any) -> Call:
    """A call that computes `forward(x, *others)` and pulls a gradient back to `x`."""
    upstream = x + 1
    if backend == "torch":
        x = x.detach().requires_grad_()
        return lambda: torch.autograd.grad(forward(x, *others), x, upstream)

    @jax.jit
    def both_ways(upstream: Any, x: Any, *others: Any) -> Any:
        result, pull_back = jax.vjp(lambda x: forward(x, *others), x)
        return result, pull_back(upstream)

    return functools.partial(both_ways, upstream, x, *others)


def apply_row(backend: str, device: str) -> Row:
    def ours(rows: int) -> Call:
        features, labels = make_batch(rows, backend, device)
        state = FDS.end_epoch(FDS.observe(FDS.init(WIDTH), features, labels))
        return with_backward(backend, lambda x, y, s: FDS.apply(s, x, y), features, labels, state)

    def multiply_add(x: Any, scale: Any, shift: Any) -> Any:
        return torch.addcmul(shift, x, scale) if backend == "torch" else x * scale + shift

    x, _ = make_batch(ROWS, backend, device)
    return compare(
        f"FDS.apply and backward, {ROWS} x {WIDTH}",
        backend,
        ours(ROWS),
        {"multiply-add and backward": with_backward(backend, multiply_add, x, x + 1, x + 2)},
        tenfold=ours(10 * ROWS),
        at_most=2.5,
    )


class Observer:
    """Observes one batch over and over, as an epoch would."""

    def __init__(self, rows: int, backend: str, device: str, bins: int = BINS) -> None:
        self.fds = du.imbalance.FDS(np.linspace(0, BINS, bins + 1), WINDOW)
        self.batch = make_batch(rows, backend, device)
        self.state = self.fds.init(WIDTH, like=self.batch[0])

    def __call__(self) -> Any:
        self.state = self.fds.observe(self.state, *self.batch, donate=True)
        return self.state.squares


def live_bytes(backend: str) -> int:
    """The size of every array in the process, so that one kept outside the state would show."""
    gc.collect()
    if backend == "jax":
        return sum(x.nbytes for x in jax.live_arrays())
    return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor)


def memory_row(backend: str, device: str) -> Row:
    before = live_bytes(backend)
    observer = Observer(ROWS, backend, device)
    observer()
    first = live_bytes(backend) - before
    for _ in range(199):
        observer()
    last = live_bytes(backend) - before
    return Row(
        "FDS.observe, memory after 200 batches", backend, last, "after 1", first, 1, unit="B"
    )


def observe_rows(backend: str, device: str) -> Iterator[Row]:
    # Both sizes are too large for the cache, or this would measure leaving it.
    small, large = 10 * ROWS, 40 * ROWS
    yield compare(
        f"FDS.observe, {large} rows",
        backend,
        Observer(large, backend, device),
        {f"on {small} rows": Observer(small, backend, device)},
        at_most=1.25 * large / small,
        rounds=7,
    )
    observer = Observer(ROWS, backend, device)
    x, _ = observer.batch
    variance = jax.jit(jax.numpy.var, static_argnums=1) if backend == "jax" else torch.var
    yield compare(
        f"FDS.observe, {ROWS} x {WIDTH}",
        backend,
        observer,
        {"variance without bins": lambda: variance(x, 0)},
        tenfold=Observer(10 * ROWS, backend, device),
        at_most=2,
    )
    yield compare(
        "FDS.observe, 64 rows, 5,000 bins",
        backend,
        Observer(64, backend, device, bins=5000),
        {"in 100 bins": Observer(64, backend, device)},
        at_most=1.5,
    )


def lds_row(backend: str, device: str) -> Row:
    many = BINS * np.random.default_rng(0).beta(2, 5, 10 * LABELS).astype(np.float32)
    labels, edges = many[:LABELS], EDGES.astype(np.float32)
    weigh = functools.partial(du.imbalance.lds_weights, edges=EDGES, window=WINDOW)
    return compare(
        "lds_weights, 1M labels",
        backend,
        functools.partial(weigh, place(labels, backend, device)),
        {"searchsorted and bincount": lambda: np.bincount(np.searchsorted(edges, labels, "right"))},
        tenfold=functools.partial(weigh, place(many, backend, device)),
        at_most=3,
        rounds=7,
    )


def rows(device: str) -> Iterator[Row]:
    for backend in ("torch", "jax"):
        yield apply_row(backend, device)
        yield from observe_rows(backend, device)
        yield memory_row(backend, device)
        yield lds_row(backend, device)
