"""Small examples whose answers follow from each utility's definition.

The other cases compare a utility with itself in float64, so a fault in a formula that every
backend shares passes them. These answers use none of the library's code.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs
from dualutils._core import trees
from dualutils._core.types import Array, Tree

_P = np.array([[0.5, 0.3, 0.2], [0.1, 0.7, 0.2], [0.15, 0.25, 0.6], [0.8, 0.05, 0.15]])
_LOG_P, _LABELS = np.log(_P), np.array([0, 2, 2, 1])
_LOGITS, _OWN = _LOG_P + 3, _LOG_P[np.arange(4), _LABELS]

_Example = tuple[Callable[..., Tree], tuple[Any, ...], Tree]
"""A function, its arguments, and its answer. Only the numbers and their order are compared."""


def cases(data: Inputs) -> Iterator[Case]:
    topics = {
        "ema.": _ema(),
        "logits.": _logits(),
        "metrics.": _metrics(),
        "curriculum.": _curriculum(),
        "imbalance.": _imbalance(),
        "tokens.": _tokens(),
        "generative.": _generative(),
        "": _tools(),
    }
    for prefix, examples in topics.items():
        for name, example in examples.items():  # After a colon, a name tells its examples apart.
            yield _case(prefix + name.partition(":")[0], *example)


def _case(utility: str, function: Callable[..., Tree], arguments: Tree, answer: Tree) -> Case:
    def numbers(tree: Tree) -> list[float]:
        return [float(x) for leaf in trees.flatten(tree).values() for x in du.to_numpy(leaf).flat]

    arrays = tuple(
        x.astype(np.float32) if x.dtype == float else x for x in map(np.array, arguments)
    )
    return Case(
        utility, lambda *x: numbers(function(*x)), arrays, reference=lambda *_: numbers(answer)
    )


def _ema() -> dict[str, _Example]:
    def average(ema: Any, weights: Array) -> Tree:
        state = ema.init(weights[0])
        for weight in weights[1:]:
            state = ema.update(state, weight)
        return state[0]

    # At these widths, step t has the weight t**2 - (t - 1)**2, and t**3 - (t - 1)**3.
    widths, powers = ((2 / 36) ** 0.5, (3 / 80) ** 0.5), [(1 + 6 + 20) / 9, (1 + 14 + 76) / 27]
    answers = {
        # The decays are 1 / 10, 2 / 11 and then 0.2.
        du.ema.EMA(0.2, warmup=True): 0.2 * (2 * (0.8 + 0.9) + 9 * 2) / 11 + 0.8 * 4,
        du.ema.EMA(0.5, every=2): 0.25 * 8 + 0.75 * 2,
        du.ema.EMA(0.5, every=2, start=1): 0.25 * 1 + 0.75 * 4,
        du.ema.SWA(): (1 + 2 + 4) / 3,
        du.ema.SWA(start=1): (2 + 4) / 2,
        du.ema.PowerEMA(widths[0]): powers[0],
        du.ema.PostHocEMA(widths): powers,
    }
    weights = [[8.0], [1], [2], [4]]
    return {
        f"{type(ema).__name__}: {ema}": (partial(average, ema), (weights,), answer)
        for ema, answer in answers.items()
    }


def _logits() -> dict[str, _Example]:
    def loss(logits: Any, labels: Array) -> Array:
        return du.logits.cross_entropy(logits, labels, label_smoothing=0.1, z_loss=0.01)[0]

    def of_head(hidden: Array, weight: Array, bias: Array, labels: Array) -> Array:
        return loss(du.logits.Linear(hidden, weight, bias=bias), labels)

    bias = [1.0, 0, 4]
    values = _OWN, [3] * 4, -(_P * _LOG_P).sum(1), _LOG_P.mean(1), _P.max(1)
    margins, ranks = np.log([5 / 3, 2 / 7, 12 / 5, 1 / 16]), [0, 1, 0, 2]
    summary = *values, (_P**2).sum(1), _LOGITS.sum(1), margins, _P.argmax(1), ranks, [1, 1, 1, 0]
    smoothed = -0.9 * _OWN.mean() - 0.1 * _LOG_P.mean() + 0.01 * 3**2
    soft = smoothed + 0.9 * (_OWN - (_P[::-1] * _LOG_P).sum(1)).mean()
    return {
        "summarize": (lambda *x: du.logits.summarize(*x)[:11], (_LOGITS, _LABELS), summary),
        "cross_entropy": (loss, (_LOGITS, _LABELS), smoothed),
        "cross_entropy: soft": (loss, (_LOGITS, _P[::-1]), soft),
        "Linear": (of_head, ((_LOGITS - bias) / 2, 2 * np.eye(3), bias, _LABELS), smoothed),
    }


def _metrics() -> dict[str, _Example]:
    def streamed(metric: Any, keys: str, *batch: Array) -> Tree:
        halves = [metric.update(metric.init(), *(x[i::2] for x in batch)) for i in range(2)]
        # The batch counts twice, which changes no score: by a second update, and by a merge.
        whole = metric.update(halves[0], *(x[1::2] for x in batch))
        result = metric.compute(metric.merge(whole, metric.merge(*halves)))
        return [result[key] for key in keys.split()] or result

    metrics, batch = du.metrics, (_LOGITS, _LABELS)
    binary, real = ([0.1, 0.4, 0.4, 0.9, 0.8], [0, 0, 1, 1, 0]), (_LOGITS[1:], [0, 2, 0])
    pairs, brier = ([1.0, 2, 6], [2.0, 4, 3]), ((_P - np.eye(3)[_LABELS]) ** 2).sum() / 4
    streams = [
        (metrics.Mean(), "", ([1.0, 2, 6],), 3),
        (metrics.TopKAccuracy((1, 2)), "top1 top2", batch, [2 / 4, 3 / 4]),
        (metrics.RealFakeAccuracy(), "overall real fake", real, [2 / 3, 1 / 2, 1]),
        (
            metrics.Classification(3),
            "macro_f1 mean_iou mcc kappa",
            batch,
            [4 / 9, 1 / 3, 0.3, 3 / 11],
        ),
        (metrics.Calibration(3), "ece mce nll brier", batch, [0.6, 0.75, -_OWN.mean(), brier]),
        (metrics.Perplexity(), "perplexity", batch, np.exp(-_OWN.mean())),
        (metrics.AUROC(), "auroc", ([0.1, 0.4, 0.5, 0.9, 0.8], binary[1]), 5 / 6),
        (metrics.Regression(), "mae mse r2 pearson", pairs, [2, 14 / 3, -6, 1 / 28**0.5]),
    ]
    calls: dict[str, _Example] = {
        "topk": (partial(metrics.topk, k=2), ([2.0, -9, 7],), [[7, 2], [2, 0]]),
        "topk_correct": (partial(metrics.topk_correct, k=2), batch, [1, 1, 1, 0]),
        "topk_accuracy": (partial(metrics.topk_accuracy, k=2), batch, 3 / 4),
        "real_fake_accuracy": (metrics.real_fake_accuracy, real, [2 / 3, 1 / 2, 1, 2, 1]),
        "auroc": (metrics.auroc, binary, 4.5 / 6),
        "average_precision": (metrics.average_precision, binary, (1 / 1 + 2 / 4) / 2),
        "fit_temperature": (metrics.fit_temperature, ([[2.0, 0]] * 4, [0, 0, 0, 1]), 2 / np.log(3)),
    }
    for metric, keys, arguments, answer in streams:
        calls[type(metric).__name__] = partial(streamed, metric, keys), arguments, answer
    return calls


def _curriculum() -> dict[str, _Example]:
    def temperatures(logits: Array, labels: Array, indices: Array) -> Tree:
        rule = du.curriculum.DataParameters(num_instances=4, instance_lr=0.2, instance_decay=0.5)
        state = rule.init(like=logits)
        for _ in range(2):
            loss, state = rule.step(state, logits, labels, indices)
        return loss, rule.temperature(state, labels, indices)

    def objective(logs: Any) -> Any:
        """Each sample's term of the loss, at its log-temperature."""
        cooled = _P ** np.exp(-logs)[:, None]
        return -np.log(cooled[np.arange(4), _LABELS] / cooled.sum(1)) / 4 + 0.5 * logs**2 / 2

    def slopes(logs: Any) -> Any:
        return (objective(logs + 1e-6) - objective(logs - 1e-6)) / 2e-6

    def margins(*batch: Array) -> Tree:
        audit = du.curriculum.LabelAudit(4)
        return audit.compute(audit.update(audit.init(like=batch[0]), *batch))["margin"]

    batch = _LOGITS, _LABELS, np.arange(4)
    first = -0.2 * slopes(np.zeros(4))
    second = first + 0.9 * first - 0.2 * slopes(first)  # With momentum.
    return {
        "DataParameters": (temperatures, batch, (objective(first).sum(), np.exp(second))),
        "LabelAudit": (margins, batch, _OWN - np.log([0.3, 0.7, 0.25, 0.8])),
    }


