"""Port generated weights of Llama-2-7B's shapes, in bfloat16: `python benchmarks/large_port.py`.

`--model HuggingFaceTB/SmolLM2-135M-Instruct` takes a real Llama from the hub instead.
Each step runs in a new process. Its memory is the peak of what it allocates; the pages of mapped
files do not count, as the system takes them back when it needs to. The files need 27 GB of disk.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import psutil
import safetensors.numpy

import dualutils as du

TOKENS = np.random.default_rng(0).integers(100, size=(1, 8))


class Cost(NamedTuple):
    seconds: float
    added: int  # The most bytes that the step adds to its process.
    peak: int  # With the libraries, and the torch model where there is one.


def generate(folder: Path, layers: int, width: int) -> None:
    """Write a model's folder with a shard for each layer."""
    hidden, words = width * 43 // 16, width * 125 // 16
    config = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": layers}
    config |= {"hidden_size": width, "intermediate_size": hidden, "vocab_size": words}
    config |= dict.fromkeys(["num_attention_heads", "num_key_value_heads"], width // 128)
    config |= {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
    block: dict[str, Any] = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    block |= {f"mlp.{name}_proj": (hidden, width) for name in ("gate", "up")}
    block |= {"mlp.down_proj": (width, hidden)}
    block |= {f"{name}_layernorm": (width,) for name in ("input", "post_attention")}
    shards = [{f"model.layers.{i}.{k}": shape for k, shape in block.items()} for i in range(layers)]
    shards += [
        {"model.embed_tokens": (words, width), "model.norm": (width,), "lm_head": (words, width)}
    ]
    rng, index = np.random.default_rng(0), dict[str, str]()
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


def download(folder: Path, name: str) -> None:
    from huggingface_hub import snapshot_download

    patterns = ["*config.json", "model*.safetensors*"]
    shutil.copytree(snapshot_download(name, allow_patterns=patterns), folder)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def checksums(folder: Path) -> dict[str, tuple[Any, ...]]:
    with du.checkpoint.open_parts(folder, backend="numpy") as parts:
        return {name: (x.shape, zlib.crc32(x.view(np.uint8))) for name, x in parts.items()}


def abstract_llama(folder: Path) -> Any:
    import jax
    import jax.numpy as jnp
    from flax import nnx

    config = json.loads((folder / "config.json").read_text())
    width, hidden, words = (config[f"{key}_size"] for key in ("hidden", "intermediate", "vocab"))
    head = width // config["num_attention_heads"]
    keys, powers = head * config["num_key_value_heads"], np.arange(0, head, 2) / head

    def rotate(x: jax.Array) -> jax.Array:
        angles = np.outer(np.arange(x.shape[1]), config["rope_theta"] ** -powers)[:, None]
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def norm(**common: Any) -> nnx.RMSNorm:
        return nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], **common)

    class Block(nnx.Module):
        def __init__(self, **common: Any) -> None:
            self.first, self.second = norm(**common), norm(**common)
            common |= {"use_bias": False}
            self.q, self.out = (nnx.Linear(width, width, **common) for _ in range(2))
            self.k, self.v = (nnx.Linear(width, keys, **common) for _ in range(2))
            self.gate, self.up = (nnx.Linear(width, hidden, **common) for _ in range(2))
            self.down = nnx.Linear(hidden, width, **common)

        def __call__(self, x: jax.Array) -> jax.Array:
            y = self.first(x)
            q, k, v = (f(y).reshape(*x.shape[:2], -1, head) for f in (self.q, self.k, self.v))
            y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
            y = self.second(x := x + self.out(y.reshape(x.shape)))
            return x + self.down(nnx.silu(self.gate(y)) * self.up(y))

    class Llama(nnx.Module):
        def __init__(self, **common: Any) -> None:
            self.embed = nnx.Embed(words, width, dtype=jnp.float32, **common)
            blocks = (Block(**common) for _ in range(config["num_hidden_layers"]))
            self.body = nnx.Sequential(*blocks, norm(**common))
            if not config["tie_word_embeddings"]:
                self.head = nnx.Linear(width, words, use_bias=False, **common)

        def __call__(self, tokens: jax.Array) -> jax.Array:
            x = self.body(self.embed(tokens))
            return self.embed.attend(x) if config["tie_word_embeddings"] else self.head(x)

    return nnx.eval_shape(lambda: Llama(param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))


def measure(call: Callable[[], Any]) -> Cost:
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
    return Cost(time.perf_counter() - start, max(sizes) - sizes[0], max(sizes))


def match(root: Path, tokens: Any = TOKENS) -> Cost:
    from transformers import AutoModelForCausalLM

    net, model = AutoModelForCausalLM.from_pretrained(root / "hub"), abstract_llama(root / "hub")

    def call() -> None:
        link = du.port.match(net, model, tokens, torch_call=lambda m, x: m(x).logits)
        assert link.report.ok, link.report
        link.save(root / "link.json")

    return measure(call)


def plain_copy(root: Path) -> Cost:
    """Synced to the disk, as the link's files are."""

    def call() -> None:
        shutil.copytree(root / "hub", root / "copy")
        os.sync()

    result = measure(call)
    shutil.rmtree(root / "copy")
    return result


def file_to_flax_model(root: Path) -> Cost:
    link, model = du.port.load(root / "link.json"), abstract_llama(root / "hub")
    return measure(lambda: link.to_flax(root / "hub", model))


def file_to_flax_file(root: Path) -> Cost:
    return measure(lambda: du.port.load(root / "link.json").to_flax(root / "hub", root / "flax"))


def flax_file_to_file(root: Path) -> Cost:
    shutil.rmtree(root / "hub")  # Or the disk would have to hold three copies.
    return measure(lambda: du.port.load(root / "link.json").to_torch(root / "flax", root / "hub"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--folder", help="where the files go; by default a temporary folder")
    parser.add_argument("--model", help="a Llama on the hub, in place of generated weights")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        hub, costs = Path(folder, "hub"), {}
        if arguments.model:
            download(hub, arguments.model)
        else:
            generate(hub, arguments.layers, arguments.width)
        size, before = size_of(hub), checksums(hub)
        os.sync()
        for step in (match, plain_copy, file_to_flax_model, file_to_flax_file, flax_file_to_file):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                costs[step.__name__] = pool.submit(step, Path(folder)).result()
            print(step.__name__, costs[step.__name__], file=sys.stderr)
        assert checksums(hub) == before
    print(f"The model has {size / 1e9:.2f} GB. Every weight came back unchanged.")
    print("| Step | Seconds | Plain copies' time | GB added | Copies of the model | GB in all |")
    print("|---" * 6 + "|")
    for name, (seconds, added, peak) in costs.items():
        times = f"{seconds:.1f} | {seconds / costs['plain_copy'].seconds:.1f}"
        print(f"| {name} | {times} | {added / 1e9:.2f} | {added / size:.2f} | {peak / 1e9:.2f} |")


if __name__ == "__main__":
    main()
