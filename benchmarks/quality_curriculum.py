"""What `for_run` gains over cross-entropy, beside GCE and ELR; and the audit beside cleanlab.

One rule runs on every task, optimiser, length and kind of noise. Each task and seed is kept in
`--cache` as it finishes, so a stopped run goes on. Delete that folder to measure afresh.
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
import jax.numpy as jnp
import numpy as np
import optax
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score

import dualutils as du
from noisy_data import DATA_SETS, UNSEEN, Data, corrupt

BATCH, HIDDEN, FOLDS = 64, (128, 128), 5
SEEDS, EPOCHS = (0, 1, 2), (20, 60)
OPTIMIZERS = {"SGD": optax.sgd(0.1, momentum=0.9), "Adam": optax.adam(3e-3)}
NOISES = {"Clean": ("uniform", 0.0), "20%": ("uniform", 0.2), "40%": ("uniform", 0.4)}
NOISES["30% next"] = ("next", 0.3)
PEERS = ("GCE", "ELR")

Result = dict[str, Any]


@jax.jit
def predict(weights: Any, x: Any) -> Any:
    for kernel, bias in weights[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ weights[-1][0] + weights[-1][1]


def moved(images: Any, key: Any, most: int) -> Any:
    padded = jnp.pad(images.reshape(-1, 8, 8), [(0, 0), (most, most), (most, most)])
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * most + 1)
    crop = jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, corner, (8, 8)))
    return crop(padded, corners).reshape(images.shape)


def peer_loss(method: Any, memory: Any, logits: Any, labels: Any, indices: Any) -> Any:
    """By the `method` 0, cross-entropy; 1, GCE with q = 0.7; 2, ELR with lambda 3 and beta 0.7."""
    log_p = jax.nn.log_softmax(logits)
    at_label = (log_p * jax.nn.one_hot(labels, logits.shape[1])).sum(1)
    p = jnp.exp(log_p).clip(1e-4, 1 - 1e-4)
    targets = 0.7 * memory[indices] + 0.3 * jax.lax.stop_gradient(p / p.sum(1, keepdims=True))
    early = 3 * jnp.log(1 - (targets * p).sum(1)) - at_label
    losses = jnp.stack([-at_label, (1 - jnp.exp(0.7 * at_label)) / 0.7, early])
    return losses[method].mean(), memory.at[indices].set(targets)


@functools.partial(jax.jit, static_argnames=["optimizer", "rule", "shift"])
def _train(
    weights: Any, x: Any, y: Any, batches: Any, steps: int, method: int, *, optimizer: str,
    rule: Any, shift: int,
) -> Any:  # fmt: skip
    def step(number: Any, state: Any) -> Any:
        weights, moments, memory, record = state
        indices = batches[number]
        inputs = moved(x[indices], jax.random.key(number), shift) if shift else x[indices]

        def loss_of(weights: Any) -> Any:
            logits = predict(weights, inputs)
            if rule is None:
                loss, new_memory = peer_loss(method, memory, logits, y[indices], indices)
                return loss, (new_memory, None)
            summary = du.logits.summarize(logits, y[indices])
            loss, new_memory = rule.step(memory, summary, y[indices], indices)
            return loss, (new_memory, audit.update(record, summary, y[indices], indices))

        gradients, states = jax.grad(loss_of, has_aux=True)(weights)
        updates, moments = OPTIMIZERS[optimizer].update(gradients, moments)
        cosine = (1 + jnp.cos(np.pi * number / steps)) / 2
        return jax.tree.map(lambda w, u: w + cosine * u, weights, updates), moments, *states

    audit, classes = du.curriculum.LabelAudit(len(y)), len(weights[-1][1])
    states = (rule.init(), audit.init()) if rule else (jnp.zeros((len(y), classes)), None)
    return jax.lax.fori_loop(
        0, steps, step, (weights, OPTIMIZERS[optimizer].init(weights), *states)
    )


def train(
    data: Data, labels: Any, rows: Any, seed: int, epochs: int, optimizer: str, method: str
) -> Any:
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
    rule = rule_for(data, epochs) if method == "for_run" else None
    which = PEERS.index(method) + 1 if method in PEERS else 0
    options = {"optimizer": optimizer, "rule": rule, "shift": data.shift}
    return _train(weights, data.x, labels, batches, len(order) // BATCH, which, **options)


def rule_for(data: Data, epochs: int) -> du.curriculum.RunParameters:
    return du.curriculum.DataParameters.for_run(len(data.y), batch_size=BATCH, epochs=epochs)


def by_cleanlab(data: Data, labels: Any, seed: int, epochs: int, optimizer: str) -> tuple[Any, Any]:
    """Its scores and suspects, from stratified cross-validation of the plain recipe."""
    fold = np.argsort(np.argsort(labels, kind="stable")) % FOLDS
    probabilities = np.zeros((len(labels), data.classes))
    for held in range(FOLDS):
        rows = np.flatnonzero(fold != held)
        weights, *_ = train(data, labels, rows, seed, epochs, optimizer, "plain")
        logits = np.float64(predict(weights, data.x))[fold == held]
        odds = np.exp(logits - logits.max(1, keepdims=True))
        probabilities[fold == held] = odds / odds.sum(1, keepdims=True)
    suspects = find_label_issues(labels, probabilities, n_jobs=1)
    return -get_label_quality_scores(labels, probabilities), suspects


def measure(name: str, seed: int) -> Iterator[Result]:
    rng = np.random.default_rng([seed, 0])
    data = DATA_SETS[name](rng)
    everyone = np.arange(len(data.y))
    for noise, (kind, share) in NOISES.items():
        labels = corrupt(data, kind, share, rng)
        wrong = labels != data.y
        for optimizer, epochs in itertools.product(OPTIMIZERS, EPOCHS):
            result = {"task": name, "seed": seed, "noise": noise, "wrong": wrong.mean()}
            result["recipe"] = f"{optimizer}, {epochs} epochs"
            for method in ("plain", *PEERS, "for_run"):
                weights, _, state, record = train(
                    data, labels, everyone, seed, epochs, optimizer, method
                )
                guesses = np.asarray(predict(weights, data.test_x)).argmax(1)
                result[method] = 100 * balanced_accuracy_score(data.test_y, guesses)
            result["estimate"] = rule_for(data, epochs).compute(state)["wrong_share"]
            verdict = du.curriculum.LabelAudit(len(labels)).compute(record)
            found = {"audit": (verdict["score"], np.isin(everyone, verdict["suspects"]))}
            result["suspected"] = 100 * found["audit"][1].mean()
            if share and (optimizer, epochs) == ("SGD", min(EPOCHS)):
                found["cleanlab"] = by_cleanlab(data, labels, seed, epochs, optimizer)
                for method, (scores, suspects) in found.items():
                    result[f"{method} AUROC"] = roc_auc_score(wrong, scores)
                    result[f"{method} F1"] = f1_score(wrong, suspects)
            yield result


def mean(results: list[Result], key: str) -> float:
    return float(np.mean([result[key] for result in results if key in result]))


def gain(results: list[Result], method: str = "for_run") -> float:
    return mean(results, method) - mean(results, "plain")


def where(results: list[Result], **wanted: Any) -> list[Result]:
    return [r for r in results if all(r[key] == value for key, value in wanted.items())]


def print_table(title: str, rows: dict[str, Any], columns: dict[str, Callable[[Any], str]]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(cell(row) for cell in columns.values())} |")


def report(results: list[Result]) -> None:
    def spread(noises: list[str], method: str) -> str:
        groups = [where(results, task=task, noise=noise) for task in DATA_SETS for noise in noises]
        cells = [gain(group, method) for group in groups]
        run = min(r[method] - r["plain"] for group in groups for r in group)
        return f"{np.mean(cells):+.1f}, {min(cells):+.1f}, {run:+.1f}"

    clean, *noisy = NOISES
    columns = {"Clean": functools.partial(spread, [clean])}
    columns["Wrong labels"] = functools.partial(spread, noisy)
    print_table("Mean, worst cell, worst run", {x: x for x in ("for_run", *PEERS)}, {**columns})

    def cell(noise: str, group: list[Result]) -> str:
        group = where(group, noise=noise)
        return f"{mean(group, 'plain'):.1f} {gain(group):+.1f}"

    groups = {x + " (unseen)" * (x in UNSEEN): where(results, task=x) for x in DATA_SETS}
    groups |= {x: where(results, recipe=x) for x in dict.fromkeys(r["recipe"] for r in results)}
    print_table("Cross-entropy, and gain", groups, {x: functools.partial(cell, x) for x in NOISES})

    def detection(score: str, group: list[Result]) -> str:
        return " / ".join(f"{mean(group, f'{x} {score}'):.2f}" for x in ("audit", "cleanlab"))

    columns = {score: functools.partial(detection, score) for score in ("AUROC", "F1")}
    print_table("LabelAudit / cleanlab", {x: where(results, noise=x) for x in noisy}, {**columns})
    for name in DATA_SETS:
        group = where(results, task=name)
        estimates = [f"{mean(where(group, noise=x), 'estimate'):.2f}" for x in NOISES]
        suspected = mean(where(group, noise=clean), "suspected")
        print(
            f"{name}: estimated shares {', '.join(estimates)}; {suspected:.1f}% suspects if clean"
        )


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
