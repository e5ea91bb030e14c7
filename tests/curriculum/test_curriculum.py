"""DataParameters."""

import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dualutils as du
from dualutils.curriculum import DataParameters
from support.reference import reference_cases
from support.runner import assert_close, assert_identical, snapshot

BOTH = DataParameters(
    num_classes=4, num_instances=10, instance_lr=0.8, class_decay=0.01, instance_decay=0.001
)


def batch(seed=0, size=6):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, (size, 4)).astype("f")
    return logits, rng.integers(0, 4, size), rng.integers(0, 10, size)


def moving_state(run):
    """A state whose entries have momentum, so that a wrongful update shows."""
    logits, labels, _ = batch(9, 10)
    return du.convert(BOTH.step(BOTH.init(), logits, labels, np.arange(10))[1], run.backend)


def masked_step(state, logits, labels, indices, mask):
    return BOTH.step(state, logits, labels, indices, mask=mask)


def check_reference(run, inputs, expected):
    curriculum = DataParameters(**inputs["settings"])
    state = curriculum.init(like=run.array(0.0))
    step = run.compile(lambda *arguments: curriculum.step(*arguments, donate=True))
    for arguments, value in zip(inputs["steps"], expected["losses"], strict=True):
        last = du.convert(state, run.backend)
        logits, *ids = (run.array(arguments[name]) for name in ("logits", "labels", "indices"))
        loss, state = step(state, logits, *ids)
        run.check(loss, value)
    for name in ("log_class", "log_instance"):
        if expected[name] is None:
            assert getattr(state, name) is None
        else:
            run.check(getattr(state, name), expected[name])
    if run.backend != "numpy":
        gradient = run.grad(lambda z: curriculum.step(last, z, *ids, donate=True)[0], logits)
        run.check(gradient, expected["last_logits_gradient"])


@reference_cases("curriculum", "DataParameters")
@pytest.mark.slow
def test_reference(run, inputs, expected):
    check_reference(run, inputs, expected)


def test_under_inductor(inductor):
    arrays = [inductor.array(x) for x in batch()]
    step = inductor.compile(lambda *arguments: BOTH.step(*arguments, donate=True))
    expected = BOTH.step(moving_state(inductor), *arrays)
    assert_close(step(moving_state(inductor), *arrays), expected)


@given(seeds=st.lists(st.integers(0, 1000), min_size=1, max_size=4))
@pytest.mark.slow
def test_agrees_with_autograd_on_the_papers_loss(eager, seeds):
    settings = DataParameters(**{**vars(BOTH), "instance_lr": 9.0, "bounds": (0.5, 2.0)})
    state = settings.init(like=eager.array(0.0))
    tables = [torch.zeros(n, dtype=torch.float64, requires_grad=True) for n in (4, 10)]
    velocities = [torch.zeros_like(table) for table in tables]
    for seed in seeds:
        logits, *ids = map(torch.tensor, batch(seed))
        c, t = (table[i] for table, i in zip(tables, ids, strict=True))
        loss = torch.nn.functional.cross_entropy(logits / (c.exp() + t.exp())[:, None], ids[0])
        loss = loss + 0.01 / 2 * (c**2).sum() + 0.001 / 2 * (t**2).sum()
        gradients = torch.autograd.grad(loss, tables)
        for table, v, g, i, lr in zip(tables, velocities, gradients, ids, (0.1, 9.0), strict=True):
            v[i] = 0.9 * v[i] + g[i]
            table.data[i] = (table.data[i] - lr * v[i]).clamp(math.log(0.5), math.log(2))
        ours, state = settings.step(state, *batch(seed))
        eager.check(ours, loss.item())
    assert_close([state.log_class, state.log_instance], tables)


@pytest.mark.slow
def test_with_nothing_learned_it_is_cross_entropy(run, dtype):
    logits, labels, _ = batch()
    logits = run.array(logits, dtype)
    exact = du.to_numpy(logits).astype("f")
    expected = optax.softmax_cross_entropy_with_integer_labels(exact, jnp.array(labels)).mean()
    plain = DataParameters()
    run.check(run(plain.step, plain.init(), logits, run.array(labels))[0], expected)


