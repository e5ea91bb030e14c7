"""`kill_saves.py FOLDER N MODE`: kill N or more processes while they save; report what each left.

A script of its own, because only a process without a framework's threads can safely fork.
"""

import itertools
import json
import multiprocessing
import random
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from dualutils.checkpoint import Manager, load, save


def keep_saving(folder, finished, started):
    manager, wait = Manager(folder / "managed", keep=1), sys.argv[3] == "blocking"
    layers = [np.zeros(50_000, int) for _ in range(4)]
    for step in itertools.count(finished.value + 1):
        for call in (
            lambda tree: manager.save(tree["step"], tree, wait=wait),
            lambda tree: save(folder / "single.safetensors", tree, wait=wait),
        ):
            for layer in layers:
                layer[:] = step
            call({"step": step, "layers": layers})
            for layer in layers:
                layer[:] = -1
        manager.wait()
        finished.value = step
        started.release()


def summarise(path):
    tree = load(path)
    return tree["step"], np.unique(tree["layers"]).tolist()


def kill_one(folder, finished, delay):
    context = multiprocessing.get_context("fork")
    started = context.Semaphore(0)
    writer = context.Process(target=keep_saving, args=(folder, finished, started))
    writer.start()
    try:
        assert started.acquire(timeout=60)
        time.sleep(delay)
    finally:
        writer.kill()
        writer.join()
    return {
        "exit_code": writer.exitcode,
        "finished": finished.value,
        "latest": summarise(Manager(folder / "managed").latest()),
        "single": summarise(folder / "single.safetensors"),
        "unfinished_files": len(list(folder.glob("managed/.*"))),
        "unfinished_single_files": len(list(folder.glob(".*"))),
    }


def hit_enough(reports, wanted):
    kinds = ("unfinished_files", "unfinished_single_files")
    return all(sum(report[kind] > 0 for report in reports) >= wanted / 5 for kind in kinds)


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)  # Not even a damaged file may be left.
    folder, rng, finished = Path(sys.argv[1]), random.Random(0), multiprocessing.RawValue("i", 0)
    wanted, reports = int(sys.argv[2]), []
    # Where a kill lands depends on the machine's load, so go on until enough were inside saves.
    while len(reports) < wanted or (len(reports) < 10 * wanted and not hit_enough(reports, wanted)):
        reports.append(kill_one(folder, finished, rng.uniform(0, 0.04)))
    print(json.dumps(reports))
