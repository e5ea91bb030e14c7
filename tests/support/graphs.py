"""CUDA graph capture for the pretend GPU.

As on CUDA, capture changes no tensor on the device, refuses a wait or an upload, and freezes what
the host computed. A replay runs the recorded operations on the same memory. It shows nothing about
streams, the allocator, or which kernels CUDA can capture.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support import gpu


def _on_device(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, gpu.GPUTensor)]


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.made = [], [], []

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        options, writes = options or {}, operation._schema.is_mutable
        if writes:
            targets = _on_device(options["out"] if "out" in options else (arguments[:1], options))
            self.overwritten += [(x.host, x.host.clone()) for x in targets]
        result = operation(*arguments, **options)
        if _on_device((arguments, result)) and not operation.is_view:
            frozen = tree_map_only(
                torch.Tensor, lambda x: x if x.is_cuda else x.clone(), (arguments, options)
            )
            made = [] if writes else _on_device(result)
            self.calls.append((operation, *frozen, made))
            self.made += made
        return result

    def forget_results(self):
        for x in self.made:
            x.host.detach().zero_()
        for target, values in reversed(self.overwritten):
            target.detach().copy_(values)

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, made in self.calls:
            results = _on_device(operation(*arguments, **options))
            for target, result in zip(made, results, strict=False):
                target.host.copy_(result.host)


@contextlib.contextmanager
def pretend_graphs():
    """Within the block, and inside `gpu.pretend_gpu`, `torch.cuda.graph` works."""
    capturing = []

    @contextlib.contextmanager
    def capture(graph, **_):
        capturing.append(graph)
        try:
            with gpu.record() as costs, graph:
                yield
        finally:
            capturing.pop()
        if costs.waits or costs.uploads:
            raise RuntimeError(f"not permitted while capturing: {costs.waits + costs.uploads}")
        graph.forget_results()

    replacements = {
        "CUDAGraph": Graph,
        "graph": capture,
        "is_current_stream_capturing": lambda: bool(capturing),
        "get_sync_debug_mode": lambda: 0,
        **dict.fromkeys(("device", "stream"), lambda _: contextlib.nullcontext()),
        **dict.fromkeys(("Stream", "synchronize", "set_sync_debug_mode"), lambda *_: None),
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            # autospec holds each call to the real signature.
            patch = mock.patch.object(torch.cuda, name, autospec=True, side_effect=replacement)
            stack.enter_context(patch)
        yield
