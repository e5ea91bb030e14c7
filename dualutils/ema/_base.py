"""What the library's averages share: each moves by `e += weight * (p - e)` on a schedule."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from dualutils._core import trees, validation
from dualutils._core.backends import framework_of, load_backend
from dualutils._core.dispatch import decide, formula, require_device
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Tree

State = TypeVar("State")

# float32 rounds away a move below 6e-8 of the average, so this weight leaves a gap of 1%.
_SMALLEST_WEIGHT = 6e-6
_THINNED_WEIGHT = 1e-4
# Two Fibonacci numbers, the first a prime: the calls that they pick fall in with no cycle.
_PERIOD, _STRIDE = 28657, 17711


class Move(NamedTuple):
    """What one call does: the weight `1 - d` of each average, and whether they move at all."""

    weights: Sequence[float | Array]
    due: bool | Array


class ScheduledAverage(Generic[State]):
    """A subclass gives its state's class and `_move_at`."""

    every: int

    def init(self, params: Tree) -> State:
        """Start from a copy of the weights, on their devices and with their sharding.

        Args:
            params: Any tree of arrays. Floats are kept in float32 or wider.

        Returns:
            The state before the first `update`.
        """
        self._begin_run()
        leaves = trees.flatten(params)
        backend, natives = decide(_named("params", leaves))
        like = natives[0][1] if natives else None
        arrays = [_as_array(backend, "params", path, x, like) for path, x in leaves.items()]
        copies = [[start_average(backend, x) for x in arrays] for _ in range(self._count())]
        return self._state([trees.refill(params, copy) for copy in copies], backend.counter(0))

    def update(self, state: State, params: Tree, *, donate: bool = False) -> State:
        """Move the average toward the weights. Call it once after each optimiser step.

        Args:
            state: What `init` or the last `update` returned.
            params: The weights, with the paths and shapes that `init` saw. Integer, boolean and
                PRNG-key leaves are copied.
            donate: Reuse the memory of `state`, which must not be used again.

        Returns:
            The new state.
        """
        averages, step = self._open(state)
        new = trees.flatten(params)
        matches = [_match(trees.flatten(average), new) for average in averages]
        backend, first, _ = matches[0]
        step = backend.counter(step)
        weights, due = self._move(backend, step, first)
        moved = [
            trees.refill(average, backend.blend(ours, theirs, weight, due, donate))
            for average, (_, ours, theirs), weight in zip(averages, matches, weights, strict=True)
        ]
        return self._state(moved, step + 1)

    def _move(self, backend: Backend, step: Array, averages: Sequence[Array]) -> Move:
        """The move after `step` earlier calls, in Python numbers where `step` is free to read."""
        weight = self._constant_weight()
        may_stall = weight is None or 0 < weight < _SMALLEST_WEIGHT
        may_stall = may_stall and any(x.dtype == backend.xp.float32 for x in averages)
        if weight is not None and self.every == 1 and not may_stall:
            return Move([weight], True)
        count = backend.read_counter(step, averages[0] if averages else None)
        if count is None:
            step = backend.counter(step)
            weights, due = self._move_at(backend, step, backend)
            return Move(_thin(backend, weights, step, self.every) if may_stall else weights, due)
        host = load_backend("numpy")
        weights, due = self._move_at(host, host.counter(count), backend)
        if may_stall and min(weights) < _SMALLEST_WEIGHT:
            weights = _thin(host, weights, host.counter(count), self.every)
        return Move([float(weight) for weight in weights], bool(due))

    def _begin_run(self) -> None:
        """Forget what this process knows of earlier runs."""

    def _count(self) -> int:
        """How many averages the state holds."""
        return 1

    def _constant_weight(self) -> float | None:
        """The weight of every move, if all are alike from the first call."""
        return None

    def _move_at(self, backend: Backend, step: Array, owner: Backend) -> Move:
        """The move for each of an array of steps on `backend`. The weights are on `owner`."""
        raise NotImplementedError

    def _state_type(self) -> Any:
        raise NotImplementedError

    def _state(self, averages: Sequence[Tree], step: Array) -> State:
        state: State = self._state_type()(averages[0], step)
        return state

    def _open(self, state: Any) -> tuple[list[Tree], Array]:
        """Undo `_state`."""
        validation.require_state("state", state, self._state_type())
        return [state.average], state.step


