"""Port generated weights of Llama-2-7B's shapes, in bfloat16: `python benchmarks/large_port.py`.

Each step runs in a new process. Its memory is the peak of what it allocates; the pages of mapped
files do not count, as the system takes them back when it needs to. The files need 27 GB of disk.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import psutil
import safetensors.numpy

import dualutils as du

TOKENS = np.random.default_rng(0).integers(100, size=(1, 8))
HEAD = 128


def generate(folder: Path, layers: int, width: int) -> int:
    """Write a model's folder with a shard for each layer, and return the weights' bytes."""
    hidden, words = width * 43 // 16, width * 125 // 16
    config = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": layers}
    config |= {"hidden_size": width, "intermediate_size": hidden, "vocab_size": words}
    config |= {"num_attention_heads": width // HEAD, "rms_norm_eps": 1e-6}
    block = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    block |= {f"mlp.{name}_proj": (hidden, width) for name in ("gate", "up")}
    block |= {"mlp.down_proj": (width, hidden)}
    block |= {f"{name}_layernorm": (width,) for name in ("input", "post_attention")}
    shards = [{f"model.layers.{i}.{k}": shape for k, shape in block.items()} for i in range(layers)]
    shards += [
        {"model.embed_tokens": (words, width), "model.norm": (width,), "lm_head": (words, width)}
    ]
    rng, index = np.random.default_rng(0), {}
    noise = rng.normal(0, width**-0.5, 1_000_003).astype(ml_dtypes.bfloat16)

    def draw(shape: tuple[int, ...]) -> Any:
        x = np.resize(np.roll(noise, rng.integers(len(noise))), shape)
        return x if len(shape) > 1 else (1 + x).astype(x.dtype)

    folder.mkdir()
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        arrays = {f"{name}.weight": draw(shape) for name, shape in shapes.items()}
        safetensors.numpy.save_file(arrays, folder / file, {"format": "pt"})
        index |= dict.fromkeys(arrays, file)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def abstract_llama(folder: Path) -> Any:
    import jax
    import jax.numpy as jnp
    from flax import nnx

    config = json.loads((folder / "config.json").read_text())
    width, hidden, words = (config[f"{key}_size"] for key in ("hidden", "intermediate", "vocab"))

    def rotate(x: jax.Array) -> jax.Array:
        angles = np.outer(np.arange(x.shape[1]), 1e4 ** -(np.arange(0, HEAD, 2) / HEAD))[:, None]
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    class Block(nnx.Module):
        def __init__(self, **common: Any) -> None:
            self.first, self.second = (nnx.RMSNorm(width, **common) for _ in range(2))
            common |= {"use_bias": False}
            self.q, self.k, self.v, self.out = (
                nnx.Linear(width, width, **common) for _ in range(4)
            )
            self.gate, self.up = (nnx.Linear(width, hidden, **common) for _ in range(2))
            self.down = nnx.Linear(hidden, width, **common)

        def __call__(self, x: jax.Array) -> jax.Array:
            y = self.first(x)
            q, k, v = (f(y).reshape(*x.shape[:2], -1, HEAD) for f in (self.q, self.k, self.v))
            y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
            y = self.second(x := x + self.out(y.reshape(x.shape)))
            return x + self.down(nnx.silu(self.gate(y)) * self.up(y))

    def build() -> Any:
        common: dict[str, Any] = {"param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        return nnx.Sequential(
            nnx.Embed(words, width, dtype=jnp.float32, **common),
            *(Block(**common) for _ in range(config["num_hidden_layers"])),
            nnx.RMSNorm(width, **common),
            nnx.Linear(width, words, use_bias=False, **common),
        )

    return nnx.eval_shape(build)


def measure(call: Callable[[], Any]) -> tuple[float, int]:
    """The seconds that a call takes, and the most bytes that it adds."""

    def allocated() -> int:
        info = process.memory_info()
        return int(info.rss - getattr(info, "shared", 0))

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(allocated())

    process, done = psutil.Process(), threading.Event()
    sizes, start = [allocated()], time.perf_counter()
    threading.Thread(target=watch, daemon=True).start()
    call()
    done.set()
    return time.perf_counter() - start, max(sizes) - sizes[0]


def match(root: Path) -> tuple[float, int]:
    from transformers import AutoModelForCausalLM

    net, model = AutoModelForCausalLM.from_pretrained(root / "hub"), abstract_llama(root / "hub")

    def call() -> None:
        link = du.port.match(net, model, TOKENS, torch_call=lambda m, x: m(x).logits)
        assert link.report.ok, link.report
        link.save(root / "link.json")

    return measure(call)


def plain_copy(root: Path) -> tuple[float, int]:
    """Synced to the disk, as the link's files are."""
    result = measure(lambda: (shutil.copytree(root / "hub", root / "copy"), os.sync()))
    shutil.rmtree(root / "copy")
    return result


def file_to_flax_model(root: Path) -> tuple[float, int]:
    link, model = du.port.load(root / "link.json"), abstract_llama(root / "hub")
    return measure(lambda: link.to_flax(root / "hub", model))


def file_to_flax_file(root: Path) -> tuple[float, int]:
    return measure(lambda: du.port.load(root / "link.json").to_flax(root / "hub", root / "flax"))


def flax_file_to_file(root: Path) -> tuple[float, int]:
    name = "model.layers.0.mlp.up_proj.weight"
    before = du.checkpoint.load(root / "hub", only=[name], backend="numpy")[name]
    shutil.rmtree(root / "hub")
    result = measure(lambda: du.port.load(root / "link.json").to_torch(root / "flax", root / "hub"))
    assert np.array_equal(
        du.checkpoint.load(root / "hub", only=[name], backend="numpy")[name], before
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--folder", help="where the files go; by default a temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        size, results = generate(Path(folder, "hub"), arguments.layers, arguments.width), {}
        os.sync()
        for step in (match, plain_copy, file_to_flax_model, file_to_flax_file, flax_file_to_file):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[step.__name__] = pool.submit(step, Path(folder)).result()
    print(f"The model has {size / 1e9:.2f} GB.")
    print(
        "| Step | Seconds | Plain copies' time | GB | Copies of the model |\n|---|---|---|---|---|"
    )
    for name, (seconds, peak) in results.items():
        times, memory = seconds / results["plain_copy"][0], f"{peak / 1e9:.2f} | {peak / size:.2f}"
        print(f"| {name} | {seconds:.1f} | {times:.1f} | {memory} |")


if __name__ == "__main__":
    main()
