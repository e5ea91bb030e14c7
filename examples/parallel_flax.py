"""Train a Linen or NNX model on every device, then evaluate every test digit exactly once.

    python examples/parallel_flax.py --api nnx --style shard_map
    torchrun --nproc-per-node 2 examples/parallel_flax.py --api linen --style pmap

One step function serves jit, shard_map and pmap, on any number of devices and processes, and for
one model they all print the same figures. Started again, each resumes its own run.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import dualutils as du
from dualutils.flax import ema_params, track_ema

TRAIN_SIZE, GLOBAL_BATCH, AXIS = 1296, 48, "data"

Function = Callable[[Any, Any], Any]


def make_model(api: str) -> tuple[Function, Any]:
    """A function of (params, images), and the starting params."""
    if api == "linen":
        model = linen.Sequential([linen.Dense(64), linen.tanh, linen.Dense(10)])
        return model.apply, model.init(jax.random.key(0), np.zeros((1, 64), np.float32))
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(64, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, 10, rngs=rngs)
    graph, params = nnx.split(nnx.Sequential(*layers))
    return lambda params, images: nnx.merge(graph, params)(images), params


class Parallel:
    """Runs `function(shared, batch)` on all devices, given this process's part of the batch."""

    def __init__(self, style: str) -> None:
        self.style = style
        self.mesh = jax.make_mesh((jax.device_count(),), (AXIS,), axis_types=(AxisType.Auto,))

    def compile(self, function: Function) -> Function:
        if self.style == "pmap":
            compiled = jax.pmap(function, AXIS)
        elif self.style == "shard_map":
            specs = {"in_specs": (P(), P(AXIS)), "out_specs": P()}
            compiled = jax.jit(jax.shard_map(function, mesh=self.mesh, **specs))
        else:
            compiled = jax.jit(function)

        def run(shared: Any, batch: Any) -> Any:
            if self.style == "pmap":
                return compiled(shared, jax.tree.map(self._split, batch))
            sharding = NamedSharding(self.mesh, P(AXIS))
            batch = tuple(jax.make_array_from_process_local_data(sharding, x) for x in batch)
            return compiled(shared, batch)

        return run

    def _split(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(jax.local_device_count(), -1, *x.shape[1:])

    def share(self, tree: Any) -> Any:
        if self.style == "pmap":
            return jax.tree.map(lambda x: np.stack([x] * jax.local_device_count()), tree)
        return jax.device_put(du.convert(tree, "numpy"), NamedSharding(self.mesh, P()))

    def one_copy(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[0 if self.style == "pmap" else ...], tree)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--api", choices=["linen", "nnx"], default="nnx")
    parser.add_argument("--style", choices=["jit", "shard_map", "pmap"], default="jit")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("outputs/parallel_flax"))
    arguments = parser.parse_args()

    du.distributed.init("jax")
    pixels, labels = load_digits(return_X_y=True)
    images = np.float32(pixels / 16)
    apply, params = make_model(arguments.api)
    optimizer = optax.chain(optax.sgd(0.1, 0.9), track_ema(du.ema.PowerEMA()))
    curriculum = du.curriculum.DataParameters.for_run(
        TRAIN_SIZE, batch_size=GLOBAL_BATCH, epochs=arguments.epochs
    )
    accuracy = du.metrics.TopKAccuracy(k=(1, 3))
    parallel = Parallel(arguments.style)

    @parallel.compile
    def train_step(state: Any, batch: Any) -> Any:
        (params, opt_state, tables), (images, labels, indices) = state, batch

        def loss_of(params: Any) -> Any:
            return curriculum.step(tables, apply(params, images), labels, indices, across=AXIS)

        (loss, new_tables), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
        gradients = du.distributed.all_reduce(gradients, "mean", across=AXIS)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, new_tables), loss

    @parallel.compile
    def eval_step(shared: Any, batch: Any) -> Any:
        (average, counts), (images, labels, mask) = shared, batch
        return accuracy.update(counts, apply(average, images), labels, mask=mask, across=AXIS)

    state = parallel.share((params, optimizer.init(params), curriculum.init()))
    folder = arguments.output / f"{arguments.api}-{arguments.style}"
    with du.run.Run(folder, {"state": state}, config=arguments) as run:
        batches = du.distributed.train_batches(
            TRAIN_SIZE, GLOBAL_BATCH, start=run.step, epochs=arguments.epochs
        )
        for rows, _ in run.steps(batches):
            run["state"], loss = train_step(run["state"], (images[rows], labels[rows], rows))
            run.log(loss=parallel.one_copy(loss))

    average, counts = ema_params(run["state"][1]), parallel.share(accuracy.init())
    for indices, mask in du.distributed.eval_batches(len(labels) - TRAIN_SIZE, GLOBAL_BATCH):
        rows = TRAIN_SIZE + indices
        counts = eval_step((average, counts), (images[rows], labels[rows], mask))

    if du.distributed.is_main():
        scores, last = accuracy.compute(parallel.one_copy(counts)), run.meters["loss"].value
        print(f"result: loss {last:.5f} top1 {scores['top1']:.4f} top3 {scores['top3']:.4f}")
    du.distributed.shutdown()


if __name__ == "__main__":
    main()
