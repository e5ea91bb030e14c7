"""A linear head gives what its logits would, and never holds them."""

import math

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dualutils as du
import dualutils_numpy.head
from dualutils.logits import Linear
from support.gpu import costs
from support.memory import jax_peak, torch_peak
from support.runner import assert_close

CLASSES, WIDTH = 37, 8
_rng = np.random.default_rng(0)
LAYER = [np.float32(_rng.normal(size=x)) for x in [(3, 23, WIDTH), (CLASSES, WIDTH), CLASSES]]
LABELS = np.where(_rng.random((3, 23)) < 0.8, _rng.integers(1, CLASSES, (3, 23)), -100)
WEIGHTS = np.float32(_rng.normal(size=(4, 3, 23)))
OPTIONS = {"ignore_index": -100, "label_smoothing": 0.1, "z_loss": 0.01}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """Several chunks, of which the last is ragged."""
    monkeypatch.setattr(dualutils_numpy.head, "_CPU_ROWS", 16)
    monkeypatch.setattr(dualutils_numpy.head, "_DEVICE_BYTES_PER_CLASS", 64)
    monkeypatch.setattr(dualutils_numpy.head, "_FEWEST_LOGITS", 1)


def plain_logits(hidden, weight, bias=None, softcap=None):
    logits = functional.linear(hidden, weight, bias)
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def plain_loss(logits):
    logits = logits if logits.dtype == torch.float64 else logits.float()
    labels = torch.tensor(LABELS)
    loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
    return loss + 0.01 * logits.logsumexp(-1)[labels >= 0].square().mean()


def plain_fields(logits):
    log_p, labels = logits.log_softmax(-1), torch.tensor(LABELS)
    at_label = log_p.gather(-1, labels.clamp(0)[..., None])[..., 0]
    fields = at_label, logits.logsumexp(-1), -(log_p.exp() * log_p).sum(-1), log_p.mean(-1)
    return (torch.stack(fields) * torch.tensor(WEIGHTS) * (labels >= 0)).sum()


def our_loss(logits, labels=LABELS):
    return du.logits.cross_entropy(logits, labels, **OPTIONS)[0]


def leaves(dtype=torch.float32, arrays=LAYER, device="cpu"):
    return [torch.tensor(x).to(device, dtype).requires_grad_() for x in arrays]


def with_gradients(loss_of, layer):
    loss = loss_of(*layer)
    return [loss, *torch.autograd.grad(loss, [x for x in layer if x.requires_grad])]


def in_mode(run, loss_of, layer, *others):
    """The loss, and its gradient by each of the `layer`'s arrays."""
    layer, others = list(map(run.array, layer)), list(map(run.array, others))
    if run.backend == "jax":
        loss, gradients = run(jax.value_and_grad(lambda x: loss_of(*x, *others)), layer)
        return [loss, *gradients]
    layer = [x.requires_grad_() for x in layer]
    return with_gradients(lambda *x: run(loss_of, *x, *others), layer)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_summary_is_that_of_the_logits(run, softcap):
    def summarize(hidden, weight, bias, labels):
        return du.logits.summarize(Linear(hidden, weight, bias, softcap), labels, ignore_index=-100)

    logits = plain_logits(*leaves(), softcap).detach()
    expected = du.logits.summarize(logits, LABELS, ignore_index=-100)
    found = run(summarize, *map(run.array, [*LAYER, LABELS]))
    assert_close(found, expected)
    assert found.num_classes == CLASSES


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_loss_and_every_field_have_their_gradients(autodiff, softcap):
    def loss_of(hidden, weight, bias, labels, weights):
        head = Linear(hidden, weight, bias, softcap)
        loss, summary = du.logits.cross_entropy(head, labels, **OPTIONS)
        return 300 * loss + sum([(summary[i] * weights[i]).sum() for i in range(4)])

    def expected(*layer):
        logits = plain_logits(*layer, softcap)
        return 300 * plain_loss(logits) + plain_fields(logits)

    spoilt = np.where(LABELS[..., None] < 0, np.nan, LAYER[0])  # Padding may hold anything.
    found = in_mode(autodiff, loss_of, [spoilt, *LAYER[1:]], LABELS, WEIGHTS)
    assert_close(found, with_gradients(expected, leaves(torch.float64)), atol=1e-4)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_kernels_write_the_gradient_in_the_chunk_s_place(kernel, softcap):
    found = with_gradients(lambda *x: our_loss(Linear(*x, softcap)), leaves(device=kernel))
    assert_close(found, with_gradients(lambda *x: plain_loss(plain_logits(*x, softcap)), leaves()))


