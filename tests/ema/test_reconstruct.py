"""Snapshots, and the averages that are made from them."""

import shutil
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dualutils as du
from dualutils.ema import EMA, SWA, PostHocEMA, PostHocEMAState, PowerEMA, reconstruct
from support.meshes import AXIS, make_mesh
from support.processes import ROOT
from support.runner import assert_close, assert_identical

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WALK = np.random.default_rng(0).normal(size=(2001, 200)).cumsum(0).astype("f")
SAMPLE = ROOT / "tests" / "data" / "ema-snapshots-1"


def track(ema, walk=WALK, folder=None, interval=100, at_first=False, **options):
    state = ema.init(walk[0])
    if at_first:
        ema.snapshot(state, folder)
    for step, params in enumerate(walk[1:], 1):
        state = ema.update(state, params, donate=True)
        if folder and step % interval == 0:
            ema.snapshot(state, folder, **options)
    return state.average


def error(found, target, walk=WALK):
    direct = track(target, walk)
    return np.linalg.norm(found - direct) / np.linalg.norm(direct - walk[-1])


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots")
    track(PostHocEMA(), folder=folder)
    return folder


@pytest.fixture
def folder(tmp_path):
    track(PostHocEMA(), WALK[:41], tmp_path / "run", 10)
    return tmp_path / "run"


def file(folder, step):
    return folder / f"snapshot_{step:010d}.safetensors"


@pytest.mark.slow
def test_other_averages_match_those_tracked_directly(long_run):
    bounds = {
        PowerEMA(0.07): 1e-3,
        PowerEMA(0.15): 1e-3,
        PowerEMA(0.05): 1e-5,
        PowerEMA(0.1, every=4): 2e-2,
        EMA(0.995): 5e-3,
        EMA(0.9999, warmup=True): 1e-3,
        EMA(lambda t: 1 - 5 / (t + 6)): 1e-3,
        SWA(1000): 1e-3,
        SWA(): 2e-2,
    }
    for found, (target, bound) in zip(
        reconstruct(long_run, list(bounds)), bounds.items(), strict=True
    ):
        assert error(found, target) < bound, target
    assert_identical(reconstruct(long_run, 0.07), reconstruct(long_run, PowerEMA(0.07)))
    assert_identical(reconstruct(long_run, 0.05), reconstruct(long_run, PostHocEMA()))


@pytest.mark.parametrize(("step", "bound"), [(1500, 2e-3), (1450, 5e-2)])
def test_an_earlier_step(long_run, step, bound):
    found = reconstruct(long_run, 0.15, step=step)
    assert error(found, PowerEMA(0.15), WALK[: step + 1]) < bound


def test_a_decay_function_that_takes_only_scalars(folder):
    scalar, vector = EMA(lambda t: 0.95 if t > 20 else 0.75), EMA(lambda t: 0.75 + 0.2 * (t > 20))
    assert_close(*reconstruct(folder, [scalar, vector], approximate=True))


def test_a_snapshot_before_the_first_update_holds_the_initial_weights(tmp_path):
    ema, target, walk = PostHocEMA(), EMA(0.995), WALK[:201]
    track(ema, walk, tmp_path / "without", 20)
    with pytest.raises(ValueError, match=r"cannot express.*before the first update"):
        reconstruct(tmp_path / "without", target)
    track(ema, walk, tmp_path, 20, at_first=True)
    assert error(reconstruct(tmp_path, target), target, walk) < 2e-2
    assert_close(reconstruct(tmp_path, target, step=0), walk[0])


@pytest.mark.parametrize(("ema", "interval"), [(PostHocEMA(every=4), 3), (PostHocEMA([0.1]), 1)])
def test_dense_snapshots_are_exact(tmp_path, ema, interval):
    walk, target = WALK[:31], PowerEMA(0.2, every=ema.every)
    track(ema, walk, tmp_path, interval)
    assert error(reconstruct(tmp_path, target), target, walk) < 1e-4


def test_a_refusal_tells_the_size_of_the_error(long_run):
    with pytest.raises(ValueError, match="cannot express EMA") as caught:
        reconstruct(long_run, EMA(0.9))
    found = reconstruct(long_run, EMA(0.9), approximate=True)
    stated = int(str(caught.value).split("%")[0].split()[-1]) / 100
    assert stated == pytest.approx(error(found, EMA(0.9)), rel=0.2)


def test_float16_serves_all_but_narrow_targets(tmp_path):
    track(PostHocEMA(), folder=tmp_path, dtype="float16")
    assert du.checkpoint.load(file(tmp_path, 100))["0/"].dtype == np.float16
    for sigma_rel, found in zip((0.07, 0.15), reconstruct(tmp_path, [0.07, 0.15]), strict=True):
        assert found.dtype == np.float32
        assert error(found, PowerEMA(sigma_rel)) < 5e-3
    with pytest.raises(ValueError, match="float16 snapshots are too coarse"):
        reconstruct(tmp_path, 0.025)


