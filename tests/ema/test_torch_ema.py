"""dualutils.torch.ModelEMA and set_requires_grad."""

import copy

import pytest
import torch
from torch import nn

from dualutils.ema import EMA
from dualutils.imbalance import FDS
from dualutils.torch import FDSLayer, ModelEMA, set_requires_grad
from dualutils_torch import averaging
from support.gpu import costs
from support.runner import assert_close, assert_identical, snapshot


def network(value=0.0):
    return fill(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), value)


def fill(model, value):
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model


def first_values(model):
    return {name: x.flatten()[0].item() for name, x in model.state_dict().items()}


@pytest.mark.parametrize(("buffers", "statistic"), [("copy", 4), ("average", 1), (None, 1)])
def test_batch_norm_statistics_follow(buffers, statistic):
    model = network()
    ema = ModelEMA(model, 0.75, buffers=buffers)
    ema.update(fill(model, 4))
    values = first_values(ema.module)
    assert (values["0.weight"], values["1.running_var"]) == (1, statistic)
    assert values["1.num_batches_tracked"] == 4
    assert model.training
    assert not ema.module.training
    assert not any(p.requires_grad for p in ema.module.parameters())


def test_an_infinite_mask_is_not_averaged_into_nan():
    model = network()
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    ema = ModelEMA(model, buffers="average")
    ema.update(model)
    assert_identical(ema.module.mask, model.mask)


def test_by_default_only_a_norm_s_statistics_are_averaged():
    model = nn.ModuleList([network(), FDSLayer(FDS([0.0, 1.0, 2.0], [1.0]), 2)])
    model.register_buffer("queue", torch.zeros(2))
    ema = ModelEMA(fill(model, 0), 0.5)
    ema.update(fill(model, 4))
    averaged = {name for name, x in first_values(ema.module).items() if x == 2}
    assert averaged - dict(model.named_parameters()).keys() == {
        "0.1.running_mean",
        "0.1.running_var",
    }


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("buffers", [None, "average"])
def test_sparse_tensors(buffers):
    def build(value):
        model = network()
        model.register_buffer("coo", (value * torch.eye(2)).to_sparse())
        model.register_buffer("csr", (value * torch.eye(2)).to_sparse_csr())
        model.weight = nn.Parameter((value * torch.eye(2)).to_sparse())
        return model

    ema = ModelEMA(build(1), 0.5, buffers=buffers)
    ema.update(model := build(3))
    ema.load_state_dict(copy.copy(ema.state_dict()))
    with ema.applied(model):
        assert [x.to_dense()[0, 0] for x in (model.coo, model.csr, model.weight)] == [3, 3, 2]
    assert model.weight.to_dense()[0, 0] == 3


def test_a_frozen_mask_keeps_its_infinities_and_costs_no_wait(gpu):
    model = network()
    model.mask = nn.Parameter(torch.tensor([0.0, -torch.inf]), requires_grad=False)
    ema = ModelEMA(model.to(gpu), 0.5)
    assert not costs(lambda: ema.update(model)).waits
    assert ema.module.mask.tolist() == [0, -torch.inf]


def test_half_precision_models_get_a_float32_average(dtype):
    model = network(1).to(getattr(torch, dtype))
    ema = ModelEMA(model, 0.9999)
    fill(model, 2)
    for _ in range(2000):
        ema.update(model)
    assert ema.module[0].weight.dtype == torch.float32
    assert first_values(ema.module)["0.weight"] == pytest.approx(1.18128, rel=1e-4)


def test_tied_weights_move_once():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    ema = ModelEMA(fill(model, 0), 0.9)
    ema.update(fill(model, 1))
    assert ema.module[1].weight is ema.module[0].weight
    assert first_values(ema.module)["1.weight"] == pytest.approx(0.1)


def test_sees_through_compile_at_any_depth():
    model = network()
    ema = ModelEMA(torch.compile(model, backend="eager"), 0.5)
    model[0] = torch.compile(model[0], backend="eager")
    ema.update(nn.DataParallel(fill(model, 2)))
    assert first_values(ema.module)["0.weight"] == 1


def test_a_compiled_forward_method_runs_the_average():
    model = fill(nn.Linear(1, 1, bias=False), 0)
    model.forward = torch.compile(model.forward, backend="eager")
    ema = ModelEMA(model, 0.75)
    ema.update(fill(model, 1))
    assert ema.module(torch.ones(1)).item() == 0.25


def test_buffers_that_cannot_be_written_to():
    model = network()
    model.register_buffer("expanded", torch.ones(1).expand(3))
    model.register_buffer("cache", torch.zeros(2))
    ema = ModelEMA(model)
    with torch.inference_mode():  # As a forward pass that fills a cache does.
        model.cache, ema.module.cache = torch.ones(2), torch.zeros(2)
        ema.update(model)
    ema.update(model)
    with torch.inference_mode():
        model.cache = cache = torch.full((2,), 2.0)
    with ema.applied(model):
        assert (model.cache.tolist(), model.expanded.tolist()) == ([1, 1], [1, 1, 1])
    assert model.cache is cache
    assert cache.tolist() == [2, 2]


def test_notices_replaced_tensors_and_modules():
    model = network()
    ema = ModelEMA(model, 0.0)
    ema.update(model)
    model[0].weight = nn.Parameter(torch.full((2, 2), 1.0))
    ema.update(model)
    assert_close(ema.module.state_dict(), model.state_dict())
    model[1].running_mean = torch.full((2,), 2.0)
    model[0].bias.data = torch.full((2,), 3.0)
    ema.update(model)
    assert_close(ema.module.state_dict(), model.state_dict())
    model[0] = fill(nn.Linear(2, 2), 4)
    ema.update(model)
    assert_close(ema.module.state_dict(), model.state_dict())
    ema.update(model.bfloat16())
    ema.update(fill(model, 5))
    assert_close(ema.module.state_dict(), model.state_dict())


