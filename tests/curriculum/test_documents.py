"""The audit of samples with many labels each: documents, and segmentation masks."""

import numpy as np
import pytest
from scipy.special import softmax

from dualutils.curriculum import LabelAudit
from support.runner import assert_close

CLASSES, LENGTH = 300, 64
AUDIT = LabelAudit(100)
_rng = np.random.default_rng(0)
# A bigram model that gets most tokens wrong, and expects token 7 to go on for ever.
MODEL = np.float32(_rng.normal(0, 3, (CLASSES, CLASSES)))
MODEL[:, 7], MODEL[7, 7] = -9, 16


def documents():
    """The first ten are random tokens, the next repeats a word, and the model wrote the rest."""
    tokens, bounds = _rng.integers(8, CLASSES, (100, LENGTH + 1)), softmax(MODEL, 1).cumsum(1)
    for at in range(LENGTH):
        tokens[11:, at + 1] = (bounds[tokens[11:, at]] > _rng.random((89, 1)) * 0.9999).argmax(1)
    tokens[10] = 7
    lengths = np.where(np.arange(100) % 4 == 3, np.arange(100) // 4 + 1, LENGTH)
    lengths[:11] = LENGTH
    return MODEL[tokens[:, :-1]], np.where(
        np.arange(LENGTH) < lengths[:, None], tokens[:, 1:], -100
    )


LOGITS, LABELS = documents()


def record(*arguments):
    return AUDIT.update(*arguments, ignore_index=-100)


def one_epoch(layout, update=record, array=np.asarray):
    state = AUDIT.init()
    for rows in np.arange(100).reshape(2, -1):
        batch = LOGITS[rows], LABELS[rows], rows
        if layout == "time first":
            batch = batch[0].swapaxes(0, 1), batch[1].T, np.tile(rows, (LENGTH, 1))
        elif layout != "padded":
            shape = (25, 2 * LENGTH) if layout == "packed" else (-1,)
            ids = rows.repeat(LENGTH).reshape(shape)
            batch = batch[0].reshape(*shape, CLASSES), batch[1].reshape(shape), ids
        state = update(state, *map(array, batch))
    return AUDIT.compute(state)


@pytest.mark.parametrize("layout", ["padded", "packed", "flat", "time first"])
def test_it_lists_garbled_and_repeated_text_and_no_clean_document(run, layout):
    verdict = one_epoch(layout, run.compile(record), run.array)
    assert (verdict["margin"][11:] < 0).mean() > 0.9
    assert sorted(verdict["suspects"]) == list(range(10))
    assert ((LABELS[[36, 29]] == 118).mean(1) > 0.25).all()  # The model itself fell into a loop.
    assert verdict["too_easy"].tolist() == [10, 36, 29]
    assert_close(verdict, one_epoch("padded"))


def test_seeing_the_same_documents_again_changes_nothing():
    once = state = record(AUDIT.init(), LOGITS, LABELS, np.arange(100))
    for _ in range(30):
        state = AUDIT.merge(state, once)
    assert_close(AUDIT.compute(state), AUDIT.compute(once))


def test_four_in_ten_masks_may_be_wrong():
    rng = np.random.default_rng(1)
    truth = rng.integers(0, 5, (100, 8, 8))
    logits = np.eye(5)[truth] * rng.normal(5, 1, (100, 1, 1, 1)) + rng.normal(size=(100, 8, 8, 5))
    labels = np.where(np.arange(100)[:, None, None] < 40, rng.integers(0, 5, truth.shape), truth)
    verdict = AUDIT.compute(AUDIT.update(AUDIT.init(), logits, labels, np.arange(100)))
    assert sorted(verdict["suspects"]) == list(range(40))


def test_a_sampler_that_repeats_each_image_does_not_make_it_a_sequence():
    indices = np.arange(100).repeat(3)
    logits = 4 * np.eye(2)[indices % 2]
    verdict = AUDIT.compute(
        AUDIT.update(AUDIT.init(), logits, (indices % 2) * (indices > 9), indices)
    )
    assert sorted(verdict["suspects"]) == [1, 3, 5, 7, 9]
    assert verdict["suggested"].tolist() == [0, 1] * 50
