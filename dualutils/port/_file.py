"""A link as JSON. The format is described in docs/port.md."""

import dataclasses
import hashlib
import json
import math
import warnings
from pathlib import Path
from typing import Any, cast

from dualutils._core.files import atomic_write
from dualutils.port._recipes import CONFIGS, Hub, Piece, WeightMap, Window
from dualutils.port._report import Finding, Report, with_shapes

_FORMAT, _VERSION = "dualutils.port", 2


def write(path: Path, weights: WeightMap, report: Report, accepted: bool) -> None:
    if weights.custom:
        raise ValueError(
            f"a link file holds no code, and the functions paired with {', '.join(weights.custom)} "
            "do more than rearrange and shift; call match again where you need this link"
        )
    content = {
        "torch": {name: _torch_entry(weights, name) for name in weights.torch_shapes},
        "flax": {name: _flax_entry(weights, name) for name in weights.flax_shapes},
        "pieces": [_piece_entry(piece) for piece in weights.pieces],
        "report": dataclasses.asdict(report, dict_factory=_fields),
        "accepted": accepted,
        "hub": weights.hub._asdict() | {"stored": list(map(_piece_entry, weights.hub.stored))},
    }
    document = {"format": _FORMAT, "version": _VERSION, "sha256": _checksum(content), **content}
    with atomic_write(path) as file:
        file.write(json.dumps(document, indent=1).encode())


def read(path: Path) -> tuple[WeightMap, Report, bool]:
    try:
        document = json.loads(path.read_bytes(), object_hook=_with_floats)
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or is not a link file: {error}") from error
    if not isinstance(document, dict) or document.pop("format", None) != _FORMAT:
        raise ValueError(f"{path} is not a link file")
    if (version := document.pop("version", None)) not in range(1, _VERSION + 1):
        raise ValueError(
            f"{path} is a link file of version {version!r}, "
            f"and this dualutils reads up to version {_VERSION}"
        )
    if document.pop("sha256", None) != _checksum(document):
        raise ValueError(
            f"{path} is damaged or was edited: its checksum is wrong; match and save again"
        )
    try:
        weights = _weight_map(document)
        report = with_shapes(_report(document["report"]), weights)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    if version == 1 and report.findings:  # Such a link has always moved, and goes on as saved.
        message = f"{path} links models that differ; see link.report. First: {report.findings[0]}"
        warnings.warn(message, stacklevel=3)
    return weights, report, document.get("accepted", True)


def _with_floats(entry: dict[str, Any]) -> dict[str, Any]:
    """JSON tools write 1.0 as 1, which must not change the checksum."""
    return entry | {k: float(entry[k]) for k in ("shift", "error") if type(entry.get(k)) is int}


def _torch_entry(weights: WeightMap, name: str) -> dict[str, Any]:
    return {"shape": weights.torch_shapes[name]} | _those_set(
        tied=[alias for alias, own in weights.aliases.items() if own == name],
        buffer=name in weights.buffers,
        ignored=name in weights.ignored_torch,
        rest_is_zero=name in weights.zero,
    )


def _flax_entry(weights: WeightMap, name: str) -> dict[str, Any]:
    path = list(weights.flax_paths[name])
    return {"shape": weights.flax_shapes[name]} | _those_set(
        path=path != name.split("/") and path, ignored=name in weights.ignored_flax
    )


def _piece_entry(piece: Piece) -> dict[str, Any]:
    entry = {"flax": piece.flax._asdict(), "torch": piece.torch._asdict(), "shape": piece.shape}
    return entry | _those_set(shift=piece.shift, added=piece.added)


def _those_set(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def _weight_map(document: dict[str, Any]) -> WeightMap:
    torch, flax = document["torch"], document["flax"]

    def flagged(side: dict[str, Any], flag: str) -> list[str]:
        return [name for name, entry in side.items() if entry.get(flag)]

    def window(side: dict[str, Any], entry: dict[str, Any], shape: list[int]) -> Window:
        found = Window(entry["weight"], entry["offset"], tuple(entry["strides"]))
        low, high = found.ends(shape)
        if low < 0 or high >= math.prod(side[found.weight]["shape"]):
            raise ValueError(f"a piece reaches outside {found.weight}")
        return found

    def piece(entry: dict[str, Any], ours: dict[str, Any]) -> Piece:
        shape = entry["shape"]
        windows = window(ours, entry["flax"], shape), window(torch, entry["torch"], shape)
        return Piece(tuple(shape), *windows, entry.get("shift", 0.0), entry.get("added", False))

    hub = Hub(**document.get("hub", {}))
    stored = [piece(entry, {entry["flax"]["weight"]: entry}) for entry in cast(Any, hub.stored)]
    return WeightMap(
        torch_shapes={name: tuple(entry["shape"]) for name, entry in torch.items()},
        flax_shapes={name: tuple(entry["shape"]) for name, entry in flax.items()},
        pieces=[piece(entry, flax) for entry in document["pieces"]],
        aliases={alias: name for name, entry in torch.items() for alias in entry.get("tied", ())},
        zero=flagged(torch, "rest_is_zero"),
        buffers=flagged(torch, "buffer"),
        flax_paths={name: entry.get("path", name.split("/")) for name, entry in flax.items()},
        ignored_torch=flagged(torch, "ignored"),
        ignored_flax=flagged(flax, "ignored"),
        hub=Hub(hub.prefix, stored, {key: x for key, x in hub.configs.items() if key in CONFIGS}),
    )


def _report(entry: dict[str, Any]) -> Report:
    def with_error(fields: dict[str, Any]) -> dict[str, Any]:
        return {**fields, "error": float(fields["error"])}

    findings = [Finding(**with_error(finding)) for finding in entry["findings"]]
    return Report(**with_error(entry | {"findings": findings}))


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Those of a report or a finding. The shapes are stored with the weights."""
    error, fields = float(dict(pairs)["error"]), {key: x for key, x in pairs if key != "shapes"}
    return fields | {"error": error if math.isfinite(error) else str(error)}  # JSON has no NaN.


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