def test_bad_dtypes_write_nothing(eager, tmp_path):
    state = PostHocEMA().init({"w": eager.array([1e6])})
    for dtype, message in (("float16", r"\['w'\] overflows"), ("int32", "floating-point")):
        with pytest.raises(ValueError, match=message):
            PostHocEMA().snapshot(state, tmp_path, dtype=dtype)
    assert not list(tmp_path.iterdir())


def tree(step, backend):
    values = {"a.b": WALK[step, :4], "a": {"b": WALK[step, 4:8]}, "count": [np.int32([step])]}
    return du.convert(values, backend)


def train_tree(ema, backend, folder=None):
    state = ema.init(tree(0, backend))
    for step in range(1, 31):
        state = ema.update(state, tree(step, backend))
        if folder and step % 2 == 0:
            ema.snapshot(state, folder)
    return state.average


@pytest.mark.parametrize(("source", "other"), [("torch", "jax"), ("jax", "torch")])
def test_snapshots_cross_frameworks(tmp_path, source, other):
    train_tree(PostHocEMA(), source, tmp_path)
    direct, kinds = train_tree(PowerEMA(0.07), "numpy"), {"torch": torch.Tensor, "jax": jax.Array}
    for backend, like in ((source, None), (other, tree(0, other))):
        found = reconstruct(tmp_path, 0.07, like=like)
        assert_close(found, direct)
        assert all(isinstance(x, kinds[backend]) for x in jax.tree.leaves(found))


def test_like_gives_the_dtype_and_sharding_and_keys_are_copied(tmp_path):
    ema, key = PostHocEMA(), jax.random.key(3)
    ema.snapshot(ema.init({"w": jnp.arange(8.0), "key": key}), tmp_path)
    sharding = jax.sharding.NamedSharding(make_mesh(), jax.sharding.PartitionSpec(AXIS))
    like = {"w": jax.ShapeDtypeStruct((8,), jnp.bfloat16, sharding=sharding), "key": key}
    found = reconstruct(tmp_path, 0.1, like=like)
    assert (found["w"].dtype, found["w"].sharding) == (jnp.bfloat16, sharding)
    assert found["w"].tolist() == list(range(8))
    assert found["key"] == reconstruct(tmp_path, 0.1)["key"] == key
    with pytest.raises(ValueError, match=r"like\['w'\] has shape \(3,\)"):
        reconstruct(tmp_path, 0.1, like={**like, "w": jnp.ones(3)})
    with pytest.raises(ValueError, match=r"like\['w'\] is missing"):
        reconstruct(tmp_path, 0.1, like={"key": key})


def test_memory_is_one_model_for_each_target_and_one_tensor(tmp_path):
    tensor = np.ones(2**18, "f")
    for step in range(1, 7):
        PostHocEMA().snapshot(PostHocEMAState(([tensor] * 4,) * 2, 10 * step), tmp_path)
    tracemalloc.start()
    reconstruct(tmp_path, [0.07, 0.15])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 8 < peak / tensor.nbytes < 9.5


def test_a_rewind_sets_the_abandoned_snapshots_aside(folder):
    ema, branch = PostHocEMA(), np.concatenate([WALK[:21], -WALK[21:31]])
    state = ema.init(branch[0])
    for params in branch[1:]:
        state = ema.update(state, params)
    with pytest.warns(UserWarning, match="steps 30 to 40 were moved to .*rewound_1"):
        ema.snapshot(state, folder, resumed_at=20)
    assert ema.snapshot(state, folder) == file(folder, 30)
    assert_close(reconstruct(folder, 0.1), state.averages[1])
    shutil.copy(file(folder / "rewound_1", 40), folder)
    with pytest.raises(ValueError, match=r"40\.safetensors does not continue .*30\.safetensors"):
        reconstruct(folder, 0.1)


def test_a_missing_snapshot_is_named(folder, tmp_path):
    file(folder, 20).unlink()
    with pytest.warns(UserWarning, match=r"0020\.safetensors is missing"):
        found = reconstruct(folder, 0.07)
    assert error(found, PowerEMA(0.07), WALK[:41]) < 0.05
    with pytest.raises(ValueError, match=r"0050\.safetensors is missing"):
        reconstruct(folder, 0.07, step=50)
    with pytest.raises(FileNotFoundError, match="nowhere holds no snapshot"):
        reconstruct(tmp_path / "nowhere", 0.07)


@pytest.mark.parametrize("step", [20, 25, 40, 50])
def test_a_new_run_does_not_take_an_earlier_trial_s_snapshots(folder, step):
    ema = PostHocEMA()
    state = ema.init(-WALK[1])._replace(step=step)
    with pytest.raises(ValueError, match=rf"from before step {step}.*resumed_at="):
        ema.snapshot(state, folder)
    with pytest.warns(UserWarning, match="steps 10 to 40 were moved"):
        ema.snapshot(state, folder, resumed_at=0)
    assert_close(reconstruct(folder, SWA(), approximate=True), -WALK[1])


