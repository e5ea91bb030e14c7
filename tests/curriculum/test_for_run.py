"""The untuned rule: it holds a few samples out, and acts only on a model that memorises."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import dualutils as du
import dualutils_numpy
import dualutils_torch
from dualutils.curriculum import DataParameters, RunParameters, _review
from dualutils.curriculum._selection import is_held_out
from dualutils.torch import CurriculumLoss
from support.meshes import AXIS, every_style, run_sharded
from support.runner import assert_close, assert_identical, snapshot

SIZE, EPOCHS = 400, 12
RULE = DataParameters.for_run(SIZE, batch_size=100, epochs=EPOCHS)
EVERYONE = np.arange(SIZE)
HELD, WRONG = is_held_out(EVERYONE, RULE.held_out), EVERYONE % 7 < 2
TRUTH = EVERYONE % 3
LABELS = (TRUTH + WRONG) % 3
_JITTER = np.random.default_rng(0).uniform(0.8, 1.2, SIZE)


def scripted(epoch, *, memorises=True):
    """The logits of a model that grows sure of the truth, and maybe more so where it trains."""
    lead = (1 + (epoch if memorises else 0) * ~HELD) * _JITTER
    return np.float32(np.eye(3)[TRUTH] * lead[:, None])


def play(step, state, *, epochs=range(EPOCHS), array=np.asarray, batch=100, **script):
    for epoch in epochs:
        for rows in EVERYONE.reshape(-1, batch):
            _, state = step(
                state, *map(array, (scripted(epoch, **script)[rows], LABELS[rows], rows))
            )
    return state


def weights_in(state):
    """Each sample's gradient over that of cross-entropy."""
    logits = torch.zeros(SIZE, 3, requires_grad=True)
    ours = RULE.step(du.convert(state, "torch"), logits, LABELS, EVERYONE)[0]
    plain = functional.cross_entropy(logits, torch.tensor(LABELS))
    return np.divide(*[torch.autograd.grad(x, logits)[0][:, 0].numpy() for x in (ours, plain)])


@pytest.fixture(scope="module")
def finished():
    return play(RULE.step, RULE.init())


def test_it_leaves_out_the_wrong_labels_and_says_so(finished):
    result = RULE.compute(finished)
    assert sorted(result["left_out"]) == np.flatnonzero(WRONG).tolist()
    surest = WRONG[HELD & (np.median(_JITTER[HELD]) < _JITTER)].mean()
    assert (result["began"], result["wrong_share"]) == (2, pytest.approx(surest, abs=0.03))
    assert_close(weights_in(finished), ~WRONG / (1 - WRONG.mean()))
    assert (
        RULE.temperature(finished, LABELS, EVERYONE).tolist() == np.where(WRONG, np.inf, 1).tolist()
    )
    assert RULE.hardest(finished, WRONG.sum()).tolist() == result["left_out"].tolist()
    history = result["history"]
    assert history["epoch"].tolist() == list(range(1, EPOCHS + 1))
    assert np.isnan(history["held_out"]).tolist() == [False] * 6 + [True] * 6
    p_label = torch.tensor(scripted(3)).softmax(-1)[EVERYONE, LABELS].numpy()
    assert_close(history["trained"][3], p_label[~HELD].mean())
    assert_close(history["held_out"][3], p_label[HELD].mean())


def test_every_backend_and_mode_does_the_same(run, finished):
    step = run.compile(lambda *arguments: RULE.step(*arguments, donate=True))
    assert_close(play(step, RULE.init(like=run.array(0.0)), array=run.array), finished, atol=1e-4)


def test_the_kernels_do_the_same(kernel, monkeypatch):
    monkeypatch.setattr(dualutils_torch, "host_views", lambda _: None)  # As on a GPU.

    def array(x):
        return torch.tensor(x, device=kernel)

    state = play(RULE.step, RULE.init(like=array(0.0)), array=array, batch=200)
    assert_close(state, play(RULE.step, RULE.init(), batch=200), atol=1e-4)
    assert sorted(RULE.compute(state)["left_out"]) == np.flatnonzero(WRONG).tolist()


