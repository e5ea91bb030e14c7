"""Small classification problems, and two ways to make their training labels wrong."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from sklearn import datasets

TRAIN_SIZE, GENERATED = 1024, 3024
ABALONE = Path(__file__).parents[1] / "examples" / "data" / "abalone.csv"


class Data(NamedTuple):
    x: Any
    y: Any
    test_x: Any
    test_y: Any
    classes: int


def split(x: Any, y: Any, rng: Generator, size: int = TRAIN_SIZE, scale: Any = None) -> Data:
    order = rng.permutation(len(y))
    x, y = x[order], np.int32(y[order])
    x = np.float32((x - x[:size].mean(0)) / (scale or x[:size].std(0)))
    return Data(x[:size], y[:size], x[size:], y[size:], int(y.max()) + 1)


def digits(rng: Generator) -> Data:
    images, labels = datasets.load_digits(return_X_y=True)
    return split(images, labels, rng, scale=images.std())  # Some pixels never vary.


def breast_cancer(rng: Generator) -> Data:
    return split(*datasets.load_breast_cancer(return_X_y=True), rng, size=384)


def abalone(rng: Generator) -> Data:
    """Three age groups, which overlap so much that a third of the true labels look wrong."""
    table = np.genfromtxt(ABALONE, delimiter=",", skip_header=1, dtype=str)
    x = np.hstack([table[:, :1] == np.unique(table[:, 0]), np.float64(table[:, 1:-1])])
    return split(x, np.digitize(np.float64(table[:, -1]), [9, 11]), rng)


def clusters(rng: Generator) -> Data:
    """Ten correlated Gaussians in 48 dimensions, half of them noise."""
    shape = {"n_informative": 24, "n_classes": 10, "n_clusters_per_class": 1, "class_sep": 1.6}
    seed = int(rng.integers(2**30))
    x, y = datasets.make_classification(GENERATED, 48, flip_y=0, random_state=seed, **shape)
    return split(x, y, rng)


def long_tail(rng: Generator) -> Data:
    """Twenty Gaussians. The commonest has ten times the samples of the rarest."""
    shares = np.geomspace(1, 0.1, 20)
    y = rng.choice(20, GENERATED, p=shares / shares.sum())
    return split(rng.normal(0, 0.6, (20, 48))[y] + rng.normal(size=(GENERATED, 48)), y, rng)


def spirals(rng: Generator) -> Data:
    """Three arms in the plane. A network is slow to fit them, and barely memorises noise."""
    y, radius = rng.integers(0, 3, GENERATED), rng.uniform(0.1, 1, GENERATED)
    angle = 7 * radius + 2 * np.pi * y / 3 + rng.normal(0, 0.25, GENERATED)
    return split(radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1), y, rng)


DATA_SETS: dict[str, Callable[[Generator], Data]] = {
    make.__name__.replace("_", " ").capitalize(): make
    for make in (digits, breast_cancer, clusters, long_tail, abalone, spirals)
}


def corrupt(data: Data, kind: str, share: float, rng: Generator) -> Any:
    """Move a `share` of the labels to any other class, or to the one with the nearest mean."""
    if kind == "similar":
        means = np.stack([data.x[data.y == c].mean(0) for c in range(data.classes)])
        distances = np.linalg.norm(means[:, None] - means, axis=-1)
        others = np.argsort(distances, axis=1)[data.y, 1]
    else:
        others = (data.y + rng.integers(1, data.classes, len(data.y))) % data.classes
    chosen = rng.permutation(len(data.y)) < round(share * len(data.y))
    return np.int32(np.where(chosen, others, data.y))
