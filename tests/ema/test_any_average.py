"""The adapters hold any average: the library's, a subclass, or a user's own."""

import dataclasses
import io
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import dualutils as du
import dualutils.flax
import dualutils.torch
from dualutils.ema import EMA, SWA, PostHocEMA, PowerEMA
from dualutils.ema._power import gamma
from support.runner import assert_close, assert_identical, snapshot
from support.versions import at_least

VALUES = [1.0, 4.0, 2.0, 8.0, 5.0]


class Doubling(EMA):
    def update(self, state, params, *, donate=False):
        return super().update(state, {k: 2 * x for k, x in params.items()}, donate=donate)


class LaggingState(NamedTuple):
    average: Any
    last: Any


class Lagging:
    """Holds on to the very arrays that it is given, as a careless user's would."""

    def init(self, params):
        return LaggingState(params, params)

    def update(self, state, params):
        return LaggingState({k: (x + state.last[k]) / 2 for k, x in params.items()}, params)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class SumState:
    total: Any
    count: Any

    @property
    def average(self):
        return {k: x / self.count for k, x in self.total.items()}


class Summing:
    def init(self, params):
        return SumState(params, 1)

    def update(self, state, params, *, donate=False):
        return SumState({k: x + state.total[k] for k, x in params.items()}, state.count + 1)


AVERAGES = [PowerEMA(0.2), SWA(1), PostHocEMA((0.2, 0.25)), Doubling(0.5), Lagging(), Summing()]
every_average = pytest.mark.parametrize("ema", AVERAGES, ids=lambda ema: type(ema).__name__)


def expected(ema):
    state = ema.init({"w": np.zeros(())})
    for value in VALUES:
        state = ema.update(state, {"w": np.array(value)})
    return float(state.average["w"])


class Torch:
    ModelEMA = dualutils.torch.ModelEMA

    def __init__(self):
        self.model = torch.nn.BatchNorm1d(1)
        self.fill(0)

    def fill(self, value):
        self.model.bias.data.fill_(value), self.model.running_mean.fill_(value)
        return self.model

    def read(self, model):
        return model.bias.item(), model.running_mean.item()

    def step(self, ema):
        ema.update(self.model)


class Flax:
    ModelEMA = dualutils.flax.ModelEMA

    def __init__(self):
        self.model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))

    def fill(self, value):
        self.model.bias[...], self.model.mean[...] = (jnp.full(1, float(value)) for _ in range(2))
        return self.model

    def read(self, model):
        return model.bias[...].item(), model.mean[...].item()

    def step(self, ema):
        ema.update(self.model)


class JittedFlax(Flax):
    update = staticmethod(nnx.jit(lambda ema, model: ema.update(model)))

    def step(self, ema):
        self.update(ema, self.model)


@pytest.fixture(params=[Torch, Flax, pytest.param(JittedFlax, marks=pytest.mark.slow)])
def side(request):
    return request.param()


def train(side, ema, values):
    for value in values:
        side.fill(value)
        side.step(ema)
    return ema


@every_average
def test_model_ema_follows_the_average_across_a_resume(side, ema, tmp_path):
    first = train(side, side.ModelEMA(side.model, ema), VALUES[:3])
    du.checkpoint.save(tmp_path / "ema", first.state_dict())
    second = side.ModelEMA(side.model, ema)
    second.load_state_dict(du.checkpoint.load(tmp_path / "ema"))
    for each in (first, second):
        train(side, each, VALUES[3:])
        assert side.read(each.module) == pytest.approx([expected(ema)] * 2)
    assert_identical(second.state_dict(), first.state_dict())
    assert int(second.state_dict()["step"]) == len(VALUES)


@every_average
def test_track_ema_follows_the_average(ema):
    optimizer = optax.chain(optax.sgd(1.0, 0.0), dualutils.flax.track_ema(ema))
    params = {"w": jnp.zeros(()), "average": jnp.zeros(())}
    opt_state = optimizer.init(params)
    for value in VALUES:
        gradients = {k: x - value for k, x in params.items()}
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        params = optax.apply_updates(params, updates)
    assert dualutils.flax.ema_params(opt_state)["w"] == pytest.approx(expected(ema))
    assert type(dualutils.flax.ema_state(opt_state)) is type(ema.init(params))


@every_average
def test_a_torch_state_dict_needs_no_pickled_class(ema):
    state, file = Torch.ModelEMA(Torch().model, ema).state_dict(), io.BytesIO()
    torch.save(state, file)
    assert_identical(torch.load(io.BytesIO(file.getvalue()), weights_only=True), state)
    extra = {PostHocEMA: ["others"], Lagging: ["state"], Summing: ["state"]}.get(type(ema), [])
    assert list(state) == ["average", "step", *extra]


