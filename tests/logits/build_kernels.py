"""Compile each kernel for each GPU, as a launch on real tensors would. It needs no GPU.

Prints the target, the kernel and the size of its binary. Triton must not be interpreting.
"""

import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dualutils_torch.kernels import operators

TARGETS = GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)
POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.bool: "*i1",
}


class Recorder:
    """Takes a kernel's place, and keeps what Triton's launcher would compile."""

    def __init__(self, kernel, sources):
        self.kernel, self.sources = kernel, sources

    def __getitem__(self, _grid):
        return self.record

    def record(self, *arguments, num_warps, **constants):
        signature, aligned = dict.fromkeys(self.kernel.arg_names, "constexpr"), {}
        for i, (name, x) in enumerate(zip(self.kernel.arg_names, arguments, strict=False)):
            is_tensor = isinstance(x, torch.Tensor)
            if isinstance(x, float):
                signature[name] = "fp32"
                continue
            if not is_tensor and x in (None, 1):
                constants[name] = x
                continue
            signature[name] = POINTERS[x.dtype] if is_tensor else "i32" if x < 2**31 else "i64"
            if is_tensor or x % 16 == 0:
                aligned[i,] = [["tt.divisibility", 16]]
        self.sources.append((ASTSource(self.kernel, signature, constants, aligned), num_warps))


def launches():
    """A language model's batch, with every option; sliced logits; maps; and a single logit."""
    sources = []
    for name in ("summarize_rows", "write_gradient"):
        setattr(operators.summary, name, Recorder(getattr(operators.summary, name), sources))
    operators.IS_INTERPRETED = True  # So that no device is selected.
    for logits, has_options in [
        (torch.empty(2, 128_256, dtype=torch.bfloat16), True),
        (torch.empty(2, 3, 50_257, dtype=torch.float16)[:, :-1], False),
        (torch.empty(2, 21, 4, 4).movedim(1, -1), True),
        (torch.empty(1), False),
    ]:
        labels = torch.zeros(logits.shape[:-1], dtype=torch.int64)
        mask, column = (labels == 0, labels.float()) if has_options else (None, None)
        results = operators.summarize(logits, labels, mask, column)
        saved = results[2], *results[-2:]
        operators.summary_gradient(logits, labels, mask, column, *saved, results[0], *[column] * 3)
    operators.review.review = Recorder(operators.review.review, sources)
    operators.review_epoch(torch.zeros(512, 4), torch.zeros(11), torch.zeros(64, 5), [1.0] * 18)
    return sources


if __name__ == "__main__":
    for target, (source, warps) in itertools.product(TARGETS, launches()):
        built = triton.compile(source, target=target, options={"num_warps": warps})
        print(target.arch, built.name, len(built.kernel))
