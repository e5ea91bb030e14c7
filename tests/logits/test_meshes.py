"""Sharded logits stay where they are. The compiled program shows it."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import dualutils as du
import dualutils_jax.logits
from support.meshes import every_axis_type, every_style, run_sharded
from support.runner import assert_close
from support.versions import set_mesh

pytestmark = pytest.mark.slow

SHAPE = 4, 24, 512  # Twelve parts of the longest axis, each in two blocks.
_rng = np.random.default_rng(0)
LOGITS = np.float32(np.round(_rng.normal(0, 2, SHAPE), 1))  # With ties between the shards.
LABELS = np.where(_rng.random(SHAPE[:2]) < 0.9, _rng.integers(0, 512, SHAPE[:2]), -100)
INDICES = np.arange(4)
RULE = du.curriculum.RunParameters(num_instances=8, epochs=20, held_out=0.2)
PAPER = du.curriculum.DataParameters(num_instances=8, instance_lr=0.1, instance_init=2.0)
AUDIT = du.curriculum.LabelAudit(8)
METRICS = du.metrics.Collection(
    top=du.metrics.TopKAccuracy(),
    classes=du.metrics.Classification(512),
    calibration=du.metrics.Calibration(),
    fakes=du.metrics.RealFakeAccuracy(),
)
COLLECTIVE = re.compile(r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)\S*\(")


def step(logits, labels):
    def loss_of(logits):
        options = {"ignore_index": -100}
        plain, summary = du.logits.cross_entropy(logits, labels, label_smoothing=0.1, **options)
        soft, _ = du.logits.cross_entropy(logits, jax.lax.stop_gradient(abs(logits)) / 1000)
        untuned, tables = RULE.step(RULE.init(), summary, labels, INDICES)
        tempered, temperatures = PAPER.step(PAPER.init(), logits, labels, INDICES, **options)
        record = AUDIT.update(AUDIT.init(), logits, labels, INDICES, **options)
        scores = METRICS.update(METRICS.init(), logits, labels, **options)
        loss = plain + soft + untuned + tempered + summary.entropy.mean()
        return loss, (summary, tables, temperatures, record, scores)

    return jax.value_and_grad(loss_of, has_aux=True)(logits)


def largest_float_message(compiled):
    shapes = re.findall(r"f32\[([\d,]*)\]", " ".join(COLLECTIVE.findall(compiled.as_text())))
    shapes = set(shapes) - {"4096", "512,4"}  # The sums of the curriculum's own small tables.
    return max(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


@pytest.fixture(scope="module")
def on_one_device():
    return jax.jit(step)(LOGITS, LABELS)


@every_style
def test_the_gradient_in_every_style(style):
    def gradient(_, batch):
        def total(z):
            return sum(du.logits.summarize(z, batch[1], ignore_index=-100)[:4]).sum()

        return jax.grad(total)(batch[0])

    found = run_sharded(style, gradient, (), (LOGITS, LABELS), per_sample=True)
    assert_close(found, gradient((), (LOGITS, LABELS)))


@pytest.fixture(scope="module", params=["as on a GPU", "in blocks"])
def blocks(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "in blocks":
            patch.setattr(dualutils_jax.logits, "_CACHED_LOGITS", 2**12)
            jax.clear_caches()
        yield request.param == "in blocks"


@every_axis_type
@pytest.mark.parametrize(
    "spec",
    [P(("a", "b")), P(None, ("a", "b")), P(None, None, ("a", "b")), P("a", None, "b")],
    ids=str,
)
def test_no_device_gathers_the_logits(on_one_device, blocks, axis_type, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)
    sharding = NamedSharding(mesh, spec)
    batch = jax.device_put((LOGITS, LABELS), (sharding, NamedSharding(mesh, P(*spec[:2]))))
    with set_mesh(mesh):
        compiled = jax.jit(step).lower(*batch).compile()
        found = compiled(*batch)
    assert ("while(" in compiled.as_text()) or not blocks
    assert largest_float_message(compiled) < SHAPE[-1]  # Less than one row.
    assert found[1].sharding.is_equivalent_to(sharding, 3)
    assert_close(found, on_one_device)


def test_a_mesh_of_some_of_the_devices(blocks):
    sharding = NamedSharding(jax.sharding.Mesh(jax.devices()[:3], "a"), P(None, "a"))
    batch = jax.device_put((LOGITS, LABELS), sharding)
    assert largest_float_message(jax.jit(step).lower(*batch).compile()) < SHAPE[-1]


def test_a_gather_would_be_seen():
    mesh = jax.make_mesh((4,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    logits = jax.device_put(LOGITS, NamedSharding(mesh, P("a")))
    compiled = jax.jit(lambda z: jax.lax.top_k(z, 1)).lower(logits).compile()
    assert largest_float_message(compiled) == LOGITS.size
