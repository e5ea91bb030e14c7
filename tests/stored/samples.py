"""The table of stored samples, which both `write.py` and the tests go by.

A release's results hold for these very settings and batches. Add samples, but change none.
"""

import copy
import dataclasses
import random
from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx

import dualutils as du
import dualutils.flax as du_flax
import dualutils.torch as du_torch
from dualutils import ema, metrics
from dualutils.compat import data_parameters, lfvit
from dualutils.curriculum import DataParameters, LabelAudit
from dualutils.flax import linen
from dualutils.imbalance import FDS
from stored.own import LargestLogit, Within

STEPS = 5
CLASSES, INSTANCES = 4, 32
RUN_STEPS, HOT = 20, [0, 1]
ARRAY = {"numpy": np.asarray, "torch": torch.tensor, "jax": jnp.asarray}


@dataclasses.dataclass(frozen=True)
class Sample:
    """Something stateful: how to make it, move it, read it, save it and restore it.

    Attributes:
        new: `() -> subject`.
        step: `(subject, n) -> (subject, output)`, with the nth batch.
        read: `subject -> results`, from public calls. Those under "exact" must match bit for bit.
        save: `subject -> tree`, for a checkpoint.
        restore: `(new subject, tree) -> subject`.
        forms: How it is stored: "checkpoint" is the tree in `du.checkpoint.save`, "state_dict" is
            the tree in `torch.save`, and "pickle" is the subject in `torch.save`.
        steps: How many steps come before it is stored.
    """

    new: Callable
    step: Callable
    read: Callable
    save: Callable = lambda subject: subject
    restore: Callable = lambda _, tree: tree
    forms: tuple[str, ...] = ("checkpoint", "pickle")
    steps: int = STEPS

    def trained(self):
        subject = self.new()
        for n in range(self.steps):
            subject, _ = self.step(subject, n)
        return subject

    def go_on(self, subject):
        """The results as it is, and those of and after one more step."""
        loaded = flat(self.read(subject), "loaded")
        subject, output = self.step(subject, self.steps)
        return loaded | flat(output, "output") | flat(self.read(subject), "next")


def flat(tree, path):
    """Numbers and nested lists by path, which JSON holds without rounding."""
    if tree is None:
        return {}
    if isinstance(tree, Mapping):
        return {k: x for name in tree for k, x in flat(tree[name], f"{path}/{name}").items()}
    array = du.to_numpy(tree)
    return {path: (array if array.dtype.kind in "biu" else array.astype(np.float64)).tolist()}


# Batches. NumPy promises that RandomState's streams never change.


def normal(seed, *shape):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def classified(n):
    labels = np.random.RandomState(n).randint(CLASSES, size=12)
    return 2 * normal(n, 12, CLASSES) + 2 * np.eye(CLASSES, dtype=np.float32)[labels], labels


def indexed(n):
    return *classified(n), (np.arange(12) + 7 * n) % INSTANCES


def audited(n):
    logits, _, indices = indexed(n)
    return logits, indices % CLASSES, indices


def a_fifth_wrong(n):
    """A whole epoch, of a model that knows the classes."""
    indices = np.arange(12_000)
    logits = np.eye(CLASSES, dtype=np.float32)[indices % CLASSES] * np.float32(3 + n)
    return logits, (indices + (indices % 5 == 0)) % CLASSES, indices


def memorised(n):
    """A model that contradicts every label, and then only those of `HOT`, which grow hot.

    The batch after `RUN_STEPS` holds cold samples alone, and contradicts one, which heats it.
    """
    indices = np.arange(INSTANCES)
    labels, margin = indices % CLASSES, np.full(INSTANCES, -3 if n < 2 else 3, np.float32)
    margin[HOT] = -3
    if n == RUN_STEPS:
        margin[-1] = -12
    logits = margin[:, None] * np.eye(CLASSES, dtype=np.float32)[labels]
    logits += normal(n, INSTANCES, CLASSES) / 8
    kept = slice(len(HOT) if n == RUN_STEPS else 0, None)
    return logits[kept], labels[kept], indices[kept]


