"""Filling a saved outline with arrays: as they were saved, or after the pattern of `like`."""

import contextlib
import enum
import functools
import math
from collections import OrderedDict, deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core import trees, upgrades
from dualutils._core.arrays import to_numpy
from dualutils._core.backends import is_array
from dualutils._core.storage import owner_of, storage, storage_if_installed
from dualutils._core.types import Array, Tree
from dualutils.checkpoint import _dtypes
from dualutils.checkpoint._decoding import (
    STORED,
    StoredArray,
    StoredBytes,
    StoredConstant,
    StoredRecord,
    open_container,
    open_saved,
)
from dualutils.checkpoint._encoding import plain_static_fields
from dualutils.checkpoint._sources import Source

# The keys of an average's state dict, NamedTuple or NNX state.
_AVERAGES = {"average", "averages", "module", "_trainable"}
_STEPS, _FURTHER_AVERAGES = {"step", "_step"}, {"others", "state", "_extra"}


class Restorer:
    """Places each array of `like` once it is read, so a GPU's tree is never whole on the host."""

    def __init__(self, source: Source, backend: str | None) -> None:
        self._source, self._backend = source, backend
        self._storage_if_installed = functools.cache(storage_if_installed)
        self._read_ahead: dict[str, NDArray[Any]] = {}
        self._first_averages: set[trees.Path] = set()  # See `upgrades.has_first_defaults`.

    def restore(self, saved: Tree, like: Tree = None, path: trees.Path = ()) -> Tree:
        if like is None:
            return self._as_saved(saved)
        if isinstance(like, deque) and isinstance(saved, deque) and len(like) != len(saved):
            return self._as_saved(saved)  # A fresh one is empty, and has no pattern to give.
        if (opened := open_container(like)) is not None:
            return self._as_container(saved, like, opened, path)
        if (owner := owner_of(like)) and _is_template(like):
            try:
                return self._as_array(saved, like, owner, path)
            except TypeError as error:
                name = trees.describe("like", path)
                raise TypeError(f"{name} cannot be filled: {error}") from error
        # A plain value in `like` only holds a place: a step of 0 may have been saved as an array.
        if open_saved(saved) is not None or getattr(saved, "shape", ()) != ():
            raise self._mismatch(path, f"a {type(like).__name__}", _summary(saved))
        return _in_class_of(like, self._as_saved(saved))

    def _as_container(
        self, saved: Tree, like: Tree, opened: trees.Opened, path: trees.Path
    ) -> Tree:
        keys, templates, rebuild = opened
        children = trees.added_defaults(like) | self._upgraded(self._children(saved, path), keys)
        if hasattr(like, "_from_stored"):  # A state whose upgrade depends on its settings.
            children = like._from_stored(children, self._as_saved)
        if _is_first_average(children, dict(zip(keys, templates, strict=True))):
            self._first_averages |= {(*path, key) for key in _STEPS | _FURTHER_AVERAGES}
        elif type(like) is dict and self._in_first_average(path) and like.keys() > children.keys():
            return self.restore(saved, {k: x for k, x in like.items() if k in children}, path)
        # An older file has no static fields, so each that is missing stays as it is in `like`.
        static = {
            name: _in_class_of(pattern, self._fill(children.pop(name)))
            for name, pattern in plain_static_fields(like, keys).items()
            if name in children and not _arrays_in(children[name])
        }
        for key in keys:
            if key not in children:
                raise self._mismatch((*path, key), "present", "nothing")
        optional = saved.static if isinstance(saved, StoredRecord) else frozenset()
        for key in children.keys() - set(keys) - optional:
            raise self._mismatch((*path, key), "missing", _summary(children[key]))
        patterns = zip(keys, templates, strict=True)
        restored = rebuild([self.restore(children[k], x, (*path, k)) for k, x in patterns])
        if static:
            restored = trees.with_fields(restored, static)
        return self._with_versions(restored, saved)

    def _in_first_average(self, path: trees.Path) -> bool:
        return any(path[: len(start)] == start for start in self._first_averages)

    def _upgraded(self, children: dict[Any, Tree], keys: list[Any]) -> dict[Any, Tree]:
        """`children`, with today's fields in the place of those that an earlier release stored."""
        for prefix, upgrade in upgrades.find(children, keys):
            old = {x: self._as_saved(children.pop(prefix + x, None)) for x in upgrade.old}
            is_variable = isinstance(old[upgrade.old[0]], dict)  # As NNX holds its arrays.
            old = {name: x["value"] if is_variable and x else x for name, x in old.items()}
            new = upgrade.convert({k: to_numpy(x) if is_array(x) else x for k, x in old.items()})
            children |= {prefix + k: {"value": x} if is_variable else x for k, x in new.items()}
        return children

    def _as_saved(self, saved: Tree) -> Tree:
        # All reads come first: each empties the processor's caches, and JAX is slow without them.
        self._read_ahead |= {leaf.tensor: self._read(leaf) for leaf in _arrays_in(saved)}
        return self._fill(saved)

    def _fill(self, saved: Tree) -> Tree:
        if isinstance(saved, StoredArray):
            return self._host_array(saved)
        if isinstance(saved, StoredBytes):
            return self._source.read(saved.tensor).tobytes()
        if isinstance(saved, StoredConstant):
            hooks = self._storage_if_installed(saved.framework)
            with self._source.parsing():
                found = None if hooks is None else hooks.find_constant(saved.kind, saved.text)
            return saved.text if found is None else found
        if (opened := open_saved(saved)) is None:
            return saved
        return self._with_versions(opened[2]([self._fill(x) for x in opened[1]]), saved)

    def _with_versions(self, restored: Tree, saved: Tree) -> Tree:
        if isinstance(restored, OrderedDict) and "_metadata" in getattr(saved, "__dict__", ()):
            vars(restored)["_metadata"] = self._as_saved(saved._metadata)
        return restored

    def _read(self, saved: StoredArray) -> NDArray[Any]:
        return self._source.read(saved.tensor).view(saved.dtype).reshape(saved.shape)

    def _host_array(self, saved: StoredArray) -> Array:
        hooks = self._storage_if_installed(self._backend or saved.framework) or storage("numpy")
        values = self._read_ahead.pop(saved.tensor)
        try:
            array = hooks.wrap_on_host(values, saved.key_impl)
        except (TypeError, ValueError) as error:  # Such as a key of an unknown generator.
            raise ValueError(
                f"{self._source.name} holds {saved.tensor!r} as {_summary(saved)}, which cannot "
                f'be rebuilt here; backend="numpy" gives its data. {error}'
            ) from error
        return array[()] if saved.is_scalar and array is values else array

    def _children(self, saved: Tree, path: trees.Path) -> dict[Any, Tree]:
        """The saved children by key. Their container's type may differ from that in `like`."""
        if (opened := open_saved(saved)) is None:
            raise self._mismatch(path, "a container", _summary(saved))
        return dict(zip(opened[0], opened[1], strict=True))

    def _as_array(self, saved: Tree, like: Array, owner: str, path: trees.Path) -> Array:
        hooks = storage(owner)
        dtype, shape, key_impl = hooks.describe(like)
        values = None
        if isinstance(saved, StoredArray):
            if upgrades.has_first_defaults(saved) and self._in_first_average(path):
                dtype = saved.dtype
            if saved.shape == shape and key_impl in (None, saved.key_impl):
                values = _cast_exactly(self._read(saved), dtype)
        elif isinstance(saved, np.ndarray) and saved.shape == shape:
            values = _cast_exactly(saved, dtype)
        elif isinstance(saved, (int, float)) and shape == ():
            values = _number_as(saved, dtype)
        if values is None:
            raise self._mismatch(path, _array_summary(dtype, shape, key_impl), _summary(saved))
        return hooks.place(values, like)

    def _mismatch(self, path: trees.Path, wanted: str, found: str) -> ValueError:
        return ValueError(
            f"{trees.describe('like', path)} is {wanted}, but {self._source.name} holds {found} "
            "there. A None in like takes that part as it was saved"
        )