@pytest.mark.slow
def test_half_precision_logits_are_widened(autodiff, dtype):
    logits, *ids = (autodiff.array(x) for x in batch())
    logits, state = du.asarray(logits, dtype=dtype), moving_state(autodiff)
    wide = du.asarray(logits, dtype="float32")
    assert_close(autodiff(BOTH.step, state, logits, *ids), BOTH.step(state, wide, *ids))
    gradients = [autodiff.grad(lambda z: BOTH.step(state, z, *ids)[0], z) for z in (logits, wide)]
    assert_identical(gradients[0], du.asarray(gradients[1], dtype=dtype))


def test_autocast_changes_nothing():
    arrays = [torch.tensor(x) for x in batch()]
    with torch.autocast("cpu"):
        result = BOTH.step(BOTH.init(), *arrays)
    assert_identical(result, BOTH.step(BOTH.init(), *arrays))


def test_an_instance_seen_once_is_frozen_and_the_old_state_is_kept(eager):
    logits, labels, _ = batch()
    old = moving_state(eager)
    before = snapshot(old)
    state = old
    for _ in range(3):
        state = BOTH.step(state, logits, labels, [1, 2, 2, 3, 4, 5])[1]
    assert_identical(old, before)
    for name in ("log_instance", "instance_velocity"):
        changed = du.to_numpy(getattr(state, name)) != getattr(before, name)
        assert np.flatnonzero(changed).tolist() == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_masked_rows_may_hold_anything(run):
    logits, labels, indices = batch()
    state = moving_state(run)
    expected = BOTH.step(state, logits[:4], labels[:4], indices[:4])
    logits[4:], labels[4:], indices[4:] = [[np.nan], [np.inf]], [-100, 0], [0, 99]
    arrays = [run.array(x) for x in (logits, labels, indices, np.arange(6) < 4)]
    step = run.compile(masked_step)
    assert_close(step(state, *arrays), expected)
    loss, unchanged = step(state, *arrays[:3], run.array([False] * 6))
    run.check(loss, 0.0)
    assert_identical(unchanged, state)
    if run.backend != "numpy":
        gradient = du.to_numpy(run.grad(lambda z: masked_step(state, z, *arrays[1:])[0], arrays[0]))
        assert np.all(gradient[4:] == 0)
        assert np.all(np.abs(gradient[:4]) > 0)


def test_an_empty_batch_has_loss_zero(run):
    state = moving_state(run)
    loss, new = run(BOTH.step, state, *(run.array(x[:0]) for x in batch()))
    run.check(loss, 0.0)
    assert_identical(new, state)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_with_no_finite_gradient_changes_nothing(eager, value):
    logits, labels, indices = batch()
    state = moving_state(eager)
    expected = BOTH.step(state, logits[1:], labels[1:], indices[1:], batch_size=6)[1]
    logits[0, 1] = value
    loss, new = BOTH.step(state, logits, labels, indices)
    eager.check(loss, np.nan)
    assert_close(new, expected)


def test_an_unbounded_temperature_that_overflows_stays_put(eager):
    curriculum = DataParameters(num_instances=1, instance_lr=1.0, bounds=None)
    state = curriculum.init()
    for _ in range(2):
        _, state = curriculum.step(state, eager.array([[100.0, 0.0]]), [1], [0])
    eager.check(state.log_instance, [100.0])


def test_classes_ruled_out_by_minus_infinity_still_train(eager):
    logits, _, indices = batch()
    results = []
    for ruled_out in (-np.inf, -1e4):
        logits[:, 3] = ruled_out
        results.append(BOTH.step(moving_state(eager), logits, [0, 1, 2] * 2, indices))
    assert_close(*results)


@pytest.mark.parametrize("bad", [(4, 0), (-1, 0), (0, 10), (0, -1)])
def test_bad_ids_raise_on_the_host_and_are_nan_when_traced(run, bad):
    state = moving_state(run)
    before = snapshot(state)
    arrays = [run.array(batch()[0][:1]), run.array([bad[0]]), run.array([bad[1]])]

    def both(state, *arrays):
        return BOTH.temperature(state, *arrays[1:]), *BOTH.step(state, *arrays, donate=True)

    if run.compiler or run.device:
        temperature, loss, state = run(both, state, *arrays)
        run.check(temperature, [np.nan])
        run.check(loss, np.nan)
    else:
        with pytest.raises(IndexError, match="labels" if bad[0] else "indices"):
            BOTH.step(state, *arrays, donate=True)
        with pytest.raises(IndexError):
            BOTH.temperature(state, *arrays[1:])
    assert_identical(state, before)