def binary(n):
    logits, labels = classified(n)
    return logits[:, 1] + logits[:, 3], labels % 2


def paired(n):
    targets = 3 + normal(n, 12)
    return targets + normal(n + 100, 12), targets


def binned(n):
    labels = np.arange(12, dtype=np.float32) / 4 + 0.1
    return normal(n, 12, 2) * (1 + labels[:, None]) + labels[:, None], labels


def weights(n):
    return {"kernel": normal(n, 2, 3), "bias": normal(n + 100, 3)}


def on(backend, batch):
    return jax.tree.map(ARRAY[backend], batch)


# Settings and their states. The subject is the pair.


def pair(settings, init, step, read, backend, **options):
    """`init`, `step` and `read` take the settings first, and `step` returns (output, state)."""

    def new():
        return settings(), init(settings(), backend)

    def stepped(subject, n):
        output, state = step(*subject, n, backend)
        return (subject[0], state), output

    def save(subject):
        # A checkpoint can hold the other settings, which are dataclasses.
        own = (
            {} if isinstance(subject[0], (metrics.Collection, Within)) else {"settings": subject[0]}
        )
        return {**own, "state": subject[1]}

    def restore(subject, tree):
        return tree.get("settings", subject[0]), tree["state"]

    return Sample(new, stepped, lambda subject: read(*subject), save, restore, **options)


def init_on(settings, backend):
    return settings.init(like=ARRAY[backend](np.float32(0)))


def streaming(settings, batch, read=lambda metric, state: metric.compute(state)):
    def step(metric, state, n, backend):
        return None, metric.update(state, *on(backend, batch(n)))

    return partial(pair, settings, init_on, step, read)


def read_moments(moments, state):
    statistics = moments.compute(state)
    return {"mu": statistics.mu, "sigma": statistics.sigma, "count": statistics.count}


def read_average(_, state):
    return {"average": state.average, "all": dict(enumerate(getattr(state, "averages", ())))}


def average(settings):
    def step(average, state, n, backend):
        return None, average.update(state, on(backend, weights(n)))

    def init(average, backend):
        return average.init(on(backend, weights(50)))

    return partial(pair, settings, init, step, read_average)


def read_temperatures(settings, state):
    indices = np.arange(INSTANCES)
    return {"temperature": settings.temperature(state, indices % CLASSES, indices)}


def read_run(settings, state):
    return {"left_out": read_temperatures(settings, state)["temperature"] > 2}


def curriculum(settings, batch=indexed, read=read_temperatures, **options):
    def step(settings, state, n, backend):
        return settings.step(state, *on(backend, batch(n)))

    return partial(pair, settings, init_on, step, read, **options)


def read_fds(fds, state):
    """What it does now, and what it will do once this epoch's observations count."""
    probe = binned(50)
    return {"now": fds.apply(state, *probe), "then": fds.apply(fds.end_epoch(state), *probe)}


def ends_an_epoch(n):
    return n in (1, 3)


def smoothing(settings):
    def step(fds, state, n, backend):
        state = fds.observe(state, *on(backend, binned(n)))
        return None, fds.end_epoch(state) if ends_an_epoch(n) else state

    def init(fds, backend):
        return fds.init(2, like=ARRAY[backend](np.float32(0)))

    return partial(pair, settings, init, step, read_fds)


def both_kinds():
    return DataParameters(
        num_classes=CLASSES,
        num_instances=INSTANCES,
        class_lr=0.3,
        instance_lr=2.0,
        class_init=0.8,
        instance_init=1.5,
        class_decay=0.01,
        instance_decay=0.02,
        momentum=0.7,
        bounds=(0.1, 10.0),
    )


def for_run():
    # So long a run has so low a rate that the hot samples stay below the bound.
    return DataParameters.for_run(INSTANCES, batch_size=INSTANCES, epochs=20_000)


def fds(**options):
    return FDS([0, 1, 2, 3], [0.5, 1.0, 0.5], **options)


def of_logits():
    return metrics.Collection(
        top=metrics.TopKAccuracy(k=(3, 1)),
        real_fake=metrics.RealFakeAccuracy(),
        classes=metrics.Classification(CLASSES, matrix=True),
        calibration=metrics.Calibration(5),
        ranking=metrics.AUROC(num_classes=CLASSES),
    )


