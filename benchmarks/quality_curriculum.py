"""What `for_run` gains under wrong labels, and how `LabelAudit` compares with cleanlab.

One rule runs on every data set, optimiser, length and kind of noise. Each data set and seed is
kept in `--cache` as it finishes, so a stopped run goes on. Delete that folder to measure afresh.
"""

import argparse
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Threads only get in the way of networks this small.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_multi_thread_eigen=false"

import jax
import numpy as np
import optax
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import f1_score, roc_auc_score

import dualutils as du
from noisy_data import DATA_SETS, Data, corrupt

BATCH, HIDDEN, FOLDS = 64, (96, 96), 5
SEEDS, EPOCHS = (0, 1, 2), (20, 80)
OPTIMIZERS = {"SGD": optax.sgd(0.1, momentum=0.9), "Adam": optax.adam(3e-3)}
NOISES = [("none", 0.0), *itertools.product(("uniform", "similar"), (0.2, 0.4))]

Result = dict[str, Any]


@jax.jit
def predict(weights: Any, x: Any) -> Any:
    for kernel, bias in weights[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ weights[-1][0] + weights[-1][1]


@functools.partial(jax.jit, static_argnames=["optimizer", "curriculum", "audit"])
def _train(
    weights: Any, x: Any, y: Any, batches: Any, steps: int, *, optimizer: str, curriculum: Any,
    audit: Any,
) -> Any:  # fmt: skip
    def step(number: Any, state: Any) -> Any:
        weights, moments, tables, record = state
        indices = batches[number]

        def loss_of(weights: Any) -> Any:
            logits = predict(weights, x[indices])
            if curriculum is None:
                losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(y[indices], classes))
                return losses.mean(), (None, logits)
            loss, new_tables = curriculum.step(tables, logits, y[indices], indices)
            return loss, (new_tables, logits)

        gradients, (tables, logits) = jax.grad(loss_of, has_aux=True)(weights)
        updates, moments = OPTIMIZERS[optimizer].update(gradients, moments)
        cosine = (1 + jax.numpy.cos(np.pi * number / steps)) / 2
        weights = jax.tree.map(lambda w, u: w + cosine * u, weights, updates)
        return weights, moments, tables, audit and audit.update(record, logits, y[indices], indices)

    classes = len(weights[-1][1])
    states = curriculum and curriculum.init(), audit and audit.init()
    start = weights, OPTIMIZERS[optimizer].init(weights), *states
    weights, _, _, record = jax.lax.fori_loop(0, steps, step, start)
    return weights, record


