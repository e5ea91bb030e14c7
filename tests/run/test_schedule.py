import pickle

import jax
import numpy as np
import optax
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR

import dualutils as du

RATES = [0.5, 0.5, 0.05, 0.05, 0.0005, 0.0005]


def schedule(base=0.5):
    return du.run.step_schedule(base, [4, 2, 4])


COSINES = [(0.5, 3, 10, 0.0), (2.0, 0, 7, 0.25), (1e-3, 9, 10, 1e-5)]


def optax_cosine(base, warmup, total, final):
    return optax.warmup_cosine_decay_schedule(0.0, base, warmup, total, final)(np.arange(13))


def test_numbers_give_python_floats_whatever_the_default_backend(eager):
    du.set_backend(eager.backend)
    for kind in (int, float, np.int32):
        rates = [schedule()(kind(step)) for step in range(6)]
        assert rates == pytest.approx(RATES, rel=1e-12)
        assert {type(rate) for rate in rates} == {float}


def test_arrays_give_float32(run):
    run.check(run(schedule(), run.array(np.arange(6))), RATES, atol=0)
    run.check(run(du.run.step_schedule(0.5, []), run.array(7)), 0.5)


def test_a_milestone_beyond_the_counter_is_never_reached(eager):
    eager.check(du.run.step_schedule(1.0, [2**32])(eager.array(7, "int32")), 1.0)


def test_drives_optax():
    optimizer = optax.sgd(schedule())
    state, rates = optimizer.init(0.0), []
    update = jax.jit(optimizer.update)
    for _ in RATES:
        change, state = update(1.0, state)
        rates.append(-float(change))
    assert rates == pytest.approx(RATES, rel=1e-6)


def test_drives_lambda_lr_as_multistep_lr():
    def rates(make):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
        scheduler = make(optimizer)
        for _ in RATES:
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            scheduler.step()

    ours = rates(lambda optimizer: LambdaLR(optimizer, pickle.loads(pickle.dumps(schedule(1)))))
    assert list(ours) == pytest.approx(list(rates(lambda o: MultiStepLR(o, [2, 4, 4]))))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((float("nan"), [1]), "base"),
        ((1, 30), "milestones"),
        ((1, "30"), "milestones"),
        ((1, [1, 0.5]), r"milestones\[1\]"),
        ((1, [-1]), r"milestones\[0\]"),
        ((1, [1], -0.1), "factor"),
    ],
)
def test_bad_settings_are_named(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        du.run.step_schedule(*arguments)


@pytest.mark.parametrize(("base", "warmup", "total", "final"), COSINES)
def test_warmup_cosine_under_lambda_lr_matches_optax(base, warmup, total, final):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=base)
    cosine = pickle.loads(pickle.dumps(du.run.warmup_cosine(1, warmup, total, final=final / base)))
    scheduler, rates = LambdaLR(optimizer, cosine), []
    for _ in range(13):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert {type(rate) for rate in rates} == {float}
    assert rates == pytest.approx(optax_cosine(base, warmup, total, final).tolist(), rel=1e-5)


def test_warmup_cosine_of_arrays_matches_optax(run):
    base, warmup, total, final = COSINES[0]
    cosine = du.run.warmup_cosine(base, warmup, total, final=final)
    run.check(run(cosine, run.array(np.arange(13))), np.asarray(optax_cosine(*COSINES[0])))


def test_warmup_cosine_keeps_its_digits_near_the_end(eager):
    cosine = du.run.warmup_cosine(1.0, 0, 10**6)
    eager.check(cosine(eager.array(10**6 - 1)), (np.pi / 2e6) ** 2, atol=0)
    eager.check(cosine(eager.array(10**6 + 1)), 0.0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [((1, 0.1, 10), "warmup_steps"), ((1, 10, 10), "total_steps"), ((np.inf, 1, 2), "base")],
)
def test_warmup_cosine_names_bad_settings(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        du.run.warmup_cosine(*arguments)
