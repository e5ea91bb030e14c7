"""Making any average after training, from a folder of snapshots."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dualutils import checkpoint
from dualutils._core import trees, validation
from dualutils._core.arrays import read_step
from dualutils._core.backends import installed_backends, load_backend
from dualutils._core.files import StrPath, as_path
from dualutils._core.storage import owner_of, storage
from dualutils._core.types import Array, Tree
from dualutils.ema import _fitting, _history, _snapshots
from dualutils.ema._adapting import is_scheduled
from dualutils.ema._average import EMA, SWA
from dualutils.ema._base import ScheduledAverage
from dualutils.ema._power import PostHocEMA, PowerEMA, check_sigma_rel

Target: TypeAlias = float | EMA | PowerEMA | SWA | PostHocEMA

_WORST_FIT = 0.05
_WORST_ROUNDING = 1e-3
_CHUNK = 2**15


def reconstruct(
    directory: StrPath,
    target: Target | Sequence[Target],
    *,
    step: int | Array | None = None,
    like: Tree = None,
    approximate: bool = False,
) -> Tree:
    """The weights that another average would have held, from the snapshots of a `PostHocEMA`.

    It holds one model for each target, and one tensor.

    Args:
        directory: The folder that `snapshot` wrote to.
        target: A `sigma_rel`, or a `PowerEMA`, `EMA` or `SWA`. A `PostHocEMA` stands for its first
            average. A list of targets reads the files only once.
        step: The number of updates after which the average is wanted. By default the last
            snapshot's.
        like: A tree of the same paths and shapes, whose containers, framework, dtypes, devices
            and sharding the result takes. Without it the result is on the host, in the framework
            that took the last snapshot if that is installed, and otherwise in NumPy.
        approximate: Give the nearest fit even to a target that the snapshots cannot express.

    Returns:
        A tree like the state's `average`, or a list of them for a list of targets. Leaves that are
        not averaged come from the first snapshot at or after `step`.

    Raises:
        FileNotFoundError: If the folder holds no snapshot.
        ValueError: If a snapshot is damaged or from another run, `step` is after the last, or
            the snapshots are too far apart or too coarse for a target.

    >>> import tempfile
    >>> ema = PostHocEMA()
    >>> state = ema.init({"weight": 0.0})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for step in range(1, 101):
    ...         state = ema.update(state, {"weight": float(step)})
    ...         if step % 10 == 0:
    ...             _ = ema.snapshot(state, folder)
    ...     reconstruct(folder, SWA(start=50))["weight"].round(1)
    np.float64(75.5)
    """
    folder = as_path("directory", directory)
    is_list = isinstance(target, Sequence | np.ndarray) and not isinstance(target, str)
    given: Any = target if is_list else [target]
    targets = [_as_target(x) for x in given]
    steps = _snapshots.list_steps(folder)
    if step is None:
        _history.require_no_later_copy(folder, max(steps, default=-1))
    if not steps:
        raise FileNotFoundError(
            f"{folder} holds no snapshot; pass the folder of the snapshot_STEP.safetensors files"
        )
    step = steps[-1] if step is None else read_step("step", step)
    if step > steps[-1]:
        missing = _snapshots.file_for(folder, step)
        raise ValueError(f"{missing} is missing, and the last snapshot is of step {steps[-1]}")
    steps = steps[: int(np.searchsorted(steps, step)) + 1]
    headers = _history.read_history(folder, steps)
    if not targets:
        return []

    last = headers[-1]
    framework = _framework(like, last.framework)
    kept = PostHocEMA(last.sigma_rels, every=last.every)
    fits = _fitting.fit(kept, steps, targets, step, load_backend(framework))
    if not validation.flag("approximate", approximate):
        for settings, fit in zip(targets, fits, strict=True):
            _require_close(settings, fit, headers)
    files = [_snapshots.file_for(folder, step) for step in steps]
    results = _add_up(files, np.stack([fit.coefficients for fit in fits]), like, framework)
    return results if is_list else results[0]


def _as_target(target: Any) -> ScheduledAverage[Any]:
    if not isinstance(target, ScheduledAverage):
        if hasattr(target, "update"):
            raise TypeError(f"target must be a sigma_rel, PowerEMA, EMA or SWA, got {target!r}")
        return PowerEMA(check_sigma_rel("target, as a sigma_rel,", target))
    if not is_scheduled(target):
        raise TypeError(f"target has an update of its own, so its weighting is unknown: {target!r}")
    if isinstance(target, PostHocEMA):
        return PowerEMA(target.sigma_rels[0], every=target.every)
    return target


def _framework(like: Tree, saved: str) -> str:
    if like is None:
        return saved if saved in installed_backends() else "numpy"
    return next(map(owner_of, trees.flatten(like).values()), None) or "numpy"


def _require_close(target: Any, fit: _fitting.Fit, headers: list[_snapshots.Header]) -> None:
    if fit.error > _WORST_FIT:
        raise ValueError(
            f"the snapshots cannot express {target!r}: expect an error of {fit.error:.0%} of its "
            "distance from the raw weights. Take snapshots more often, and one before the first "
            "update if the target remembers the initial weights; or pass approximate=True"
        )
    spacings = np.array([_snapshots.epsilon(header.dtype) for header in headers])
    # Each move between two snapshots was rounded too, to float32 or better.
    moves = np.diff([header.step // header.every for header in headers], prepend=0)
    drift = np.minimum(spacings, _snapshots.epsilon("float32")) * np.sqrt(moves) / 2
    rounding = np.linalg.norm(fit.coefficients * np.maximum(spacings, drift)[:, None])
    if rounding > max(_WORST_ROUNDING, 2 * spacings.max()):
        raise ValueError(
            f"{headers[spacings.argmax()].dtype} snapshots are too coarse for {target!r}, which "
            f"magnifies their rounding {rounding / spacings.max():.0f} times. Keep a "
            "sigma_rel nearer to the target, or use a wider dtype; or pass approximate=True"
        )


def _add_up(
    files: list[Path], coefficients: NDArray[np.float64], like: Tree, framework: str
) -> list[Tree]:
    """`coefficients` is `(targets, files, averages)`."""
    sums: list[dict[trees.Path, NDArray[Any]]] = [{} for _ in coefficients]
    patterns = trees.flatten(like)
    # The last file comes first, since it says what the result looks like.
    for position in reversed(range(len(files))):
        with _snapshots.open_snapshot(files[position]) as parts:
            outline = parts[_snapshots.OUTLINE]
            names = trees.flatten(outline)
            if position == len(files) - 1:
                structure, last_names = outline if like is None else like, names
                if like is not None:
                    trees.require_same_paths("like", patterns, "the snapshot", names)
                fitted = [path for path in names if _snapshots.part_name(0, names[path]) in parts]
            for path in fitted:
                for index, factors in enumerate(coefficients[:, position].T):
                    part = _snapshots.part_name(index, names[path])
                    # A buffer is among the copied until the run starts to average it.
                    values = parts[part] if part in parts else parts[_snapshots.COPIED][names[path]]
                    _add(sums, path, values, factors, patterns)
                    del values

    # Only the saving framework can rebuild a PRNG key without a pattern.
    with checkpoint.open_parts(files[-1], backend=None if like is None else "numpy") as parts:

        def finish(own: dict[trees.Path, NDArray[Any]]) -> Tree:
            copied = parts[_snapshots.COPIED]

            def leaf(path: trees.Path, pattern: Any) -> Array:
                values = own.pop(path) if path in own else copied[last_names[path]]
                if like is not None:
                    return _place(path, values, pattern)
                if last_names[path] in copied:
                    return values
                return storage(framework).wrap_on_host(values, None)

            return trees.map_leaves(leaf, structure)

        return [finish(own) for own in sums]


def _add(
    sums: list[dict[trees.Path, NDArray[Any]]],
    path: trees.Path,
    values: NDArray[Any],
    factors: NDArray[np.float64],
    patterns: dict[trees.Path, Any],
) -> None:
    if path not in sums[0]:
        if path in patterns:
            _require_shape(path, tuple(np.shape(patterns[path])), values.shape)
        for own in sums:
            own[path] = np.zeros(values.shape, values.dtype if values.itemsize >= 4 else np.float32)
    flat, totals = values.reshape(-1), [own[path].reshape(-1) for own in sums]
    # In pieces, so that no temporary is as large as the tensor.
    for start in range(0, flat.size, _CHUNK):
        piece = flat[start : start + _CHUNK].astype(totals[0].dtype, copy=False)
        for total, factor in zip(totals, factors.tolist(), strict=True):
            total[start : start + _CHUNK] += factor * piece


def _require_shape(path: trees.Path, shape: tuple[int, ...], saved: tuple[int, ...]) -> None:
    if shape != saved:
        name = trees.describe("like", path)
        raise ValueError(f"{name} has shape {shape}, but in the snapshot it has {saved}")


def _place(path: trees.Path, values: NDArray[Any], like: Any) -> Array:
    hooks = storage(owner_of(like) or "numpy")
    dtype, shape, _ = hooks.describe(like)
    _require_shape(path, shape, values.shape)
    return hooks.place(values.astype(dtype, copy=False), like)