def test_the_review_s_kernel_decides_as_its_reference_does(kernel):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(150):
        counts = rng.poisson(rng.choice([0, 0.4, 5]) * (np.arange(512) < 256) + rng.random(512))
        counts[-1] = rng.choice([100, 3000])
        shares = rng.random((2, 1, 3)) * [1, 1, 0.01] + np.zeros((256, 1))
        histograms = counts[:, None] * np.insert(shares.reshape(512, 3), 0, 1, axis=1)
        plan = _review.Plan(int(counts.sum() * rng.uniform(0.8, 1.03)), 1, 200.0, 0.1, 100.0)
        status = [rng.choice([3, 99.5, 300]), -1, 1, *rng.choice([0, 0, 1], 2), *rng.random(6)]
        tables = [np.float32(x) for x in (histograms, status, rng.random((64, 5)))]
        expected = _review.review_if_due(dualutils_numpy, *tables, plan)
        on_device = [torch.tensor(x, device=kernel) for x in tables]
        assert_close(_review.review_if_due(dualutils_torch, *on_device, plan), expected)
        outcomes.add((expected[0].any(), expected[1][1] > _review.NOBODY))
    assert len(outcomes) == 3  # Not due; and due, with and without samples to leave out.


def test_under_inductor(inductor, finished):
    step = inductor.compile(lambda *arguments: RULE.step(*arguments, donate=True))
    state = play(step, RULE.init(like=inductor.array(0.0)), array=inductor.array)
    assert_close(state, finished, atol=1e-4)


@every_style
@pytest.mark.slow
def test_replicas_agree_with_one_device(style):
    start = play(RULE.step, RULE.init(), epochs=range(2))
    batch = scripted(2), LABELS, EVERYONE
    found = run_sharded(style, lambda state, x: RULE.step(state, *x, across=AXIS), start, batch)
    assert_close(found, RULE.step(start, *batch), atol=1e-4)


@pytest.mark.parametrize("lead", [0.2, 1.0, 1.5])
def test_a_common_label_that_the_model_agrees_with_is_never_left_out(lead):
    wrong, state = EVERYONE % 7 == 0, RULE.init()
    for epoch in range(EPOCHS):
        leads = np.where(wrong, 3.0, np.where(HELD, lead, 0.5 + epoch / 2))
        _, state = RULE.step(state, leads[:, None] * [1, 0], np.int64(wrong), EVERYONE)
    assert sorted(RULE.compute(state)["left_out"]) == np.flatnonzero(wrong).tolist()


def test_a_model_that_does_not_memorise_is_left_alone():
    early = play(RULE.step, RULE.init(), epochs=range(5), memorises=False)
    assert_close(weights_in(early), ~HELD / 0.9)
    late = play(RULE.step, early, epochs=range(5, EPOCHS), memorises=False)
    assert_close(weights_in(late), np.ones(SIZE))
    result = RULE.compute(late)
    assert (result["began"], len(result["left_out"])) == (None, 0)


@pytest.mark.parametrize(("wrong_share", "began"), [(0.3, 4), (0.0, None)])
def test_a_large_dataset_starts_halfway_once_its_estimate_has_settled(wrong_share, began):
    rng, indices = np.random.default_rng(0), np.arange(12_000)
    wrong, lead = rng.random(12_000) < wrong_share, rng.uniform(1, 2, (12_000, 1))
    rule = DataParameters.for_run(12_000, batch_size=12_000, epochs=8)
    state, logits = rule.init(), np.float32(np.eye(3)[indices % 3] * lead)
    for _ in range(5):
        _, state = rule.step(state, logits, (indices + wrong) % 3, indices)
    result = rule.compute(state)
    assert result["began"] == began
    assert sorted(result["left_out"]) == np.flatnonzero(wrong).tolist()


def test_a_sample_that_the_model_has_learned_comes_back(finished):
    logits, state = scripted(EPOCHS), finished
    logits[0] = 30 * np.eye(3)[LABELS[0]]
    for _ in range(3):
        _, state = RULE.step(state, logits, LABELS, EVERYONE)
    assert 0 in RULE.compute(finished)["left_out"]
    assert 0 not in RULE.compute(state)["left_out"]


