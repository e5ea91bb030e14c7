"""Two real torch processes, with uneven batches, give the statistics that one gives."""

import numpy as np
import pytest

import dualutils as du
from support.processes import run_ranks
from support.runner import assert_close, assert_identical, snapshot

pytestmark = pytest.mark.slow

FDS = du.imbalance.FDS(range(5), [0.5, 1.0, 0.5])
LABELS = np.linspace(0, 4, 40, dtype=np.float32)
NOISE = np.random.default_rng(0).gamma(2, 1 + LABELS[:, None], (40, 2))
FEATURES = (NOISE + np.array([0, 5_000])).astype(np.float32)
# Each rank's rows in three steps. Rank 1 has none in the last, nor any in the first bin.
STEPS = [np.split(np.arange(40)[start::3], [cut]) for start, cut in enumerate([5, 9, 13])]
ONE_PROCESS = FDS.end_epoch(FDS.observe(FDS.init(2), FEATURES, LABELS))


def own_batches(backend):
    rows = [step[du.distributed.rank()] for step in STEPS]
    return [du.convert((FEATURES[r], LABELS[r]), backend) for r in rows]


def synced_state(backend):
    state = FDS.init(2)
    for batch in own_batches(backend):
        state = FDS.observe(state, *batch)
    return snapshot(FDS.end_epoch(du.distributed.sync(FDS, state)))


def torch_job(backend):
    import torch

    from dualutils.torch import FDSLayer

    class Model(torch.nn.Module):
        def __init__(self, across):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(2))
            self.fds = FDSLayer(FDS, 2, across=across)

        def forward(self, features, labels):
            return self.fds(features * self.gain, labels)

    def two_epochs(call, layer):
        for batch in own_batches(backend):
            call(*batch).sum().backward()
        layer.end_epoch()
        return snapshot((layer.state, call(*du.convert((FEATURES, LABELS), backend))))

    shared, compiled = Model("data"), Model("data")
    results = {
        "ddp": two_epochs(torch.nn.parallel.DistributedDataParallel(shared), shared.fds),
        "synced": synced_state(backend),
    }
    half = slice(du.distributed.rank(), None, 2)
    batch = du.convert((FEATURES[half], LABELS[half]), backend)
    torch.compile(compiled, fullgraph=True, backend="eager")(*batch)
    compiled.fds.end_epoch()
    with pytest.raises(ValueError, match="FDSLayer is training in 2 processes with across=None"):
        Model(None)(*batch)
    alone = Model(False)
    alone(*batch)
    alone.fds.end_epoch()
    return {**results, "compiled": snapshot(compiled.fds.state), "alone": snapshot(alone.fds.state)}


def check_statistics(states, expected=ONE_PROCESS):
    assert_identical(states[0], states[-1])
    assert_close(states[0].running_mean, expected.running_mean, rtol=1e-6)
    assert_close(states[0].running_var, expected.running_var)


@pytest.fixture(scope="module")
def torch_ranks():
    return run_ranks(torch_job, "torch", 2)


def test_the_layer_is_right_under_ddp_buffer_broadcast(torch_ranks):
    check_statistics([rank["ddp"][0] for rank in torch_ranks])
    for rank in torch_ranks:
        assert_close(rank["ddp"][1], FDS.apply(ONE_PROCESS, FEATURES, LABELS))


@pytest.mark.parametrize("way", ["synced", "compiled"])
def test_torch_processes_agree_with_one(torch_ranks, way):
    check_statistics([rank[way] for rank in torch_ranks])


def test_across_false_keeps_a_state_for_each_process(torch_ranks):
    for i, rank in enumerate(torch_ranks):
        own = FDS.end_epoch(FDS.observe(FDS.init(2), FEATURES[i::2], LABELS[i::2]))
        check_statistics([rank["alone"]], own)
