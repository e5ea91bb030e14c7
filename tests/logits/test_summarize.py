"""The summary's values and gradients, from the reference."""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dualutils as du
import dualutils_jax.logits
import dualutils_numpy
import dualutils_torch.logits
from dualutils.logits import summarize
from logits.rows import TRAPS, assert_summary, awkward_rows, expected_gradient, weighted
from support.runner import assert_close, assert_identical

every_trap = pytest.mark.parametrize("trap", TRAPS)


def masked(logits, labels, mask):
    return summarize(logits, labels, mask=mask)


def arrays(run, trap):
    logits, labels, mask = TRAPS[trap]
    return run.array(logits), run.array(labels), None if mask is True else run.array(mask)


def draw_weights(labels, fields=4):
    return np.float32(np.random.default_rng(1).normal(size=(fields, *labels.shape)))


@every_trap
def test_values(eager, trap):
    assert_summary(masked(*arrays(eager, trap)), *TRAPS[trap])


@pytest.mark.parametrize("trap", ["short rows", "ruled out", "masked garbage", "near 1,000"])
def test_gradients(autodiff, trap):
    logits, labels, mask = TRAPS[trap]
    # The mean log-probability is -inf where a class is ruled out.
    weights = draw_weights(labels, 3 if trap == "ruled out" else 4)
    found = autodiff.grad(
        lambda z, y, m, w: weighted(masked(z, y, m), w),
        *arrays(autodiff, trap),
        autodiff.array(weights),
    )
    autodiff.check(found, expected_gradient(logits, labels, weights, mask), rtol=1e-5, atol=2e-6)


def test_ties_infinities_and_nan(run):
    logits, labels = awkward_rows()
    assert_summary(run(summarize, run.array(logits), run.array(labels)), logits, labels)


def test_each_awkward_row_alone():
    # On the host, one such row sends its whole block the long way.
    for row, label in zip(*awkward_rows(rows=150), strict=True):
        assert_summary(summarize(torch.tensor(row), label), row, label)


def test_half_precision_is_summed_in_float32(eager, dtype):
    logits, labels, _ = TRAPS["a partial last tile"]
    rounded = eager.array(logits, dtype)
    assert_summary(summarize(rounded, labels), rounded, labels)
    if eager.backend != "numpy":
        weights = draw_weights(labels)
        found = eager.grad(lambda z: weighted(summarize(z, labels), eager.array(weights)), rounded)
        expected = expected_gradient(rounded, labels, weights)
        eager.check(found, expected, dtype, rtol=2**-8, atol=1e-6)


def test_float64_keeps_its_digits():
    logits, labels = torch.tensor([[0.0, 1e-12, -3.0]], dtype=torch.float64), [1]
    summary = summarize(logits, labels)
    assert (summary.rank.item(), summary.margin.item()) == (0, 1e-12)
    assert_close(summary.log_prob, logits.log_softmax(-1)[:, 1], rtol=1e-14, atol=0)
    assert torch.autograd.gradcheck(lambda z: summarize(z, labels)[:4], logits.requires_grad_())
    assert torch.autograd.gradgradcheck(lambda z: summarize(z, labels)[:4], logits)


def test_integers_rank_exactly(eager):
    high = 2**31 - 1
    summary = summarize(eager.array([[-high - 1, high - 1, high]] * 2, "int32"), [1, 2])
    assert [summary[i].tolist() for i in (8, 9, 10)] == [[2, 2], [1, 0], [2, 1]]


def test_a_label_that_is_no_class_and_cannot_be_seen(traced):
    logits, labels = TRAPS["short rows"][0][0, :3], np.array([-1, 5, 2])
    batch = traced.array(logits), traced.array(labels)
    assert_summary(traced(summarize, *batch), logits, labels)
    gradient = du.to_numpy(traced.grad(lambda z, y: summarize(z, y).log_prob, *batch))
    assert (gradient != 0).any(-1).tolist() == [False, False, True]


def test_only_four_fields_have_gradients():
    logits, labels, _ = TRAPS["short rows"]
    summary = summarize(torch.tensor(logits, requires_grad=True), labels)
    assert [x.requires_grad for x in summary[:-1]] == [True] * 4 + [False] * 9
    assert not jax.grad(lambda z: sum(summarize(z, labels)[4:8]).sum())(logits).any()


@pytest.mark.parametrize("size", [4, 12, 30])
@pytest.mark.parametrize("shape", [(7, 5), (3, 4, 5), (2, 3, 2, 5)])
def test_blocks_change_nothing(eager, monkeypatch, shape, size):
    monkeypatch.setattr(dualutils_torch.logits, "_CACHED_LOGITS", size)
    monkeypatch.setattr(dualutils_jax.logits, "_CACHED_LOGITS", size)
    monkeypatch.setattr(dualutils_numpy, "block_size", lambda *_: size)
    rng = np.random.default_rng(size)
    logits, labels = np.float32(rng.integers(0, 6, shape)), rng.integers(0, 5, shape[:-1])
    mask, weights = rng.random(labels.shape) < 0.8, draw_weights(labels)
    logits[~mask] = np.nan
    ignored = -size  # A setting of its own, so that JAX compiles each size anew.

    def on_axis_1(z):
        return summarize(z, np.where(mask, labels, ignored), ignore_index=ignored, class_axis=1)

    maps = eager.array(np.moveaxis(logits, -1, 1).copy())
    assert_summary(on_axis_1(maps), logits, labels, mask)
    if eager.backend == "torch":
        found = eager.grad(lambda z: weighted(on_axis_1(z), eager.array(weights)), maps)
        eager.check(found.movedim(1, -1), expected_gradient(logits, labels, weights, mask))


