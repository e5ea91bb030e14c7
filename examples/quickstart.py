"""Train one network on digits with 40% wrong labels, as a PyTorch loop and as a Flax loop.

Both start from the same weights, see the same batches and make the same dualutils calls. The
curriculum learns which labels not to trust, and the audit says which they are.
Each uses a GPU if its framework sees one. Run it with `make demo`.
"""

import argparse
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch
from flax import linen
from sklearn.datasets import load_digits

import dualutils as du

WIDTHS = (64, 256, 256, 10)
TRAIN_SIZE, BATCH_SIZE, WRONG_SHARE = 1280, 128, 0.4
EPOCHS, LEARNING_RATE, MOMENTUM = 100, 0.1, 0.9
# The rate drops tenfold for the last ten epochs, or the final accuracy is left to chance.
MILESTONES = [(EPOCHS - 10) * TRAIN_SIZE // BATCH_SIZE]
EMA, AUDIT = du.ema.PowerEMA(), du.curriculum.LabelAudit(TRAIN_SIZE)

Weights = list[tuple[np.ndarray, np.ndarray]]
Batches = Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]


class Run(NamedTuple):
    path: str
    tables: Any
    losses: list[Any]
    verdict: dict[str, np.ndarray]
    test_logits: Any
    ema_test_logits: Any


def path_of(logits: Any) -> str:
    path = "the Triton kernels" if du.logits.uses_kernel(logits) else "plain operations"
    return f"{path}, on {logits.device}"


