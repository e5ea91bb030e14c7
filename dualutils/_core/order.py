"""The settings that give a saved step its place in the data."""

from collections.abc import Mapping
from typing import NamedTuple


class Order(NamedTuple):
    """What a step's batch depends on. With other values, a saved step is another place."""

    n: int
    global_batch_size: int
    seed: int

    def is_same(self, saved: Mapping[str, int]) -> bool:
        return all(saved.get(name, value) == value for name, value in self._asdict().items())

    def require_same(self, saved: Mapping[str, int]) -> None:
        for name, value in self._asdict().items():
            if saved.get(name, value) != value:
                raise ValueError(
                    f"the batches stopped with {name}={saved[name]}, and now have {name}={value}, "
                    "so samples would be skipped or repeated. Keep it, or load the weights into "
                    "a new run"
                )
