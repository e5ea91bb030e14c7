"""A whole ResNet-18 training step with EMA, the curriculum, metrics and meters.

It is timed bare, with our utilities, and with the same built from timm and torchmetrics, or from
optax and `nnx.metrics`. The overhead is close to the step's own noise, so it is also timed alone:
the same step with the network's passes and its optimiser left out, less the bare one's.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torchmetrics
from flax import nnx
from torch import Tensor, nn
from torch.nn import functional

import dualutils as du
import dualutils.flax
import dualutils.torch
import resnet
from harness import Call, Row, measure, place, timm_file

BATCH, CLASSES, INSTANCES, SIDE, DECAY = 64, 1000, 1_281_167, 32, 0.999
CURRICULUM = du.curriculum.DataParameters(num_instances=INSTANCES, instance_lr=0.1)
METRICS = du.metrics.Collection(
    top=du.metrics.TopKAccuracy((1, 5)),
    classes=du.metrics.Classification(CLASSES),
    calibration=du.metrics.Calibration(),
)
LOW, HIGH = np.log(CURRICULUM.bounds)


def make_batch(backend: str, device: str) -> Any:
    rng = np.random.default_rng(0)
    shape = (BATCH, 3, SIDE, SIDE) if backend == "torch" else (BATCH, SIDE, SIDE, 3)
    images, labels = rng.standard_normal(shape, np.float32), rng.integers(0, CLASSES, BATCH)
    return place((images, labels, rng.choice(INSTANCES, BATCH, replace=False)), backend, device)


class TorchBare:
    def __init__(self, model: nn.Module, labels: Tensor, indices: Tensor) -> None:
        self.model, self.labels, self.indices = model, labels, indices

    def loss(self, logits: Tensor) -> Tensor:
        return functional.cross_entropy(logits, self.labels)

    def after(self, logits: Tensor, loss: Tensor) -> None:
        """What follows the optimiser's step."""


class TorchOurs(TorchBare):
    def __init__(self, model: nn.Module, labels: Tensor, indices: Tensor) -> None:
        super().__init__(model, labels, indices)
        self.criterion = dualutils.torch.CurriculumLoss(CURRICULUM).to(labels.device)
        self.ema, self.meter = dualutils.torch.ModelEMA(model, DECAY), du.monitor.Meter()
        self.scores = METRICS.init()

    def loss(self, logits: Tensor) -> Tensor:
        return self.criterion(logits, self.labels, self.indices)

    def after(self, logits: Tensor, loss: Tensor) -> None:
        self.ema.update(self.model)
        self.scores = METRICS.update(self.scores, logits, self.labels)
        self.meter.update(loss, BATCH)


class TorchPeers(TorchBare):
    """No library has the curriculum, so it is written by hand, touching only the batch's rows."""

    def __init__(self, model: nn.Module, labels: Tensor, indices: Tensor) -> None:
        super().__init__(model, labels, indices)
        self.table, self.velocity = torch.zeros(2, INSTANCES, device=labels.device)
        self.ema = timm_file("model_ema")["ModelEmaV3"](model, DECAY, exclude_buffers=True)
        self.meter = timm_file("metrics")["AverageMeter"]()
        options = {"task": "multiclass", "num_classes": CLASSES, "validate_args": False}
        self.scores = torchmetrics.MetricCollection(
            {
                "top1": torchmetrics.Accuracy(**options),
                "top5": torchmetrics.Accuracy(top_k=5, **options),
                "f1": torchmetrics.F1Score(average="macro", **options),
                "ece": torchmetrics.CalibrationError(**options),
            }
        ).to(labels.device)

    def loss(self, logits: Tensor) -> Tensor:
        self.rows = self.table[self.indices].requires_grad_()
        return functional.cross_entropy(logits / self.rows.exp()[:, None], self.labels)

    def after(self, logits: Tensor, loss: Tensor) -> None:
        moved = 0.9 * self.velocity[self.indices] + self.rows.grad
        self.velocity[self.indices] = moved
        self.table[self.indices] = (self.rows.detach() - 0.1 * moved).clamp(LOW, HIGH)
        self.ema.update(self.model)
        self.scores.update(logits.detach(), self.labels)
        self.meter.update(loss.item(), BATCH)


def torch_steps(kind: type[TorchBare], device: str) -> tuple[Call, Call]:
    """The whole step, and the same without the network and its optimiser."""
    images, labels, indices = make_batch("torch", device)
    model = resnet.torch_resnet18(CLASSES).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    extras, fixed = kind(model, labels, indices), model(images).detach().requires_grad_()

    def step(whole: bool) -> None:
        logits = model(images) if whole else fixed
        loss = extras.loss(logits)
        loss.backward()
        if whole:
            optimizer.step()
            optimizer.zero_grad()
        extras.after(logits, loss)

    return lambda: step(True), lambda: step(False)


class JaxBare:
    """Pure functions over a state, so that each variant is one program with its state donated."""

    def init(self, params: Any) -> Any:
        return None

    def loss(self, state: Any, logits: Any, labels: Any, indices: Any) -> tuple[Any, Any]:
        """The loss, and what `after` needs from it."""
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), None

    def after(self, state: Any, found: Any, params: Any, *batch: Any) -> Any:
        return state