def train_torch(
    curriculum: du.curriculum.Curriculum, weights: Weights, batches: Batches, test: np.ndarray
) -> Run:
    layers = [torch.nn.Linear(*kernel.shape) for kernel, _ in weights]
    for layer, (kernel, bias) in zip(layers, weights, strict=True):
        layer.load_state_dict(du.convert({"weight": kernel.T, "bias": bias}, "torch"))
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    params = dict(model.to(device).named_parameters())
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, du.run.step_schedule(1, MILESTONES))
    tables, audit, ema, losses = curriculum.init(), AUDIT.init(), EMA.init(params), []

    for images, labels, indices in batches:
        summary = du.logits.summarize(model(torch.from_numpy(images).to(device)), labels)
        loss, tables = curriculum.step(tables, summary, labels, indices, donate=True)
        audit = AUDIT.update(audit, summary, labels, indices, donate=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        ema = EMA.update(ema, params, donate=True)
        losses.append(loss.detach())

    images = torch.from_numpy(test).to(device)
    averaged = torch.func.functional_call(model, ema.average, images)
    return Run(path_of(averaged), tables, losses, AUDIT.compute(audit), model(images), averaged)


def train_flax(
    curriculum: du.curriculum.Curriculum, weights: Weights, batches: Batches, test: np.ndarray
) -> Run:
    layers = [linen.Dense(width) for width in WIDTHS[1:]]
    model = linen.Sequential([layers[0], linen.relu, layers[1], linen.relu, layers[2]])
    named = {f"layers_{2 * i}": {"kernel": k, "bias": b} for i, (k, b) in enumerate(weights)}
    params = du.convert({"params": named}, "jax")
    optimizer = optax.sgd(du.run.step_schedule(LEARNING_RATE, MILESTONES), MOMENTUM)
    state = params, optimizer.init(params), curriculum.init(), AUDIT.init(), EMA.init(params)

    @jax.jit
    def step(state: Any, images: Any, labels: Any, indices: Any) -> Any:
        params, opt_state, tables, audit, ema = state

        def loss_of(params: Any) -> Any:
            summary = du.logits.summarize(model.apply(params, images), labels)
            loss, new_tables = curriculum.step(tables, summary, labels, indices)
            return loss, (new_tables, AUDIT.update(audit, summary, labels, indices))

        (loss, states), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, opt_state = optimizer.update(gradients, opt_state)
        params = optax.apply_updates(params, updates)
        return (params, opt_state, *states, EMA.update(ema, params)), loss

    losses = []
    for batch in batches:
        state, loss = step(state, *batch)
        losses.append(loss)

    params, _, tables, audit, ema = state
    averaged = model.apply(ema.average, test)
    return Run(
        path_of(averaged), tables, losses, AUDIT.compute(audit), model.apply(params, test), averaged
    )


class Digits:
    """scikit-learn's digits. Some training labels are made wrong; the test labels stay clean."""

    def __init__(self, rng: np.random.Generator) -> None:
        images, labels = load_digits(return_X_y=True)
        order = rng.permutation(len(labels))
        self.images, self.test_images = np.split(np.float32(images[order] / 16), [TRAIN_SIZE])
        self.true_labels, self.test_labels = np.split(labels[order], [TRAIN_SIZE])
        self.is_wrong = rng.permutation(TRAIN_SIZE) < WRONG_SHARE * TRAIN_SIZE
        self.labels = (self.true_labels + self.is_wrong * rng.integers(1, 10, TRAIN_SIZE)) % 10


def initial_weights(rng: np.random.Generator) -> Weights:
    def uniform(fan_in: int, *shape: int) -> np.ndarray:
        return np.float32(rng.uniform(-1, 1, shape) / np.sqrt(fan_in))

    return [(uniform(n, n, m), uniform(n, m)) for n, m in itertools.pairwise(WIDTHS)]


def score(run: Run, digits: Digits) -> dict[str, float]:
    suspects, suggested = run.verdict["suspects"], run.verdict["suggested"]
    return {
        "test top-1": float(du.metrics.topk_accuracy(run.test_logits, digits.test_labels)),
        "test top-1 of the EMA": float(
            du.metrics.topk_accuracy(run.ema_test_logits, digits.test_labels)
        ),
        "AUROC for wrong labels": float(du.metrics.auroc(run.verdict["score"], digits.is_wrong)),
        "suspects": len(suspects),
        "  truly wrong": int(digits.is_wrong[suspects].sum()),
        "  rightly relabelled": int(
            (digits.is_wrong & (suggested == digits.true_labels))[suspects].sum()
        ),
    }


def print_report(runs: dict[tuple[str, str], Run], digits: Digits) -> None:
    for backend in ("torch", "jax"):
        print(f"{backend} read the logits with {runs['curriculum', backend].path}.")
    print(f"\n{'':36}{'torch':>8}{'jax':>8}")
    for method in ("plain", "curriculum"):
        pair = runs[method, "torch"], runs[method, "jax"]
        by_torch, by_jax = (score(run, digits) for run in pair)
        for name, value in by_torch.items():
            style = "8d" if isinstance(value, int) else "8.3f"
            print(f"{method:12}{name:24}{value:{style}}{by_jax[name]:{style}}")
        gap = np.abs(du.to_numpy(pair[0].losses[:20]) - du.to_numpy(pair[1].losses[:20])).max()
        print(f"{method:12}{'loss gap, first 20 steps':24}{gap:16.1e}\n")


def show_suspects(verdict: dict[str, np.ndarray], digits: Digits, path: Path) -> None:
    suspects, wrong = verdict["suspects"], digits.is_wrong.sum()
    print(f"The audit suspects {len(suspects)} of {TRAIN_SIZE} labels; {wrong} were made wrong.")
    for i in suspects[:5]:
        print(
            f"  Sample {i} is labelled {digits.labels[i]}, and should be "
            f"{verdict['suggested'][i]}. Its true class is {digits.true_labels[i]}."
        )
    images = digits.images.reshape(-1, 8, 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    du.plot.suspects(verdict, images, digits.labels, count=40, columns=10).figure.savefig(path)
    print(f"The worst 40 are drawn in {path}")


def show_curriculum(result: dict[str, Any], digits: Digits, path: Path) -> None:
    left_out, share = result["left_out"], result["wrong_share"]
    print(f"The curriculum estimated that {share:.0%} of the labels are wrong.")
    if result["began"] is not None:
        print(
            f"  From epoch {result['began']:.0f} it left samples out: in the end {len(left_out)}, "
            f"of which {digits.is_wrong[left_out].sum()} were wrong."
        )
    du.plot.curriculum(result).figure.savefig(path)
    print(f"Its course is drawn in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="stop after this many")
    parser.add_argument("--picture", type=Path, default=Path("outputs/mislabelled.png"))
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # More only get in the way of a network this small.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The two may share a GPU.
    jax.config.update("jax_default_matmul_precision", "highest")  # No TF32, as in torch.
    rng = np.random.default_rng(arguments.seed)
    digits, weights = Digits(rng), initial_weights(rng)
    epochs = [rng.permutation(TRAIN_SIZE) for _ in range(EPOCHS)]
    batches = [
        (digits.images[i], digits.labels[i], i) for i in np.reshape(epochs, (-1, BATCH_SIZE))
    ][: arguments.steps]
    methods = {
        "plain": du.curriculum.DataParameters(),
        "curriculum": du.curriculum.DataParameters.for_run(
            TRAIN_SIZE, batch_size=BATCH_SIZE, epochs=EPOCHS
        ),
    }

    runs = {}
    for method, curriculum in methods.items():
        for backend, train in (("torch", train_torch), ("jax", train_flax)):
            du.set_backend(backend)
            shown = du.monitor.Progress().track(batches, f"{method} on {backend}", every=500)
            runs[method, backend] = train(curriculum, weights, shown, digits.test_images)

    print_report(runs, digits)
    run = runs["curriculum", "torch"]
    show_suspects(run.verdict, digits, arguments.picture)
    course = arguments.picture.with_name("curriculum.png")
    show_curriculum(methods["curriculum"].compute(run.tables), digits, course)


if __name__ == "__main__":
    main()