def _imbalance() -> dict[str, _Example]:
    imbalance, edges, window = du.imbalance, (0, 1, 2, 3), (0.5, 1.0, 0.5)

    def smoothed(features: Array, labels: Array) -> Array:
        fds = imbalance.FDS(edges, window)
        state = fds.init(1, like=features)
        for shift in (0, 5):  # The second epoch moves every mean by a tenth of this.
            state = fds.end_epoch(fds.observe(state, features + shift, labels))
        return fds.apply(state, features[3:4], labels[3:4])

    def errors(predictions: Array, targets: Array, labels: Array) -> Tree:
        found = imbalance.shot_metrics(predictions, targets, labels, edges)["all"]
        return found["mae"], found["mse"], found["gmean"]

    labels, pairs = [0.5, 1.5, 1.5, 1.5], ([1.5, 5.5], [0.5, 1.5])
    moments = [[3.0, 2]], [1.0, 1], [4.0, 1], [5.0, 2], [1.0, 4]
    # The bins' means are 1, 4 and 12, and their variances are as 1, 1 and 16.
    bins = [[0.0], [2], [3], [5], [8], [16]], np.repeat([0.5, 1.5, 2.5], 2)
    density = partial(imbalance.label_density, edges=edges, window=window)
    huber = partial(imbalance.weighted_loss, kind="huber")
    weights = partial(imbalance.lds_weights, edges=edges, reweight="inverse")
    return {
        "bin_edges": (partial(imbalance.bin_edges, bins=2), ([1.5, 2, 4.5],), [1.5, 3, 4.5]),
        "bin_edges: whole": (imbalance.bin_edges, ([1, 3],), [0.5, 1.5, 2.5, 3.5]),
        "label_density": (density, (labels,), [1 + 1.5, 0.5 + 3, 1.5]),
        "lds_weights": (weights, (labels,), [2, 2 / 3, 2 / 3, 2 / 3]),
        "calibrate_mean_var": (imbalance.calibrate_mean_var, moments, [2 / 2 + 5, 1 * 2 + 2]),
        "calibrate_mean_var_bayes": (imbalance.calibrate_mean_var_bayes, moments, [6, 3 / 2 + 2]),
        "FDS": (smoothed, bins, (5 - 4.5) * (19 / 4) ** 0.5 + 21 / 4 + 0.5),
        "weighted_loss": (huber, (*pairs, [3.0, 2]), (3 * 0.5 + 2 * 3.5) / 2),
        "shot_metrics": (errors, (*pairs, labels), [5 / 2, 17 / 2, 2]),
    }