@pytest.mark.parametrize("each", [10, 50])
def test_no_class_is_held_out_whole_in_any_order(each):
    for classes in range(20, 400):
        held = is_held_out(np.arange(classes * each), 0.1)
        assert 0.05 < held.mean() < 0.15
        for by_class in (held.reshape(classes, each).mean(1), held.reshape(each, classes).mean(0)):
            assert by_class.max() < 1


def test_a_large_dataset_holds_out_few():
    rule = DataParameters.for_run(1_000_000, batch_size=64, epochs=90)
    assert 1500 <= is_held_out(np.arange(1_000_000), rule.held_out).sum() <= 2500


@pytest.mark.filterwarnings("ignore:the loss is plain")
@pytest.mark.parametrize(("size", "epochs"), [(SIZE, 7), (199, 50)])
def test_a_short_run_or_a_tiny_dataset_is_plain_cross_entropy(size, epochs):
    rule = DataParameters.for_run(size, batch_size=64, epochs=epochs)
    state = rule.init()
    for epoch in range(7):
        batch = scripted(epoch)[:size], LABELS[:size]
        loss, state = rule.step(state, *batch, EVERYONE[:size])
        assert loss == du.logits.cross_entropy(*batch)[0]
    assert np.isnan(rule.compute(state)["wrong_share"])


def test_micro_batches_add_up(finished):
    batch = scripted(3), LABELS, EVERYONE
    total, state = 0, finished
    for rows in EVERYONE.reshape(4, -1):
        loss, state = RULE.step(state, *[x[rows] for x in batch], batch_size=SIZE)
        total += loss
    whole, expected = RULE.step(finished, *batch)
    assert_close(total, whole)
    assert_identical(RULE.compute(state)["left_out"], RULE.compute(expected)["left_out"])


@pytest.mark.parametrize("form", ["one index each", "packed", "flat", "time first"])
def test_a_padded_sequence_is_one_sample(eager, finished, form):
    def step(state, logits, labels, rows):
        logits = np.stack([np.nan * logits, logits, logits], 1)
        labels = np.stack([np.full_like(labels, -100), labels, labels], 1)
        if form != "one index each":
            batch = logits, labels, np.stack([rows] * 3, 1)
            lead = (4, -1) if form == "packed" else (-1,)
            logits, labels, rows = (
                x.swapaxes(0, 1) if form == "time first" else x.reshape(*lead, *x.shape[2:])
                for x in batch
            )
        return RULE.step(state, eager.array(logits), labels, rows, ignore_index=-100)

    found, expected = RULE.compute(play(step, RULE.init())), RULE.compute(finished)
    assert sorted(found.pop("left_out")) == sorted(expected.pop("left_out"))
    assert_close(found, expected)


def test_text_whose_every_sequence_is_contradicted_is_left_alone():
    state = RULE.init()
    for epoch in range(EPOCHS):
        # The label gains where the model trains, and another token is likelier everywhere.
        logits = np.zeros((SIZE, 2, 50), "f")
        logits[..., 1], logits[..., 0] = 4, (min(epoch, 3) * ~HELD)[:, None]
        _, state = RULE.step(state, logits, np.zeros((SIZE, 2), int), EVERYONE)
    assert RULE.compute(state)["began"] is None


def test_rows_that_do_not_count_change_nothing(run, finished):
    logits, labels, indices = scripted(3)[:6], LABELS[:6].copy(), EVERYONE[:6].copy()
    expected = RULE.step(finished, logits[2:], labels[2:], indices[2:])
    logits[:2], labels[0], indices[1] = np.nan, -100, -1
    state = type(finished)(*map(run.array, finished))
    before, arrays = snapshot(state), map(run.array, (logits, labels, indices, EVERYONE[:6] > 1))
    assert_close(run(lambda s, *x: RULE.step(s, *x[:3], mask=x[3]), state, *arrays), expected)
    assert_identical(state, before)


def test_a_batch_that_overflowed_leaves_the_state_alone(eager, finished):
    logits = eager.array([[np.nan, 0, 0], [np.inf, 0, 0]])
    loss, state = RULE.step(finished, logits, [0, 1], [2, 3])
    eager.check(loss, np.nan)
    assert_identical(state, finished)


def test_an_index_that_every_batch_repeats_stays_finite():
    state = RULE.init()
    for epoch in range(200):
        _, state = RULE.step(state, scripted(epoch % 2)[[4] * 8], LABELS[[4] * 8], [4] * 8)
    assert all(np.isfinite(table).all() for table in state)