def test_under_inductor(inductor):
    found = in_mode(inductor, lambda h, w, y: our_loss(Linear(h, w), y), LAYER[:2], LABELS)
    assert_close(found, with_gradients(lambda *x: plain_loss(plain_logits(*x)), leaves()[:2]))


def test_a_tied_weight_gets_both_gradients(autodiff):
    def loss_of(table, tokens, labels):
        return our_loss(Linear(table[tokens], table), labels)

    def expected(table):
        return plain_loss(table[abs(LABELS) % 7] @ table.T)

    found = in_mode(autodiff, loss_of, LAYER[1:2], abs(LABELS) % 7, LABELS)
    assert_close(found, with_gradients(expected, leaves()[1:2]))


def test_a_class_that_the_bias_rules_out_stays_out_under_a_softcap(autodiff):
    def loss_of(hidden, weight, bias, labels):
        return du.logits.cross_entropy(Linear(hidden, weight, bias, 2.0), labels)[0]

    def expected(hidden, weight, bias):
        logits = plain_logits(hidden, weight[1:], bias[1:], 2.0)
        return functional.cross_entropy(logits.flatten(0, 1), torch.tensor(labels).flatten() - 1)

    labels, bias = abs(LABELS) % 30 + 1, np.float32([-math.inf, *LAYER[2][1:]])
    found = in_mode(autodiff, loss_of, [*LAYER[:2], bias], labels)
    assert_close(found, with_gradients(expected, leaves()))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1,), (41,), (2, 2, 13)], ids=str)
def test_any_shape_of_samples(eager, shape):
    rng = np.random.default_rng(1)
    hidden, labels = np.float32(rng.normal(size=(*shape, WIDTH))), rng.integers(0, CLASSES, shape)
    found = du.logits.cross_entropy(Linear(eager.array(hidden), LAYER[1]), labels)
    assert_close(found, du.logits.cross_entropy(hidden @ LAYER[1].T, labels))


def test_micro_batches_add_up_and_one_with_no_label_gives_nothing():
    def loss_of(hidden, weight):
        options = {**OPTIONS, "batch_size": torch.tensor(LABELS >= 0).sum()}
        parts = [*zip(hidden, LABELS, strict=True), (hidden[0], np.full(23, -100))]
        return sum(du.logits.cross_entropy(Linear(h, weight), y, **options)[0] for h, y in parts)

    expected = with_gradients(lambda *x: plain_loss(plain_logits(*x)), leaves()[:2])
    assert_close(with_gradients(loss_of, leaves()[:2]), expected)


def error(found, exact):
    return [float((x.double() - y).norm() / y.norm()) for x, y in zip(found, exact, strict=True)]


@pytest.mark.parametrize(
    ("dtype", "autocast", "scale"),
    [
        (torch.bfloat16, False, 1 / 3),
        (torch.bfloat16, True, 1),
        (torch.float16, True, 2.0**14),
        (torch.float16, False, 2.0**14),
    ],
)
def test_half_precision_is_as_close_as_the_plain_computation(dtype, autocast, scale):
    def measure(loss_of, layer):
        with torch.autocast("cpu", dtype, enabled=autocast and layer[0].dtype != torch.float64):
            loss = scale * loss_of(*layer)
        gradients = torch.autograd.grad(loss, layer)
        assert [x.dtype for x in gradients] == [x.dtype for x in layer]
        return gradients

    rounded = [x.detach().float().numpy() for x in leaves(dtype)]
    stored = torch.float32 if autocast else dtype
    exact = measure(lambda *x: plain_loss(plain_logits(*x)), leaves(torch.float64, rounded))
    plain = measure(lambda *x: plain_loss(plain_logits(*x)), leaves(stored, rounded))
    ours = measure(lambda *x: our_loss(Linear(*x)), leaves(stored, rounded))
    assert (np.array(error(ours, exact)) <= 1.25 * np.array(error(plain, exact))).all()


