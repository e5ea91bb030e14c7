"""`interrupted_run.py BACKEND FOLDER:EVENT...`: a loop with shuffling, noise and two workers.

An EVENT is "finish", "kill" (SIGKILL for this process and its workers) or "preempt" (SIGTERM for
rank 1 alone). Each step's batch is recorded in the folder. Only one framework is imported.
"""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np

import dualutils as du

SAMPLES, BATCH, EPOCHS, SAVE_EVERY = 50, 8, 3, 4
KILL_STEP, PREEMPT_STEP = 10, 11
FEATURES = np.random.default_rng(0).normal(size=(SAMPLES, 4)).astype(np.float32)


class TorchLoop:
    def __init__(self):
        import torch

        self.torch = torch

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.torch.from_numpy(FEATURES[index]) + self.torch.randn(4)

    def batches(self, start):
        from dualutils.torch import TrainSampler

        sampler = TrainSampler(self, BATCH, start=start, epochs=EPOCHS)
        return sampler.loader(num_workers=2, multiprocessing_context="fork")

    def init(self):
        return self.torch.ones(4)

    def step(self, weight, batch, _step):
        return weight - 0.1 * weight * (self.torch.dropout(batch, 0.5, True) ** 2).mean(0)


def augment(step):
    indices, seeds = step
    noise = [np.random.default_rng(seed).normal(size=4) for seed in seeds]
    return FEATURES[indices] + np.float32(noise), indices


class JaxLoop:
    def __init__(self):
        self.pool = multiprocessing.get_context("fork").Pool(2)  # Before JAX has threads.
        import jax

        def step(weight, batch, number):
            kept = jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), number), 0.5, (4,))
            return weight - 0.1 * weight * ((batch * kept) ** 2).mean(0)

        self.step, self.init = jax.jit(step, donate_argnums=0), lambda: jax.numpy.ones(4)

    def batches(self, start):
        steps = du.distributed.train_batches(SAMPLES, BATCH, start=start, epochs=EPOCHS)
        return self.pool.imap(augment, steps)


def train(loop, folder, event):
    manager, state = du.checkpoint.Manager(folder), {"weight": loop.init(), "step": 0}
    du.run.seed_everything(0)
    if path := manager.latest():
        state = du.checkpoint.load(path, like=state)
        du.run.set_rng_state(du.checkpoint.load_per_process(path, rank=0))
    rank = du.distributed.rank()
    with du.run.Preemption() as preemption:
        for step, (batch, indices) in enumerate(loop.batches(state["step"]), state["step"] + 1):
            du.checkpoint.save(folder / f"seen/{step}-{rank}", [batch, indices])
            state = {"weight": loop.step(state["weight"], batch, step), "step": step}
            if (event, step) == ("kill", KILL_STEP):
                assert os.getpgid(0) == os.getpid()
                os.killpg(os.getpid(), signal.SIGKILL)
            if (event, step, rank) == ("preempt", PREEMPT_STEP, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            stop = preemption.requested(collective=True)
            if stop or step % SAVE_EVERY == 0:
                own = du.run.rng_state()
                manager.save(step, state, collective=True, per_process=own, wait=False)
            if stop:
                break
        manager.wait(collective=True)
    du.checkpoint.save(folder / f"end-{rank}", state)


if __name__ == "__main__":
    backend, *runs = sys.argv[1:]
    loop = {"torch": TorchLoop, "jax": JaxLoop}[backend]()
    du.distributed.init(backend, timeout=120)
    for run in runs:
        folder, _, event = run.rpartition(":")
        train(loop, Path(folder), event)
    du.distributed.shutdown()