@pytest.mark.parametrize("side", [Torch, Flax], indirect=True)
def test_a_length_is_chosen_afterwards(side, tmp_path):
    ema, direct = side.ModelEMA(side.model, PostHocEMA()), side.ModelEMA(side.model, PowerEMA(0.07))
    for step in range(1, 61):
        train(side, ema, [step]), train(side, direct, [step])
        if step % 10 == 0:
            ema.snapshot(tmp_path)
    average = du.ema.reconstruct(tmp_path, 0.07)
    assert_close(average, direct.state_dict()["average"], rtol=1e-3)
    chosen = pytest.approx(side.read(direct.module), rel=1e-3)
    with ema.applied(side.fill(-1), average):
        assert side.read(side.model) == chosen
    assert side.read(side.model) == (-1, -1)
    ema.copy_to(side.model, average)
    assert side.read(side.model) == chosen
    ema.copy_to(side.model)
    assert side.read(side.model) == side.read(ema.module) != chosen

    with pytest.raises(ValueError, match=r"average\['bias'\] is missing"):
        ema.copy_to(side.fill(-1), {k: x for k, x in average.items() if k != "bias"})
    with pytest.raises(ValueError, match=r"average\['bias'\] has shape \(2,\)"):
        ema.copy_to(side.model, {**average, "bias": np.ones(2)})
    with pytest.raises(ValueError, match=r"average\['typo'\] is unexpected"):
        ema.copy_to(side.model, {**average, "typo": np.ones(1)})
    assert side.read(side.model) == (-1, -1)
    with pytest.raises(TypeError, match="PostHocEMA"):
        direct.snapshot(tmp_path)


