"""The average of a tree of arrays, and the schedule that the adapters share."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from dualutils._core import trees, validation
from dualutils._core.backends import framework_of
from dualutils._core.dispatch import decide, formula, require_device
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Tree


class EMAState(NamedTuple):
    """`average` has the structure of the parameters; `step` counts the calls to `update`."""

    average: Tree
    step: Array


@dataclass(frozen=True)
class EMA:
    """An average that moves by `e += (1 - decay) * (p - e)`, kept in float32 or wider.

    Integer, boolean and PRNG-key leaves are copied. With `warmup`, the decay is
    `min(decay, (1 + t) / (10 + t))` after t earlier calls. With `every=n`, the average moves on
    each nth call, with `decay ** n`.

    >>> ema = EMA(0.75)
    >>> state = ema.init({"weight": 0.0})
    >>> ema.update(state, {"weight": 1.0}).average
    {'weight': array(0.25)}
    """

    decay: float = 0.9999
    _: KW_ONLY
    warmup: bool = False
    every: int = 1

    def __post_init__(self) -> None:
        validation.set_fields(
            self,
            decay=validation.number("decay", self.decay, 0, 1),
            warmup=validation.flag("warmup", self.warmup),
            every=validation.integer("every", self.every),
        )

    def init(self, params: Tree) -> EMAState:
        """Start from a copy of `params`, on their devices and with their sharding."""
        leaves = trees.flatten(params)
        backend, natives = decide(_named("params", leaves))
        like = natives[0][1] if natives else None
        arrays = [_as_array(backend, "params", path, x, like) for path, x in leaves.items()]
        averages = [start_average(backend, x) for x in arrays]
        return EMAState(trees.refill(params, averages), backend.counter(0))

    def update(self, state: EMAState, params: Tree, *, donate: bool = False) -> EMAState:
        """Move the average toward `params`. With `donate`, the old state must not be used again."""
        validation.require_state("state", state, EMAState)
        old, new = trees.flatten(state.average), trees.flatten(params)
        trees.require_same_paths("params", new, "the average", old)
        kinds = _named("params", new) + _named("state", old)
        backend, natives = decide(kinds)
        pairs = [(average, new[path]) for path, average in old.items()]
        if len(natives) < len(kinds):
            like = natives[0][1] if natives else None
            pairs = [_bring(backend, path, old[path], new[path], like) for path in old]
        averages = [_check(backend, path, *pair) for path, pair in zip(old, pairs, strict=True)]
        weight, due, step = schedule(backend, self, backend.counter(state.step))
        averages = backend.blend(averages, [p for _, p in pairs], weight, due, donate)
        return EMAState(trees.refill(state.average, averages), step)


def as_settings(ema: float | EMA) -> EMA:
    """The adapters take a decay or a settings object."""
    return ema if isinstance(ema, EMA) else EMA(validation.number("ema", ema, 0, 1))


def start_average(backend: Backend, x: Array) -> Array:
    return backend.copy(backend.widen(x) if backend.kind(x) == "float" else x)


def schedule(backend: Backend, ema: EMA, step: Array) -> tuple[float | Array, Array | None, Array]:
    """The weight `1 - d` of this call, whether it moves (None for always), and the next step."""
    if not ema.warmup and ema.every == 1:
        return 1 - ema.decay, None, step + 1
    return _varying_schedule(backend, step, ema=ema)


@formula()
def _varying_schedule(backend: Backend, step: Array, *, ema: EMA) -> tuple[Any, Any, Array]:
    xp = backend.xp
    weight = 1 - ema.decay**ema.every
    if ema.warmup:
        # Work with 1 - d throughout: float32 has few digits left for a d so close to 1.
        single = 9 / (10 + backend.widen(step))
        warming = -xp.expm1(ema.every * xp.log1p(-single))
        weight = xp.where(warming > weight, warming, weight)
    return weight, (step + 1) % ema.every == 0 if ema.every > 1 else None, step + 1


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