def test_it_resumes_bit_for_bit(eager, tmp_path):
    like = eager.array(0.0)
    options = {"array": eager.array, "batch": 80}
    du.checkpoint.save(
        tmp_path / "state", play(RULE.step, RULE.init(like), epochs=range(3), **options)
    )
    loaded = du.checkpoint.load(tmp_path / "state", like=RULE.init(like))
    resumed = play(RULE.step, loaded, epochs=range(3, 8), **options)
    assert_identical(resumed, play(RULE.step, RULE.init(like), epochs=range(8), **options))


def test_a_long_run_keeps_its_whole_course():
    rule = RunParameters(num_instances=4, epochs=200, held_out=0.25)
    state = rule.init()
    for _ in range(200):
        _, state = rule.step(state, np.eye(4), np.arange(4), np.arange(4))
    epochs = rule.compute(state)["history"]["epoch"]
    assert (len(epochs), epochs[-1], np.diff(epochs).max()) == (64, 200, 4)


def accuracy_after(x, labels, truth, criterion, *, mixup=False, epochs=20):
    torch.manual_seed(0)
    width, classes = 96, int(truth.max()) + 1
    layers = nn.Linear(x.shape[1], width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(width, classes))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(epochs):
        for i in torch.randperm(len(labels)).split(64):
            inputs, targets = x[i], labels[i]
            if mixup:
                pair = inputs, torch.eye(classes)[targets]
                share = 1 - torch.rand(()) ** 2 / 2
                inputs, targets = (share * each + (1 - share) * each.flip(0) for each in pair)
            optimizer.zero_grad()
            criterion(model(inputs), targets, i).backward()
            optimizer.step()
    return (model(x).argmax(1) == truth).float().mean().item()


def gain(x, truth, labels, **options):
    data = torch.tensor(x, dtype=torch.float32), torch.tensor(labels), torch.tensor(truth)
    rule = DataParameters.for_run(len(x), batch_size=64, epochs=options.get("epochs", 20))
    plain = accuracy_after(*data, lambda z, y, _: functional.cross_entropy(z, y), **options)
    return accuracy_after(*data, CurriculumLoss(rule), **options) - plain


@pytest.mark.slow
def test_it_helps_a_model_that_memorises_and_spares_one_that_underfits():
    rng = np.random.default_rng(0)
    wrong = rng.random(1024) < 0.4
    truth = rng.integers(0, 10, 1024)
    blobs = 0.7 * rng.normal(size=(10, 48))[truth] + rng.normal(size=(1024, 48))
    labels = (truth + wrong * rng.integers(1, 10, 1024)) % 10
    assert gain(blobs, truth, labels) > 0.2
    assert gain(blobs, truth, labels, mixup=True) > 0.2

    truth, radius = rng.integers(0, 3, 1024), rng.uniform(0.2, 2, 1024)
    angle = 3.5 * radius + 2 * np.pi * truth / 3 + rng.normal(0, 0.25, 1024)
    spirals = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    assert gain(spirals, truth, (truth + wrong) % 3) > -0.02

    cluster = rng.integers(0, 400, 2048)
    clusters = rng.normal(size=(400, 6))[cluster] + rng.normal(0, 0.1, (2048, 6))
    assert gain(clusters, cluster % 40, cluster % 40, epochs=40) > -0.02


def test_bad_arguments():
    for bad in ({"batch_size": 0}, {"epochs": 0}, {"num_instances": None}):
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            DataParameters.for_run(**{"num_instances": 900, "batch_size": 3, "epochs": 9, **bad})
    with pytest.warns(UserWarning, match="plain cross-entropy"):
        DataParameters.for_run(9, batch_size=3, epochs=1)
    with pytest.raises(ValueError, match="held_out"):
        dataclasses.replace(RULE, held_out=0.9)
    with pytest.raises(TypeError, match="must be the RunState"):
        RULE.step(DataParameters().init(), scripted(0), LABELS, EVERYONE)
    with pytest.raises(ValueError, match="does not belong"):
        RULE.compute(dataclasses.replace(RULE, num_instances=9).init())
