"""Weights in files, read and written one at a time, under the names that transformers stores."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dualutils import checkpoint, distributed
from dualutils._core.files import StrPath, as_path, atomic_write
from dualutils.port._containers import Names
from dualutils.port._recipes import Hub, Piece, WeightMap, to_torch
from dualutils.port._views import Shape, Values
from dualutils.port._weights import Deferred

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Constants that older versions of transformers stored with the weights.
_NO_WEIGHT = re.compile(r".*\.(inv_freq|attn\.bias|masked_bias)")


@contextlib.contextmanager
def reading(path: StrPath, weights: WeightMap, names: Names) -> Iterator[dict[str, Deferred]]:
    """A folder's tensors by the model's names. A missing or damaged shard raises at once."""
    local, hub = as_path("source", path), weights.hub if names.framework == "torch" else Hub()
    if isinstance(path, str) and _HUB_NAME.fullmatch(path) and not local.exists():
        from huggingface_hub import snapshot_download

        local = as_path("source", snapshot_download(path, allow_patterns="model*.safetensors*"))
    stored, found = {piece.flax.weight for piece in hub.stored}, {}
    with checkpoint.open_parts(local, backend="numpy") as parts:
        for key, x in parts.outline().items():
            if not hasattr(x, "shape"):
                raise ValueError(f"{local} holds {key!r}, which is no array; pass only the weights")
            # A base model is stored with or without the name that a task's model gives it.
            spellings = key, f"{hub.prefix}.{key}", key.removeprefix(f"{hub.prefix}.")
            name = next((n for n in spellings if n in stored or names.find((n,))), None)
            if name or not _NO_WEIGHT.fullmatch(key):
                found[name or key] = Deferred(x.shape, x.dtype, partial(parts.get, key))
        parts.verify()
        for name, pieces in hub.by_weight().items():
            own = {p.flax.weight: found[p.flax.weight] for p in pieces if p.flax.weight in found}
            if [x.shape for x in own.values()] == [piece.shape for piece in pieces]:
                shape, (dtype, *_) = names.shapes[name], [found.pop(key).dtype for key in own]
                found[name] = Deferred(shape, dtype, partial(_join, pieces, own, shape, dtype))
        yield found


def _join(pieces: list[Piece], parts: Mapping[str, Deferred], shape: Shape, dtype: Any) -> Values:
    return to_torch(pieces, np.empty(shape, dtype), lambda key: parts[key].read(), linear=False)


def _as_stored(value: Values, pieces: list[Piece]) -> Iterator[memoryview]:
    for part in [piece.torch.on(value, piece.shape) for piece in pieces] or [value]:
        yield part.ravel().view(np.uint8).data


def write(path: StrPath, arrays: Mapping[str, Deferred], weights: WeightMap, names: Names) -> None:
    """Write `model.safetensors` and the configs. Every process gathers, and the first writes."""
    hub = weights.hub if names.framework == "torch" else Hub()
    if json.loads(hub.configs.get("config", "{}")).get("tie_word_embeddings"):
        arrays = {name: x for name, x in arrays.items() if name not in names.aliases}
    folder, stored, is_writer = as_path("target", path), hub.by_weight(), distributed.rank() == 0
    if taken := sorted(folder.glob("*.safetensors")):
        raise FileExistsError(f"target already holds {taken[0]}; pass a new folder")
    distributed.barrier()
    table, end = dict[str, Any](__metadata__={"format": "pt"} if hub.configs else {}), 0
    for name, x in arrays.items():
        code = x.dtype.name.upper().replace("FLOAT", "F").removesuffix("FN")
        shapes = {piece.flax.weight: piece.shape for piece in stored.get(name, ())}
        for key, shape in (shapes or {name: x.shape}).items():
            offsets = [end, end := end + math.prod(shape) * x.dtype.itemsize]
            table[key] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    with (
        atomic_write(folder / "model.safetensors")
        if is_writer
        else Path(os.devnull).open("wb") as file
    ):
        file.write(len(header).to_bytes(8, "little") + header)
        for name, x in arrays.items():
            file.writelines(_as_stored(x.read(), stored.get(name, [])))
        dtype = max(arrays.values(), key=lambda x: math.prod(x.shape)).dtype.name
        for name, text in hub.configs.items() if is_writer else ():
            config = json.loads(text) | ({"dtype": dtype} if name == "config" else {})
            (folder / f"{name}.json").write_text(json.dumps(config, indent=2))
    distributed.barrier()
