"""transformers' decoders at a tiny size, and one NNX decoder that can be written in many ways."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import transformers
from flax import nnx

from port.models import randomise

TOKENS = np.random.default_rng(0).integers(50, size=(2, 6))
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def torch_decoder(family="llama", **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    return randomise(transformers.AutoModelForCausalLM.from_config(config)).eval()


def logits(model, tokens):
    return model(tokens, use_cache=False).logits


@dataclasses.dataclass(frozen=True)
class Style:
    """The settings from `base` on change the function. The others only spell it another way."""

    letters: str = "BTDNHF"  # For batch, time, width, heads, head size and the MLP's width.
    axes: int = 0  # Seeds the order of each kernel's axes. 0 leaves them as they are written.
    qkv: str = "q k v"  # Letters without a space between them are fused.
    mlp: str = "g u"
    pairs: str = "halves"
    scanned: bool = False
    tied: bool = False
    padding: int = 0
    logits: str = "cut"
    head_norms: bool = False
    biases: bool = False
    experts: str | None = None
    shared_expert: bool = False
    base: float = 10_000.0
    epsilon: float = 1e-6
    window: int | None = None
    angles: str | None = None
    repeat: str = "repeat"
    dtype: str = "float32"


class Kernel(nnx.Module):
    """An einsum, spelled with the style's letters and with its kernel's axes in any order."""

    def __init__(self, style, formula, stack, **sizes):
        data, kernel, result = formula.replace("->", ",").split(",")
        if style.axes:
            kernel = "".join(
                np.random.default_rng([style.axes, *formula.encode()]).permutation([*kernel])
            )
        self.formula = f"{data},{kernel}->{result}".translate(
            str.maketrans("BTDNHF", style.letters)
        )
        self.kernel = _zeros(style, *stack, *map(sizes.get, kernel))

    def __call__(self, x):
        return jnp.einsum(self.formula, x, self.kernel[...])


def _zeros(style, *shape):
    return nnx.Param(jnp.zeros(shape, style.dtype))


def _norm(x, scale, style):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + style.epsilon) * scale[...]


def _rotate(x, style):
    size = x.shape[-1]
    angles = np.outer(np.arange(x.shape[1]), style.base ** -(np.arange(0, size, 2) / size))
    by_halves = (style.angles or style.pairs) == "halves"
    angles = np.float32(np.tile(angles, 2) if by_halves else np.repeat(angles, 2, -1))[:, None]
    if style.pairs == "halves":
        turned = jnp.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1)
    else:
        turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * jnp.cos(angles).astype(x.dtype) + turned * jnp.sin(angles).astype(x.dtype)


def _apply_fused(module, names, sizes, x, axis):
    parts = {}
    for name in names.split():
        ends = np.cumsum([sizes[letter] for letter in name])[:-1]
        parts |= zip(name, jnp.split(getattr(module, name)(x), ends, axis), strict=True)
    return parts


class MLP(nnx.Module):
    def __init__(self, style, stack, width, hidden):
        self.names, self.hidden = style.mlp, hidden
        for name in style.mlp.split():
            setattr(self, name, Kernel(style, "BTD,DF->BTF", stack, D=width, F=len(name) * hidden))
        self.down = Kernel(style, "BTF,FD->BTD", stack, D=width, F=hidden)

    def __call__(self, x):
        parts = _apply_fused(self, self.names, dict.fromkeys("gu", self.hidden), x, -1)
        return self.down(jax.nn.silu(parts["g"]) * parts["u"])


class Mixture(nnx.Module):
    def __init__(self, style, stack, width, hidden, count):
        self.style, self.count = style, count
        self.router = _zeros(style, *stack, width, count)
        if style.experts == "modules":
            for i in range(count):
                setattr(self, f"expert_{i}", MLP(style, stack, width, hidden))
        else:
            for name in style.mlp.split():
                setattr(self, name, _zeros(style, *stack, count, width, len(name) * hidden))
            self.down = _zeros(style, *stack, count, hidden, width)
        if style.shared_expert:
            self.shared = MLP(style, stack, width, hidden)
            self.shared_gate = _zeros(style, *stack, width, 1)

    def __call__(self, x):
        rows = x.reshape(-1, x.shape[-1])
        scores, chosen = jax.lax.top_k(jax.nn.softmax(rows @ self.router[...]), 2)
        scores /= scores.sum(-1, keepdims=True)
        dense = (jax.nn.one_hot(chosen, self.count, dtype=x.dtype) * scores[..., None]).sum(1)
        y = getattr(self, f"_by_{self.style.experts}")(rows, scores, chosen, dense).reshape(x.shape)
        if self.style.shared_expert:
            y += jax.nn.sigmoid(x @ self.shared_gate[...]) * self.shared(x)
        return y

    def _experts(self, product, x):
        parts = {}
        for name in self.style.mlp.split():
            y = product(x, getattr(self, name)[...])
            # "ug" is interleaved, and "gu" is one after the other.
            halves = [y[..., ::2], y[..., 1::2]] if name == "ug" else jnp.split(y, len(name), -1)
            parts |= zip(name, halves, strict=True)
        return product(jax.nn.silu(parts["g"]) * parts["u"], self.down[...])

    def _by_einsum(self, x, scores, chosen, dense):
        def product(x, w):
            return jnp.einsum("TD,EDF->TEF" if x.ndim == 2 else "TEF,EFD->TED", x, w)

        return jnp.einsum("TED,TE->TD", self._experts(product, x), dense)

    def _by_loop(self, x, scores, chosen, dense):
        each = (self._experts(lambda x, w, i=i: x @ w[i], x) for i in range(self.count))
        return sum(dense[:, i, None] * y for i, y in enumerate(each))

    def _by_modules(self, x, scores, chosen, dense):
        each = (getattr(self, f"expert_{i}")(x[None])[0] for i in range(self.count))
        return sum(dense[:, i, None] * y for i, y in enumerate(each))

    def _by_gather(self, x, scores, chosen, dense):
        x = jnp.broadcast_to(x[:, None], (*chosen.shape, x.shape[-1]))
        y = self._experts(lambda x, w: jnp.einsum("TKA,TKAB->TKB", x, w[chosen]), x)
        return (y * scores[..., None]).sum(1)

    def _by_dispatch(self, x, scores, chosen, dense):
        places = jax.nn.one_hot(jnp.cumsum(dense > 0, 0) - 1, len(x)) * (dense > 0)[..., None]
        y = self._experts(jnp.matmul, jnp.einsum("TEC,TD->ECD", places, x))
        return jnp.einsum("ECD,TEC->TD", y, places * dense[..., None])

    def _by_ragged_dot(self, x, scores, chosen, dense):
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=self.count)
        y = self._experts(functools.partial(jax.lax.ragged_dot, group_sizes=sizes), x[order // 2])
        return (y[jnp.argsort(order)].reshape(*chosen.shape, -1) * scores[..., None]).sum(1)


class Block(nnx.Module):
    def __init__(self, config, style, stack=()):
        width, size, keys = config.hidden_size, config.head_dim, config.num_key_value_heads
        self.style, self.heads = style, (config.num_attention_heads, keys, keys)
        self.first, self.second = _zeros(style, *stack, width), _zeros(style, *stack, width)
        for name in style.qkv.split():
            heads = sum(self.heads["qkv".index(letter)] for letter in name)
            setattr(self, name, Kernel(style, "BTD,DNH->BTNH", stack, D=width, N=heads, H=size))
        self.out = Kernel(style, "BTNH,NHD->BTD", stack, D=width, N=self.heads[0], H=size)
        if style.biases:
            self.bq, self.bk, self.bv = (_zeros(style, *stack, n, size) for n in self.heads)
        if style.head_norms:
            self.q_scale, self.k_scale = _zeros(style, *stack, size), _zeros(style, *stack, size)
        if style.experts:
            hidden = getattr(config, "moe_intermediate_size", config.intermediate_size)
            count = getattr(config, "num_local_experts", None) or config.num_experts
            self.mlp = Mixture(style, stack, width, hidden, count)
        else:
            self.mlp = MLP(style, stack, width, config.intermediate_size)

    def __call__(self, x):
        style, heads = self.style, dict(zip("qkv", self.heads, strict=True))
        q, k, v = map(
            _apply_fused(self, style.qkv, heads, _norm(x, self.first, style), 2).get, "qkv"
        )
        if style.biases:
            q, k, v = q + self.bq[...], k + self.bk[...], v + self.bv[...]
        if style.head_norms:
            q, k = _norm(q, self.q_scale, style), _norm(k, self.k_scale, style)
        q, k = _rotate(q, style), _rotate(k, style)
        if style.repeat == "tile":
            k, v = (jnp.tile(y, (1, 1, heads["q"] // heads["k"], 1)) for y in (k, v))
        seen = style.window and (style.window - 1, 0)
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=seen))
        return x + self.mlp(_norm(x, self.second, style))


class Decoder(nnx.Module):
    def __init__(self, config, **style):
        self.style = style = Style(**style)
        self.words, self.depth = config.vocab_size, config.num_hidden_layers
        self.table = _zeros(style, self.words + style.padding, config.hidden_size)
        if style.scanned:
            self.blocks = Block(config, style, (self.depth,))
        for i in range(0 if style.scanned else self.depth):
            setattr(self, f"block_{i}", Block(config, style))
        self.last = _zeros(style, config.hidden_size)
        if not style.tied:
            self.head = _zeros(style, config.hidden_size, self.words + style.padding)

    def __call__(self, tokens):
        x, style = self.table[...][tokens], self.style
        if style.scanned:
            graph, state = nnx.split(self.blocks)
            x, _ = jax.lax.scan(lambda x, own: (nnx.merge(graph, own)(x), None), x, state)
        for i in range(0 if style.scanned else self.depth):
            x = getattr(self, f"block_{i}")(x)
        y = _norm(x, self.last, style) @ (self.table[...].T if style.tied else self.head[...])
        if style.logits == "masked":
            return jnp.where(np.arange(y.shape[-1]) < self.words, y, -jnp.inf)
        return y[..., : self.words] if style.logits == "cut" else y


def flax_decoder(net, **style):
    """An abstract twin of a torch decoder."""
    return nnx.eval_shape(lambda: Decoder(net.config, **style))
