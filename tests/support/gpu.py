"""A pretend GPU on torch's CPU wheel, to take the CUDA branches and to count what a step costs.

Its tensors say `is_cuda`, hold real values and have real gradients. As on CUDA, mixing devices
raises. It shows nothing about NCCL, streams, CUDA's generator or speed.
"""

import contextlib
import functools
import types
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

DEVICE = "pretend:0"
SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

_COPIES = {aten._to_copy.default, aten.copy_.default}
# These take their indices from the CPU too, by copying them.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host must see values to know the result, or its shape.
_WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_consecutive, aten.unique_dim, aten.is_nonzero),
}
_ALLOCATING = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.lift_fresh, aten.is_pinned),
}


@dataclass
class Costs:
    """The names of the operations that launch a kernel, make the host wait, or upload."""

    launches: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    uploads: list[str] = field(default_factory=list)


_recorders: list[Costs] = []


@contextlib.contextmanager
def record():
    """Collect the `Costs` of a block, inside `pretend_gpu`."""
    _recorders.append(Costs())
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def costs(step):
    """The `Costs` of the second call of `step`: the first may move a state or fill a cache."""
    step()
    with record() as found:
        step()
    return found


def _note(kind, operation):
    for recorder in _recorders:
        getattr(recorder, kind).append(operation.overloadpacket.__name__)


class GPUTensor(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=DEVICE, **layout
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, _types, arguments=(), options=None):
        return _run(operation, arguments, options or {})

    def __tensor_flatten__(self):
        # With these two, Module.to swaps whole tensors, and so keeps `host`.
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return GPUTensor(inner["host"])

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        return self.detach().cpu().numpy(force=True)

    def __repr__(self):
        return f"GPUTensor({self.host!r})"


def _run(operation, arguments, options):
    tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
    on_gpu = any(isinstance(x, GPUTensor) for x in tensors)
    asked = options.get("device")
    to_gpu = on_gpu if asked is None else torch.device(asked).type == "pretend"
    if not (on_gpu or to_gpu):
        return operation(*arguments, **options)
    _account(operation, arguments, options, tensors, to_gpu)
    plain, plain_options = tree_map_only(GPUTensor, lambda x: x.host, (arguments, options))
    if asked is not None and to_gpu:
        plain_options["device"] = torch.device("cpu")
    result = operation(*plain, **plain_options)
    if to_gpu:
        result = tree_map_only(torch.Tensor, GPUTensor, result)
    if operation is aten.copy_.default:
        return arguments[0]
    if result is None or not to_gpu:
        return result
    return return_and_correct_aliasing(operation, arguments, options, result)


def _account(operation, arguments, options, tensors, to_gpu):
    packet = operation.overloadpacket
    from_host = [x for x in tensors if not isinstance(x, GPUTensor)]
    if operation in _COPIES or packet is aten._foreach_copy_:
        if operation is not aten._to_copy.default:
            to_gpu = isinstance(tensors[0], GPUTensor)
        if not to_gpu:
            waits = not (options.get("non_blocking") or arguments[-1] is True)
            return _note("waits" if waits else "launches", operation)
        return _note("uploads" if from_host else "launches", operation)
    if packet in _INDEXING and isinstance(tensors[0], GPUTensor):
        indices = [x for x in arguments[1] if x is not None]
        if any(x.dtype == torch.bool for x in indices):
            _note("waits", operation)
        if any(not isinstance(x, GPUTensor) for x in indices):
            _note("uploads", operation)
        from_host = [x for x in from_host if not any(x is index for index in indices)]
    # A scalar on the CPU is passed as the kernel's argument, but cannot be written to.
    writes_host = operation._schema.is_mutable and not isinstance(tensors[0], GPUTensor)
    if options.get("device") is None and (writes_host or any(x.ndim for x in from_host)):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operation} found {DEVICE} and cpu"
        )
    if packet in _WAITING:
        return _note("waits", operation)
    if not operation.is_view and packet not in _ALLOCATING:
        _note("launches", operation)
    return None


class _Factories(TorchDispatchMode):
    """Sees the calls that have a `device=` but no `GPUTensor`."""

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        return _run(operation, arguments, options or {})


@functools.cache
def _register():
    # Never available, so that torch and the library do not pick it as the default accelerator.
    module = backend_registration._DummyBackendModule()
    module.is_available, module.device_count = lambda: False, lambda: 0
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    backend_registration._setup_privateuseone_for_python_backend("pretend", module)

    # `torch.tensor(data, device=)` runs with Python's dispatch off, so it needs real kernels.
    def empty_strided(size, stride, *, dtype=None, **_):
        return GPUTensor(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))

    def upload(source, target, non_blocking=False):
        _note("uploads", aten.copy_.default)
        target.host.copy_(source)
        return target

    library = torch.library.Library("aten", "IMPL")
    library.impl("empty_strided", empty_strided, "PrivateUse1")
    library.impl("_copy_from", upload, "PrivateUse1")
    return library


@contextlib.contextmanager
def pretend_gpu():
    """Within the block, `DEVICE` works as a device. Yields it."""
    _register()
    # Copies are over at once here, so an event has always happened.
    event = types.SimpleNamespace(query=lambda: True, synchronize=lambda: None)
    stream = types.SimpleNamespace(record_event=lambda: event)
    with (
        mock.patch("torch.cuda.current_stream", return_value=stream),
        torch.autograd.set_multithreading_enabled(False),
        _Factories(),
    ):
        yield torch.device(DEVICE)
