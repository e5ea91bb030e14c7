"""torch's global generators. See `dualutils.run._seeding.Seeding`."""

import os
import warnings
from typing import Any

import torch


def seed(value: int) -> None:
    torch.manual_seed(value)


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


def loader_seed() -> int:
    return torch.initial_seed()


def get_state() -> dict[str, list[Any]]:
    """Each generator's bytes, by device type and then index."""
    states = {"cpu": [torch.get_rng_state().numpy()]}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        module = torch.get_device_module(accelerator)
        # A device that has not started has drawn nothing, and asking would start it.
        if getattr(module, "is_initialized", module.is_available)():
            indices = range(module.device_count())
            states[accelerator.type] = [module.get_rng_state(i).numpy() for i in indices]
    return states


def set_state(state: dict[str, list[Any]]) -> None:
    torch.set_rng_state(torch.tensor(state["cpu"][0], device="cpu"))
    for kind in state.keys() - {"cpu"}:
        module = torch.get_device_module(kind)
        present = module.device_count() if module.is_available() else 0
        if present < len(state[kind]):
            warnings.warn(
                f"the random state is of {len(state[kind])} {kind} devices, but this process has "
                f"{present}, so the run may not repeat exactly",
                stacklevel=4,
            )
        if present and hasattr(module, "init"):
            module.init()  # Or a queued manual_seed would run after this, and undo it.
        for index, values in enumerate(state[kind][:present]):
            module.set_rng_state(torch.tensor(values, device="cpu"), index)
