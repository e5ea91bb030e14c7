"""`stopped_runs.py KIND FOLDER`: stop a run in every way, resume it, and report each attempt.

The frameworks are imported once, and each attempt's processes are forked before they start threads.
"""

import ctypes
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np

import dualutils as du
from dualutils.run import _votes
from support.processes import free_port, torchrun_variables

KIND, ROOT = sys.argv[1], Path(sys.argv[2])
SAMPLES, BATCH, EPOCHS, SAVE_EVERY = 50, 8, 14, 7
FEATURES = np.random.default_rng(0).normal(size=(SAMPLES, 4)).astype(np.float32)
CONTEXT = multiprocessing.get_context("fork")

if KIND == "mesh":
    import jax
    import optax
    from flax import nnx

    from dualutils.flax import ModelEMA

    # On a CPU, a step that jax 0.12 loads from its cache overlaps its collectives, and hangs.
    if jax.__version_info__ < (0, 11):
        jax.config.update("jax_compilation_cache_dir", str(ROOT / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
else:
    import torch
    import torch._dynamo  # An optimiser would import it in every process.
    from torch.distributed.fsdp import fully_shard

    from dualutils.torch import ModelEMA


def torch_job():
    """With dropout, and two batches for each update."""
    torch.set_num_threads(1)
    du.run.seed_everything(0)
    layers = torch.nn.Linear(4, 6), torch.nn.Dropout(), torch.nn.Linear(6, 2)
    model = torch.nn.Sequential(*layers)
    if du.distributed.world_size() > 1:
        model = (fully_shard if KIND == "fsdp" else torch.nn.parallel.DistributedDataParallel)(
            model
        )
    optimizer, ema = torch.optim.AdamW(model.parameters(), 0.01), ModelEMA(model, 0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, du.run.warmup_cosine(1, 5, 42))
    du.run.seed_everything(1 + du.distributed.rank())

    def step(run, x):
        (loss := model(torch.tensor(x)).square().mean()).backward()
        if run.step % 2:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            ema.update(model)
        return loss

    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}, step


def mesh_job():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    rows, whole = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["data"], []))
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    parts = {"model": model, "optimizer": optimizer, "ema": ModelEMA(model, 0.9)}
    shardings = jax.tree.map(lambda x: rows if x.ndim else whole, state := nnx.state(parts))
    nnx.update(parts, jax.jit(lambda: state, out_shardings=shardings)())

    @nnx.jit
    def train(model, optimizer, ema, x):
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        ema.update(model)
        objects = {"model": model, "optimizer": optimizer, "ema": ema}
        nnx.update(objects, jax.lax.with_sharding_constraint(nnx.state(objects), shardings))
        return loss

    def step(_, x):
        assert model.layers[0].kernel[...].sharding.is_equivalent_to(rows, 2)
        return train(*parts.values(), jax.make_array_from_process_local_data(rows, x))

    return parts, step


def stages(folder, *_):
    """Each process has weights of its own, as in a pipeline."""
    rank = du.distributed.rank()
    for total in (1, 2):
        model = torch.nn.ParameterDict({f"stage {rank}": torch.zeros(1 + rank)})
        optimizer = torch.optim.SGD(model.parameters(), 1 + rank, momentum=0.5)
        with du.run.Run(folder, {"model": model, "optimizer": optimizer}) as run:
            for _ in run.steps(range(run.step, total)):
                optimizer.zero_grad()
                model[f"stage {rank}"].sum().backward()
                optimizer.step()
    assert model[f"stage {rank}"].tolist() == [-2.5 * (1 + rank)] * (1 + rank)


def misfit(folder, *_):
    """Only the last process has a part that the checkpoint lacks."""
    parts = (mesh_job() if KIND == "mesh" else torch_job())[0] | {"noise": np.random.default_rng()}
    if du.distributed.rank() == du.distributed.world_size() - 1:
        parts["extra"] = 0
    with du.run.Run(folder, parts):
        pass


def intrude(folder, *_):
    with du.run.Run(folder, {}):
        pass


