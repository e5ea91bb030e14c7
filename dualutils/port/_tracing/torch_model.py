"""A private copy of a torch model, which gets each weight, random or real, when it needs it."""

import contextlib
import copy
import functools
import math
import operator
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dualutils._core import validation
from dualutils.port._recipes import Reader
from dualutils.port._tracing import torch_rnn
from dualutils.port._tracing.graph import SMALL, Graph, named_outputs
from dualutils.port._tracing.torch_trace import Recorder, Runner
from dualutils.port._views import Shape, Values
from dualutils.port._weights import plain_name, read, torch_tensors, unwrap, whole

_STATISTICS = ("running_mean", "running_var")
_STOCK_KEY = re.compile(r"(weight|bias)(_[ih][hr].*)?|in_proj_bias|bias_[kv]|running_mean")
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)
_LAYERS = (
    nn.Linear,
    nn.Embedding,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.modules.conv._ConvNd,
)


class TorchModel:
    """Never touches the user's model. `optional` weights are buffers that Flax may well lack."""

    def __init__(self, model: Any, call: Callable[..., Any] | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"torch_model must be a torch.nn.Module, got {validation.qualified_type(model)}. "
                "The torch model comes first, and the Flax model second"
            )
        self.module: nn.Module = unwrap(model)
        self._call = call or (lambda model, *inputs: model(*inputs))
        self._real: dict[str, Tensor] = {}
        self.aliases: dict[str, str] = {}
        first_names: dict[Any, str] = {}
        for name, x in torch_tensors(model).items():
            if nn.parameter.is_lazy(x) or x.is_meta:
                raise ValueError(f"torch_model's {name} has no values yet; initialise it first")
            if x.is_floating_point() and x.numel():
                # Two parameters on one memory are tied as surely as one parameter with two names.
                first = first_names.setdefault((x.data_ptr() or id(x), x.shape, x.stride()), name)
                if first == name:
                    self._real[name] = x
                else:
                    self.aliases[name] = first
        self.shapes: dict[str, Shape] = {name: tuple(x.shape) for name, x in self._real.items()}
        parameters = {name for name, x in self._real.items() if isinstance(x, nn.Parameter)}
        self.optional = {n for n in self._real.keys() - parameters if not n.endswith(_STATISTICS)}
        self.frozen = {name for name in parameters if not self._real[name].requires_grad}
        self.has_convolutions = any(isinstance(m, nn.modules.conv._ConvNd) for m in model.modules())
        self.buffers = self._real.keys() - parameters
        self.summed_biases = {
            plain_name(name): (plain_name(other), rows)
            for name, (other, rows) in torch_rnn.summed_biases(self.module).items()
        }
        self._recent = functools.lru_cache(3)(operator.call)
        self.probe_value: Reader = self.real_value  # The weights of the last `trace`.

    @staticmethod
    def layer_of(weight: str) -> str:
        return weight.partition(".parametrizations.")[0].rpartition(".")[0] or weight

    def owner_of(self, weight: str) -> nn.Module:
        return self.module.get_submodule(weight.rpartition(".")[0])

    def real_value(self, name: str) -> Values:
        """A copy, in at least float32."""
        x = whole(self._real[name]).detach()
        value = np.empty(x.shape, np.float64 if x.dtype == torch.float64 else np.float32)
        return torch.from_numpy(value).copy_(x).numpy()

    def tie(self, name: str, first: str) -> bool:
        """Take a weight for another name of `first`, if their values are equal."""
        if is_equal := np.array_equal(self.real_value(name), self.real_value(first)):
            self.aliases[name] = first
            del self._real[name], self.shapes[name]
        return is_equal

    @torch.inference_mode(False)  # It would hide the products inside a linear layer.
    def trace(
        self,
        inputs: Sequence[Values],
        *,
        kept: Collection[str],
        jittered: Collection[str],
        without_b_hn: Collection[str],
    ) -> Graph:
        """Record a run with random weights, which show a wrong pairing where real ones may not.

        Weights in `kept` keep their values, and those in `jittered` stay near them.
        """
        drawn = {name for name in self._real if name not in kept and name not in jittered}

        def value(name: str) -> Values:
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            gain = recorder.gains.get(name, 1)
            x = self._draw(name, rng, gain) if name in drawn else self.real_value(name)
            if name in jittered:
                x[...] = 0.8 * x + 0.2 * rng.random(x.shape)
            if name in without_b_hn:
                x[self.summed_biases[name][1] :] = 0
            return x

        self.probe_value, (model, blanks) = self.cached(value), self._private_copy()
        kernels = {name for name in drawn if len(self.shapes[name]) > 1}
        recorder, tensors = Recorder(blanks, self.probe_value, kernels), _tensors(inputs, blanks)
        for position, x in enumerate(tensors):
            recorder.add_input(position, x)
        _unroll_recurrent_layers(model)
        with _isolated(blanks, self.probe_value), sdpa_kernel(SDPBackend.MATH), recorder:
            outputs = named_outputs(self._call(model, *tensors), torch.is_tensor)
        recorder.graph.outputs = {name: recorder.node_of(x) for name, x in outputs.items()}
        recorder.graph.attach_biases()
        return recorder.graph

    @torch.inference_mode(False)
    def run(self, inputs: Sequence[Values]) -> dict[str, Values]:
        """The outputs with the real weights."""
        (model, blanks), value = self._private_copy(), self.cached(self.real_value)
        with _isolated(blanks, value), Runner(blanks, value) as runner:
            outputs = named_outputs(self._call(model, *_tensors(inputs, blanks)), torch.is_tensor)
        return {name: np.array(read(runner.filled(x))) for name, x in outputs.items()}

    def cached(self, value: Reader) -> Reader:
        small, large = functools.cache(value), functools.partial(self._recent, value)
        return lambda name: (small if math.prod(self.shapes[name]) <= SMALL else large)(name)

    def _draw(self, name: str, rng: np.random.Generator, gain: float) -> Values:
        shape, owner = self.shapes[name], self.owner_of(name)
        sizes = [size for size in shape if size > 1]
        dtype = np.float64 if self._real[name].dtype == torch.float64 else np.float32
        if len(sizes) < 2:
            is_positive = self._is_positive(name)
            x = rng.uniform(0.5, 1.5, shape) if is_positive else rng.normal(0, 0.15, shape)
            return np.array(gain * x, dtype)
        if isinstance(owner, (nn.Embedding, nn.EmbeddingBag)):
            gain *= 0.7
        else:  # Other weights of three axes stack matrices, as a mixture's do.
            is_stack = len(sizes) == 3 and not isinstance(owner, _LAYERS)
            gain *= (sizes[-1] if is_stack else math.prod(sizes[1:])) ** -0.5
        if math.prod(shape) <= SMALL:
            return rng.normal(0, gain, shape).astype(dtype)
        # Each row is a stretch of one noise, so drawing again costs no more than a copy.
        rows = math.prod(sizes[:-1])
        noise = rng.normal(0, gain, 2 * rows + sizes[-1]).astype(dtype)
        windows = np.lib.stride_tricks.sliding_window_view(noise, sizes[-1])
        return windows[rng.permutation(2 * rows)[:rows]].reshape(shape)

    def _is_positive(self, name: str) -> bool:
        """Scales, and whatever may have to stay positive."""
        owner, key = self.owner_of(name), name.rpartition(".")[2]
        if key.endswith("running_var") or (isinstance(owner, _NORMS) and key == "weight"):
            return True
        # A short bias is often all positive by chance, which must not change what is drawn.
        if _STOCK_KEY.fullmatch(key) and isinstance(owner, _LAYERS + _NORMS):
            return False
        return bool((self.real_value(name) > 0).all())

    def _private_copy(self) -> tuple[nn.Module, dict[str, Tensor]]:
        blanks = {}
        for name, x in self._real.items():
            empty = torch.empty(x.shape, dtype=_widened(x.dtype), device="cpu")
            blanks[name] = nn.Parameter(empty, False) if isinstance(x, nn.Parameter) else empty
        memo: dict[int, Any] = {
            id(x): blanks[own]
            for name, x in torch_tensors(self.module).items()
            if (own := self.aliases.get(name, name)) in blanks
        }
        for module in self.module.modules():
            for value in [*vars(module).values(), *module.buffers(recurse=False)]:
                # deepcopy refuses the derived tensors that weight_norm leaves behind.
                if isinstance(value, Tensor) and id(value) not in memo:
                    memo[id(value)] = value.detach().to("cpu", _widened(value.dtype), copy=True)
                elif type(value).__name__ == "ProcessGroup":
                    memo[id(value)] = value
        return copy.deepcopy(self.module, memo).eval(), blanks


def _tensors(inputs: Sequence[Values], blanks: Mapping[str, Tensor]) -> list[Tensor]:
    dtype = next(iter(blanks.values()), torch.empty(0)).dtype
    return [torch.tensor(x).to("cpu", dtype if x.dtype.kind == "f" else None) for x in inputs]


@contextlib.contextmanager
def _isolated(blanks: Mapping[str, Tensor], value: Reader) -> Iterator[None]:
    """No fused kernels, and no lasting change to the generator."""
    for name, x in blanks.items():
        if x.numel() <= SMALL:  # A model may read these with no operation, as `tolist` does.
            x.numpy()[...] = value(name)
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _unroll_recurrent_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer).forward in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward):
            vars(layer)["forward"] = functools.partial(torch_rnn.unroll, cast(nn.RNNBase, layer))
