"""Every average against its closed form, and what its schedule costs."""

from decimal import Decimal, getcontext
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dualutils as du
from dualutils.ema import EMA, SWA, PostHocEMA, PowerEMA
from support.runner import Runner, assert_identical
from support.versions import enable_x64

VALUES = np.random.default_rng(0).normal(size=(14, 3))  # The first row is the initial weights.


def gamma(sigma_rel):
    return np.roots([1, 7, 16 - sigma_rel**-2, 12 - sigma_rel**-2]).real.max()


def power(values, sigma_rel, every=1):
    used = values[every::every]
    edges = np.linspace(0, 1, len(used) + 1) ** (gamma(sigma_rel) + 1)
    return np.diff(edges) @ used


def exponential(values, decays):
    later = np.cumprod([1, *decays[::-1]])[::-1]
    return np.diff(later, prepend=0) @ values


def rising(t):
    return 1 - 0.5 ** (t + 1)  # Exact in float32 too.


PROFILES = {
    PowerEMA(): power(VALUES, 0.05),
    PowerEMA(0.2, every=3): power(VALUES, 0.2, 3),
    PostHocEMA((0.1, 0.25), every=2): [power(VALUES, 0.1, 2), power(VALUES, 0.25, 2)],
    SWA(): VALUES[1:].mean(0),
    SWA(4, every=2): VALUES[6::2].mean(0),
    SWA(20, every=2): VALUES[-1],
    EMA(0.8, start=3, every=2): exponential(VALUES[3::2], [0.64] * 5),
    EMA(0.4, warmup=True, start=5): exponential(
        VALUES[5:], [min(0.4, (1 + t) / (10 + t)) for t in range(8)]
    ),
    EMA(rising, start=1, every=3): exponential(VALUES[1::3], rising(np.arange(2, 12, 3)) ** 3),
}


def averages(state):
    return list(state.averages) if hasattr(state, "averages") else [state.average]


def check_profiles(run, dtype, tolerance):
    settings = list(PROFILES)

    def update(states, params):
        return [ema.update(state, params) for ema, state in zip(settings, states, strict=True)]

    update = run.compile(update)
    states = [ema.init(run.array(VALUES[0], dtype)) for ema in PROFILES]
    for params in VALUES[1:]:
        states = update(states, run.array(params, dtype))
    for state, expected in zip(states, PROFILES.values(), strict=True):
        for average, row in zip(averages(state), np.atleast_2d(expected), strict=True):
            run.check(average, row, dtype, rtol=0, atol=tolerance)
        assert int(state.step) == 13


def test_closed_forms_in_float64(run):
    with enable_x64():
        check_profiles(run, "float64", 1e-13)


@pytest.mark.slow
def test_closed_forms_on_jax_without_float64():
    check_profiles(Runner("jax", "jit"), "float32", 1e-6)


def test_the_published_exponents():
    for sigma_rel, published in ((0.05, 16.972199), (0.10, 6.937204)):
        ema = PowerEMA(sigma_rel)
        decay = ema.update(ema.update(ema.init(0.0), 1.0), 0.0).average
        assert -np.log2(decay) - 1 == pytest.approx(published, abs=1e-6)


def check_the_millionth_step(run):
    getcontext().prec = 40
    t = 10**6
    ratio = 1 - Decimal(1) / t
    exact = {
        PowerEMA(0.1): 1 - ratio ** Decimal(gamma(0.1) + 1),
        EMA(0.999999, warmup=True, every=2): 1 - (1 - Decimal(9) / (t + 9)) ** 2,
    }
    step = du.asarray(np.int32(t - 1), backend=run.backend)
    for ema, weight in exact.items():
        state = ema.init(run.array(np.zeros(32)))._replace(step=step)
        state = run(ema.update, state, run.array(np.ones(32)))
        run.check(state.average, np.full(32, float(weight)), rtol=3e-7, atol=0)


def test_the_millionth_step_has_its_exact_weight(run):
    check_the_millionth_step(run)


def test_the_millionth_step_under_inductor(inductor):
    check_the_millionth_step(inductor)


@pytest.mark.parametrize("ema", [PowerEMA(), SWA(), EMA(start=1)], ids=repr)
def test_the_initial_weights_are_forgotten_exactly(run, ema):
    params = run.array([0.1, 0.1, 0.1])
    state = run(ema.update, ema.init(run.array([np.nan, np.inf, 1e9])), params)
    assert_identical(state.average, params)