@pytest.mark.slow
def test_half_precision_on_jax():
    layer = [jax.numpy.asarray(x, "bfloat16") for x in LAYER]
    rounded = [np.float32(x) for x in layer]
    exact = with_gradients(lambda *x: plain_loss(plain_logits(*x)), leaves(torch.float64, rounded))
    ours = jax.grad(lambda x: our_loss(Linear(*x)))(layer)
    plain = jax.grad(lambda x: our_loss(x[0] @ x[1].T + x[2]))(layer)
    assert [x.dtype for x in ours] == ["bfloat16"] * 3
    ours, plain = [np.array(error(du.convert(x, "torch"), exact[1:])) for x in (ours, plain)]
    assert (ours <= 1.25 * plain).all()


@pytest.mark.slow
def test_a_flax_layer_s_variables_are_arrays():
    layer, hidden = nnx.Linear(WIDTH, CLASSES, rngs=nnx.Rngs(0)), np.float32(LAYER[0])
    ours = nnx.jit(nnx.value_and_grad(lambda x: our_loss(Linear(hidden, x.kernel.T, x.bias))))
    plain = nnx.jit(nnx.value_and_grad(lambda x: our_loss(x(hidden))))
    assert_close(*[jax.tree.leaves(step(layer)) for step in (ours, plain)])
    assert isinstance(du.metrics.topk(layer.bias, 1)[0], jax.Array)


def of_the_summary(head):
    return du.logits.summarize(head, LABELS, ignore_index=-100).log_prob.sum()


@pytest.mark.parametrize(
    ("loss_of", "learning", "products"),
    [(our_loss, (0, 1), 3), (our_loss, (0,), 2), (our_loss, (), 1), (of_the_summary, (0, 1), 4)],
)
@pytest.mark.slow
def test_how_many_products_it_takes(loss_of, learning, products):
    layer = [x.requires_grad_(i in learning) for i, x in enumerate(leaves()[:2])]
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        loss = loss_of(Linear(*layer))
        if learning:
            loss.backward()
    assert counter.get_total_flops() == products * 2 * LABELS.size * CLASSES * WIDTH

    def on_jax(hidden, weight):
        return loss_of(Linear(hidden, weight))

    step = jax.value_and_grad(on_jax, learning) if learning else on_jax
    assert jax.jit(step).lower(*LAYER[:2]).as_text().count("dot_general") == products


@pytest.mark.slow
@pytest.mark.parametrize("loss_of", [our_loss, of_the_summary])
def test_memory_does_not_grow_with_the_logits(loss_of):
    weight = np.zeros((4000, WIDTH), np.float32)
    labels, logits = np.zeros(1024, np.int64), 1024 * 4000 * 4

    def total(hidden, weight):
        head = Linear(hidden, weight)
        if loss_of is our_loss:
            return our_loss(head, labels)
        return du.logits.summarize(head, labels).entropy.sum()

    layer = leaves(arrays=[np.zeros((1024, WIDTH)), weight])
    compiled = torch.compile(total, fullgraph=True, backend="aot_eager")
    for function in (total, compiled):
        assert torch_peak(lambda: with_gradients(function, layer)) < logits / 8  # noqa: B023
    step = jax.jit(jax.grad(total, (0, 1)))
    assert jax_peak(step, *[x.detach().numpy() for x in layer]) < logits / 4


def test_a_step_never_waits(gpu):
    layer, labels = leaves(torch.bfloat16, device=gpu), torch.tensor(LABELS).to(gpu)
    found = costs(lambda: with_gradients(lambda *x: our_loss(Linear(*x, 9.0), labels), layer))
    assert (found.waits, found.uploads) == ([], [])


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_an_activation_checkpoint_and_backward_twice(reentrant):
    layer = leaves()
    loss = checkpoint(lambda *x: our_loss(Linear(*x)), *layer, use_reentrant=reentrant)
    loss.backward(retain_graph=True)
    loss.backward()
    expected = with_gradients(lambda *x: 2 * plain_loss(plain_logits(*x)), leaves())
    assert_close([x.grad for x in layer], expected[1:])


def test_torch_func_works_and_create_graph_raises():
    layer = leaves()
    found = torch.func.grad(lambda x: our_loss(Linear(*x)))(layer)
    assert_close(found, with_gradients(lambda *x: plain_loss(plain_logits(*x)), layer)[1:])
    for loss_of in (our_loss, of_the_summary):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(loss_of(Linear(*layer)), layer, create_graph=True)