def test_an_empty_batch(run):
    summary = run(summarize, run.array(np.zeros((2, 0, 3))), run.array(np.zeros((2, 0), int)))
    assert {tuple(x.shape) for x in summary[:-1]} == {(2, 0)}


@pytest.mark.slow
def test_second_derivatives_forward_mode_and_vmap():
    logits, labels, mask = TRAPS["masked garbage"]
    weights, direction = draw_weights(labels), draw_weights(logits, 1)[0]
    clean, step = np.where(mask[:, None], logits, 0).astype(np.float64), 1e-5 * direction
    first = expected_gradient(logits, labels, weights, mask)
    ends = [expected_gradient(clean + h, labels, weights, mask) for h in (step, -step)]
    second = (ends[0] - ends[1]) / 2e-5

    for backend, transforms in (("torch", torch.func), ("jax", jax)):
        z, y, m, w, v = du.convert((logits, labels, mask, weights, direction), backend)

        def total(z, y=y, m=m, w=w):
            return weighted(masked(z, y, m), w)

        assert_close(transforms.jvp(total, (z,), (v,))[1], np.sum(first * direction))
        assert_close(transforms.jvp(transforms.grad(total), (z,), (v,))[1], second)
        assert_close(
            transforms.grad(lambda z, v=v, t=transforms: (t.grad(total)(z) * v).sum())(z), second
        )
        assert_close(transforms.vmap(transforms.grad(total))(z, y, m, w.T), first)

    z = torch.tensor(logits, requires_grad=True)
    loss = weighted(masked(z, labels, mask), torch.tensor(weights))
    (gradient,) = torch.autograd.grad(loss, z, create_graph=True)
    assert_close(torch.autograd.grad(gradient, z, torch.tensor(direction))[0], second)


def test_a_vectorised_jacobian():
    logits, labels = torch.randn(4, 9), torch.arange(4)
    jacobians = [
        torch.autograd.functional.jacobian(lambda z: summarize(z, labels)[:4], logits, vectorize=x)
        for x in (True, False)
    ]
    assert_close(*jacobians)


def test_jax_exports_any_batch_size_and_needs_no_rank_promotion():
    (rows,) = jax.export.symbolic_shape("rows")
    shapes = jax.ShapeDtypeStruct((rows, 5), "float32"), jax.ShapeDtypeStruct((rows,), "int32")
    with jax.numpy_rank_promotion("raise"):
        exported = jax.export.export(jax.jit(summarize))(*shapes)
    logits, labels = (x[0] for x in TRAPS["short rows"][:2])
    assert_summary(exported.call(logits, np.int32(labels)), logits, labels)


def test_a_summary_outlives_the_buffers_that_it_came_from():
    for array in (np.array, torch.tensor):
        labels, mask = array([1, 2]), array([True, False])
        summaries = [summarize(np.eye(2, 3), labels, mask=x) for x in (None, mask)]
        labels[:], mask[:] = 0, False
        assert (summaries[0].label.tolist(), summaries[1].mask.tolist()) == ([1, 2], [True, False])


def test_a_summary_is_a_tree_of_the_labels_shape(tmp_path):
    logits, labels, _ = TRAPS["short rows"]
    summary = summarize(jnp.asarray(logits), labels)
    assert {x.shape for x in jax.tree.leaves(summary)} == {labels.shape}
    assert jax.jit(lambda s: jnp.zeros(s.num_classes))(summary).shape == (5,)
    du.checkpoint.save(tmp_path / "summary", summary)
    assert_identical(du.checkpoint.load(tmp_path / "summary", like=summary), summary)
    assert du.convert(summary, "torch").num_classes == 5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": [0, 3]}, IndexError, r"labels must be in \[0, 3\), got 3"),
        ({"labels": [0, -100]}, IndexError, "pass ignore_index=-100"),
        ({"labels": [0, 1, 2]}, ValueError, r"labels.*\(2,\).*got \(3,\)"),
        ({"labels": [0.0, 1.0]}, TypeError, "labels.*integer"),
        ({"labels": np.eye(2, 3)}, TypeError, "not one-hot"),
        ({"labels": None}, TypeError, "labels must be an array"),
        ({"mask": [True]}, ValueError, r"mask.*\(2,\), got \(1,\)"),
        ({"class_axis": 2}, ValueError, "class_axis=2"),
    ],
)
def test_bad_input(eager, change, error, message):
    with pytest.raises(error, match=message):
        summarize(eager.array(np.eye(2, 3)), **{"labels": [0, 1], **change})
