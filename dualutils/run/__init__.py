"""What surrounds a training loop: resuming and saving, seeds, a folder, a config, a schedule."""

from dualutils.run._config import load_config, save_config
from dualutils.run._directory import prepare_directory
from dualutils.run._preemption import Preemption
from dualutils.run._run import Run
from dualutils.run._schedule import step_schedule, warmup_cosine
from dualutils.run._seeding import rng_state, seed_everything, set_rng_state, worker_init_fn

__all__ = [
    "Preemption",
    "Run",
    "load_config",
    "prepare_directory",
    "rng_state",
    "save_config",
    "seed_everything",
    "set_rng_state",
    "step_schedule",
    "warmup_cosine",
    "worker_init_fn",
]
