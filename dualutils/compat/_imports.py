"""The modules that the originals import, which scripts get from them by `import *`."""

import importlib
import importlib.util
from types import ModuleType

_ALWAYS = {"np": "numpy", "os": "os"}
_WITH_TORCH = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "dist": "torch.distributed",
}


def names() -> list[str]:
    """Those that can be imported here. Finding out imports none of them."""
    return [*_ALWAYS, *(_WITH_TORCH if importlib.util.find_spec("torch") else ())]


def find(owner: str, name: str) -> ModuleType:
    """For the `__getattr__` of the module `owner`."""
    if name in _ALWAYS or (name in _WITH_TORCH and name in names()):
        return importlib.import_module((_ALWAYS | _WITH_TORCH)[name])
    raise AttributeError(f"module {owner!r} has no attribute {name!r}")