@pytest.mark.slow
def test_a_second_derivative_and_a_head_as_an_argument_of_jit():
    def penalty(logits_of, head):
        def loss_of(hidden):
            logits = logits_of(head._replace(hidden=hidden))
            return our_loss(logits) ** 2 + of_the_summary(logits) ** 2 / 1e4

        return (jax.grad(loss_of)(head.hidden) ** 2).sum()

    def dense(head):
        return head.softcap * jax.numpy.tanh(head.hidden @ head.weight.T / head.softcap)

    step, head = jax.jit(jax.grad(penalty, 1), static_argnums=0), Linear(*LAYER[:2], None, 4.0)
    assert_close(step(lambda x: x, head)[:2], step(dense, head)[:2], rtol=1e-3)


def test_the_curriculum_and_the_audit_take_a_head(autodiff):
    rule = du.curriculum.RunParameters(num_instances=3, epochs=10, held_out=0.1)
    paper = du.curriculum.DataParameters(num_instances=3, instance_lr=0.1, instance_init=2.0)

    def loss_of(logits, *batch):
        selected, _ = rule.step(states[0], logits, *batch, ignore_index=-100)
        tempered, tables = paper.step(states[1], logits, *batch, ignore_index=-100)
        record = audit.update(states[2], logits, *batch, ignore_index=-100)
        return selected + tempered + tables.log_instance.sum() + record.totals.sum()

    audit, batch = du.curriculum.LabelAudit(3), (LABELS, np.arange(3))
    states = [x.init(like=autodiff.array(LABELS)) for x in (rule, paper, audit)]
    found = in_mode(autodiff, lambda h, w, *x: loss_of(Linear(h, w), *x), LAYER[:2], *batch)
    batch, states = list(map(torch.tensor, batch)), [x.init() for x in (rule, paper, audit)]
    assert_close(found, with_gradients(lambda h, w: loss_of(h @ w.T, *batch), leaves()[:2]))


def test_soft_targets_and_every_metric_take_a_head(eager):
    head, labels = Linear(*map(eager.array, LAYER)), abs(LABELS) % CLASSES
    logits = eager.array(plain_logits(*leaves()).detach())
    soft = np.float32(np.eye(CLASSES)[labels] * 0.9 + 0.1 / CLASSES)
    assert_close(du.logits.cross_entropy(head, soft), du.logits.cross_entropy(logits, soft))
    assert_close(*[du.metrics.topk_accuracy(x, labels) for x in (head, logits)])
    assert_close(*[du.metrics.fit_temperature(x, labels) for x in (head, logits)])
    summarized = du.metrics.Collection(top=du.metrics.TopKAccuracy(), fit=du.metrics.Calibration())
    for metric in (summarized, du.metrics.AUROC(num_classes=CLASSES)):
        states = [
            metric.update(metric.init(), x, LABELS, ignore_index=-100) for x in (head, logits)
        ]
        assert_close(*map(metric.compute, states))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": LAYER[1].T}, r"hidden \(3, 23, 8\).*weight \(8, 37\).*pass weight\.T"),
        ({"weight": LAYER[1][:, :5]}, r"hidden \(3, 23, 8\).*weight \(37, 5\).*\(classes, width\)"),
        ({"weight": np.float16(LAYER[1])}, r"\(3, 23, 8\).*float32.*\(37, 8\).*float16.*one dtype"),
        ({"bias": LAYER[2][:5]}, r"weight \(37, 8\).*bias \(5,\)"),
        ({"softcap": 0}, "softcap must be"),
        ({"hidden": LAYER[0][:, 1:]}, r"labels must.*\(3, 22\).*\(3, 23\)"),
    ],
)
def test_a_head_that_does_not_fit_shows_its_shapes(eager, change, message):
    head = Linear(*LAYER)._replace(**change)
    with pytest.raises(ValueError, match=message):
        our_loss(Linear(*map(eager.array, head[:3]), head.softcap))


def test_an_unknown_label_and_another_class_axis_are_refused():
    with pytest.raises(IndexError, match="ignore_index=-100"):
        du.logits.summarize(Linear(*LAYER), LABELS)
    with pytest.raises(ValueError, match="classes last"):
        du.logits.summarize(Linear(*LAYER), LABELS, class_axis=1)


def test_an_integer_attention_mask_is_read(run):
    def loss_of(hidden, weight, labels, mask):
        return du.logits.cross_entropy(Linear(hidden, weight), labels, mask=mask)[0]

    segments = (LABELS >= 0) * np.arange(1, 24)
    expected = du.logits.cross_entropy(LAYER[0] @ LAYER[1].T, LABELS, ignore_index=-100)[0]
    run.check(run(loss_of, *map(run.array, [*LAYER[:2], LABELS, segments])), expected)