def test_micro_batches_add_up(run):
    curriculum = DataParameters(
        num_instances=10, instance_lr=0.1, instance_decay=0.1, instance_init=2
    )
    logits, labels, _ = batch()
    whole_loss, whole = curriculum.step(curriculum.init(), logits, labels, np.arange(6))
    step = run.compile(lambda *arguments: curriculum.step(*arguments, batch_size=6))
    state, total = curriculum.init(like=run.array(0.0)), 0
    for rows in np.arange(6).reshape(2, 3):
        loss, state = step(state, run.array(logits[rows]), run.array(labels[rows]), run.array(rows))
        total = total + loss
    assert_close((total, state), (whole_loss, whole))


def test_columns_and_sequences_of_samples(eager):
    logits, labels, indices = batch()
    state = moving_state(eager)
    expected = BOTH.step(state, logits, labels, indices)
    assert_close(BOTH.step(state, logits, labels[:, None], indices[:, None]), expected)
    nested = logits.reshape(2, 3, 4), labels.reshape(2, 3), indices.reshape(2, 3)
    assert_close(BOTH.step(state, *nested, mask=[True, True]), expected)


def test_temperature_hardest_and_bounds(eager):
    du.set_backend(eager.backend)
    clamped = DataParameters(
        num_classes=2, num_instances=3, instance_lr=0.1, class_init=50, instance_init=0.01
    )
    eager.check(clamped.temperature(clamped.init(), [[1]], [2]), [20.05])
    eager.check(DataParameters().temperature(DataParameters().init(), [5, 6]), [1, 1])
    free = DataParameters(num_instances=4, instance_lr=9, bounds=None)
    state = free.step(free.init(), [[4.0, 0.0]] * 2, [0, 1], [1, 2])[1]
    assert state.log_instance[2] > math.log(20)
    eager.check(free.hardest(state, 4), [2, 0, 3, 1], "index")


def test_hardest_ranks_the_samples_that_tie_at_the_bound(eager):
    curriculum = DataParameters(num_instances=5, instance_lr=50)
    logits = eager.array([[4.0, 0.0], [9.0, 0.0], [6.0, 0.0], [0.02, 0.0]])
    _, state = curriculum.step(curriculum.init(), logits, [1] * 4, [1, 2, 3, 4])
    assert len(set(state.log_instance[1:4].tolist())) == 1
    eager.check(curriculum.hardest(state, 5), [2, 3, 1, 4, 0], "index")


def test_sample_temperatures_need_a_rate():
    with pytest.raises(ValueError, match=r"needs an instance_lr.*for_run"):
        DataParameters(num_instances=1024)


def test_donation_reuses_the_tables():
    state = BOTH.init(like=torch.empty(0))
    assert BOTH.step(state, *batch(), donate=True)[1].log_instance is state.log_instance
    state = BOTH.init(like=jnp.empty(0))
    BOTH.step(state, *batch(), donate=True)
    assert state.log_instance.is_deleted()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": None}, ValueError, "indices"),
        ({"indices": [0]}, ValueError, "indices"),
        ({"logits": np.ones((6, 5))}, ValueError, "num_classes=4"),
        ({"labels": np.ones(6)}, TypeError, "labels"),
        ({"labels": np.ones((6, 3))}, TypeError, "soft targets"),
        ({"labels": np.ones((6, 4)), "ignore_index": -100}, ValueError, "mask="),
        ({"labels": [0] * 5 + [-100]}, IndexError, "ignore_index=-100"),
        ({"indices": 3}, ValueError, "indices"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ({"class_axis": 2}, ValueError, "class_axis"),
        ({"lr_scale": -1}, ValueError, "lr_scale"),
        ({"lr_scale": np.ones(2)}, ValueError, "lr_scale"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": np.int64(-1)}, ValueError, "batch_size"),
        (
            {"state": DataParameters(num_instances=10, instance_lr=0.1).init()},
            ValueError,
            "does not belong",
        ),
        ({"state": {}}, TypeError, "like="),
    ],
)
def test_bad_input(change, error, message):
    arguments = dict(zip(("logits", "labels", "indices"), batch(), strict=True), state=BOTH.init())
    with pytest.raises(error, match=message):
        BOTH.step(**{**arguments, **change})


@pytest.mark.parametrize(
    "settings",
    [{"num_classes": 2.5}, {"class_lr": -1}, {"class_init": 0}, {"bounds": (2, 1)}, {"bounds": 1}],
)
def test_bad_settings(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        DataParameters(**settings)
