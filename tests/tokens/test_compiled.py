"""The whole coarse-to-fine step, sharded and compiled."""

import numpy as np
import pytest

import dualutils as du
from dualutils import tokens
from support.meshes import every_style, make_mesh, run_sharded
from support.runner import assert_close

pytestmark = pytest.mark.slow


def make_batch(size=8, side=4):
    rng = np.random.default_rng(0)
    maps = rng.random((size, 2, side**2 + 1, side**2 + 1), np.float32)
    return maps, rng.normal(size=(size, 4 * side**2 + 1, 3)).astype(np.float32)


def refine(maps, fine):
    attention = tokens.class_attention([maps, maps * maps], momentum=0.5)
    kept, rest = tokens.select_region(attention, 3, 0.5)
    taken = tokens.take(fine, tokens.fine_indices(kept, 4), prefix=1)
    top = tokens.select_top(attention, 0.25).kept
    sure = tokens.confident(fine[:, 0], 0.6)
    return taken, rest, top, sure, tokens.smoothness_loss(maps[:, None])


@every_style
def test_every_sharding_style(style):
    import jax

    def step(_, batch):
        gradient = jax.grad(lambda fine: refine(batch[0], fine)[0].sum())(batch[1])
        return *refine(*batch), gradient

    batch = make_batch()
    expected = refine(*batch)
    was_taken = np.isin(batch[1], expected[0])
    assert_close(run_sharded(style, step, (), batch, per_sample=True), (*expected, was_taken))


def test_take_on_a_sharded_batch_does_not_communicate():
    import jax

    sharding = jax.NamedSharding(make_mesh(), jax.sharding.PartitionSpec("data"))
    batch = jax.device_put((make_batch()[1], np.zeros((8, 5), np.int32)), sharding)
    program = jax.jit(tokens.take).lower(*batch).compile().as_text()
    assert "gather(" in program
    assert not any(name in program for name in ("all-gather", "all-reduce", "all-to-all"))


def test_inductor_breaks_ties_alike_and_passes_gradients(inductor):
    def refine_region(attention, fine):
        kept, rest = tokens.select_region(attention, 3, 0.5)
        return tokens.take(fine, tokens.fine_indices(kept, 4), prefix=1), rest

    attention = np.random.default_rng(0).choice([0.1, 0.2, 0.3], (64, 16)).astype(np.float32)
    attention[:4, 5], attention[4:8, 0], attention[8], attention[8, ::2] = np.nan, np.nan, 0.0, -0.0
    fine = np.arange(64 * 65 * 2, dtype=np.float32).reshape(64, 65, 2)
    expected, leaf = refine_region(attention, fine), inductor.array(fine).requires_grad_()
    taken, rest = inductor(refine_region, inductor.array(attention), leaf)
    taken.sum().backward()
    assert_close((taken, rest, leaf.grad), (*expected, np.isin(fine, expected[0])), rtol=0)


def test_no_call_reads_values_from_an_accelerator():
    import torch

    # Meta tensors have no values, and do not mix with the CPU's.
    batch = make_batch()
    results = refine(*[torch.from_numpy(x).to("meta") for x in batch])
    assert [(x.is_meta, x.shape) for x in results] == [(True, x.shape) for x in refine(*batch)]


def test_one_compiled_function_serves_other_batches_and_grids():
    import torch

    def select(attention, x):
        top = tokens.select_top(attention, 0.28).kept
        return tokens.take(x, tokens.select_region(attention, 2, 0.75).rest), top

    compiled = torch.compile(select, fullgraph=True, backend="eager")
    rng = np.random.default_rng(0)
    for size, side in [(2, 3), (3, 5)]:
        batch = rng.random((size, side**2), np.float32), rng.random((size, side**2, 2), np.float32)
        assert_close(compiled(*du.convert(batch, "torch")), select(*batch))
    torch.compiler.reset()
