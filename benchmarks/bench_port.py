"""Matching and converting a GPT-2, written in torch with a fused q, k and v and in Linen without.

The large one has the shapes of distilgpt2: 82 million weights, or 328 MB in float32.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from flax import linen
from torch import nn

import dualutils as du
import harness


class Size(NamedTuple):
    layers: int
    width: int = 32
    heads: int = 4
    vocabulary: int = 100
    positions: int = 16


DISTILGPT2 = Size(6, 768, 12, 50257, 1024)
TOKENS = np.random.default_rng(0).integers(100, size=(2, 16))


class TorchGPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.wte = nn.Embedding(size.vocabulary, size.width)
        self.wpe = nn.Embedding(size.positions, size.width)
        shape, settings = (size.width, size.heads, 4 * size.width), (0.0, "gelu", 1e-6, True, True)
        layers = (nn.TransformerEncoderLayer(*shape, *settings) for _ in range(size.layers))
        self.h, self.ln_f = nn.ModuleList(layers), nn.LayerNorm(size.width, 1e-6)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length, device = tokens.shape[1], tokens.device
        x = self.wte(tokens) + self.wpe.weight[:length]
        for block in self.h:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(length, device))
        return self.ln_f(x) @ self.wte.weight.T


class FlaxGPT(linen.Module):
    size: Size

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        layers, width, heads, vocabulary, positions = self.size
        embed, mask = linen.Embed(vocabulary, width), linen.make_causal_mask(tokens)
        x = embed(tokens) + linen.Embed(positions, width)(np.arange(tokens.shape[1]))
        for _ in range(layers):
            x += linen.MultiHeadAttention(heads)(linen.LayerNorm()(x), mask=mask)
            y = linen.Dense(4 * width)(linen.LayerNorm()(x))
            x += linen.Dense(width)(linen.gelu(y, approximate=False))
        return embed.attend(linen.LayerNorm()(x))


def make_pair(size: Size, device: str) -> tuple[TorchGPT, FlaxGPT, Any]:
    module = FlaxGPT(size)
    return TorchGPT(size).to(device), module, jax.eval_shape(module.init, jax.random.key(0), TOKENS)


def match(net: TorchGPT, module: FlaxGPT, variables: Any) -> tuple[du.port.Link, float]:
    start = time.perf_counter()
    link = du.port.match(net, module, TOKENS, variables=variables)
    assert link.report.ok, link.report
    return link, time.perf_counter() - start


def peak_bytes() -> int:
    scale = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * scale


def match_large(path: Path, device: str) -> tuple[int, int]:
    """The first match of a process: how far it raises the peak memory, and the model's bytes."""
    net, module, variables = make_pair(DISTILGPT2, device)
    before = peak_bytes()
    match(net, module, variables)[0].save(path)
    return peak_bytes() - before, sum(x.nbytes for x in net.parameters())


def conversion_rows(link: du.port.Link, device: str) -> Iterator[harness.Row]:
    net, _, abstract = make_pair(DISTILGPT2, device)
    variables, state = link.to_flax(net, abstract), net.state_dict()
    copy = {"one copy": lambda: [x.clone() for x in state.values()]}
    calls = {
        ("to_flax", "jax"): lambda: link.to_flax(state, abstract),
        ("to_torch", "torch"): lambda: link.to_torch(variables, net),
    }
    for (name, backend), call in calls.items():
        yield harness.compare(f"port.{name}, 328 MB", backend, call, copy, at_most=3, rounds=5)


def rows(device: str) -> Iterator[harness.Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "link.json")
        # First, and in a new process: a peak never falls, and a child inherits its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            extra, size = pool.submit(match_large, path, device).result()
        name = "port.match, 328 MB, extra memory"
        yield harness.Row(name, "both", extra, "one copy", size, at_most=3, unit="B")
        yield from conversion_rows(du.port.load(path), device)

    match(*make_pair(Size(1), device))  # Imports, and compiles what every size shares.
    few, many = (match(*make_pair(Size(layers), device))[1] for layers in (4, 16))
    yield harness.Row("port.match, 16 tiny blocks", "both", many, "4 blocks", few, at_most=6)
