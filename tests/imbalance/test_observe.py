"""What `FDS.observe` costs, and its way through a table with far more bins than rows."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dualutils as du
from dualutils._core import tallies
from dualutils.imbalance import FDS
from support.gpu import costs
from support.meshes import AXIS, run_sharded
from support.runner import assert_close, assert_identical, snapshot

BINS, WIDTH = 200, 256
MANY = FDS(np.arange(BINS + 1), [1.0])


def make_batch(seed):
    """Repeated bins, with masked and overflowed rows first and last in theirs."""
    rng = np.random.default_rng(seed)
    labels = np.float32([0, 7, 7, 199, 7, 0, 30, 7, 199, 41, 0, 7]) + seed % 2 * np.eye(12)[1]
    features = (rng.normal(size=(12, WIDTH)) + 3000).astype(np.float32)
    features[:, 0] = 0.1 * labels
    features[0, 3], features[9, 2], features[11] = math.inf, math.nan, math.nan
    return features, np.float32(labels), np.arange(12) < 11


def check_statistics(state, batches):
    features, labels, mask = map(np.concatenate, zip(*batches, strict=True))
    counted = mask & np.isfinite(features).all(1)
    features, labels = np.float64(features[counted]), labels[counted].astype(int)
    state = snapshot(state)
    assert tallies.read(state.tally) == np.bincount(labels, minlength=BINS).tolist()
    for i in np.unique(labels):
        rows = features[labels == i]
        assert_close(np.float64(state.origin[i]) + state.offset[i], rows.mean(0), rtol=0)
        assert_close(state.squares[i], len(rows) * rows.var(0), atol=1e-12)
    assert not np.delete(np.stack(state[1:4]), labels, axis=1).any()


@pytest.mark.parametrize("donate", [False, True])
def test_many_bins_get_the_statistics_of_their_rows(run, donate):
    observe = run.compile(lambda s, x, y, mask: MANY.observe(s, x, y, mask=mask, donate=donate))
    batches = [make_batch(seed) for seed in range(3)]
    first = state = MANY.init(WIDTH, like=run.array(0.0))
    for batch in batches:
        state = observe(state, *map(run.array, batch))
    check_statistics(state, batches)
    if not donate:
        assert_identical(first, MANY.init(WIDTH))


@pytest.mark.slow
@pytest.mark.parametrize("style", ["shard_map", "explicit"])
def test_many_bins_on_several_devices(style):
    def observe(state, batch):
        return MANY.observe(state, *batch[:2], mask=batch[2], across=AXIS)

    batch = make_batch(0)
    check_statistics(run_sharded(style, observe, MANY.init(WIDTH), batch), [batch])


def test_small_batches_still_count_beside_a_large_total(eager):
    fds = FDS([0, 1], [1.0])
    rows, labels = eager.array([[-1.0], [1.0]] * 32), np.zeros(64)
    state = fds.observe(fds.init(1), rows, labels)
    for _ in range(20):
        state = fds.merge(state, state)
    eager.check(fds.observe(state, rows, labels).squares, [[2**26 + 64]], rtol=0)


def test_no_work_is_the_size_of_the_table():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            if not operation.is_view and operation is not torch.ops.aten.index_add_.default:
                sizes.append(result.numel())
            return result

    features, labels, mask = du.convert(make_batch(0), "torch")
    state = MANY.init(WIDTH, like=features)
    with Sizes():
        MANY.observe(state, features, labels, mask=mask, donate=True)
    assert max(sizes) < BINS * WIDTH / 5


@pytest.mark.parametrize(("bins", "launches"), [(4, 49), (BINS, 55)])
def test_operations_on_an_accelerator(gpu, bins, launches):
    fds = FDS(np.arange(bins + 1), [1.0])
    features, labels = [torch.tensor(x).to(gpu) for x in make_batch(0)[:2]]
    state = fds.init(WIDTH, like=features)
    found = costs(lambda: fds.observe(state, features, labels, donate=True))
    assert (found.waits, found.uploads) == ([], [])
    assert len(found.launches) <= launches, found.launches


def test_copies_of_the_settings_leave_the_device_s_edges_behind(gpu):
    fds, features = FDS(range(5), [1.0]), torch.ones(2, 1).to(gpu)
    before = pickle.dumps(fds)
    state = fds.observe(fds.init(1), features, [0.5, 3.5])
    assert pickle.dumps(fds) == before
    for other in (pickle.loads(before), copy.deepcopy(fds)):
        assert other == fds
        assert_identical(other.observe(other.init(1), features, [0.5, 3.5]), state)


def test_edges_first_used_in_inference_mode_or_vmap_serve_training():
    def in_inference_mode(apply, features):
        with torch.inference_mode():
            apply(features)

    for first_use in (in_inference_mode, lambda apply, x: torch.vmap(torch.func.grad(apply))(x)):
        fds, features = FDS(range(5), [1.0]), torch.ones(2, 1, requires_grad=True)

        def total(x, fds=fds):
            return fds.apply(fds.init(1), x, x[..., 0]).sum()

        first_use(total, features)
        total(features).backward()
        assert features.grad.tolist() == [[1.0], [1.0]]