def _tokens() -> dict[str, _Example]:
    tokens, cells = du.tokens, [[0.0, 0, 0, 0, 1, 4, 0, 2, 3]]

    def attention(*layers: Array) -> Array:
        return tokens.class_attention(layers, momentum=0.75)

    region = partial(tokens.select_region, region=2, keep=0.75)
    first, second = _P[None, None, :3], _P[None, None, 1:]
    return {
        "take": (partial(tokens.take, prefix=1), ([[9.0, 10, 11, 12]], [[2, 0]]), [12, 10]),
        "select_top": (partial(tokens.select_top, keep=0.5), ([[2.0, 4, 1, 3]],), [1, 3, 0, 2]),
        "select_region": (region, (cells,), [5, 8, 7, 3, 6, 0, 1, 2, 4]),
        "fine_indices": (partial(tokens.fine_indices, grid=2), ([[3]],), [10, 11, 14, 15]),
        "class_attention": (attention, (first, second), 0.25 * (0.75 * _P[0, 1:] + _P[1, 1:])),
        "confident": (partial(tokens.confident, threshold=0.65), (_LOGITS,), [0, 1, 0, 1]),
        "smoothness_loss": (
            tokens.smoothness_loss,
            ([[[[[1.0, 2], [4, 9]]]]],),
            (3 + 5 + 8 + 2) / 4,
        ),
    }