class JaxOurs(JaxBare):
    """`nnx.metrics` has no F1 or calibration, so both sides keep top-1, top-5 and the mean loss."""

    ema, top, mean = du.ema.EMA(DECAY), du.metrics.TopKAccuracy((1, 5)), du.metrics.Mean()

    def init(self, params: Any) -> Any:
        states = self.ema.init(params), CURRICULUM.init(), self.top.init(), self.mean.init()
        return du.convert(states, "jax")

    def loss(self, state: Any, logits: Any, labels: Any, indices: Any) -> tuple[Any, Any]:
        return CURRICULUM.step(state[1], logits, labels, indices)

    def after(self, state: Any, found: Any, params: Any, *batch: Any) -> Any:
        loss, logits, labels, _ = batch
        top, mean = self.top.update(state[2], logits, labels), self.mean.update(state[3], loss)
        return self.ema.update(state[0], params), found, top, mean


class JaxPeers(JaxBare):
    ema = optax.ema(DECAY, debias=False)

    def init(self, params: Any) -> Any:
        top5, loss = nnx.metrics.Average("top5"), nnx.metrics.Average("loss")
        self.graph, scores = nnx.split(nnx.MultiMetric(a=nnx.metrics.Accuracy(), b=top5, c=loss))
        return self.ema.init(params), jnp.zeros(INSTANCES), jnp.zeros(INSTANCES), scores

    def loss(self, state: Any, logits: Any, labels: Any, indices: Any) -> tuple[Any, Any]:
        def of_rows(rows: Any) -> Any:
            return JaxBare().loss(None, logits / jnp.exp(rows)[:, None], labels, indices)[0]

        return jax.value_and_grad(of_rows)(state[1][indices])

    def after(self, state: Any, found: Any, params: Any, *batch: Any) -> Any:
        (average, table, velocity, scores), (loss, logits, labels, indices) = state, batch
        moved = 0.9 * velocity[indices] + found
        table = table.at[indices].set(jnp.clip(table[indices] - 0.1 * moved, LOW, HIGH))
        top = jax.lax.optimization_barrier(jax.lax.top_k(logits, 5))[1]
        metrics = nnx.merge(self.graph, scores, copy=True)
        metrics.update(
            logits=logits, labels=labels, top5=(top == labels[:, None]).any(1), loss=loss
        )
        average = self.ema.update(params, average)[1]
        return average, table, velocity.at[indices].set(moved), nnx.state(metrics)


def jax_steps(kind: type[JaxBare], device: str) -> tuple[Call, Call]:
    images, labels, indices = make_batch("jax", device)
    graph, params, statistics = nnx.split(resnet.flax_resnet18(CLASSES), nnx.Param, ...)
    optimizer, extras = optax.sgd(0.01, 0.9), kind()
    network, state = (params, statistics, optimizer.init(params)), extras.init(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def whole(network: Any, state: Any, images: Any, labels: Any, indices: Any) -> Any:
        def objective(params: Any) -> Any:
            model = nnx.merge(graph, params, network[1], copy=True)
            logits = model(images)
            loss, found = extras.loss(state, logits, labels, indices)
            return loss, (found, loss, logits, nnx.state(model, nnx.BatchStat))

        gradients, (found, loss, logits, statistics) = jax.grad(objective, has_aux=True)(network[0])
        updates, moments = optimizer.update(gradients, network[2])
        params = optax.apply_updates(network[0], updates)
        state = extras.after(state, found, params, loss, logits, labels, indices)
        return (params, statistics, moments), state

    @functools.partial(jax.jit, donate_argnums=0)
    def alone(state: Any, params: Any, logits: Any, labels: Any, indices: Any) -> Any:
        differentiated = jax.value_and_grad(extras.loss, 1, has_aux=True)
        (loss, found), gradient = differentiated(state, logits, labels, indices)
        return gradient, extras.after(state, found, params, loss, logits, labels, indices)

    fixed = jax.random.normal(jax.random.key(0), (BATCH, CLASSES))

    def whole_step() -> Any:
        nonlocal network, state
        network, state = whole(network, state, images, labels, indices)
        return network, state

    def step_alone() -> Any:
        nonlocal state
        gradient, state = alone(state, network[0], fixed, labels, indices)
        return gradient, state

    return whole_step, step_alone


def rows(device: str) -> Iterator[Row]:
    for backend, peers, build, kinds in (
        ("torch", "timm and torchmetrics", torch_steps, (TorchBare, TorchOurs, TorchPeers)),
        ("jax", "optax and nnx.metrics", jax_steps, (JaxBare, JaxOurs, JaxPeers)),
    ):
        steps = {
            name: build(k, device) for name, k in zip(("bare", "ours", "peers"), kinds, strict=True)
        }
        whole = measure({name: pair[0] for name, pair in steps.items()}, rounds=21)
        alone = measure({name: pair[1] for name, pair in steps.items()}, rounds=21)
        name = f"ResNet-18 step with the utilities, batch {BATCH}"
        yield Row(name, backend, whole["ours"], "bare step", whole["bare"])
        yield Row(name, backend, whole["ours"], f"with {peers}", whole["peers"])
        ours, theirs = (alone[name] - alone["bare"] for name in ("ours", "peers"))
        yield Row("That step's overhead alone", backend, ours, peers, theirs, at_most=0.5)
