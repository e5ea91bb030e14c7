"""How many operations a call launches on an accelerator, where each small one costs its launch.

They are counted on the tests' pretend GPU, so the counts need no device and do not vary. Triton's
interpreter runs the kernels, each as one launch.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import dualutils as du
import dualutils.torch
from bench_logits import Readers
from harness import Call, Row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import gpu

BATCH, CLASSES, INSTANCES, BINS = 256, 1000, 10_000, 100


def count(name: str, ours: Call, other_name: str, other: Call, limit: int | None = None) -> Row:
    found, floor = (len(gpu.costs(call).launches) for call in (ours, other))
    return Row(name, "torch", found, other_name, floor, limit and limit / floor, unit="ops")


def accuracy_as_in_timm(logits: Tensor, labels: Tensor) -> list[Tensor]:
    hits = logits.topk(5).indices.t() == labels
    return [hits[:k].reshape(-1).float().sum() * 100 / len(labels) for k in (1, 5)]


def temperatures_by_hand(logits: Tensor, labels: Tensor, indices: Tensor) -> Call:
    """Autograd and momentum SGD on the batch's rows, with no care for repeats, masks or NaN."""
    table, velocity = logits.new_zeros(INSTANCES), logits.new_zeros(INSTANCES)

    def step() -> None:
        rows = table[indices].requires_grad_()
        functional.cross_entropy(logits / rows.exp()[:, None], labels).backward()
        moved = 0.9 * velocity[indices] + rows.grad
        velocity[indices] = moved
        table[indices] = (rows.detach() - 0.1 * moved).clamp(-3, 3)

    return step


def raw_sums_by_hand(features: Tensor, targets: Tensor) -> Call:
    """Counts, sums and sums of squares, which lose their digits when the mean is large."""
    edges, counts = torch.arange(1.0, BINS, device=features.device), features.new_zeros(BINS)
    sums, squares = features.new_zeros(2, BINS, features.shape[1])

    def observe() -> None:
        bins = torch.bucketize(targets, edges, right=True)
        counts.index_add_(0, bins, torch.ones_like(targets))
        sums.index_add_(0, bins, features)
        squares.index_add_(0, bins, features * features)

    return observe


def region_by_hand(attention: Tensor) -> Call:
    """Pooling and two tables of windows, with ties and NaN left to the device."""
    inside, outside = (torch.tensor(x, device=attention.device) for x in du.tokens.regions(7, 5))

    def select() -> tuple[Tensor, Tensor]:
        best = functional.avg_pool2d(attention.view(-1, 1, 7, 7), 5, 1).flatten(1).argmax(1)
        cells = inside[best]
        ranked = cells.gather(1, attention.gather(1, cells).argsort(1, descending=True))
        return ranked[:, :20], torch.cat([outside[best], ranked[:, 20:]], 1)

    return select


def on_a_summary(logits: Tensor, labels: Tensor, indices: Tensor) -> Iterator[Row]:
    readers, learning = Readers(*logits.shape), logits.clone().requires_grad_()
    states, summary = readers.init(logits), du.logits.summarize(logits, labels)

    def backward(loss_of: Callable[[], Tensor]) -> Call:
        return lambda: torch.autograd.grad(loss_of(), learning)

    plain = "plain cross-entropy", backward(lambda: functional.cross_entropy(learning, labels))
    everything = backward(lambda: readers.step(learning, states, labels, indices)[0])
    yield count("Curriculum, gradient, audit, four metrics", everything, *plain, limit=60)
    loss = backward(lambda: du.logits.cross_entropy(learning, labels)[0])
    yield count("cross_entropy, gradient, summary", loss, *plain)
    audit = functools.partial(
        readers.audit.update, states[1], summary, labels, indices, donate=True
    )
    yield count("LabelAudit.update of a summary", audit, *plain)
    yield count(
        "Four metrics of a summary",
        lambda: readers.metrics.update(states[2], summary, labels),
        *plain,
    )


def ema_step(like: Tensor, dtype: torch.dtype) -> Call:
    model = torch.nn.ParameterList([like.new_zeros(64, dtype=dtype) for _ in range(200)])
    return functools.partial(dualutils.torch.ModelEMA(model).update, model)


def rows(_device: str) -> Iterator[Row]:
    os.environ.update(TRITON_INTERPRET="1", DUALUTILS_TRITON="1")
    with gpu.pretend_gpu() as device:
        logits = torch.randn(BATCH, CLASSES).to(device)
        labels, indices = (
            torch.randint(CLASSES, (BATCH,)).to(device),
            torch.arange(BATCH).to(device),
        )
        yield from on_a_summary(logits, labels, indices)
        half, single = (ema_step(logits, dtype) for dtype in (torch.bfloat16, torch.float32))
        yield count("ModelEMA.update, 200 bfloat16 tensors", half, "in float32", single, limit=10)
        yield count(
            "topk_accuracy, k=(1, 5)",
            lambda: du.metrics.topk_accuracy(logits, labels, (1, 5)),
            "as in timm",
            lambda: accuracy_as_in_timm(logits, labels),
            limit=18,
        )

        curriculum = du.curriculum.DataParameters(num_instances=INSTANCES, instance_lr=0.1)
        tables, learning = curriculum.init(like=logits), logits.clone().requires_grad_()

        def step() -> Tensor:
            return curriculum.step(tables, learning, labels, indices, donate=True)[0]

        by_hand = temperatures_by_hand(learning, labels, indices)
        name = "Curriculum step, one table"
        plain = functools.partial(functional.cross_entropy, learning, labels)
        yield count(name, step, "plain cross-entropy", plain, limit=44)
        yield count(
            f"{name}, with its backward pass", lambda: step().backward(), "by hand", by_hand
        )

        untuned = du.curriculum.DataParameters.for_run(INSTANCES, batch_size=len(labels), epochs=90)
        guarded = untuned.init(like=logits)
        yield count(
            "Curriculum step, for_run",
            lambda: untuned.step(guarded, learning, labels, indices, donate=True),
            "plain cross-entropy",
            plain,
        )

        fds = du.imbalance.FDS(range(BINS + 1), du.imbalance.kernel_window())
        state, targets = fds.init(CLASSES, like=logits), labels / 10
        yield count(
            "FDS.observe",
            lambda: fds.observe(state, logits, targets, donate=True),
            "raw sums by hand",
            raw_sums_by_hand(logits, targets),
        )

        attention = logits[:, :49].contiguous()
        yield count(
            "select_region, 5 x 5 of 7 x 7",
            lambda: du.tokens.select_region(attention, 5, 0.8),
            "by hand",
            region_by_hand(attention),
        )
