"""The metrics give one device's answer on any number of devices and processes."""

import re

import numpy as np
import pytest

import dualutils as du
from dualutils import distributed as dist
from metrics.cases import CLASSES, assert_scores, make_case
from support.processes import run_ranks
from support.runner import assert_identical

pytestmark = pytest.mark.slow

metrics = du.metrics
CASE = make_case("ignored")
MASK = np.arange(60) >= 20  # So that some replicas have no sample that counts.
TARGETS = np.float32(1000 + CASE.logits[:, 1] + CASE.logits[:, 0])
BATCH = CASE.logits, CASE.labels, MASK, TARGETS
REGRESSION = metrics.Regression()


class Margin(metrics.Summed):
    def zeros(self):
        return {"margin": 0.0}

    def terms(self, logits, labels):
        return {"margin": logits[..., 0] - logits[..., 1]}

    def result(self, totals):
        return {"margin": totals["margin"] / totals["samples"]}


COLLECTION = metrics.Collection(
    top=metrics.TopKAccuracy((1, 3)),
    classes=metrics.Classification(CLASSES, matrix=True),
    calibration=metrics.Calibration(),
    area=metrics.AUROC(num_classes=CLASSES),
    own=Margin(),
    language=metrics.Perplexity(),
)


def start():
    return COLLECTION.init(), REGRESSION.init()


def update(states, batch, across=None):
    logits, labels, mask, targets = batch
    return (
        COLLECTION.update(states[0], logits, labels, mask=mask, ignore_index=-100, across=across),
        REGRESSION.update(states[1], logits[:, 0] + 1000, targets, mask=mask, across=across),
    )


def compute(states):
    return COLLECTION.compute(states[0]) | REGRESSION.compute(states[1])


def assert_whole(found):
    assert_scores(found, compute(update(start(), BATCH)))


@pytest.mark.parametrize("style", ["auto", "explicit", "pmap", "shard_map"])
def test_on_four_devices(style):
    from support import meshes

    if style not in meshes.STYLES:
        pytest.skip("this JAX has no such mesh")
    states = meshes.run_sharded(style, lambda s, b: update(s, b, meshes.AXIS), start(), BATCH)
    assert_whole(compute(states))


def test_jax_makes_two_collectives_for_each():
    import jax

    step = jax.pmap(lambda batch: update(start(), batch, "data"), "data")
    text = step.lower([x.reshape(4, 15, *x.shape[1:]) for x in BATCH]).as_text()
    assert len(re.findall(r"stablehlo\.all_(?:reduce|gather)", text)) == 2 + 2


def count_collectives(call):
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
            seen.append("c10d" in operation.namespace)
            return operation(*arguments, **options or {})

    with Watch():
        call()
    return sum(seen)


def error_of(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return "no error"


def job(backend):
    rank, found = dist.rank(), {}
    own = du.convert([x[30 * rank : 30 * (rank + 1)] for x in BATCH], backend)
    pair = COLLECTION, REGRESSION
    found["sync"] = compute(dist.sync(pair, update(start(), own)))
    found["idle"] = compute(dist.sync(pair, start() if rank else update(start(), BATCH)))
    if backend == "torch":
        found["across"] = compute(update(start(), own, "data"))
        found["collectives"] = count_collectives(lambda: update(start(), own, "data"))

    moments, features = du.generative.Moments(2), 1e8 + np.float64(CASE.logits[:, :2])
    if backend == "torch":
        features = du.asarray(features, backend="torch", dtype="float64")
    state = moments.update(moments.init(), features) if rank else moments.init()
    found["sigma"] = moments.compute(dist.sync(moments, state)).sigma

    top = metrics.TopKAccuracy((1, 5) if rank else (1, 2))
    mixed = metrics.Collection(top=top)
    found["errors"] = [error_of(lambda m=m: dist.sync(m, m.init())) for m in (top, mixed)]

    # Image i has i boxes. Rank 0 has one image more than rank 1, and a repeat that pads it.
    indices = [[4, 0, 2, 3], [1, 3]][rank]
    items = [
        {"boxes": du.asarray(np.full((i, 4), i), backend=backend), "id": str(i)} for i in indices
    ]
    found["mixed samples"] = error_of(
        lambda: dist.gather([{"boxes": x["boxes"]} for x in items[:2]])
    )
    items = dist.gather_list(items, indices=indices, mask=[rank == 1 or i != 3 for i in indices])
    found["frameworks"] = {type(x["boxes"]) is type(own[0]) for x in items}
    found["boxes"] = [(x["id"], du.to_numpy(x["boxes"]).tolist()) for x in items]
    found["one idle"] = dist.gather_list(["a", "b"] if rank else [])
    return found


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_in_two_processes(backend):
    for found in run_ranks(job, backend, 2):
        assert_whole(found["sync"])
        assert_whole(found["idle"])
        if backend == "torch":
            assert_whole(found["across"])
            assert found["collectives"] == 2 + 2
        np.testing.assert_allclose(found["sigma"], np.cov(CASE.logits[:, :2].T), rtol=1e-6)
        assert re.search(r"k=\(1, 2\).* on rank 0 but .*k=\(1, 5\).* on rank 1", found["errors"][0])
        assert "ranks disagree" in found["errors"][1]
        assert "Use gather_list" in found["mixed samples"]
        assert found["boxes"] == [(str(i), [[i] * 4] * i) for i in range(5)]
        assert (found["frameworks"], found["one idle"]) == ({True}, ["a", "b"])


def test_gather_list_keeps_a_detector_s_list(eager):
    items = [{"boxes": eager.array(np.ones((n, 4)), "bfloat16")} for n in (2, 0, 1)]
    assert_identical(dist.gather_list(items, mask=eager.array([True, False, True])), items[::2])
    with pytest.raises(ValueError, match="items has 3 entries, but indices has 2"):
        dist.gather_list(items, indices=[0, 1])
    with pytest.raises(TypeError, match="items must be a list"):
        dist.gather_list(items[0])
