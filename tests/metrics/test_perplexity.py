"""Perplexity, the weights of Mean, and a Collection's own ignore_index."""

import math
import pickle

import jax
import numpy as np
import pytest
import torch

import dualutils as du
from dualutils.metrics import Collection, Mean, MeanState, Perplexity, TopKAccuracy
from metrics.cases import assert_scores, evaluate, make_case, score

CASE = make_case("sequence")


def by_torch(case):
    logits, labels = torch.tensor(case.flat_logits), torch.tensor(case.flat_labels)
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    return {"perplexity": math.exp(loss), "loss": loss, "tokens": len(labels)}


def test_it_is_the_exponential_of_torch_s_cross_entropy(run):
    assert_scores(score(run, Perplexity(), CASE), by_torch(CASE), rtol=1e-6)


def test_uneven_batches_of_summaries_count_each_token_once():
    metric, state = Perplexity(), Perplexity().init()
    for rows in (slice(0, 1), slice(1, 1), slice(1, 6)):
        logits, labels, mask = (torch.tensor(x[rows]) for x in CASE[:3])
        summary = du.logits.summarize(logits, labels, mask=mask, ignore_index=-100)
        state = metric.update(state, summary, labels)
    assert_scores(metric.compute(state), by_torch(CASE), rtol=1e-6)


def test_a_few_tokens_still_count_after_billions():
    metric = Perplexity()
    state = metric.update(metric.init(), np.zeros((3, 2), "f"), [0, 1, 0])
    first = metric.compute(state)["loss"]
    for _ in range(32):
        state = metric.merge(state, state)
    for _ in range(100):  # Each is a tenth of the float32 total's last digit.
        state = metric.update(state, np.float32([[0, 100]]), [0])
    result, tokens = metric.compute(state), 3 * 2**32 + 100
    assert result["tokens"] == tokens
    assert result["loss"] == pytest.approx((3 * 2**32 * first + 100 * 100) / tokens, rel=1e-12)


def test_padding_and_probabilities_are_refused(traced):
    metric = Perplexity()
    update = traced.compile(metric.update)

    def result(logits, labels):
        return metric.compute(update(metric.init(), logits, traced.array(labels)))

    with pytest.raises(ValueError, match=r"1 labels were not among the classes.*ignore_index"):
        result(traced.array(np.zeros((2, 4))), [1, -100])
    with pytest.raises(ValueError, match="they are probabilities"):
        result(traced.array(np.full((2, 4), 0.25)), [1, 2])


def test_no_tokens_and_a_diverged_model():
    assert math.isnan(Perplexity().compute(Perplexity().init())["perplexity"])
    assert math.isnan(evaluate(Perplexity(), [[math.nan, 0.0]], [0])["perplexity"])
    found = evaluate(Perplexity(), [[0.0, 2000.0]], [0])
    assert found == {"perplexity": math.inf, "loss": 2000, "tokens": 1}


def test_a_collection_takes_ignore_index_once():
    metrics = Collection(lm=Perplexity(), top=TopKAccuracy(1), ignore_index=-100)
    state = jax.jit(metrics.update)(metrics.init(), *CASE[:2], mask=CASE.mask)
    assert_scores(metrics.compute(state), by_torch(CASE))
    assert pickle.loads(pickle.dumps(metrics)) == metrics
    assert metrics != Collection(lm=Perplexity(), top=TopKAccuracy(1))
    assert evaluate(metrics, np.zeros((3, 2)), [0, 1, 1], ignore_index=0)["tokens"] == 2
    with pytest.raises(TypeError, match="ignore_index must be an integer"):
        Collection(ignore_index=Perplexity(), top=TopKAccuracy())


def test_a_weighted_mean(run):
    def update(state, values, weights, mask, loss, tokens):
        state = Mean().update(state, values, weights=weights, mask=mask)
        return Mean().update(state, loss, weights=tokens)

    values = [[1, 2], [math.nan, 4], [5, 6], [7, 8]]
    batch = values, [0.5, 0, 3, math.nan], [True, True, True, False], 10.0, 4
    expected = np.average([1, 2, 5, 6, 10], weights=[0.5, 0.5, 3, 3, 4])
    assert Mean().compute(run(update, Mean().init(), *map(run.array, batch))) == expected


def test_bad_weights():
    for weight in (-1, math.nan, math.inf):
        with pytest.raises(ValueError, match="weights must be finite and at least 0"):
            evaluate(Mean(), torch.ones(2), weights=[3, weight])
    with pytest.raises(ValueError, match=r"leading axes of values, \(2, 3\), got \(3,\)"):
        evaluate(Mean(), np.ones((2, 3)), weights=np.ones(3))


def test_a_count_that_was_stored_in_two_digits_stays_exact():
    old = MeanState(np.float32(1), np.float32(0), np.int32([5, 2**30 - 3]))
    assert Mean().compute(Mean().update(old, 0.0)) == 1 / (6 * 2**30 - 2)
