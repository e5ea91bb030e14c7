"""The functional EMA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dualutils as du
from dualutils.ema import EMA
from support.reference import reference_cases
from support.runner import assert_identical, snapshot


@reference_cases("ema", "EMA")
def test_reference(run, inputs, expected):
    ema = EMA(inputs["decay"])
    state, update = ema.init(run.array(inputs["start"])), run.compile(ema.update)
    for params in inputs["params"]:
        state = update(state, run.array(params))
    run.check(state.average, expected["average"])
    assert_identical(state.step, np.int32(12))


def test_agrees_with_optax(eager):
    ours, theirs = EMA(0.9), optax.ema(0.9, debias=False)
    state, their_state = ours.init(eager.array(np.zeros(5))), theirs.init(jnp.zeros(5))
    for params in np.random.default_rng(0).normal(size=(20, 5)).astype("f"):
        state = ours.update(state, params)
        average, their_state = theirs.update(params, their_state)
    eager.check(state.average, average)


def expected_average(ema, values):
    average = 0.0
    for t, value in enumerate(values):
        decay = min(ema.decay, (1 + t) / (10 + t)) if ema.warmup else ema.decay
        if (t + 1) % ema.every == 0:
            average += (1 - decay**ema.every) * (value - average)
    return average


@given(
    ema=st.builds(
        EMA, st.sampled_from([0, 0.5, 1]), warmup=st.booleans(), every=st.sampled_from([1, 3])
    ),
    values=st.lists(st.floats(-9, 9, width=32), max_size=14),
)
def test_schedules_follow_the_formula(eager, ema, values):
    state = ema.init(eager.array(0.0))
    for value in values:
        state = ema.update(state, eager.array(value))
    eager.check(state.average, expected_average(ema, values))


def check_donated_schedule(run):
    ema = EMA(0.4, warmup=True, every=2)
    update = run.compile(lambda state, params: ema.update(state, params, donate=True))
    values = [np.nan, 1, np.nan, 2, np.nan, 3, np.nan, 4, 9]
    state = ema.init({"w": run.array([0.0]), "n": run.array(0, "int32")})
    for n, value in enumerate(values):
        state = update(state, {"w": run.array([value], "float32"), "n": run.array(n, "int32")})
    run.check(state.average["w"], [expected_average(ema, values)])
    run.check(state.average["n"], 7, "int32")


def test_calls_that_are_not_due_change_nothing(run):
    check_donated_schedule(run)


def test_under_inductor(inductor):
    check_donated_schedule(inductor)


@pytest.mark.slow
def test_half_precision_weights_move_the_average(run, dtype):
    ema = EMA(0.9999)
    state, params = ema.init(run.array([1.0], dtype)), run.array([2.0], dtype)
    update = run.compile(ema.update)
    for _ in range(2000):
        state = update(state, params)
    run.check(state.average, [1.18128])


@pytest.mark.slow
def test_frozen_weights_never_drift(run):
    params = run.array(np.random.default_rng(0).normal(size=100))
    state, update = EMA().init(params), run.compile(EMA().update)
    for _ in range(5000):
        state = update(state, params)
    assert_identical(state.average, params)


@pytest.mark.parametrize("donate", [False, True])
def test_an_infinite_weight_stays(run, donate):
    def weights(x):
        return {"mask": run.array([-np.inf, np.inf, x]), "plain": run.array([x])}

    ema = du.ema.SWA()
    state = ema.init(weights(0.0))
    update = run.compile(lambda state, params: ema.update(state, params, donate=donate))
    for value in (1.0, 2.0, 6.0):
        state = update(state, weights(value))
    assert_identical(state.average, weights(3.0))


@pytest.mark.parametrize("donate", [False, True])
def test_leaves_pair_by_path_and_inputs_survive(eager, donate):
    def tree(w, n, flag):
        return {"w": eager.array([w]), "other": [eager.array(n, "int32"), eager.array(flag), None]}

    start, params = tree(0.0, 1, False), dict(reversed(tree(1.0, 5, True).items()))
    old = EMA(0.75).init(start)
    before = snapshot((start, params, old))
    new = EMA(0.75).update(old, params, donate=donate)
    assert_identical(new.average, tree(0.25, 5, True))
    EMA().update(new, start, donate=True)  # Would reach `params` through any alias.
    assert_identical((start, params), before[:2])
    if not donate:
        assert_identical(old, before[2])


def test_donation_reuses_memory():
    state = EMA().init(torch.zeros(3))
    assert EMA().update(state, torch.ones(3), donate=True).average is state.average
    state = EMA().init(jnp.zeros(3))
    EMA().update(state, jnp.ones(3), donate=True)
    assert state.average.is_deleted()


@pytest.mark.parametrize("every", [1, 2])
def test_prng_keys_are_copied(every):
    ema, key = EMA(every=every), jax.random.key(1)
    state = ema.init({"key": jax.random.key(0)})
    for _ in range(4):
        state = ema.update(state, {"key": key}, donate=True)
    assert state.average["key"] == key


def test_wide_dtypes_stay_and_no_gradient_is_kept():
    params = [torch.ones(1, dtype=t, requires_grad=True) for t in (torch.float64, torch.complex64)]
    averages = EMA(0.5).update(EMA().init(params), [3 * x for x in params]).average
    assert_identical(averages, [2 * x for x in params])
    assert not any(x.requires_grad for x in averages)


def test_a_numpy_state_moves_to_the_params(eager):
    state = du.convert(EMA().init({"w": np.zeros(2, "f")}), "numpy")
    eager.check(EMA(0.5).update(state, {"w": eager.array([2.0, 4.0])}).average["w"], [1, 2])


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"a": {}}, ValueError, r"params\['a'\]\['w'\] is missing"),
        ({"a": {"w": np.ones(2)}, "b": 1.0}, ValueError, r"params\['b'\] is unexpected"),
        ({"a": {"w": np.ones(1)}}, ValueError, r"\['w'\] has shape \(1,\).*\(2,\)"),
        ({"a": {"w": np.ones(2, int)}}, TypeError, r"\['w'\] has dtype"),
        ({"a": {"w": "text"}}, TypeError, r"\['w'\] must hold numbers"),
    ],
)
def test_a_mismatch_names_the_path(eager, params, error, message):
    state = EMA().init({"a": {"w": eager.array([0.0, 0.0])}})
    with pytest.raises(error, match=message):
        EMA(0.5).update(state, params, donate=True)
    eager.check(state.average["a"]["w"], [0, 0])


@pytest.mark.parametrize(
    "settings", [{"decay": 1.1}, {"decay": np.nan}, {"decay": "0.9"}, {"every": 0}, {"warmup": 10}]
)
def test_bad_settings(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        EMA(**settings)
