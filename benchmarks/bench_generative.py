"""The Fréchet distance, the Inception network, Moments, and the memory that evaluate needs.

pytorch-gan-metrics needs torchvision, so it is timed in the environment that `make test-peers`
builds. There this file runs as a script, and times our torch network in turns with it.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dualutils as du
import harness
from dualutils.generative._networks import _inception_layers
from harness import Row

PEERS = Path(__file__).parents[1] / ".venv-peers" / "bin" / "python"
PEER = "pytorch-gan-metrics"
DIM, CLASSES = 2048, 1008
BATCH = {"cpu": 8, "cuda": 50}


def rows(device: str) -> Iterator[Row]:
    yield frechet_row()
    yield from inception_rows(device)
    yield from moments_rows(device)
    yield memory_row()


def frechet_row() -> Row:
    """On the host on every machine, in float64 on both sides."""
    from torchmetrics.image.fid import _compute_fid

    random = np.random.default_rng(0)
    mixing = random.standard_normal((DIM, DIM)) * np.logspace(0, -2, DIM)[:, None]
    sets = [np.maximum(random.standard_normal((2 * DIM, DIM)) @ mixing + m, 0) for m in (0, 1)]
    a, b = (du.generative.Statistics(x.mean(axis=0), np.cov(x.T)) for x in sets)
    tensors = du.convert([a.mu, a.sigma, b.mu, b.sigma], "torch")
    return harness.compare(
        f"frechet_distance, {DIM} features",
        "numpy",
        lambda: du.generative.frechet_distance(a, b),
        {"torchmetrics": lambda: _compute_fid(*tensors)},
        at_least=2,
        rounds=3,
    )


def random_weights() -> dict[str, NDArray[np.float32]]:
    """Scaled so that activations neither overflow nor become denormal, which would be slow."""
    random, weights = np.random.default_rng(0), {"fc.bias": np.zeros(CLASSES, np.float32)}
    for name, shape in _inception_layers.weight_shapes().items():
        if len(shape) > 1:
            values = random.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        else:
            values = np.full(shape, 1.0 if name.endswith(("weight", "var")) else 0.01)
        weights[name] = values.astype(np.float32)
    return weights


def images(backend: str, device: str) -> Any:
    pixels = np.random.default_rng(0).integers(0, 256, (BATCH[device], 3, 32, 32), np.uint8)
    return harness.place(pixels, backend, device)


def inception_rows(device: str) -> Iterator[Row]:
    name, network = f"Inception, {BATCH[device]} images", du.generative.Inception(random_weights())
    on_torch, on_jax = images("torch", device), images("jax", device)
    if not PEERS.exists():
        print(f"Skipping {PEER}: `make test-peers` builds its environment.", file=sys.stderr)
        others = {"ours on torch": lambda: network(on_torch)}
        yield harness.compare(name, "jax", lambda: network(on_jax), others, rounds=3)
        return
    times = json.loads(subprocess.check_output([PEERS, __file__, device]))
    yield Row(name, "torch", times["ours"], PEER, times[PEER], at_least=1.3)
    # The peer's environment has no JAX. Our torch network takes turns with both, and links them.
    here = harness.measure(
        {"jax": lambda: network(on_jax), "torch": lambda: network(on_torch)}, rounds=5
    )
    peer_here = times[PEER] * here["torch"] / times["ours"]
    yield Row(name, "jax", here["jax"], PEER, peer_here, at_least=1.3)


def time_against_peer(device: str) -> dict[str, float]:
    import torch
    from pytorch_gan_metrics import inception

    weights, pixels = random_weights(), images("torch", device)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(du.convert(weights, "torch"), Path(folder, "random.pth"))
        os.environ["TORCH_HOME"] = folder
        inception.FID_WEIGHTS_URL = Path(folder, "random.pth").as_uri()
        with contextlib.redirect_stdout(sys.stderr):
            theirs = inception.InceptionV3([3, 4]).to(device).eval()
    ours, floats = du.generative.Inception(weights), pixels / 255
    with torch.inference_mode():
        return harness.measure(
            {"ours": lambda: ours(pixels), PEER: lambda: theirs(floats)}, rounds=5
        )


def moments_rows(device: str) -> Iterator[Row]:
    """The floor is the raw sum of squares, which loses its digits when the mean is large."""
    import jax

    moments = du.generative.Moments(DIM)
    features = np.random.default_rng(0).standard_normal((2560, DIM), np.float32)

    def raw_sums(total: Any, x: Any) -> Any:
        return total + x.T @ x

    def row(backend: str, floor: Any) -> Row:
        small, large = harness.place([features[:256], features], backend, device)
        state, total = moments.init(small), harness.place(features[:DIM], backend, device)
        return harness.compare(
            f"Moments.update, 256 x {DIM}",
            backend,
            lambda: moments.update(state, small),
            {"raw sums": lambda: floor(total, small)},
            tenfold=lambda: moments.update(state, large),
            rounds=7,
        )

    yield row("torch", raw_sums)
    yield row("jax", jax.jit(raw_sums))


def memory_row() -> Row:
    """The peak of all that NumPy and Python allocate, with outputs as wide as Inception's."""
    reference = du.generative.Statistics(np.zeros(DIM), np.eye(DIM))

    def sample(indices: NDArray[np.int64], seed: int) -> NDArray[np.uint8]:
        return np.random.default_rng(seed).integers(0, 256, (len(indices), 3, 32, 32), np.uint8)

    def extractor(batch: NDArray[np.uint8]) -> tuple[Any, Any]:
        pixels = batch.reshape(len(batch), -1).astype(np.float32)
        return pixels[:, :DIM], pixels[:, :CLASSES] / pixels[:, :CLASSES].sum(1, keepdims=True)

    def peak(count: int) -> int:
        tracemalloc.start()
        du.generative.evaluate(
            sample, reference, num_samples=count, extractor=extractor, progress=False
        )
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    name = "evaluate's peak memory, 50,000 samples"
    return Row(name, "numpy", peak(50_000), "at 5,000", peak(5_000), at_most=1.2, unit="B")


if __name__ == "__main__":
    print(json.dumps(time_against_peer(sys.argv[1])))
