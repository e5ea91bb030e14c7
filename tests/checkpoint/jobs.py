"""What each process does in test_resume.py. Only the framework under test is imported."""

# ruff: noqa: NPY002

import errno
import importlib
import random
from unittest import mock

import numpy as np

import dualutils as du
from dualutils.checkpoint import Manager, _container, load, load_per_process, save

EMA = du.ema.EMA(0.9, warmup=True, every=2)
CURRICULUM = du.curriculum.DataParameters(num_classes=4, num_instances=16, instance_lr=0.1)
FEATURES = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def _framework(backend):
    return importlib.import_module(f"checkpoint.{backend}_run")


def _start(backend, seed):
    run = _framework(backend).Run(seed, EMA, CURRICULUM)
    du.run.seed_everything(seed + du.distributed.rank())
    return run


def _train(run, steps):
    for _ in range(steps):
        # Python's generator picks the batch, and NumPy's adds noise.
        indices = np.array(random.sample(range(16), 8), np.int32)
        noise = np.random.normal(size=(8, 4)).astype(np.float32)
        run.step(FEATURES[indices] + noise, indices % 4, indices)
    return run


def stop_and_resume(backend, folder):
    """How three runs end: never stopped, resumed, and resumed without the random state."""
    ends = {"straight": _train(_start(backend, 0), 7).snapshot()}
    stopped = _train(_start(backend, 0), 3)
    Manager(folder).save(3, stopped.tree(), collective=True, per_process=du.run.rng_state())
    for name in ("resumed", "unseeded"):
        run, path = _start(backend, 99), Manager(folder).latest()
        run.restore(path)
        if name == "resumed":
            du.run.set_rng_state(load_per_process(path))
        ends[name] = _train(run, 4).snapshot()
    return ends


def _error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return error
    return None


def _failures(path, sharded):
    def fill_the_disk(file, tensors, contents, metadata):
        next(iter(contents))
        raise OSError(errno.ENOSPC, "No space left on device")

    def together(tree, to=path, **options):
        return _error_of(save, to, tree, collective=True, **options)

    main = du.distributed.is_main()
    with mock.patch.object(_container, "write", fill_the_disk):
        full = together([sharded] * 3)
        assert together([sharded] * 3, wait=False) is None
        at_the_next_save = together([sharded] * 3)
        assert together([sharded] * 3, wait=False) is None
        at_wait = _error_of(Manager(path.parent).wait, collective=True)
    return {
        "disk full, at the next save": at_the_next_save,
        "disk full, at wait": at_wait,
        "disk full": full,
        "no folder": together([sharded] * 3, to=path / "below_a_file"),
        "bad leaf": together(sharded, per_process=1 if main else object()),
        "bad step": _error_of(Manager(path.parent).save, 1 if main else -1, {}, collective=True),
        "other shards": together([sharded] * (1 if main else 2)),
        "shard per process": together({}, per_process=sharded),
        "not collective": _error_of(save, path, {"w": sharded}),
        "per_process alone": _error_of(save, path, {}, per_process=1),
    }


def everything(backend, folder):
    framework, rank, path = _framework(backend), du.distributed.rank(), folder / "sharded"
    results = stop_and_resume(backend, folder / "run")

    sharded, zeros = framework.shard(FEATURES), framework.shard(0 * FEATURES)
    own = {"rows": du.asarray(np.arange(3), backend=backend)} if rank else None
    save(path, {"w": sharded, "rank": rank}, collective=True, per_process=own)
    results["errors"] = _failures(path, sharded)
    results["own"] = du.convert(load_per_process(path), "numpy")
    if rank == 1:  # Alone, so either call would hang if it communicated.
        save(folder / "alone", "rank 1")
        results["part"] = framework.local_part(load(path, like={"w": zeros, "rank": 0})["w"])

    manager = Manager(folder / "background")
    manager.save(1, {"w": sharded}, collective=True, per_process=rank, wait=False)
    manager.wait(collective=True)
    results["background"] = load(manager.latest(), backend="numpy")["w"]
    assert load_per_process(manager.latest()) == rank

    ema = du.ema.EMA(0.5)
    state = ema.update(ema.init({"w": zeros}), {"w": sharded})
    restored = framework.through_own_format(folder / "own", state, ema.init({"w": zeros}))
    continued = ema.update(restored, {"w": sharded})
    results["average"] = framework.local_part(continued.average["w"]), int(continued.step)
    return results