@pytest.mark.parametrize("side", [Torch, Flax], indirect=True)
def test_a_resumed_model_knows_which_snapshots_are_not_its_own(side, tmp_path):
    ema = train(side, side.ModelEMA(side.model, PostHocEMA()), [1])
    ema.snapshot(tmp_path)
    saved = snapshot(ema.state_dict())
    train(side, ema, [1000]).snapshot(tmp_path)
    ema.load_state_dict(saved)
    train(side, ema, [1, 1])
    taker = nnx.merge(*nnx.split(ema)) if isinstance(side, Flax) else ema
    with pytest.warns(UserWarning, match="steps 2 to 2 were moved"):
        taker.snapshot(tmp_path)
    if isinstance(side, Flax) and not at_least("flax", "0.11"):  # Its merge shares no variables.
        nnx.update(ema, nnx.state(taker))
    train(side, ema, [1]).snapshot(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    assert du.ema.reconstruct(tmp_path, SWA())["bias"].item() == pytest.approx(1)


@pytest.mark.parametrize("fresh", [True, False])
@pytest.mark.parametrize("saved_at", [1, 3])
@pytest.mark.parametrize(
    "side", [Flax, pytest.param(JittedFlax, marks=pytest.mark.slow)], indirect=True
)
def test_so_does_one_that_is_restored_from_its_nnx_state(side, saved_at, fresh, tmp_path):
    ema, folder = side.ModelEMA(side.model, PostHocEMA()), tmp_path / "snapshots"
    for step in range(1, 5):
        train(side, ema, [0 if step <= saved_at else 1000])
        if step % 2 == 0:
            ema.snapshot(folder)
        if step == saved_at:
            du.checkpoint.save(tmp_path / "state", nnx.state(ema))
    ema = side.ModelEMA(side.model, PostHocEMA()) if fresh else ema
    nnx.update(ema, du.checkpoint.load(tmp_path / "state", like=nnx.state(ema)))
    with pytest.warns(UserWarning, match=f"steps {saved_at + 1} to 4 were moved"):
        train(side, ema, [0] * (5 - saved_at)).snapshot(folder)
    train(side, ema, [0]).snapshot(folder)
    assert len(list(folder.glob("*.safetensors"))) == 2 + saved_at // 2
    assert du.ema.reconstruct(folder, SWA(), approximate=True)["bias"].item() == 0


def test_a_snapshot_that_a_dropped_copy_took_is_not_guessed_at(tmp_path):
    side = Flax()
    ema = side.ModelEMA(side.model, PostHocEMA())
    graph, state = nnx.split(train(side, ema, [1]))
    nnx.merge(graph, jax.tree.map(jnp.copy, state)).snapshot(tmp_path)
    with pytest.raises(ValueError, match="a copy of this ModelEMA took the snapshot of step 1"):
        train(side, ema, [1]).snapshot(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


@pytest.mark.parametrize("side", [Torch, Flax], indirect=True)
def test_what_is_not_an_average_is_refused(side):
    class Stateless(Lagging):
        def init(self, params):
            return params

    for ema in (PowerEMA, "0.9"):
        with pytest.raises(TypeError, match="ema must be a decay, or an average"):
            side.ModelEMA(side.model, ema)
    with pytest.raises(TypeError, match="with an `average`, got dict"):
        side.ModelEMA(side.model, Stateless())


def test_the_default_is_a_power_average_of_weights_and_statistics(side, tmp_path):
    first = train(side, side.ModelEMA(side.model), VALUES[:3])
    du.checkpoint.save(tmp_path / "ema", first.state_dict())
    ema = side.ModelEMA(side.model)
    ema.load_state_dict(du.checkpoint.load(tmp_path / "ema", like=ema.state_dict()))
    train(side, ema, VALUES[3:])
    assert side.read(ema.module) == pytest.approx([expected(PowerEMA())] * 2)
    assert side.read(ema.module) != (VALUES[-1], VALUES[-1])


@pytest.mark.parametrize("side", [Torch, Flax], indirect=True)
def test_an_average_that_never_moved_does_not_replace_trained_weights(side):
    ema = side.ModelEMA(side.fill(1))
    with pytest.raises(RuntimeError, match="never updated"):
        ema.copy_to(side.fill(5))
    assert side.read(side.model) == (5, 5)
    ema.copy_to(side.model, average=ema.state_dict()["average"])
    assert side.read(side.model) == (1, 1)


@pytest.mark.parametrize("side", [Torch, Flax], indirect=True)
@pytest.mark.parametrize("is_old", [False, True])
def test_a_loaded_state_goes_on_under_the_given_settings(side, is_old):
    saved = du.convert(train(side, side.ModelEMA(side.model, 0.0), [1]).state_dict(), "numpy")
    saved["step"] = saved["step"].astype("int32") if is_old else saved["step"]
    default = 0.9999 if is_old else 0.5 ** (gamma(0.05) + 1)
    for settings, decay in ((0.5, 0.5), (SWA(), 0.5), (None, default)):
        ema = side.ModelEMA(side.model, settings)
        ema.load_state_dict(saved)
        assert side.read(train(side, ema, [0]).module)[0] == pytest.approx(decay, abs=1e-7)


@pytest.mark.parametrize("side", [Torch, Flax], indirect=True)
@pytest.mark.parametrize("first_step", [1, 3, 5])
def test_a_new_run_sets_an_earlier_trial_s_snapshots_aside(side, first_step, tmp_path):
    trial = side.ModelEMA(side.model, PostHocEMA())
    for _ in range(2):
        train(side, trial, [1000, 1000]).snapshot(tmp_path)
    ema = train(side, side.ModelEMA(side.model, PostHocEMA()), [1] * first_step)
    with pytest.warns(UserWarning, match="steps 2 to 4 were moved"):
        ema.snapshot(tmp_path)
    train(side, ema, [1]).snapshot(tmp_path)
    assert du.ema.reconstruct(tmp_path, SWA(), approximate=True)["bias"].item() == pytest.approx(1)


@pytest.mark.parametrize("side", [Torch, Flax], indirect=True)
@pytest.mark.parametrize("first", [1, 1000])
@pytest.mark.parametrize(("dtype", "target"), [(None, SWA()), ("bfloat16", 0.05)])
@pytest.mark.filterwarnings("ignore:this run is new")
def test_a_resumed_trial_is_not_joined_to_the_one_that_displaced_it(
    side, first, dtype, target, tmp_path
):
    folder = tmp_path / "snapshots"
    for value in (first, 1):
        ema = side.ModelEMA(side.model, PostHocEMA())
        for _ in range(2):
            train(side, ema, [value, value]).snapshot(folder, dtype=dtype)
    assert du.ema.reconstruct(folder, target)["bias"].item() == pytest.approx(1)
    resumed = side.ModelEMA(side.model, PostHocEMA())
    resumed.load_state_dict(ema.state_dict())
    train(side, resumed, [1, 1]).snapshot(folder, dtype=dtype)
    if first != 1:
        with pytest.raises(ValueError, match=r"may continue either .*rewound_1"):
            du.ema.reconstruct(folder, target)
        (folder / "rewound_1").rename(tmp_path / "first")
    assert du.ema.reconstruct(folder, target)["bias"].item() == pytest.approx(1)


@pytest.mark.parametrize("order", [("copy", None), (None, "copy")])
def test_snapshots_may_differ_in_which_buffers_they_average(order, tmp_path):
    side = Torch()
    for steps, buffers in enumerate(order, 1):
        ema = side.ModelEMA(side.model, PostHocEMA(), buffers=buffers)
        ema.load_state_dict(train(side, ema, [3] * steps).state_dict())
        ema.snapshot(tmp_path)
    assert du.ema.reconstruct(tmp_path, SWA())["running_mean"].item() == pytest.approx(3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.slow
def test_other_formats_restore_a_state_with_the_first_releases_int32_step(tmp_path):
    import orbax.checkpoint as ocp
    import torch.distributed.checkpoint as dcp

    def through_dcp(saved, like):
        dcp.save(saved | {"step": saved["step"].int()}, checkpoint_id=tmp_path / "dcp")
        dcp.load(like, checkpoint_id=tmp_path / "dcp")
        return like

    def through_orbax(saved, like):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "ocp", saved | {"step": saved["step"].astype("int32")})
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "ocp", like)

    for side, through in ((Torch(), through_dcp), (Flax(), through_orbax)):
        first, ema = side.ModelEMA(side.model), side.ModelEMA(side.model)
        ema.load_state_dict(through(train(side, first, VALUES).state_dict(), ema.state_dict()))
        assert side.read(ema.module) == side.read(first.module)
        assert int(ema.state_dict()["step"]) == len(VALUES)
