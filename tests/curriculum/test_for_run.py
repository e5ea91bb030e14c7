"""The untuned rule: it keeps each sample's record, and acts only on a model that memorises."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import nn

import dualutils as du
from dualutils.curriculum import DataParameters, RunState
from dualutils.torch import CurriculumLoss
from support.runner import assert_close, assert_identical, snapshot

RULE = DataParameters.for_run(4, batch_size=4, epochs=80)
LOGITS = np.tile([1.5, 0.0], (4, 1))
LABELS, INDICES = np.array([1, 0, 0, 0]), np.arange(4)
# Each label's loss minus the entropy, where the model prefers class 0.
WRONG, RIGHT = 1.5 / (1 + math.exp(-1.5)), -1.5 / (1 + math.exp(1.5))


def start(gauge, velocity=0.8):
    tables = np.zeros(4, "f"), np.full(4, velocity, "f")
    return RunState(None, tables[0], None, tables[1], np.float32(gauge))


@pytest.mark.parametrize(
    ("gauge", "accuses", "heats"),
    [
        pytest.param((0.1, -0.05, 0.1), True, False, id="underfitting"),
        pytest.param((0.1, -0.15, 0.1), False, True, id="fitting"),
        pytest.param((0.5, -0.1, 0.5), True, False, id="noisy, at the peak"),
        pytest.param((0.4, -0.01, 0.5), True, False, id="noisy, still calibrated"),
        pytest.param((0.4, -0.1, 0.5), True, True, id="noisy, giving in"),
        pytest.param((0.01, -0.02, 0.5), True, True, id="noisy, fitting"),
    ],
)
def test_a_step_in_each_phase(eager, gauge, accuses, heats):
    _, state = RULE.step(start(gauge, -0.1), eager.array(LOGITS), LABELS, INDICES)
    record = 0.1 + np.array([WRONG * accuses, RIGHT, RIGHT, RIGHT])
    eager.check(state.instance_velocity, -record)
    eager.check(state.log_instance, heats * 4.0 * record.clip(0))
    positive, mean, peak = gauge
    positive, mean = (
        positive + (WRONG - 4 * positive) / 256,
        mean + (WRONG + 3 * RIGHT - 4 * mean) / 256,
    )
    eager.check(state.gauge, [positive, mean, peak], atol=1e-7)


def test_the_peak_follows_and_the_given_state_stays(run):
    state = du.convert(start((0.4, 0.0, 0.2)), run.backend)
    before = snapshot(state)
    _, new = run(RULE.step, state, run.array(LOGITS), run.array(LABELS), run.array(INDICES))
    run.check(new.gauge[2], 0.4)
    assert_identical(state, before)


def test_rows_that_do_not_count_leave_the_gauge_and_their_records(eager):
    logits = np.vstack([LOGITS[:2], [[0.0, -np.inf], [np.nan, 0.0]]])
    labels, state = np.array([1, -100, 1, 0]), start((0.1, -0.15, 0.1))
    found = RULE.step(state, eager.array(logits), labels, INDICES, ignore_index=-100)[1]
    assert_close(found, RULE.step(state, eager.array(logits[:1]), [1], [0])[1], atol=1e-7)


def test_a_record_does_not_depend_on_the_batch_or_the_length_of_a_sequence(eager):
    sequences, labels = np.tile(LOGITS[0], (2, 3, 1)), [[1, 0, -100], [1, 1, 1]]
    options = {"ignore_index": -100, "batch_size": 50}
    state = RULE.step(RULE.init(), eager.array(sequences), labels, [2, 0], **options)[1]
    eager.check(state.instance_velocity, 0.8 - np.array([WRONG, 0, (WRONG + RIGHT) / 2, 0]))


def accuracy_after(x, labels, truth, criterion, epochs):
    torch.manual_seed(0)
    width, classes = 96, int(truth.max()) + 1
    layers = nn.Linear(x.shape[1], width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(width, classes))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(epochs):
        for i in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            criterion(model(x[i]), labels[i], i).backward()
            optimizer.step()
    return (model(x).argmax(1) == truth).float().mean().item()


def gain(x, truth, labels, epochs=20):
    data = torch.tensor(x, dtype=torch.float32), torch.tensor(labels), torch.tensor(truth)
    rule = DataParameters.for_run(len(x), batch_size=64, epochs=epochs)
    plain = accuracy_after(*data, lambda z, y, _: nn.functional.cross_entropy(z, y), epochs)
    return accuracy_after(*data, CurriculumLoss(rule), epochs) - plain


@pytest.mark.slow
def test_it_helps_a_model_that_memorises_and_spares_one_that_underfits():
    rng = np.random.default_rng(0)
    wrong = rng.random(1024) < 0.4
    truth = rng.integers(0, 10, 1024)
    blobs = 0.7 * rng.normal(size=(10, 48))[truth] + rng.normal(size=(1024, 48))
    assert gain(blobs, truth, (truth + wrong * rng.integers(1, 10, 1024)) % 10) > 0.2

    truth, radius = rng.integers(0, 3, 1024), rng.uniform(0.2, 2, 1024)
    angle = 3.5 * radius + 2 * np.pi * truth / 3 + rng.normal(0, 0.25, 1024)
    spirals = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    assert gain(spirals, truth, (truth + wrong) % 3) > -0.02


def test_bad_arguments():
    for bad in ({"batch_size": 0}, {"epochs": 0}, {"num_instances": None}):
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            DataParameters.for_run(**{"num_instances": 9, "batch_size": 3, "epochs": 5, **bad})
    with pytest.warns(UserWarning, match="next to nothing"):
        DataParameters.for_run(9, batch_size=3, epochs=1)
    for bad in ({"num_classes": 3}, {"patience": -1}, {"window": 0}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            dataclasses.replace(RULE, **bad)
    with pytest.raises(TypeError, match="must be the RunState"):
        RULE.step(DataParameters(num_instances=4).init(), LOGITS, LABELS, INDICES)