def test_a_resumed_run_says_once_where_it_began(folder):
    ema = PostHocEMA()
    state = ema.init(WALK[0])
    for step, params in enumerate(WALK[1:61], 1):
        state = ema.update(state, params)
        if step in (50, 60):
            ema.snapshot(state, folder, resumed_at=40 if step == 50 else None)
    with pytest.raises(ValueError, match=r"own snapshot of step 60\. Pass it only to the first"):
        ema.snapshot(ema.update(state, WALK[61]), folder, resumed_at=40)
    assert sorted(folder.iterdir()) == [file(folder, step) for step in range(10, 61, 10)]
    assert error(reconstruct(folder, 0.07), PowerEMA(0.07), WALK[:61]) < 0.05


def test_a_folder_that_has_been_through_a_mac_and_windows(folder):
    clean = reconstruct(folder, 0.07)
    for name in (".DS_Store", "Thumbs.db", *[f"._{file(folder, n).name}" for n in (10, 50)]):
        (folder / name).write_bytes(b"\0\5\26\7")
    for copy in (" (1).safetensors", " 2.safetensors", ".safetensors:Zone.Identifier"):
        shutil.copy(file(folder, 40), folder / f"snapshot_0000000040{copy}")
    assert_identical(reconstruct(folder, 0.07), clean)


@pytest.mark.parametrize(
    "name",
    [
        ".{}.safetensors.icloud",
        "{}.safetensors.part",
        "{}.safetensors.crdownload",
        ".{}.safetensors.Xa3k9Q",
        "{} (1).safetensors",
        "{}-002.safetensors",
        "{}.SAFETENSORS",
    ],
)
def test_a_last_snapshot_under_another_name_is_not_passed_over(folder, name):
    earlier = reconstruct(folder, 0.07, step=30)
    file(folder, 40).rename(folder / name.format(file(folder, 40).stem))
    with pytest.raises(ValueError, match="stands for a later snapshot"):
        reconstruct(folder, 0.07)
    assert_identical(reconstruct(folder, 0.07, step=30), earlier)


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def from_another_run(path):
    track(PostHocEMA(), -WALK[:41], path.parents[1] / "other", 10)
    shutil.copy(path.parents[1] / "other" / path.name, path)


def of_a_newer_version(path):
    saved = du.checkpoint.load(path)
    saved["dualutils.ema"]["version"] = 2
    du.checkpoint.save(path, saved)


@pytest.mark.parametrize("step", [10, 40])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flip_a_bit, "has been altered"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is truncated"),
        (lambda path: du.checkpoint.save(path, {"w": np.ones(2)}), "is not a snapshot"),
        (lambda path: shutil.copy(file(path.parent, 20), path), "holds the snapshot of step 20"),
        (from_another_run, "is from another run"),
        (of_a_newer_version, "is a snapshot of the newer version 2"),
    ],
)
def test_a_damaged_or_foreign_snapshot_is_named(folder, step, spoil, message):
    spoil(file(folder, step))
    with pytest.raises(ValueError, match=rf"00{step}\.safetensors {message}"):
        reconstruct(folder, 0.07)


def test_a_folder_takes_one_run(folder):
    for ema, width in ((PostHocEMA([0.05]), 200), (PostHocEMA(), 3)):
        with pytest.raises(ValueError, match=r"0040\.safetensors is from another run"):
            ema.snapshot(ema.init(np.ones(width, "f"))._replace(step=50), folder, resumed_at=40)
    assert len(list(folder.iterdir())) == 4


def test_a_damaged_snapshot_does_not_stop_training(folder):
    file(folder, 40).write_bytes(b"")
    state = PostHocEMA().init(WALK[0])._replace(step=50)
    with pytest.warns(UserWarning, match=r"0040\.safetensors is truncated"):
        PostHocEMA().snapshot(state, folder, resumed_at=40)
    file(folder, 40).unlink()
    assert_close(reconstruct(folder, 0.05), WALK[0])


def test_bad_targets(folder):
    class Own(EMA):
        def update(self, state, params):
            return state

    for target, message in ((0.999, "as a sigma_rel"), (Own(), "unknown"), ("0.1", "number")):
        with pytest.raises((TypeError, ValueError), match=message):
            reconstruct(folder, target)


def test_the_stored_sample_still_opens():
    """Never regenerate it. Step s had the weights [s, -2 s], and the count s."""
    with warnings.catch_warnings(action="error"):
        found = reconstruct(SAMPLE, SWA(start=10))
    assert_close(found["layer"]["weight"], np.array([20.5, -41.0]), rtol=1e-2)
    assert found["count"] == 30


def test_the_step_may_be_any_backend_s_scalar(eager, folder):
    assert_close(reconstruct(folder, 0.1, step=eager.array(20)), reconstruct(folder, 0.1, step=20))