def in_process(job, variables, *arguments):
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.dup2(os.open(ROOT / f"errors-{os.getpid()}", os.O_WRONLY | os.O_CREAT), 2)
    du.distributed.init("jax" if KIND == "mesh" else "torch", timeout=120)
    job(*arguments)
    du.distributed.shutdown()


def train(folder, shared, pause_at, file_limit):
    parts, step = mesh_job() if KIND == "mesh" else torch_job()
    noise = np.random.default_rng(du.distributed.rank())
    with du.run.Run(folder, parts | {"noise": noise}, save_every=SAVE_EVERY) as run:
        if file_limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
        batches = du.distributed.train_batches(SAMPLES, BATCH, start=run.step, epochs=EPOCHS)
        for rows, _ in run.steps(batches):
            shared.step = run.step
            while run.step == pause_at and not shared.sent:  # The parent may be slow to wake.
                time.sleep(0.001)
            x = FEATURES[rows] + noise.normal(size=4).astype(np.float32)
            run.log(loss=step(run, x), first_row=rows[0])


def attempt(folder, size, number=None, *, job=train, file_limit=None, meanwhile=lambda: None):
    """Start a job. A few steps in, one process gets the signal, or all of them SIGKILL."""
    entries = du.checkpoint.Manager(folder).entries()
    target = (entries[-1].step if entries else 0) + random.randrange(1, 9)
    shared, port = CONTEXT.RawValue(Shared), free_port()
    environments = [
        torchrun_variables(rank, size, port) if size > 1 else {} for rank in range(size)
    ]
    pause_at = target + 6 if number else None
    ranks = [
        CONTEXT.Process(target=in_process, args=(job, each, folder, shared, pause_at, file_limit))
        for each in environments
    ]
    try:
        for process in ranks:
            process.start()
        if number:
            while shared.step < target and all(process.is_alive() for process in ranks):
                time.sleep(0.001)
            time.sleep(random.uniform(0, 0.01))
            meanwhile()
            for process in ranks if number == signal.SIGKILL else [random.choice(ranks)]:
                os.kill(process.pid, number)
            shared.sent = True
        for process in ranks:
            process.join(200)
    finally:
        for process in ranks:
            process.kill()
    return {
        "codes": [process.exitcode for process in ranks],
        "errors": [(ROOT / f"errors-{process.pid}").read_text() for process in ranks],
        "reached": shared.step + 1,
        "saved": max((entry.step for entry in du.checkpoint.Manager(folder).entries()), default=0),
    }


class Shared(ctypes.Structure):
    _fields_ = (("step", ctypes.c_int), ("sent", ctypes.c_bool))


if __name__ == "__main__":
    _votes._MAX_STEPS_BETWEEN = 4  # So that a short run has room for every stop.
    size, folder = 1 if KIND == "alone" else 2, ROOT / "stopped"
    du.monitor.TensorBoard(ROOT)  # For its imports.
    report = {"straight": attempt(ROOT / "straight", size)}

    def second_job():
        report["second job"] = attempt(folder, size, job=intrude)

    report["SIGTERM"] = attempt(folder, size, signal.SIGTERM, meanwhile=second_job)
    # The scalars fit until the next save, and the checkpoint does not.
    limit = (folder / "scalars.jsonl").stat().st_size + 2000
    report["full disk"] = attempt(folder, size, file_limit=max(limit, 5000))
    kills = 3 if KIND == "alone" else 2
    report["SIGKILL"] = [attempt(folder, size, signal.SIGKILL) for _ in range(kills)]
    report["SIGUSR1"] = attempt(folder, size, signal.SIGUSR1)
    shutil.copytree(folder, ROOT / "resized")
    report["resized"] = attempt(ROOT / "resized", 3 - size)
    report["misfit"] = attempt(folder, size, job=misfit)
    if KIND == "ddp":
        report["stages"] = attempt(ROOT / "stages", size, job=stages)
    report["last"] = attempt(folder, size)
    print(json.dumps(report))
