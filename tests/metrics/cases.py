"""Seeded batches in every layout that the class metrics take, with their plain equivalents."""

from typing import Any, NamedTuple

import numpy as np
import pytest

CLASSES = 7


class Case(NamedTuple):
    logits: Any
    labels: Any
    mask: Any
    options: dict
    flat_logits: Any  # (N, C) float64, of the samples that count.
    flat_labels: Any


def make_case(name, seed=0):
    rng = np.random.default_rng([seed, len(name)])
    shape = {"one": (1,), "sequence": (6, 11), "map": (3, 5, 4)}.get(name, (60,))
    labels = rng.integers(0, CLASSES - 3 * (name == "absent"), shape)
    logits = np.float32(2 * rng.normal(size=(*shape, CLASSES)) + 3 * np.eye(CLASSES)[labels])
    if name == "absent":
        logits[:, -1] -= 40  # Never predicted either. The two before it are.
    if name == "ties":
        logits = np.round(logits / 2)
    kept, mask, options = np.ones(shape, bool), None, {}
    if name in ("masked", "sequence"):
        mask = rng.random(shape[0]) < 0.7
        kept[~mask], logits[~mask], labels[~mask] = False, np.nan, 99
    if name in ("ignored", "sequence", "map"):
        options["ignore_index"] = 255 if name == "map" else -100
        skipped = rng.random(shape) < 0.3
        kept[skipped], labels[skipped] = False, options["ignore_index"]
    flat = logits[kept].astype(np.float64), labels[kept]
    if name == "map":
        logits, labels = np.moveaxis(logits, -1, 1), labels.astype(np.uint8)
        options["class_axis"] = 1
    return Case(logits, labels, mask, options, *flat)


NAMES = ["plain", "absent", "ties", "one", "masked", "ignored", "sequence", "map"]
every_case = pytest.mark.parametrize("name", NAMES)


def arrays(runner, case):
    return [None if x is None else runner.array(x) for x in case[:3]]


def score(runner, metric, case):
    """The result of one update, in the runner's mode."""

    def update(state, logits, labels, mask):
        return metric.update(state, logits, labels, mask=mask, **case.options)

    return metric.compute(runner(update, metric.init(), *arrays(runner, case)))


def evaluate(metric, *batch, **options):
    return metric.compute(metric.update(metric.init(), *batch, **options))


def assert_scores(found, expected, rtol=1e-5, atol=1e-6):
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=rtol, atol=atol, err_msg=key)