@formula()
def _thin(backend: Backend, weights: Sequence[Array], step: Array, every: int) -> list[Array]:
    """Turn moves that float32 would round away into fewer, larger ones of the same sum."""
    xp, place = backend.xp, step // every % _PERIOD * _STRIDE % _PERIOD

    def thin(weight: Array) -> Array:
        moves = xp.floor(weight * (_PERIOD / _THINNED_WEIGHT)) + 1  # In each period.
        larger = xp.where(place < moves, weight * _PERIOD / moves, 0.0)
        return xp.where(weight < _SMALLEST_WEIGHT, larger, weight)

    return [thin(weight) for weight in weights]


def start_average(backend: Backend, x: Array) -> Array:
    return backend.copy(backend.widen(x) if backend.kind(x) == "float" else x)


def widest(backend: Backend, x: Array) -> Array:
    """As float64, or float32 on JAX without x64."""
    return backend.xp.astype(x, backend.find_dtype("float64"))


def _match(
    old: dict[trees.Path, Any], new: dict[trees.Path, Any]
) -> tuple[Backend, list[Array], list[Array]]:
    """The backend, and the averages and the weights in one order."""
    trees.require_same_paths("params", new, "the average", old)
    kinds = _named("params", new) + _named("state", old)
    backend, natives = decide(kinds)
    pairs = [(average, new[path]) for path, average in old.items()]
    if len(natives) < len(kinds):
        like = natives[0][1] if natives else None
        pairs = [_bring(backend, path, old[path], new[path], like) for path in old]
    averages = [_check(backend, path, *pair) for path, pair in zip(old, pairs, strict=True)]
    return backend, averages, [param for _, param in pairs]


def _named(name: str, leaves: dict[trees.Path, Any]) -> list[tuple[str, Any]]:
    """One leaf of each type, which is enough to decide the backend."""
    return [(name, leaf) for leaf in {type(x): x for x in leaves.values()}.values()]


def _as_array(backend: Backend, name: str, path: trees.Path, leaf: Any, like: Array) -> Array:
    if framework_of(leaf) is not None:
        return leaf
    narrow = like is None or like.dtype != backend.xp.float64
    return backend.adopt(trees.describe(name, path), leaf, like, narrow=narrow)


def _bring(
    backend: Backend, path: trees.Path, average: Any, param: Any, like: Array
) -> tuple[Array, Array]:
    # A model may span devices, so each leaf's partner says where it belongs.
    param = _as_array(backend, "params", path, param, average if framework_of(average) else like)
    return _as_array(backend, "state.average", path, average, param), param


def _check(backend: Backend, path: trees.Path, average: Array, param: Array) -> Array:
    """Return `average`, wide enough to move, if it fits `param`."""
    if average.shape != param.shape:
        raise ValueError(
            f"{trees.describe('params', path)} has shape {tuple(param.shape)}, "
            f"but its average has {tuple(average.shape)}"
        )
    if average.dtype != param.dtype and backend.kind(average) != backend.kind(param):
        raise TypeError(
            f"{trees.describe('params', path)} has dtype {param.dtype}, "
            f"but its average has {average.dtype}"
        )
    if backend.device(average) != backend.device(param):
        name = trees.describe("params", path)
        require_device(name, backend.device(param), "its average", backend.device(average))
    is_coarse = average.dtype.itemsize < 4 and backend.kind(average) == "float"
    return backend.widen(average) if is_coarse else average