def with_own_metric():
    return metrics.Collection(top=metrics.TopKAccuracy(k=(1, 3)), own=LargestLogit())


def with_regression():
    return metrics.Collection(within=Within(0.5), errors=metrics.Regression())


POST_HOC = partial(ema.PostHocEMA, (0.2, 0.1))

STATES = {
    "curriculum": curriculum(both_kinds),
    "curriculum_of_instances": curriculum(
        partial(DataParameters, num_instances=INSTANCES, instance_lr=0.1)
    ),
    "for_run": curriculum(for_run, memorised, read_run, steps=RUN_STEPS),
    "selection": curriculum(
        partial(DataParameters.for_run, 12_000, batch_size=12_000, epochs=12),
        a_fifth_wrong,
        lambda rule, state: {"left_out": rule.compute(state)["left_out"]},
        steps=7,
    ),
    "audit": streaming(partial(LabelAudit, INSTANCES), audited),
    "ema": average(partial(ema.EMA, 0.75, warmup=True, start=1)),
    "swa": average(partial(ema.SWA, 1)),
    "power_ema": average(partial(ema.PowerEMA, 0.2)),
    "post_hoc_ema": average(POST_HOC),
    "moments": streaming(partial(du.generative.Moments, 2), lambda n: binned(n)[:1], read_moments),
    "fds": smoothing(partial(fds, momentum=0.6, clip=(0.2, 5.0))),
    "mean": streaming(metrics.Mean, lambda n: [normal(n, 12) * 3.0**n]),
    "topk": streaming(partial(metrics.TopKAccuracy, k=(1, 3)), classified),
    "topk_unsorted": streaming(partial(metrics.TopKAccuracy, k=(3, 1)), classified),
    "real_fake": streaming(metrics.RealFakeAccuracy, classified),
    "calibration": streaming(metrics.Calibration, classified),
    "classification": streaming(partial(metrics.Classification, CLASSES), classified),
    "confusion": streaming(partial(metrics.Classification, CLASSES, matrix=True), classified),
    "auroc": streaming(metrics.AUROC, binary),
    "auroc_of_classes": streaming(partial(metrics.AUROC, 1024, num_classes=CLASSES), classified),
    "regression": streaming(metrics.Regression, paired),
    "perplexity": streaming(lambda: metrics.Perplexity(), classified),
    "summed": streaming(partial(Within, 0.5), paired),
    "collection": streaming(of_logits, classified),
    "collection_with_own_metric": streaming(with_own_metric, classified),
    "collection_with_regression": streaming(with_regression, paired),
}
"""Each takes a backend's name, and gives the `Sample`."""


# Adapters. The subject is the module.


def with_state_dict(new, step, read, forms=("checkpoint", "state_dict", "pickle"), **options):
    def restore(subject, tree):
        subject.load_state_dict(tree)
        return subject

    return Sample(new, step, read, lambda subject: subject.state_dict(), restore, forms, **options)


def with_nnx_state(new, step, read, **options):
    def restore(module, tree):
        nnx.update(module, tree)
        return module

    return Sample(new, step, read, nnx.state, restore, **options)


ADAPTER = {"torch": with_state_dict, "jax": with_nnx_state}


def loss_module(backend, new, batch=indexed, read=read_temperatures, **options):
    def step(module, n):
        return module, module(*on(backend, batch(n)))

    return ADAPTER[backend](new, step, lambda x: read(x.data_parameters, x.state), **options)


def fds_layer(backend, new):
    def step(layer, n):
        if not layer.online and ends_an_epoch(n):
            with layer.statistics_pass():
                return layer, layer(*on(backend, binned(n)))
        output = layer(*on(backend, binned(n)))
        if ends_an_epoch(n):
            layer.end_epoch()
        return layer, output

    return ADAPTER[backend](new, step, lambda layer: read_fds(layer.fds, layer.state))