def _generative() -> dict[str, _Example]:
    generative = du.generative

    def statistics(features: Array) -> Any:
        moments = generative.Moments(features.shape[1])
        state = moments.init(like=features)
        for rows in (features[:1], features[1:3], features[3:]):
            state = moments.update(state, rows)
        return moments.compute(state)

    def distance(real: Array, fake: Array) -> float:
        return generative.frechet_distance(statistics(real), statistics(fake))

    def fid(real: Array, fake: Array) -> float:
        options: dict[str, Any] = {"extractor": lambda x: x, "progress": False, "batch_size": 4}
        return generative.evaluate(lambda *_: fake, real, num_samples=4, **options).fid

    # Doubling every feature and adding 1 moves the mean by mean + 1, and the spread by itself.
    sets, frechet = (
        (_LOG_P, 2 * _LOG_P + 1),
        ((_LOG_P.mean(0) + 1) ** 2 + _LOG_P.var(0, ddof=1)).sum(),
    )
    points = [[0.0], [1], [2], [3]], [[0.4], [0.6], [7]]
    divergence = (_P * np.log(_P / _P.mean(0))).sum(1).mean()
    return {
        "to_uint8": (generative.to_uint8, ([-2, -0.5, 0.5, 1],), [0, 64, 191, 255]),
        "image_grid": (
            generative.image_grid,
            (np.ones((3, 1, 2, 2)),),
            np.arange(16) % 4 < np.repeat([4, 2], 8),
        ),
        "Moments": (lambda x: statistics(x).sigma, (_LOG_P,), np.cov(_LOG_P.T)),
        "frechet_distance": (distance, sets, frechet),
        "evaluate": (fid, sets, frechet),
        "inception_score": (
            partial(generative.inception_score, splits=1),
            (_P,),
            [np.exp(divergence), 0],
        ),
        # The kernel is 1 within the first set, 27 within the second, and 1, 1, 8 and 27 between.
        "kernel_distance": (
            generative.kernel_distance,
            ([[0.0], [1]], [[1.0], [2]]),
            [1 + 27 - 37 / 2, 0],
        ),
        "prdc": (partial(generative.prdc, k=1), points, [2 / 3, 3 / 4, 4 / 3, 2 / 4]),
    }


def _tools() -> dict[str, _Example]:
    def meter(values: Array) -> Tree:
        meter = du.monitor.Meter(window=3)
        for n, value in enumerate(values, 1):
            meter.update(value, n)
        return meter.mean, meter.median

    def gather(rows: Array, indices: Array) -> Array:
        return du.distributed.gather(rows, indices=indices, mask=indices > 0)

    def round_trip(x: Array) -> Tree:
        return du.convert(du.convert(x, "numpy"), du.get_backend())

    cosine = du.run.warmup_cosine(0.5, 2, 5, final=0.1)
    return {
        "asarray, convert": (round_trip, (_LOG_P,), _LOG_P),
        "distributed.gather": (gather, ([30.0, 10, 30, 0], [3, 1, 3, 0]), [10, 30]),
        "monitor.Meter": (meter, ([9.0, 1, 2, 6],), [(9 + 2 + 6 + 24) / 10, 2]),
        "run.step_schedule": (du.run.step_schedule(0.5, [2, 4]), ([1, 2, 4],), [0.5, 0.05, 0.005]),
        "run.warmup_cosine": (cosine, ([1, 2, 3, 4, 9],), [0.25, 0.5, 0.4, 0.2, 0.1]),
    }
