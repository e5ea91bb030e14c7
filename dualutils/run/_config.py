"""A run's settings, as JSON that people can read and edit."""

import enum
import json
import os
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from dualutils._core import trees
from dualutils._core.arrays import to_numpy
from dualutils._core.backends import framework_of, is_array
from dualutils._core.files import StrPath, as_path, atomic_write

CONFIG_NAME = "config.json"

_MAX_DEPTH = 64


def save_config(directory: StrPath, config: Any) -> Path:
    """Write a run's settings to `directory/config.json`.

    Arrays become numbers or lists; paths, dtypes, devices and functions become text. An earlier
    file is replaced only once the new one is whole.

    Args:
        directory: The run's folder, which is made if it is missing.
        config: A mapping, a Namespace or a dataclass, which may hold others.

    Returns:
        The file's path.

    >>> import tempfile, numpy as np
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = save_config(folder, {"lr": np.float32(0.5), "betas": (0.9, 0.99)})
    ...     load_config(folder)
    {'lr': 0.5, 'betas': [0.9, 0.99]}
    """
    file = as_path("directory", directory) / CONFIG_NAME
    if _fields(config) is None:
        raise TypeError(
            f"config must be a mapping, a Namespace or a dataclass, got {type(config).__name__}"
        )
    text = json.dumps(_to_json(config, ()), indent=2, ensure_ascii=False) + "\n"
    with atomic_write(file) as stream:
        # Only a lone surrogate, from an undecodable file name, fails; this is its JSON escape.
        stream.write(text.encode(errors="backslashreplace"))
    return file


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The children of a container that names them, static ones too. None for anything else."""
    named = trees.is_record(value) or isinstance(value, Mapping) or hasattr(value, "_fields")
    # JAX opens a partial function or a module, but a config wants its text.
    is_function = callable(value) and not hasattr(value, "shape")
    if not named and (is_function or isinstance(value, Sequence)):
        return None
    opened = trees.open_node(value)
    if opened is None:
        return None
    return dict(zip(opened[0], opened[1], strict=True)) | trees.static_fields(value, opened[0])


def _to_json(value: Any, path: trees.Path) -> Any:
    name = trees.describe("config", path)
    if len(path) > _MAX_DEPTH:
        raise ValueError(f"{trees.describe('config', path[:2])} is too deep, or holds itself")
    if isinstance(value, enum.Enum):
        return _to_json(value.value, path)
    if is_array(value):
        values = (to_numpy(value) if framework_of(value) else value).tolist()
        return float(values) if is_array(values) else _to_json(values, path)  # A long double.
    if value is None or isinstance(value, (int, float, str)):
        return value
    if (fields := _fields(value)) is not None:
        entries = {_to_key(key, path): _to_json(item, (*path, key)) for key, item in fields.items()}
        if len(entries) < len(fields):
            raise ValueError(f"{name} has keys that are the same as text: {list(fields)}")
        return entries
    if isinstance(value, (Sequence, Set)):
        items = [_to_json(item, (*path, i)) for i, item in enumerate(value)]
        return sorted(items, key=json.dumps) if isinstance(value, Set) else items
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "__qualname__"):
        module = getattr(value, "__module__", None)  # A built-in type's method has none.
        return f"{module}.{value.__qualname__}" if module else value.__qualname__
    if str(value) == object.__repr__(value):
        raise TypeError(f"{name} is a {type(value).__name__}, which has no JSON or text form")
    return str(value)


def _to_key(key: Any, path: trees.Path) -> str:
    plain = _to_json(key, (*path, key))
    return plain if isinstance(plain, str) else json.dumps(plain)


def load_config(directory: StrPath) -> dict[str, Any]:
    """Read a run's settings.

    The file may be UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line endings.

    Args:
        directory: The folder that holds `config.json`, or the path of a JSON file.

    Returns:
        The settings, as JSON's dicts, lists and scalars.

    Raises:
        ValueError: If the file is not a JSON object, or repeats a key.
    """
    file = as_path("directory", directory)
    if not file.is_file() and (file.is_dir() or file.suffix != ".json"):
        file /= CONFIG_NAME
    try:
        config = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except (RecursionError, ValueError) as error:
        raise ValueError(
            f"{file} cannot be read: {error}. Expected JSON in UTF-8, which has no comments and "
            "no trailing commas"
        ) from None
    if not isinstance(config, dict):
        raise ValueError(f"{file} must hold settings between {{ and }}")
    return config


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings:
            raise ValueError(f"the key {key!r} is given twice")
        settings[key] = value
    return settings