def torch_model(n, dtype=torch.float32, frozen=False):
    """The model as it is at step n. What is frozen is the same at every step."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    model[0].weight.requires_grad_(not frozen)
    for i, (name, x) in enumerate(model.state_dict().items()):
        seed = 0 if frozen and name == "0.weight" else 10 * n + i
        x.copy_(torch.tensor(abs(normal(seed, *x.shape))) if x.ndim else torch.tensor(n))
    return model.to(dtype)


def further_averages(average):
    return dict(enumerate(average.state_dict().get("others", ())))


def given(settings):
    """No argument at all for None, so that each release takes its own default."""
    return [] if settings is None else [settings()]


def torch_ema(settings, dtype=torch.float32, **options):
    model = partial(torch_model, dtype=dtype, frozen=options.get("trainable_only", False))

    def step(average, n):
        return average, average.update(model(n))

    def read(average):
        average.copy_to(copied := model(60))
        held = average.module.state_dict()
        return {"module": held, "copied": copied.state_dict(), "others": further_averages(average)}

    return with_state_dict(
        lambda: du_torch.ModelEMA(model(50), *given(settings), **options), step, read
    )


def flax_model(n, dtype=jnp.float32):
    model = nnx.BatchNorm(3, param_dtype=dtype, rngs=nnx.Rngs(0))
    for i, x in enumerate(flax_variables(model).values()):
        x[...] = jnp.asarray(abs(normal(10 * n + i, 3)).astype(x[...].dtype))
    return model


def flax_variables(model):
    return {name: getattr(model, name) for name in ("scale", "bias", "mean", "var")}


def flax_ema(adapter, settings, dtype=jnp.float32, **options):
    def new():
        return du_flax.ModelEMA(flax_model(50, dtype), *given(settings), **options)

    def step(average, n):
        return average, average.update(flax_model(n, dtype))

    def read(average):
        held = {name: x[...] for name, x in flax_variables(average.module).items()}
        return {"module": held, "others": further_averages(average)}

    if adapter is with_state_dict:
        return adapter(new, step, read, forms=("checkpoint", "pickle"))
    return adapter(new, step, read, forms=("checkpoint",))


def tracked(settings):
    def optimizer():
        return optax.chain(optax.sgd(0.5), du_flax.track_ema(*given(settings)))

    def step(state, n):
        return optimizer().update(on("jax", weights(n + 20)), state, on("jax", weights(n)))[1], None

    def read(state):
        return read_average(None, du_flax.ema_state(state)) | {"params": du_flax.ema_params(state)}

    return Sample(lambda: optimizer().init(on("jax", weights(50))), step, read)


def linen_fds():
    def new():
        layer = linen.FDSLayer(fds(), 2)
        return layer, layer.init(jax.random.key(0), jnp.zeros((12, 2)))

    def run(layer, variables, n):
        return layer.apply(variables, *on("jax", binned(n)), mutable="fds")

    def end_epoch(layer, variables):
        return layer.apply(variables, method="end_epoch", mutable="fds")[1]

    def step(subject, n):
        output, variables = run(*subject, n)
        return (
            subject[0],
            end_epoch(subject[0], variables) if ends_an_epoch(n) else variables,
        ), output

    def read(subject):
        return {"now": run(*subject, 50)[0], "then": run(subject[0], end_epoch(*subject), 50)[0]}

    return Sample(new, step, read, lambda subject: subject[1], lambda new, tree: (new[0], tree))


def modules(name, adapters, backend):
    loss, layer = adapters.CurriculumLoss, adapters.FDSLayer
    return {
        f"{name}_curriculum": loss_module(
            backend, lambda: loss(both_kinds(), label_smoothing=0.1, ignore_index=3)
        ),
        f"{name}_for_run": loss_module(
            backend, lambda: loss(for_run()), memorised, read_run, steps=RUN_STEPS
        ),
        f"{name}_fds": fds_layer(backend, lambda: layer(fds(), 2)),
        f"{name}_fds_offline": fds_layer(backend, lambda: layer(fds(), 2, online=False)),
    }


# The rest of what a run saves.


def meter(new, *attributes):
    def step(meter, n):
        return meter, meter.update(float(normal(n)), n + 1)

    return Sample(new, step, lambda x: {a: getattr(x, a) for a in attributes}, forms=("pickle",))


def progress():
    def step(progress, n):
        return progress, progress.update(n + 1, loss=float(normal(n)), top1=n / 8)

    def read(progress):
        return {name: [progress[name].mean, progress[name].window_mean] for name in progress}

    return Sample(partial(du.monitor.Progress, window=3), step, read, forms=("pickle",))


def schedule(new):
    return Sample(new, lambda f, n: (f, f(n)), lambda f: list(map(f, range(9))), forms=("pickle",))


def sparse_sgd():
    def new():
        table = torch.zeros(4, requires_grad=True)
        return data_parameters.SparseSGD([table], 0.5, 0.9, skip_update_zero_grad=True)

    def table(optimizer):
        return optimizer.param_groups[0]["params"][0]

    def step(optimizer, n):
        table(optimizer).grad = torch.tensor(normal(n, 4) * (np.arange(4) != n % 4))
        return optimizer, optimizer.step()

    def save(optimizer):
        return {"table": table(optimizer).detach(), "optimizer": optimizer.state_dict()}

    def restore(optimizer, tree):
        table(optimizer).data.copy_(tree["table"])
        optimizer.load_state_dict(tree["optimizer"])
        return optimizer

    return Sample(new, step, table, save, restore, forms=("state_dict", "pickle"))


def generators():
    def new():
        du.run.seed_everything(7)
        return du.run.rng_state()

    def step(state, _):
        du.run.set_rng_state(copy.deepcopy(state))
        draws = [random.random(), np.random.rand(), torch.rand(()).item()]  # noqa: NPY002
        return du.run.rng_state(), draws

    return Sample(new, step, lambda state: step(state, None)[1])


SAMPLES = {
    **{f"{name}_on_{x}": sample(x) for name, sample in STATES.items() for x in ("numpy", "torch")},
    **modules("torch", du_torch, "torch"),
    "torch_ema": torch_ema(lambda: 0.75),
    "torch_ema_bfloat16": torch_ema(partial(ema.EMA, 0.75, warmup=True), torch.bfloat16),
    "torch_ema_trainable_only": torch_ema(lambda: 0.75, trainable_only=True),
    "torch_swa": torch_ema(partial(ema.SWA, every=2)),
    "torch_power_ema": torch_ema(partial(ema.PowerEMA, 0.2), buffers="average"),
    "torch_post_hoc_ema": torch_ema(POST_HOC),
    **modules("flax", du_flax, "jax"),
    "flax_ema": flax_ema(with_state_dict, lambda: 0.75),
    "flax_ema_bfloat16": flax_ema(with_state_dict, lambda: 0.75, jnp.bfloat16),
    "flax_power_ema": flax_ema(with_state_dict, partial(ema.PowerEMA, 0.2), buffers="average"),
    "flax_post_hoc_ema": flax_ema(with_state_dict, POST_HOC),
    "flax_post_hoc_ema_as_nnx_state": flax_ema(with_nnx_state, POST_HOC),
    "flax_track_ema": tracked(lambda: 0.75),
    "flax_track_post_hoc_ema": tracked(POST_HOC),
    "torch_default_ema": torch_ema(None),
    "flax_default_ema": flax_ema(with_state_dict, None),
    "flax_default_ema_as_nnx_state": flax_ema(with_nnx_state, None),
    "flax_default_track_ema": tracked(None),
    "flax_linen_fds": linen_fds(),
    "meter": meter(partial(du.monitor.Meter, 3), "mean", "count", "value", "median", "window_mean"),
    "average_meter": meter(partial(data_parameters.AverageMeter, "loss"), "avg", "count", "val"),
    "smoothed_value": meter(partial(lfvit.SmoothedValue, 3), "avg", "global_avg", "median"),
    "progress": progress(),
    "step_schedule": schedule(partial(du.run.step_schedule, 0.5, [2, 6])),
    "warmup_cosine": schedule(partial(du.run.warmup_cosine, 0.5, 2, 8, final=0.1)),
    "sparse_sgd": sparse_sgd(),
    "rng_state": generators(),
}