def test_a_decay_function_gets_an_integer_array_of_the_backend(eager):
    seen = []
    ema = EMA(lambda t: seen.append(t) or 0.5, start=1)
    state = ema.init(eager.array(0.0))
    for _ in range(3):
        state = ema.update(state, eager.array(1.0))
    for t, expected in zip(seen, [0, 0, 1], strict=True):
        eager.check(t, expected, "int32")
    with pytest.raises(ValueError, match=r"decay must give numbers in \[0, 1\], got 2"):
        EMA(lambda t: t - 1).update(state, eager.array(1.0))


@pytest.mark.parametrize(
    "ema", [PowerEMA(every=50), PostHocEMA(every=50), SWA(1, every=50)], ids=repr
)
def test_the_calls_before_the_first_move_copy_the_weights(run, ema):
    state, update = ema.init(run.array([0.0])), run.compile(ema.update)
    for value in (1.0, 2.0, 3.0):
        state = update(state, run.array([value]))
    run.check(state.average, [3.0])


def after(ema, start, steps, weights_at):
    """The average of a run on JAX that stood at 1 after `start` calls."""
    state = ema.init(jnp.ones(()))._replace(step=jnp.int32(start))
    return jax.lax.fori_loop(0, steps, lambda t, x: ema.update(x, weights_at(t)), state).average


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ema", "start", "expected"),
    [
        (SWA(), 10**6, 1.025),
        (SWA(every=2), 10**6, 1.025),
        (EMA(0.999999), 0, 1.05 - 0.05 / np.e),
        (PowerEMA(0.25), 10**7, 1.05 - 0.05 / 1.1 ** (gamma(0.25) + 1)),
    ],
    ids=repr,
)
def test_a_million_moves_that_float32_would_round_away(ema, start, expected):
    assert after(ema, start, 10**6, lambda t: jnp.float32(1.05)) == pytest.approx(
        expected, abs=2e-5
    )
    # The calls that count must not fall in with a cycle of the weights.
    cycle = after(ema, start, 10**6, lambda t: 1.05 + (t // 2 % 50 - 24.5) / 250)
    assert cycle == pytest.approx(expected, abs=1e-4)


def test_every_backend_picks_the_same_calls(run):
    ema, moved = EMA(1 - 5e-6), []
    state, update = ema.init(run.array([1.0])), run.compile(ema.update)
    for step in range(40):
        before, state = state.average.item(), update(state, run.array([1.001]))
        moved += [step] * (state.average.item() > before)
    assert moved == [0, 13, 34]


@pytest.fixture
def compilations():
    events = []

    def listen(event, _seconds, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax._src.monitoring._event_duration_secs_listeners.remove(listen)


@pytest.mark.parametrize("on_host", [True, False], ids=["cpu", "accelerator"])
@pytest.mark.slow
def test_jax_compiles_once_for_any_settings(compilations, monkeypatch, on_host):
    if not on_host:
        monkeypatch.setattr("dualutils_jax.read_counter", lambda *_: None)
    params = jnp.ones(7 + on_host)

    def train(n):
        for ema in (EMA(0.5 + n / 100, every=2), PowerEMA(0.05 + n / 1000, every=2)):
            ema.update(ema.update(ema.init(params), params), params)

    train(0)
    first = len(compilations)
    for n in range(40):
        train(n)
    assert len(compilations) == first > 0


@pytest.mark.slow
def test_jax_compiles_no_more_for_more_layers(compilations):
    counts = []
    for layers in (64, 640):
        params = [[jnp.ones(11), jnp.full((11, 2), i, jnp.float32)] for i in range(layers)]
        state = EMA(0.5).update(EMA().init(jax.tree.map(jnp.zeros_like, params)), params)
        assert [x[1][0, 0] for x in state.average[-2:]] == [layers / 2 - 1, layers / 2 - 0.5]
        counts.append(len(compilations))
    assert counts[0] == counts[1] > 0


def test_a_cuda_graph_takes_only_a_constant_decay(gpu):
    params = torch.ones(1, device=gpu)
    with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
        assert EMA(0.75).update(EMA().init(params), params * 5).average.item() == 2
        for ema in (EMA(warmup=True), EMA(every=2), EMA(start=1), PowerEMA(), SWA()):
            with pytest.raises(RuntimeError, match="CUDA graph"):
                ema.update(ema.init(params), params)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PowerEMA(0.999), "sigma_rel"),
        (lambda: PowerEMA(0), "sigma_rel"),
        (lambda: PostHocEMA(0.05), "sigma_rels must be a sequence"),
        (lambda: PostHocEMA([0.05, 0.05]), "different"),
        (lambda: SWA(-1), "start"),
        (lambda: EMA(start=0.5), "start"),
        (lambda: PowerEMA().update(EMA().init(0.0), 1.0), "PowerEMAState"),
        (lambda: PostHocEMA([0.1]).update(PostHocEMA().init(0.0), 1.0), "holds 2 averages"),
    ],
)
def test_misuse(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
