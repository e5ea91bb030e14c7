"""Updates against a flat lerp and the averagers of torch, timm and ema-pytorch; reconstruction."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import ema_pytorch
import jax
import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dualutils as du
from dualutils.torch import ModelEMA
from harness import Call, Row, compare, measure, place, timm_file, wait

DECAY = 0.999
# 20 layers of 1024 x 1024 hold 21M parameters; 500 of 16 x 16 hold 1,000 small tensors.
LARGE, SMALL = (20, 1024), (500, 16)


def network(layers: int, width: int, device: str) -> nn.Module:
    return nn.Sequential(*[nn.Linear(width, width, device=device) for _ in range(layers)])


def torch_update(model: nn.Module, settings: Any = DECAY, **options: Any) -> Call:
    ema = ModelEMA(model, settings, **options)
    return lambda: ema.update(model)


def torch_rows(device: str) -> Iterator[Row]:
    model = network(*LARGE, device)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    average = flat.clone()
    yield compare(
        "ModelEMA.update, 21M parameters",
        "torch",
        torch_update(model),
        {"flat lerp_": lambda: average.lerp_(flat, 1 - DECAY)},
        at_most=1.3,
    )
    small = network(*SMALL, device)
    averaged = AveragedModel(small, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    averager = timm_file("model_ema")["ModelEmaV3"]
    timm = [averager(small, DECAY, exclude_buffers=flag) for flag in (False, True)]
    yield compare(
        "ModelEMA.update, 1,000 small tensors",
        "torch",
        torch_update(small),
        {
            "AveragedModel": lambda: averaged.update_parameters(small),
            "ModelEmaV3": lambda: timm[0].update(small),
            "ModelEmaV3(exclude_buffers)": lambda: timm[1].update(small),
        },
        tenfold=torch_update(network(10 * SMALL[0], SMALL[1], device)),
        at_least=4,
    )
    yield from power_rows(model, "21M parameters")
    yield from power_rows(small, "1,000 small tensors")


def power_rows(model: nn.Module, size: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        two = ema_pytorch.PostHocEMA(
            model, None, (0.05, 0.10), None, "manual", checkpoint_folder=folder, update_every=1
        )
    times = measure(
        {
            "EMA": torch_update(model),
            "PowerEMA": torch_update(model, du.ema.PowerEMA()),
            "PostHocEMA": torch_update(model, du.ema.PostHocEMA()),
            "peer PowerEMA": ema_pytorch.KarrasEMA(model, sigma_rel=0.05, update_every=1).update,
            "peer PostHocEMA": two.update,
        }
    )
    for name, bound in (("PowerEMA", 1.05), ("PostHocEMA", 2)):
        row = f"ModelEMA.update with {name}, {size}"
        yield Row(row, "torch", times[name], "with EMA", times["EMA"], at_most=bound)
        yield Row(row, "torch", times[name], "ema-pytorch", times[f"peer {name}"], at_least=1)


def trainable_rows(device: str) -> Iterator[Row]:
    trainable = network(1, LARGE[1], device)
    model = nn.Sequential(network(*LARGE, device).requires_grad_(False), trainable)
    name, floor = "ModelEMA(trainable_only=True), 1M of 22M parameters", "the 1M alone"
    update = torch_update(model, trainable_only=True)
    yield compare(f"{name}: update", "torch", update, {floor: torch_update(trainable)}, at_most=1.2)

    live = {x.data_ptr() for x in model.parameters()}
    held = ModelEMA(model, trainable_only=True).module.parameters()
    ours = sum(x.nbytes for x in held if x.data_ptr() not in live)
    needed = sum(x.nbytes for x in trainable.parameters())
    yield Row(f"{name}: memory", "torch", ours, floor, needed, at_most=1, unit="B")


def jax_rows(device: str) -> Iterator[Row]:
    layers, width = LARGE
    layer = {"kernel": np.ones((width, width), np.float32), "bias": np.ones(width, np.float32)}
    params = place({f"layer{i}": layer for i in range(layers)}, "jax", device)
    flat = jax.numpy.concatenate([x.ravel() for x in jax.tree.leaves(params)])
    ema = du.ema.EMA(DECAY)
    lerp = jax.jit(lambda e, p: e + (1 - DECAY) * (p - e), donate_argnums=0)
    state, average = ema.init(params), flat.copy()

    def ours() -> Any:
        nonlocal state
        state = ema.update(state, params, donate=True)
        return state

    def floor() -> Any:
        nonlocal average
        average = lerp(average, flat)
        return average

    name = "EMA.update(donate=True), 21M parameters"
    yield compare(name, "jax", ours, {"flat donated lerp": floor}, at_most=1.3)

    def first_update(leaves: int) -> float:
        # A shape that JAX has not yet compiled for.
        params = place([np.ones(leaves // 100, np.float32)] * leaves, "jax", device)
        state = ema.init(params)
        start = time.perf_counter()
        wait(ema.update(state, params, donate=True))
        return time.perf_counter() - start

    few, many = first_update(400), first_update(4000)
    yield Row("First EMA.update, 4,000 arrays", "jax", many, "400 arrays", few, at_most=10)


def reconstruction_rows() -> Iterator[Row]:
    ema, averages = du.ema.PostHocEMA(), (np.ones(4, np.float32),) * 2
    with tempfile.TemporaryDirectory() as folder:
        steps = range(10_000, 10_000_001, 10_000)
        files = [ema.snapshot(du.ema.PostHocEMAState(averages, step), folder) for step in steps]
        marks = [time.perf_counter()]
        du.ema.reconstruct(folder, 0.07)
        marks.append(time.perf_counter())
        for file in files:
            du.checkpoint.load(file)
        marks.append(time.perf_counter())
    ours, loading = (end - start for start, end in itertools.pairwise(marks))
    name = "reconstruct, 1,000 tiny snapshots of 10M steps"
    yield Row(name, "numpy", ours, "loading the files", loading)


def rows(device: str) -> Iterator[Row]:
    torch.manual_seed(0)
    yield from torch_rows(device)
    yield from trainable_rows(device)
    yield from jax_rows(device)
    yield from reconstruction_rows()
