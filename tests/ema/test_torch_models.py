"""ModelEMA on torch models that are awkward to copy, that move, or that are mostly frozen."""

import copy
import functools
import pickle
import types
from unittest import mock

import pytest
import torch
from torch import nn

import dualutils as du
from dualutils.ema import EMA, PostHocEMA, PowerEMA
from dualutils.torch import ModelEMA
from support.gpu import costs
from support.processes import run_ranks
from support.runner import assert_close, assert_identical, snapshot

ONE = torch.ones(1)


def line(value=0.0):
    return fill(nn.Linear(1, 1, bias=False), value)


def fill(model, value):
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


class Wrapper:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


def closure(forward):
    return lambda x: forward(x)


def over_the_weight(forward):
    weight = forward.__self__.weight
    return lambda x: x * weight[0]


WRAPPERS = {
    "closure": closure,
    "autocast": torch.autocast("cpu"),
    "default": lambda forward: lambda x, forward=forward: forward(x),
    "partial": lambda forward: functools.partial(closure(forward)),
    "object": lambda forward: Wrapper(torch.no_grad()(forward)),
    "method": lambda forward: types.MethodType(lambda _, x: forward(x), forward.__self__),
    "weight": over_the_weight,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_replaced_forward_runs_the_average(wrap):
    model = line()
    model.forward = wrap(model.forward)
    ema = ModelEMA(model, 0.75)
    ema.update(fill(model, 1))
    assert (ema.module(ONE).item(), model(ONE).item()) == (0.25, 1)


def test_a_hook_runs_the_average_and_keeps_its_own_data():
    model, seen = nn.Sequential(line()), []
    model.register_forward_hook(lambda _, x, y: seen.append(y.item()) or y + model[0](*x))
    ema = ModelEMA(model, 0.75)
    ema.update(fill(model, 1))
    assert (ema.module(ONE).item(), seen) == (0.5, [0.25])


def through_a_global(model):
    model.forward = eval("lambda x: original(x)", {"original": model.forward})


def through_a_trainer(model):
    trainer = types.SimpleNamespace(model=model)
    model.forward = lambda x: x * trainer.model.weight[0]


def with_a_derived_tensor(model):
    model.features = {"last": model(ONE)}


@pytest.mark.parametrize("spoil", [through_a_global, through_a_trainer, with_a_derived_tensor])
def test_a_model_that_cannot_be_copied_has_all_but_module(spoil):
    model = line()
    spoil(model)
    ema = ModelEMA(model, 0.75)
    ema.update(fill(model, 1))
    with ema.applied(model):
        assert model(ONE).item() == 0.25
    with pytest.raises(TypeError, match=r"cannot be copied.*ema\.applied"):
        _ = ema.module


def test_a_harmless_function_in_a_script_is_not_refused():
    model = line()
    model.scale = eval("lambda x: x.model * factor", {"model": model, "factor": 2})
    assert ModelEMA(model).module.scale is model.scale


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_s_unit_vectors_are_not_averaged(norm):
    torch.manual_seed(0)
    model = nn.Sequential(*[norm(nn.Linear(4, 4, bias=False)) for _ in range(8)])
    x = torch.randn(16, 4)
    for _ in range(20):
        model(x)
    ema = ModelEMA(model, 0.5, buffers="average")
    for vector in model.buffers():
        vector.neg_()  # The same singular vectors.
    ema.update(model)
    assert_close(ema.module(x), model.eval()(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("buffers", ["copy", "average"])
def test_a_quantisation_aware_model_resumes(buffers):
    from torch.ao import quantization

    def build():
        model = nn.Sequential(nn.Linear(4, 3))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model = quantization.prepare_qat(model)
        return model, ModelEMA(model, PostHocEMA(), buffers=buffers)

    (model, ema), (fresh, resumed), x = build(), build(), torch.randn(8, 4)
    model(x)
    ema.update(model)
    resumed.load_state_dict(ema.state_dict())
    resumed.copy_to(fresh)
    assert fresh[0].weight_fake_quant.scale.shape == (3,)
    assert_identical(fresh.state_dict(), ema.module.state_dict())
    model(x)
    ema.update(model), resumed.update(model)
    assert_identical(resumed.state_dict(), ema.state_dict())


@pytest.mark.slow
def test_levit_s_cached_bias_follows_the_average():
    import transformers

    sizes = {"hidden_sizes": [16] * 3, "num_attention_heads": [1] * 3, "key_dim": [4] * 3}
    model = transformers.LevitModel(
        transformers.LevitConfig(image_size=64, depths=[1] * 3, **sizes)
    )
    ema, x = ModelEMA(model, 0.5), torch.randn(2, 3, 64, 64)
    held = ema.module

    def run(model):
        return model.requires_grad_(False)(x).last_hidden_state

    for _ in range(2):
        for weight in model.parameters():
            weight.data.normal_()
        ema.update(model)
        ema.copy_to(exported := type(model)(model.config))
        expected, live = run(exported.eval()), run(model.eval())
        assert_identical([run(held), run(ema.module)], [expected] * 2)
        with ema.applied(model):
            assert_identical(run(model), expected)
        assert_identical(run(model), live)
    ema.copy_to(model)
    assert_identical(run(model), expected)


class Folding(nn.Module):
    """Evaluation adds the adapter into the base weight, and training takes it out again."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(2, 1, bias=False).requires_grad_(False)
        self.adapter, self.is_folded = nn.Parameter(torch.zeros(1, 2)), False
        self.base.weight.fill_(0.1)

    def train(self, mode=True):
        if mode == self.is_folded:
            self.base.weight.data += -self.adapter.data if mode else self.adapter.data
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return self.base(x) + (0 if self.is_folded else x @ self.adapter.T)


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("training", [True, False], ids=["from training", "from evaluation"])
def test_an_adapter_that_evaluation_folds_in(trainable_only, training):
    model, x = nn.Sequential(Folding()), torch.tensor([1.0, 0.0])
    ema = ModelEMA(model.train(training), 0.5, trainable_only=trainable_only)
    for value, average in ((4, 2.1), (10, 6.1)):
        model.train()[0].adapter.data.fill_(value)
        ema.update(model.train(training))
        before = snapshot(model.state_dict())
        if trainable_only:
            with pytest.raises(TypeError, match=r"frozen weights.*ema\.applied"):
                _ = ema.module
        else:
            assert ema.module.eval()(x).item() == pytest.approx(average)
        with ema.applied(model):
            assert model.eval()(x).item() == pytest.approx(average)
        assert_identical(model.state_dict(), before)
        assert model.train()(x).item() == pytest.approx(value + 0.1)
    ema.copy_to(model.eval())
    assert model(x).item() == pytest.approx(average)


def test_any_other_model_keeps_the_mode_that_the_block_gave_it():
    model = type("Own", (nn.Linear,), {"train": lambda *a: nn.Linear.train(*a)})(2, 2)
    ema = ModelEMA(model)
    with ema.applied(model):
        model.eval()
    assert not model.training
    module = ema.module
    ema.update(model)
    assert ema.module is module


def adapted():
    model = nn.Sequential(nn.Linear(1, 1, bias=False).requires_grad_(False), line())
    model[0].weight.fill_(2)
    return model


def test_frozen_weights_take_no_memory():
    model = adapted()
    ema = ModelEMA(model, 0.75, trainable_only=True)
    fill(model[1], 1)
    ema.update(model)
    assert ema.module[0].weight is model[0].weight
    assert list(ema.state_dict()["average"]) == ["1.weight"]
    version = model[0].weight._version
    with ema.applied(model):
        assert model(ONE).item() == ema.module(ONE).item() == 0.5
    assert model[0].weight._version == version

    for other in (copy.deepcopy(ema), pickle.loads(pickle.dumps(ema))):
        other.update(model)
        assert other.module[0].weight is model[0].weight
    model[0].requires_grad_(True)
    with pytest.raises(ValueError, match=r"0\.weight was frozen"):
        ema.update(model)
    with pytest.raises(ValueError, match="no parameter"):
        ModelEMA(model.requires_grad_(False), trainable_only=True)


@pytest.mark.parametrize("settings", [EMA(0.5), PostHocEMA()], ids=repr)
@pytest.mark.parametrize("updates_before", [0, 1])
def test_the_average_follows_the_model_to_a_gpu(gpu, settings, updates_before):
    model = nn.Sequential(line(1), line(), nn.BatchNorm1d(1))
    model[1].tied = model[0].weight
    ema, pinned = ModelEMA(model, settings), ModelEMA(model, settings, device="cpu")
    for _ in range(updates_before):
        ema.update(model), pinned.update(model)
    fill(model, 3).to(gpu)
    found = costs(lambda: ema.update(model))
    assert (found.waits, found.uploads) == ([], [])
    assert found.launches.count("_foreach_lerp_") == 1 + isinstance(settings, PostHocEMA)
    assert ema.module[1].tied is ema.module[0].weight
    assert {x.device for x in ema.module.state_dict().values()} == {gpu}
    pinned.update(model), pinned.update(model)
    assert pinned.module[0].weight.is_cpu
    assert_close(ema.state_dict(), pinned.state_dict())


def test_several_averages_of_a_large_model_each_move_once():
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    ema, settings = ModelEMA(model, PostHocEMA((0.2, 0.25))), PostHocEMA((0.2, 0.25))
    state = settings.init(model.state_dict())
    for value in (1, 5):
        ema.update(fill(model, value))
        state = settings.update(state, model.state_dict())
    saved = ema.state_dict()
    assert_identical([saved["average"], *saved["others"]], state.averages)


def test_warm_up_refuses_a_cuda_graph(gpu):
    model = line().to(gpu)
    ema = ModelEMA(model, EMA(warmup=True))
    capturing = mock.patch("torch.cuda.is_current_stream_capturing", return_value=True)
    with capturing, pytest.raises(RuntimeError, match="outside the captured region"):
        ema.update(model)
    assert ema.state_dict()["step"] == 0


@pytest.mark.slow
def test_several_averages_compile_as_one_graph():
    model = adapted()
    eager, compiled = (ModelEMA(model, PostHocEMA(), trainable_only=True) for _ in range(2))
    update = torch.compile(lambda: compiled.update(model), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for value in range(12):
            fill(model[1], value)
            eager.update(model), update()
    assert_close(compiled.state_dict(), eager.state_dict())


def job(_backend, folder):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    ddp, ema = nn.parallel.DistributedDataParallel(model), ModelEMA(model, PowerEMA())
    ddp(torch.randn(4, 2) + du.distributed.rank())
    ema.update(ddp)
    found = {"before": snapshot(ema.state_dict())}
    ema.sync_buffers()
    found["after"] = snapshot(ema.state_dict())

    sharded = fully_shard(fill(nn.Linear(2, 2), 3))
    ema = ModelEMA(sharded, PostHocEMA())
    ema.update(sharded)
    with pytest.raises(ValueError, match="collective=True"):
        ema.snapshot(folder)
    ema.snapshot(folder, dtype="float16", collective=True)
    with ema.applied(fill(sharded, 0), du.ema.reconstruct(folder, 0.07)):
        found["output"] = sharded(torch.ones(2)).tolist()

    for keep in (False, True):
        inner = nn.Linear(2, 2)
        outer = FullyShardedDataParallel(inner, device_id=torch.device("cpu"), use_orig_params=keep)
        for module in (outer, inner):
            with pytest.raises(TypeError, match="FSDP1"):
                ModelEMA(module)
    return found


@pytest.mark.slow
def test_in_two_processes(tmp_path):
    main, other = run_ranks(job, "torch", 2, tmp_path)
    means = [found["before"]["average"]["1.running_mean"].tolist() for found in (main, other)]
    assert means[0] != means[1]
    assert_identical([main["after"], other["after"]], [main["before"]] * 2)
    assert main["output"] == other["output"] == [9, 9]