def _is_first_average(saved: dict[Any, Tree], like: dict[Any, Tree]) -> bool:
    """Such a state keeps its step's dtype, and its further averages hold no buffers."""
    steps = _STEPS & saved.keys() & like.keys() if _AVERAGES & like.keys() else ()
    return any(
        upgrades.has_first_defaults(old) and not upgrades.has_first_defaults(new)
        for key in steps
        for old in _arrays_in(saved[key])
        for new in trees.flatten(like[key]).values()
    )


def _in_class_of(like: Any, value: Any) -> Any:
    return type(like)(value) if isinstance(like, (enum.Enum, frozenset)) else value


def _is_template(like: Any) -> bool:
    """True for arrays, abstract ones included."""
    return hasattr(like, "dtype") and isinstance(getattr(like, "shape", None), tuple)


def _arrays_in(saved: Tree) -> list[StoredArray]:
    if (opened := open_saved(saved)) is None:
        return [saved] if isinstance(saved, StoredArray) else []
    return [array for child in opened[1] for array in _arrays_in(child)]


def _cast_exactly(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    if values.dtype == _dtypes.little_endian(dtype):
        return values
    # torch counts in int64 and JAX in int32, so integers may change width, but never value.
    if values.dtype.kind in "iu" and dtype.kind in "iu":
        cast = values.astype(dtype)
        return cast if np.array_equal(cast, values) else None
    # The width of NumPy's text is that of the longest string, which is no mismatch.
    return values if values.dtype.kind == dtype.kind and dtype.kind in "SU" else None


def _number_as(number: float, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    with contextlib.suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
        values = np.asarray(number, dtype)
        if values.item() == number or (math.isnan(number) and np.isnan(values)):
            return values
    return None


def _summary(saved: Tree) -> str:
    if isinstance(saved, StoredArray):
        return _array_summary(saved.dtype, saved.shape, saved.key_impl)
    if isinstance(saved, STORED):
        return f"a {saved.kind}" if isinstance(saved, StoredConstant) else "bytes"
    return "None" if saved is None else f"a value of type {type(saved).__name__}"


def _array_summary(dtype: np.dtype[Any], shape: tuple[int, ...], key_impl: str | None) -> str:
    if key_impl is not None:
        return f"a {key_impl} key of shape {shape[:-1]}"
    return f"an array of dtype {dtype} and shape {shape}"