def train(
    data: Data, labels: Any, rows: Any, seed: int, epochs: int, **options: Any
) -> tuple[Any, Any]:
    """Train on `rows`. One seed gives every method the same first weights and the same batches."""
    rng = np.random.default_rng([seed, 1])
    widths = (data.x.shape[1], *HIDDEN, data.classes)
    weights = [
        [np.float32(rng.uniform(-1, 1, shape) / np.sqrt(n)) for shape in ((n, m), (m,))]
        for n, m in itertools.pairwise(widths)
    ]
    order = np.concatenate([rng.permutation(rows) for _ in range(epochs)])
    # Padded to one shape, so that folds and lengths share a compiled program.
    batches = np.resize(order, (max(EPOCHS) * len(labels) // BATCH, BATCH))
    return _train(weights, data.x, labels, batches, len(order) // BATCH, **options)


def by_cleanlab(data: Data, labels: Any, seed: int, epochs: int, optimizer: str) -> tuple[Any, Any]:
    """Its scores and suspects, from stratified cross-validation of the plain recipe."""
    fold = np.argsort(np.argsort(labels, kind="stable")) % FOLDS
    probabilities = np.zeros((len(labels), data.classes))
    for held in range(FOLDS):
        options = {"optimizer": optimizer, "curriculum": None, "audit": None}
        weights, _ = train(data, labels, np.flatnonzero(fold != held), seed, epochs, **options)
        logits = np.float64(predict(weights, data.x))[fold == held]
        odds = np.exp(logits - logits.max(1, keepdims=True))
        probabilities[fold == held] = odds / odds.sum(1, keepdims=True)
    suspects = find_label_issues(labels, probabilities, n_jobs=1)
    return -get_label_quality_scores(labels, probabilities), suspects


def measure(name: str, seed: int) -> Iterator[Result]:
    rng = np.random.default_rng([seed, 0])
    data = DATA_SETS[name](rng)
    size = len(data.y)
    audit = du.curriculum.LabelAudit(size)
    for kind, share in NOISES:
        labels = corrupt(data, kind, share, rng)
        wrong = labels != data.y
        for optimizer, epochs in itertools.product(OPTIMIZERS, EPOCHS):
            result = {"data": name, "seed": seed, "kind": kind, "share": share}
            result.update(optimizer=optimizer, epochs=epochs)
            rule = du.curriculum.DataParameters.for_run(size, batch_size=BATCH, epochs=epochs)
            found = {}
            for method, curriculum in (("plain", None), ("curriculum", rule)):
                options = {"optimizer": optimizer, "curriculum": curriculum, "audit": audit}
                weights, record = train(data, labels, np.arange(size), seed, epochs, **options)
                guesses = np.argmax(np.asarray(predict(weights, data.test_x)), 1)
                result[method] = 100 * np.mean(guesses == data.test_y)
                verdict = audit.compute(record)
                found[method] = verdict["score"], verdict["margin"] < 0
            result["suspected"] = 100 * np.mean(found["curriculum"][1])
            if share:
                caught = wrong & found["curriculum"][1]
                result["caught"] = int(caught.sum())
                result["mended"] = int((verdict["suggested"] == data.y)[caught].sum())
                found["cleanlab"] = by_cleanlab(data, labels, seed, epochs, optimizer)
                for method, (scores, suspects) in found.items():
                    result[f"{method} AUROC"] = roc_auc_score(wrong, scores)
                    result[f"{method} F1"] = f1_score(wrong, suspects)
            yield result


def mean(results: list[Result], key: str) -> float:
    return float(np.mean([result[key] for result in results]))


def where(results: list[Result], **wanted: Any) -> list[Result]:
    return [r for r in results if all(r[key] == value for key, value in wanted.items())]


def print_table(
    results: list[Result], columns: dict[str, Callable[[list[Result]], str]], title: str
) -> None:
    groups = {name: where(results, data=name) for name in DATA_SETS}
    for optimizer, epochs in itertools.product(OPTIMIZERS, EPOCHS):
        groups[f"{optimizer}, {epochs} epochs"] = where(results, optimizer=optimizer, epochs=epochs)
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, group in {**groups, "All": results}.items():
        print(f"| {name} | {' | '.join(cell(group) for cell in columns.values())} |")


def report(results: list[Result]) -> None:
    for result in results:
        result["gain"] = result["curriculum"] - result["plain"]

    def accuracy(kind: str, share: float, group: list[Result]) -> str:
        group = where(group, kind=kind, share=share)
        return f"{mean(group, 'plain'):.1f} {mean(group, 'gain'):+.1f}"

    def detection(kind: str, measure: str, group: list[Result]) -> str:
        means = [
            mean(where(group, kind=kind), f"{m} {measure}") for m in ("curriculum", "cleanlab")
        ]
        return " / ".join(f"{value:.{3 if measure == 'AUROC' else 2}f}" for value in means)

    columns = {
        f"{share:.0%} {kind}" if share else "Clean": functools.partial(accuracy, kind, share)
        for kind, share in NOISES
    }
    print_table(results, {**columns}, "Plain accuracy, and gain")
    columns = {
        f"{measure}, {kind}": functools.partial(detection, kind, measure)
        for kind, measure in itertools.product(("uniform", "similar"), ("AUROC", "F1"))
    }
    suspected = {"Suspects if clean": lambda x: f"{mean(where(x, share=0), 'suspected'):.1f}%"}
    print_table(results, {**columns, **suspected}, "LabelAudit / cleanlab")

    uniform = where(results, kind="uniform")
    print(f"\nUniform noise: the mean gain is {mean(uniform, 'gain'):.1f} points.")
    print(f"{mean(uniform, 'mended') / mean(uniform, 'caught'):.0%} of the wrong labels that were")
    print("suspected got the true one as their suggestion. The audit after plain training:")
    for epochs in EPOCHS:
        group = where(uniform, epochs=epochs)
        auroc, f1 = mean(group, "plain AUROC"), mean(group, "plain F1")
        print(f"  {epochs} epochs: AUROC {auroc:.3f}, F1 {f1:.2f}")
    print(f"The worst of {len(results)} runs, for each data set:")
    for name in DATA_SETS:
        worst = min(where(results, data=name), key=lambda result: result["gain"])
        recipe = "{share:.0%} {kind}, {optimizer}, {epochs} epochs".format(**worst)
        print(f"  {name}: {worst['plain']:.1f} to {worst['curriculum']:.1f} ({recipe})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("outputs/quality_curriculum"))
    cache = parser.parse_args().cache
    cache.mkdir(parents=True, exist_ok=True)
    results = []
    for name, seed in itertools.product(DATA_SETS, SEEDS):
        path = cache / f"{name}-{seed}.json"
        if not path.exists():
            path.write_text(json.dumps(list(measure(name, seed))))
            print(
                f"{name}, seed {seed}: {time.process_time():.0f} s of CPU so far", file=sys.stderr
            )
        results += json.loads(path.read_text())
    report(results)


if __name__ == "__main__":
    main()
