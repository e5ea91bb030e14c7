"""How transformers stores a model, so that a link can read and write its folder without it."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dualutils.port._recipes import CONFIGS, Hub, Piece, WeightMap, Window
from dualutils.port._views import c_strides


class _WithoutCopies(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is torch.ops.aten.clone.default else func(*args, **kwargs or {})


def with_storage(weights: WeightMap, model: Any) -> WeightMap:
    """Add the configs, and each stored tensor that is only part of a weight or has another name."""
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or not hasattr(model, "save_pretrained"):
        return weights
    blanks = {
        name: torch.empty(shape, device="meta") for name, shape in weights.torch_shapes.items()
    }
    names = {x.untyped_storage(): name for name, x in blanks.items()}
    with _WithoutCopies():  # type: ignore[no-untyped-call]
        views: Mapping[str, torch.Tensor] = loading.revert_weight_conversion(model, blanks)
    stored = [
        Piece(
            tuple(x.shape),
            Window(key, 0, c_strides(x.shape)),
            Window(names[x.untyped_storage()], int(x.storage_offset()), x.stride()),
        )
        for key, x in views.items()
        if names.get(x.untyped_storage(), key) != key
    ]
    found = {key: getattr(model, key, None) for key in CONFIGS}
    configs = {key: x.to_json_string() for key, x in found.items() if x is not None}
    own = {"architectures": [type(model).__name__.removeprefix("FSDP")]}
    configs["config"] = json.dumps(json.loads(configs["config"]) | own)
    return replace(weights, hub=Hub(model.base_model_prefix, stored, configs))
