"""The modules together: in a two-process job that they start themselves, and without torch."""

import json
import re
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from dualutils import compat
from dualutils.compat import deepfake, get, lfvit, vir
from support.processes import ROOT, free_port, run_python, start_ranks

pytestmark = pytest.mark.slow


def script(folder):
    import torch

    args = Namespace(dist_url="env://", input_size=2, eval_samples=6, eval_batch_size=2)
    lfvit.init_distributed_mode(args)
    rank = lfvit.get_rank()
    found = {"args": vars(args).copy(), "started": lfvit.is_dist_avail_and_initialized()}
    print("printed by", rank)
    get.create_logger(folder).info("logged by %d", rank)

    logger, average, alone = (
        lfvit.MetricLogger(),
        deepfake.dist_average(7),
        lfvit.SmoothedValue(),
    )
    values = [torch.tensor(value) for value in [[1.0, 1.0, 1.0], [5.0]][rank]]
    for value in values:
        logger.update(**dict(sorted({"a": value, "b": 10 * value}.items(), reverse=rank == 1)))
        average.step(value)
        alone.update(value)
    found["means"] = []
    for _ in range(2):
        logger.synchronize_between_processes()
        alone.synchronize_between_processes()
        means = logger.a.global_avg, logger.b.global_avg, alone.global_avg, average.get()
        found["means"].append([*means, logger.a.count, alone.total])
    found["average"] = [average.rank, average.world_size, average.count, average.acc]
    found["gathered"] = deepfake.gather_tensor(values, to_numpy=True).tolist()
    found["kept"] = deepfake.gather_tensor(values, dist_=False).tolist()

    vir.seed_torch()
    model, ema = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    get.update_ema(ema, wrapped, decay=0)
    found["ema"] = torch.equal(ema.weight, model.weight)
    if vir.is_main_process():
        get.save_ckpt({}, wrapped, ema, torch.optim.SGD(model.parameters()), Path(folder, "get.pt"))
    lfvit.save_on_master(rank, Path(folder, f"{rank}.pt"))
    model.forward = lambda z, c: z
    found["samples"] = get.sample_fid(args, model, "cpu", rank)[:, 0, 0, 0].tolist()
    args.eval_samples = 7
    with pytest.raises(ValueError, match="eval_samples must divide among 2"):
        get.sample_fid(args, model, "cpu", rank)
    vir.cleanup()
    found["ended"] = not lfvit.is_dist_avail_and_initialized()
    print("RESULT", json.dumps(found), force=True)


def test_two_processes(tmp_path):
    import torch

    outcomes = start_ranks(2, [__file__, tmp_path], imported="torch")
    samples = set()
    for rank, (code, output) in enumerate(outcomes):
        assert code == 0, output
        assert ("printed by" in output, "logged by" in output) == (rank == 0, rank == 0)
        found = json.loads(re.search("RESULT (.*)", output)[1])
        described = {"rank": rank, "world_size": 2, "gpu": rank, "dist_backend": "gloo"}
        assert found["args"].items() >= {**described, "distributed": True}.items()
        assert found["started"] is found["ema"] is found["ended"] is True
        assert found["means"] == [[2, 20, 2, 2, 4, 8]] * 2
        assert (found["gathered"], found["kept"]) == ([1, 1, 1, 5], [[1, 1, 1], [5]][rank])
        assert found["average"] == [[0, 2, 3, 3], [1, 2, 1, 5]][rank]
        samples |= set(found["samples"])
    assert len(samples) == 6
    assert {path.name for path in tmp_path.iterdir()} == {"0.pt", "get.pt", "log.txt"}
    assert list(torch.load(tmp_path / "get.pt")["model"]) == ["weight", "bias"]


def slurm(rank, size, port):
    job = {"SLURM_JOB_ID": 1, "SLURM_JOB_NUM_NODES": 1, "SLURM_NTASKS": size}
    # Ports that differ, so that the ranks can meet only at dist_url.
    return {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "MASTER_PORT": port + rank, **job}


def without_an_address(rank, size, port):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}


@pytest.mark.parametrize("launcher", [slurm, without_an_address])
def test_ranks_meet_at_dist_url(launcher):
    code = f"""
from argparse import Namespace
from dualutils.compat import lfvit, vir
lfvit.init_distributed_mode(args := Namespace(dist_url="tcp://127.0.0.1:{free_port()}"))
print(args.rank, lfvit.get_rank(), lfvit.get_world_size(), force=True)
vir.cleanup()
"""
    outcomes = start_ranks(2, ["-c", code], launcher=launcher, imported="torch")
    for rank, (status, output) in enumerate(outcomes):
        assert (status, f"{rank} {rank} 2" in output.splitlines()) == (0, True), output


def test_jax_users_need_no_torch():
    run_python(
        "-c",
        """
import sys
from dualutils.compat import data_parameters, deepfake, get, lfvit, vir
assert not {"torch", "jax"} & set(sys.modules)
sys.modules["torch"] = None
import jax.numpy as jnp, pytest
logger = lfvit.MetricLogger()
for labels in logger.log_every([jnp.array([0, 0])], 1):
    logger.update(accuracy=deepfake.ACC(jnp.eye(2), labels))
logger.synchronize_between_processes()
assert logger.accuracy.global_avg == 0.5 and not lfvit.is_dist_avail_and_initialized()
for call in (vir.seed_torch, lambda: data_parameters.SparseSGD):
    with pytest.raises(ModuleNotFoundError, match=r"dualutils\\[torch\\]"):
        call()
""",
    )


def test_a_star_import_without_torch_gives_the_rest():
    script = """
import sys
sys.modules["torch"] = None
from dualutils.compat.vir import *
from dualutils.compat import vir
print(np.__name__, os.__name__, "nn" in globals(), hasattr(vir, "torch"))
"""
    assert run_python("-c", script).split() == ["numpy", "os", "False", "False"]


@pytest.mark.parametrize("module", compat.__all__)
def test_a_star_import_gives_the_original_s_imports(module):
    import torch

    found = {}
    exec(f"from dualutils.compat.{module} import *", found)
    assert (found["np"].__name__, found["os"].__name__, found["torch"]) == ("numpy", "os", torch)
    assert (found["nn"], found["F"]) == (torch.nn, torch.nn.functional)
    assert found["dist"] is torch.distributed
    assert not hasattr(getattr(compat, module), "jnp")


@pytest.mark.parametrize("module", compat.__all__)
def test_the_manual_has_a_row_for_every_name(module):
    page = (ROOT / "docs" / "compat.md").read_text()
    section = page.split(f"### `{module}`\n")[1].split("###")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    own = set(getattr(compat, module).__all__) - {"np", "os", "torch", "nn", "F", "dist"}
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(own)


if __name__ == "__main__":
    script(*sys.argv[1:])
