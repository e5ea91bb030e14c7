"""The calls that `dualutils check` makes. Inputs hold ties and NaN, where devices differ most."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dualutils as du
from dualutils._cli.check import inception
from dualutils._cli.check.case import Case
from dualutils._core import trees
from dualutils._core.types import Array, Tree

_EDGES, _WINDOW = (0, 1, 2, 3, 4), (0.5, 1.0, 0.5)


class _Inputs:
    """Seeded float32 data. NumPy promises that `RandomState` never changes its stream."""

    def __init__(self) -> None:
        self._random = np.random.RandomState(0)

    def normal(self, *shape: int) -> NDArray[np.float32]:
        return self._random.standard_normal(shape).astype(np.float32)

    def between(self, low: float, high: float, *shape: int) -> NDArray[np.float32]:
        return self._random.uniform(low, high, shape).astype(np.float32)

    def below(self, limit: int, *shape: int) -> NDArray[np.int64]:
        return self._random.randint(0, limit, shape, np.int64)

    def mask(self, size: int) -> NDArray[np.bool_]:
        return self.below(4, size) > 0

    def tied(self, *shape: int) -> NDArray[np.float32]:
        """Halves, so with many ties and both zeros, and a few NaNs of either sign."""
        values = (np.round(2 * self.normal(*shape)) / 2).astype(np.float32)
        values.flat[3::41], values.flat[7::43] = np.nan, -np.nan
        return values


def all_cases() -> list[Case]:
    topics = [_core, _metrics, _curriculum, _imbalance, _tokens, _generative, _tools]
    return [case for topic in topics for case in topic(_Inputs())]


def _core(data: _Inputs) -> Iterator[Case]:
    def round_trip(x: Array) -> Tree:
        halved = du.asarray(du.to_numpy(x), like=x, dtype="bfloat16")
        return du.convert(du.convert([x, halved], "numpy"), du.get_backend())

    def average(start: Tree, params: Tree) -> Tree:
        ema = du.ema.EMA(0.9, warmup=True)
        return ema.update(ema.update(ema.init(start), params), params, donate=True).average

    x = data.normal(4, 5)
    yield Case("asarray, convert", round_trip, (data.tied(4, 5),))
    yield Case(
        "scale_gradient",
        du.scale_gradient,
        (x, -0.5),
        grad=True,
        reference=lambda moved, rate: x + rate * (moved - x),
    )
    trees = [{"weight": data.normal(4, 5), "steps": data.below(9, 2)} for _ in range(2)]
    yield Case("ema.EMA", average, tuple(trees))


def _metrics(data: _Inputs) -> Iterator[Case]:
    metrics = du.metrics

    def streamed(metric: Any, mask: Array, *batch: Array) -> Tree:
        state = metric.update(metric.init(like=mask), *batch, mask=mask)
        return metric.compute(metric.merge(state, metric.update(state, *batch, mask=mask)))

    logits, labels, mask = data.tied(64, 40), data.below(40, 64), data.mask(64)
    binary = data.tied(64, 2), data.below(2, 64)
    yield Case("metrics.topk", metrics.topk, (logits, 5))
    yield Case("metrics.topk", metrics.topk, (data.normal(3, 8), 3), grad=True)
    yield Case("metrics.topk_correct", metrics.topk_correct, (logits, labels, 20))
    yield Case("metrics.topk_accuracy", metrics.topk_accuracy, (logits, labels, (5, 20)))
    yield Case("metrics.real_fake_accuracy", metrics.real_fake_accuracy, binary)
    yield Case("metrics.auroc", metrics.auroc, (data.tied(64), binary[1]))
    for metric, batch in [
        (metrics.Mean(), (data.normal(64, 3),)),
        (metrics.TopKAccuracy((5, 20)), (logits, labels)),
        (metrics.RealFakeAccuracy(), binary),
    ]:
        yield Case(f"metrics.{type(metric).__name__}", partial(streamed, metric), (mask, *batch))


def _curriculum(data: _Inputs) -> Iterator[Case]:
    curriculum = du.curriculum.DataParameters(
        num_classes=5, num_instances=8, class_decay=0.01, instance_init=0.5
    )

    def step(logits: Array, labels: Array, indices: Array, mask: Array, state: Any = None) -> Any:
        state = state or _as_precise_as(logits, curriculum.init(like=logits))
        return curriculum.step(state, logits, labels, indices, mask=mask)

    def train(logits: Array, labels: Array, indices: Array, mask: Array) -> Tree:
        _, state = step(logits, labels, indices, mask)
        loss, state = step(logits, labels, indices, mask, state)
        temperature = curriculum.temperature(state, labels, indices)
        return loss, state, temperature, curriculum.hardest(state, 3)

    batch = data.normal(12, 5), data.below(5, 12), data.below(8, 12), data.mask(12)
    yield Case("curriculum.DataParameters", train, batch)
    yield Case("curriculum.DataParameters", lambda *batch: step(*batch)[0], batch, grad=True)


def _imbalance(data: _Inputs) -> Iterator[Case]:
    imbalance = du.imbalance

    def smooth(features: Array, seen: Array, labels: Array, *, probabilistic: bool) -> Array:
        fds = imbalance.FDS(_EDGES, _WINDOW, probabilistic=probabilistic)
        state = _as_precise_as(seen, fds.init(seen.shape[1], like=seen))
        state = fds.end_epoch(fds.observe(state, seen, labels))
        return fds.apply(state, features, labels[: len(features)])

    labels, features = data.between(-0.5, 4.5, 48), data.between(0.1, 2, 6, 4)
    window = imbalance.kernel_window()
    for call in (imbalance.label_density, imbalance.lds_weights):
        yield Case(f"imbalance.{call.__name__}", partial(call, window=window), (labels, _EDGES))
    m1, v1, m2, v2 = data.between(0.5, 2, 4, 4)
    v1[1] = 0
    for calibrate in (imbalance.calibrate_mean_var, imbalance.calibrate_mean_var_bayes):
        name = f"imbalance.{calibrate.__name__}"
        yield Case(name, calibrate, (features, m1, v1, m2, v2), grad=True)
    batch = features, data.between(0.1, 2, 48, 4), labels
    yield Case("imbalance.FDS", partial(smooth, probabilistic=False), batch, grad=True)
    yield Case("imbalance.FDS", partial(smooth, probabilistic=True), batch)
    errors = 2 * data.normal(16), labels[:16], data.between(0.5, 2, 16)
    for kind in ("huber", "focal_l1"):
        loss = partial(imbalance.weighted_loss, kind=kind)
        yield Case("imbalance.weighted_loss", loss, errors, grad=True)
    shots = data.normal(48), labels, np.repeat(np.arange(3, dtype=np.float32), [101, 50, 5]), _EDGES
    yield Case("imbalance.shot_metrics", imbalance.shot_metrics, shots)


def _tokens(data: _Inputs) -> Iterator[Case]:
    tokens = du.tokens
    attention, indices = data.tied(8, 49), data.below(4, 2, 6)
    maps = np.round(data.normal(2, 2, 2, 3, 3))  # Equal neighbours must get no gradient.
    yield Case("tokens.take", tokens.take, (data.normal(2, 4, 3), indices), grad=True)
    yield Case("tokens.select_top", tokens.select_top, (attention, 0.5))
    yield Case("tokens.select_region", tokens.select_region, (attention, 3, 0.6))
    yield Case("tokens.fine_indices", tokens.fine_indices, (indices, 2))
    yield Case(
        "tokens.class_attention",
        lambda *layers: tokens.class_attention(layers, momentum=0.5),
        tuple(data.between(0, 1, 2, 2, 2, 4, 4)),
        grad=True,
    )
    yield Case("tokens.confident", tokens.confident, (data.tied(32, 4), 0.55))
    yield Case("tokens.smoothness_loss", tokens.smoothness_loss, (maps,), grad=True)


def _generative(data: _Inputs) -> Iterator[Case]:
    generative = du.generative

    def statistics(features: Array) -> Any:
        moments = generative.Moments(features.shape[1])
        state = _as_precise_as(features, moments.init(like=features))
        return moments.compute(moments.update(moments.update(state, features), features))

    def moments(features: Array) -> Tree:
        found = statistics(features)
        return found.mu.tolist(), found.sigma.tolist()

    def frechet_distance(real: Array, fake: Array) -> float:
        return generative.frechet_distance(statistics(real), statistics(fake))

    def evaluate(images: Array) -> float:
        settings: dict[str, Any] = {"extractor": lambda x: x[:, :, 0, 0], "progress": False}
        real = generative.statistics([images], value_range=(-1, 1), **settings)
        settings |= {"num_samples": 12, "batch_size": len(images), "value_range": (-1, 1)}
        return generative.evaluate(lambda _indices, _seed: -images, real, **settings).fid

    # Each pixel lies well within its level, so that no rounding can move it to the next.
    images = ((data.below(280, 8, 3, 4, 4) - 139.5) / 127.5).astype(np.float32)
    real, fake = data.normal(64, 16), 0.25 + data.normal(64, 16)
    probabilities = data.between(0, 1, 40, 5)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    yield Case("generative.to_uint8", generative.to_uint8, (images,))
    yield Case("generative.image_grid", generative.image_grid, (images,))
    yield Case("generative.Moments", moments, (100 + real,))
    yield Case("generative.frechet_distance", frechet_distance, (real, fake))
    yield Case("generative.inception_score", generative.inception_score, (probabilities, 4))
    kernel_distance = partial(generative.kernel_distance, subsets=3, subset_size=32)
    yield Case("generative.kernel_distance", kernel_distance, (real, fake))
    yield Case("generative.prdc", generative.prdc, (real, fake))
    yield Case("generative.evaluate", evaluate, (images,))
    yield inception.case(data.below(256, 1, 32, 32, 3).astype(np.uint8))


def _tools(data: _Inputs) -> Iterator[Case]:
    def gather(rows: Array, indices: Array, mask: Array) -> Array:
        return du.distributed.gather(rows, indices=indices, mask=mask)

    def save_and_load(tree: Tree) -> Tree:
        with tempfile.TemporaryDirectory() as folder:
            du.checkpoint.save(Path(folder, "state.safetensors"), tree)
            return du.checkpoint.load(Path(folder, "state.safetensors"), like=tree)

    def meter(*values: Array) -> Tree:
        meter = du.monitor.Meter(window=4)
        for n, value in enumerate(values):
            meter.update(value * value, n)
        return meter.mean, meter.window_mean, meter.median

    yield Case("distributed.gather", gather, (data.normal(8, 2), data.below(6, 8), data.mask(8)))
    tree = {"weight": data.tied(4, 5), "steps": data.below(9, 2)}
    yield Case("checkpoint.save, load", save_and_load, (tree,), rtol=0, atol=0)
    yield Case("monitor.Meter", meter, tuple(data.normal(6)))
    yield Case("run.step_schedule", du.run.step_schedule(0.5, [2, 4]), (np.arange(6),))


def _as_precise_as(x: Array, state: Tree) -> Tree:
    """States start in float32, which would hold the float64 run back."""

    def cast(_: trees.Path, leaf: Array) -> Array:
        is_float = leaf.dtype == du.namespace(leaf).float32
        return du.asarray(leaf, dtype=x.dtype) if is_float else leaf

    return trees.map_leaves(cast, state)
