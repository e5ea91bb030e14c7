"""A private copy of a torch model, whose weights can be made random."""

import contextlib
import copy
import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dualutils._core import validation
from dualutils.port._tracing import torch_rnn
from dualutils.port._tracing.graph import Graph, named_outputs
from dualutils.port._tracing.torch_trace import FullPrecision, Recorder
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
        self._weights: dict[str, Tensor] = {}
        self._copy: nn.Module | None = None

    @staticmethod
    def layer_of(weight: str) -> str:
        return weight.partition(".parametrizations.")[0].rpartition(".")[0] or weight

    def owner_of(self, weight: str) -> nn.Module:
        return self.module.get_submodule(weight.rpartition(".")[0])

    def real_value(self, name: str) -> Values:
        return read(self._real[name])

    def probe_value(self, name: str) -> Values:
        """The weight as it was in the last `trace`."""
        return self._weights[name].numpy(force=True)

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
        model, generator = self._private_copy(), torch.Generator().manual_seed(0)
        drawn = {name for name in self._real if name not in kept and name not in jittered}
        with torch.no_grad():
            for name, x in self._weights.items():
                target = x if x.is_cpu else torch.empty_like(x, device="cpu")
                if name in drawn:
                    self._draw(name, target, generator)
                else:
                    target.copy_(whole(self._real[name]))
                if name in jittered:
                    target.mul_(0.8).add_(torch.rand(x.shape, generator=generator), alpha=0.2)
                if name in without_b_hn:
                    target[self.summed_biases[name][1] :] = 0
                x.copy_(target)
        kernels = {name for name in drawn if len(self.shapes[name]) > 1}
        recorder, tensors = Recorder(self._weights, kernels), self._tensors(inputs)
        for position, x in enumerate(tensors):
            recorder.add_input(position, x)
        with self._isolated(), sdpa_kernel(SDPBackend.MATH), _unrolled(model), recorder:
            outputs = named_outputs(self._call(model, *tensors), torch.is_tensor)
        recorder.graph.outputs = {name: recorder.node_of(x) for name, x in outputs.items()}
        recorder.graph.attach_biases()
        return recorder.graph

    def run(self, inputs: Sequence[Values]) -> dict[str, Values]:
        """The outputs with the real weights. The copy is then freed."""
        model = self._private_copy()
        with torch.no_grad():
            for name, x in self._weights.items():
                x.copy_(whole(self._real[name]))
        with self._isolated(), FullPrecision():  # type: ignore[no-untyped-call]
            outputs = named_outputs(self._call(model, *self._tensors(inputs)), torch.is_tensor)
        arrays = {name: np.array(read(x)) for name, x in outputs.items()}
        for x in self._weights.values():
            x.data = x.new_empty(0)  # At once: modules in a cycle would wait for the collector.
        self._copy, self._weights = None, {}
        return arrays

    def _draw(self, name: str, x: Tensor, generator: torch.Generator) -> None:
        sizes = [size for size in x.shape if size > 1]
        if len(sizes) > 1:
            is_table = isinstance(self.owner_of(name), (nn.Embedding, nn.EmbeddingBag))
            deviation = 0.7 if is_table else math.prod(sizes[1:]) ** -0.5
            x.normal_(0, deviation, generator=generator)
        elif self._is_positive(name):
            x.uniform_(0.5, 1.5, generator=generator)
        else:
            x.normal_(0, 0.15, generator=generator)

    def _is_positive(self, name: str) -> bool:
        """Scales, and whatever may have to stay positive."""
        owner, key = self.owner_of(name), name.rpartition(".")[2]
        if key.endswith("running_var") or (isinstance(owner, _NORMS) and key == "weight"):
            return True
        # A short bias is often all positive by chance, which must not change what is drawn.
        if _STOCK_KEY.fullmatch(key) and isinstance(owner, _LAYERS + _NORMS):
            return False
        return bool((self.real_value(name) > 0).all())

    def _private_copy(self) -> nn.Module:
        if self._copy is None:
            for name, x in self._real.items():
                empty = torch.empty(x.shape, dtype=_widened(x.dtype), device=x.device)
                is_parameter = isinstance(x, nn.Parameter)
                self._weights[name] = nn.Parameter(empty, False) if is_parameter else empty
            memo: dict[int, Any] = {
                id(x): self._weights[own]
                for name, x in torch_tensors(self.module).items()
                if (own := self.aliases.get(name, name)) in self._weights
            }
            for module in self.module.modules():
                for value in [*vars(module).values(), *module.buffers(recurse=False)]:
                    # deepcopy refuses the derived tensors that weight_norm leaves behind.
                    if isinstance(value, Tensor) and id(value) not in memo:
                        memo[id(value)] = value.detach().to(_widened(value.dtype), copy=True)
                    elif type(value).__name__ == "ProcessGroup":
                        memo[id(value)] = value
            self._copy = copy.deepcopy(self.module, memo).eval()
        return self._copy

    def _tensors(self, inputs: Sequence[Values]) -> list[Tensor]:
        like = next(iter(self._weights.values()), torch.empty(0))
        return [
            torch.tensor(x, device=like.device, dtype=like.dtype if x.dtype.kind == "f" else None)
            for x in inputs
        ]

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """No fused or reduced-precision kernels, and no lasting change to the generators."""
        devices = {x.device.index for x in self._weights.values() if x.device.type == "cuda"}
        has_fast_path = torch.backends.mha.get_fastpath_enabled()
        has_cudnn = torch.backends.cudnn.enabled
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.cudnn.enabled = False
        try:
            with torch.random.fork_rng(devices), torch.no_grad():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(has_fast_path)
            torch.backends.cudnn.enabled = has_cudnn


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


@contextlib.contextmanager
def _unrolled(model: nn.Module) -> Iterator[None]:
    stock = (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)
    layers: list[Any] = [module for module in model.modules() if type(module).forward in stock]
    for layer in layers:
        vars(layer)["forward"] = functools.partial(torch_rnn.unroll, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
