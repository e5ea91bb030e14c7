"""The global random generators of this process: Python's, NumPy's and the frameworks'."""

import contextlib
import importlib
import random
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from dualutils._core import validation
from dualutils._core.arrays import convert
from dualutils._core.backends import BACKENDS, chosen_backend, load_hooks


class Seeding(Protocol):
    """A backend's `seeding` module. States hold only NumPy arrays and Python values."""

    def seed(self, value: int) -> None: ...

    def make_deterministic(self) -> None: ...

    def loader_seed(self) -> int | None:
        """The seed that the framework's data loader gave this worker, if it has a loader."""

    def get_state(self) -> Any:
        """None if the framework has no global generator."""

    def set_state(self, state: Any) -> None: ...


def _hooks(name: str) -> Seeding:
    hooks: Seeding = load_hooks(name, "seeding")
    return hooks


def _in_use() -> dict[str, Seeding]:
    chosen = chosen_backend()
    return {name: _hooks(name) for name in BACKENDS if name == chosen or sys.modules.get(name)}


def seed_everything(seed: int, *, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch on every device.

    It imports no framework: one that is imported later is seeded then.
    JAX has no global generator: pass the seed to `jax.random.key`.

    Args:
        seed: An integer in [0, 2**32).
        deterministic: Also make torch and XLA use only kernels that repeat exactly. False leaves
            those settings alone.

    Raises:
        RuntimeError: If `deterministic` comes too late, since JAX has started a GPU.

    >>> seed_everything(0)
    >>> round(random.random(), 4)
    0.8444
    """
    seed = validation.integer("seed", seed, minimum=0)
    if seed >= 2**32:
        raise ValueError(f"seed must be below 2**32, got {seed}")
    deterministic = validation.flag("deterministic", deterministic)
    random.seed(seed)
    for name in _in_use():
        _seed(name, seed, deterministic)
    for name in set(BACKENDS) - _in_use().keys():
        _late_imports.seed_later(name, seed, deterministic)


def _seed(name: str, seed: int, deterministic: bool) -> None:
    # Not `load_hooks`: the backend may itself be the importer, and only half loaded.
    hooks: Seeding = importlib.import_module(f"dualutils_{name}.seeding")
    hooks.seed(seed)
    if deterministic:
        hooks.make_deterministic()


class _LateImports:
    """An import finder that seeds a framework as soon as its import has finished."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[int, bool]] = {}

    def seed_later(self, name: str, seed: int, deterministic: bool) -> None:
        self._waiting[name] = seed, deterministic or self._waiting.get(name, (0, False))[1]
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_seed(module: ModuleType) -> None:
                run(module)
                if module.__name__ in self._waiting:
                    _seed(module.__name__, *self._waiting.pop(module.__name__))

            loader.exec_module = run_and_seed
        return spec


_late_imports = _LateImports()


def worker_init_fn(worker_id: int) -> None:
    """For `DataLoader(worker_init_fn=...)`: seed Python and NumPy anew in each worker and epoch.

    Both get `torch.initial_seed() % 2**30 + worker_id`.

    Args:
        worker_id: The worker's number, which the DataLoader passes.
    """
    worker_id = validation.integer("worker_id", worker_id, minimum=0)
    seeds = [seed for hooks in _in_use().values() if (seed := hooks.loader_seed()) is not None]
    if not seeds:
        raise RuntimeError("worker_init_fn is for torch's DataLoader, but torch is not imported")
    seed = seeds[0] % 2**30 + worker_id
    random.seed(seed)
    _hooks("numpy").seed(seed)


def rng_state() -> dict[str, Any]:
    """The state of every generator that `seed_everything` seeds, as a tree that can be saved.

    Returns:
        A dict of NumPy arrays and Python values, for `set_rng_state`. Each process has its own.

    >>> state = rng_state()
    >>> first = random.random()
    >>> set_rng_state(state)
    >>> random.random() == first
    True
    """
    version, words, spare = random.getstate()
    # The spare normal is a flag and a value, so that one state can be the `like=` of any other.
    python = {
        "version": version,
        "words": np.array(words, np.uint32),
        "has_gauss": spare is not None,
        "gauss": 0.0 if spare is None else spare,
    }
    states = {name: hooks.get_state() for name, hooks in _in_use().items()}
    return {"python": python} | {name: state for name, state in states.items() if state is not None}


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Put every generator back as it was.

    Args:
        state: What `rng_state` returned. Its arrays may be on any backend.

    Raises:
        ValueError: If it is no such state. No generator has then changed.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be what rng_state() returned, got {type(state).__name__}")
    if not {"python", "numpy"} <= state.keys() <= {"python", *BACKENDS}:
        raise ValueError(f"state must be what rng_state() returned, got the keys {list(state)}")
    frameworks = {}
    for name in state.keys() - {"python"}:
        # Nothing can draw from a framework that is not installed.
        with contextlib.suppress(ModuleNotFoundError):
            frameworks[name] = _hooks(name)
    before = rng_state()
    try:
        _restore(convert(state, "numpy"), frameworks)
    except (LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        _restore(before, frameworks)
        raise ValueError(f"state must be what rng_state() returned: {error!r}") from error


def _restore(state: Mapping[str, Any], frameworks: Mapping[str, Seeding]) -> None:
    python = state["python"]
    spare = python["gauss"] if python["has_gauss"] else None
    random.setstate((python["version"], tuple(map(int, python["words"])), spare))
    for name, hooks in frameworks.items():
        hooks.set_state(state.get(name))