def test_follows_caches_that_appear_and_grow():
    model = network()
    ema = ModelEMA(model)
    ema.update(model)
    for size in (2, 5):
        model[0].register_buffer("cache", torch.arange(size), persistent=False)
        ema.update(model)
        assert ema.module[0].cache.tolist() == list(range(size))
    assert "0.cache" not in ema.state_dict()["average"]


@pytest.mark.slow
def test_update_compiles_as_one_graph():
    model = network()
    eager, compiled = (ModelEMA(model, EMA(0.9, warmup=True, every=2)) for _ in range(2))
    update = torch.compile(lambda: compiled.update(model), fullgraph=True, backend="aot_eager")
    for value in range(5):
        eager.update(fill(model, value))
        update()
    assert first_values(eager.module)["0.weight"] > 2
    assert_close(compiled.state_dict(), eager.state_dict())


def test_applied_restores_exactly_even_after_an_error(dtype):
    model = network(1).to(getattr(torch, dtype))
    ema = ModelEMA(model)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    before, average = snapshot((model.state_dict(), ema.state_dict()))

    def evaluate():
        with ema.applied(model):
            assert set(first_values(model).values()) == {1}
            model(torch.randn(4, 2).to(model[0].weight))
            ema.update(model)

    with pytest.raises(RuntimeError, match="inside applied"):
        evaluate()
    assert_identical((model.state_dict(), ema.state_dict()), (before, average))


def test_applied_is_seen_under_autocast():
    model, x = fill(nn.Linear(1, 1), 1), torch.ones(1)
    ema = ModelEMA(model)
    fill(model, 2)
    with torch.autocast("cpu"):
        outputs = [model(x).item()]
        with ema.applied(model):
            outputs.append(model(x).item())
        assert [*outputs, model(x).item()] == [4, 2, 4]


def test_saved_and_copied_states_continue_alike(tmp_path):
    model, settings = network(), EMA(0.9, warmup=True)
    ema = ModelEMA(model, settings)
    ema.update(fill(model, 1))
    torch.save(ema.state_dict(), tmp_path / "ema.pt")
    restored, copied = ModelEMA(network(7), settings), copy.deepcopy(ema)
    restored.load_state_dict(torch.load(tmp_path / "ema.pt"))
    for each in (ema, restored, copied):
        each.update(fill(model, 2))
    assert_identical([restored.state_dict(), copied.state_dict()], [ema.state_dict()] * 2)


def test_device_holds_the_average_elsewhere():
    model = network()
    ema = ModelEMA(model, device="meta")
    ema.update(model)
    assert {x.device.type for x in ema.module.state_dict().values()} == {"meta"}
    assert not ema.state_dict()["step"].is_meta


def test_weight_norm_models_can_be_copied():
    with pytest.warns(FutureWarning):
        model = nn.utils.weight_norm(nn.Linear(2, 2))
    x = torch.ones(2)
    assert_close(ModelEMA(model).module(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_models_can_be_averaged():
    model = torch.jit.script(network())
    ema = ModelEMA(model, 0.5)
    for _ in range(2):
        ema.update(fill(model, 4))
    assert first_values(ema.module)["0.weight"] == 3
    assert first_values(model)["0.weight"] == 4


def test_mismatches_are_named_and_change_nothing():
    ema = ModelEMA(network(1), 0.5)
    before = snapshot(ema.state_dict())
    wider = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(3))
    with pytest.raises(ValueError, match=r"1\.weight has shape \(3,\)"):
        ema.update(wider)
    with pytest.raises(ValueError, match=r"1\.weight'\] is missing"):
        ema.update(network()[:1])
    with pytest.raises(ValueError, match=r"1\.weight'\] has shape"):
        ema.load_state_dict(ModelEMA(wider).state_dict())
    assert_identical(ema.state_dict(), before)
    with pytest.raises(ValueError, match="buffers"):
        ModelEMA(wider, buffers="mean")
    with pytest.raises(ValueError, match="no values yet"):
        ModelEMA(nn.LazyLinear(2))


def test_casting_the_average_down_is_an_error():
    model = nn.Linear(2, 2)
    ema = ModelEMA(model)
    ema.update(model)
    ema.module.half()
    with pytest.raises(TypeError, match="too coarse"):
        ema.update(model)


def test_set_requires_grad():
    first, second = network(), network()
    set_requires_grad((m for m in (first, None, second)), False)
    set_requires_grad(second, True)
    assert [{p.requires_grad for p in m.parameters()} for m in (first, second)] == [{False}, {True}]
    with pytest.raises(TypeError, match="modules"):
        set_requires_grad([first, "second"], True)
    assert not first[0].weight.requires_grad


@pytest.mark.parametrize(("limit", "launches"), [(2**26, 2), (250, 8)])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision_takes_a_few_launches(gpu, monkeypatch, half, limit, launches):
    monkeypatch.setattr(averaging, "_WIDENED_AT_ONCE", limit)
    start = torch.randn(200, 5).to(half)
    model = nn.ParameterList([row.to(gpu) for row in start.clone()])
    ema = ModelEMA(model, 0.75)
    with torch.no_grad():
        for weight in model:
            weight.mul_(2)
    assert len(costs(lambda: ema.update(model)).launches) == launches
    assert_close(torch.stack(list(ema.module)), start.float() * (2 - 0.75**2), rtol=1e-6, atol=0)
