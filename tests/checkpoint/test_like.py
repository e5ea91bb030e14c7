"""`like=`, and states that move between backends and device counts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

import dualutils as du
from dualutils.checkpoint import load, save
from support.meshes import AXIS, every_axis_type, make_mesh
from support.processes import run_python
from support.runner import Runner, assert_close, assert_identical
from support.versions import needs_explicit_meshes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


EMA = du.ema.EMA(0.9, warmup=True, every=2)
CURRICULUM = du.curriculum.DataParameters(num_classes=3, num_instances=8, instance_lr=0.5)
ACCURACY, MEAN = du.metrics.TopKAccuracy(k=(1, 2)), du.metrics.Mean()


def fresh_states(backend):
    like = Runner(backend).array(np.zeros((4, 3)))
    return EMA.init({"w": like}), CURRICULUM.init(like), ACCURACY.init(like), MEAN.init(like)


def advance(backend, states, steps):
    ema, curriculum, accuracy, mean = states
    for step in steps:
        rng = np.random.default_rng(step)
        logits, labels = Runner(backend).array(rng.normal(size=(4, 3))), rng.integers(0, 3, 4)
        ema = EMA.update(ema, {"w": logits})
        _, curriculum = CURRICULUM.step(curriculum, logits, labels, rng.integers(0, 8, 4))
        accuracy, mean = ACCURACY.update(accuracy, logits, labels), MEAN.update(mean, logits)
    return ema, curriculum, accuracy, mean


@pytest.mark.parametrize(
    ("source", "target"), [("torch", "jax"), ("jax", "torch"), ("numpy", "jax"), ("torch", "numpy")]
)
def test_states_continue_on_another_backend(path, source, target):
    halfway = advance(source, fresh_states(source), range(3))
    save(path, halfway)
    loaded = load(path, like=fresh_states(target))
    assert_identical(loaded, halfway)
    Runner(target).check(loaded[0].average["w"], du.to_numpy(halfway[0].average["w"]))
    moved, stayed = advance(target, loaded, range(3, 6)), advance(source, halfway, range(3, 6))
    assert_close(moved[:2], stayed[:2])
    assert ACCURACY.compute(moved[2]) == ACCURACY.compute(stayed[2])
    assert MEAN.compute(moved[3]) == pytest.approx(MEAN.compute(stayed[3]), rel=1e-5)


@pytest.mark.parametrize(("source", "target"), [("torch", "jax"), ("jax", "torch")])
@pytest.mark.slow
def test_an_fds_state_continues_on_another_backend(path, source, target):
    fds = du.imbalance.FDS(np.arange(5), du.imbalance.kernel_window(size=3))
    features, labels = np.random.default_rng(0).normal(size=(16, 2)), np.arange(16) % 4
    here, there = Runner(source).array(features), Runner(target).array(features)
    state = fds.observe(fds.init(2, like=here), here, labels)
    save(path, state)
    loaded = load(path, like=fds.init(2, like=there))
    expected = fds.apply(fds.end_epoch(state), here, labels)
    Runner(target).check(fds.apply(fds.end_epoch(loaded), there, labels), du.to_numpy(expected))


def test_a_state_loaded_without_like_says_what_to_do(path):
    save(path, EMA.init([1.0]))
    with pytest.raises(TypeError, match="load it with like="):
        EMA.update(load(path), [1.0])


class Versioned(torch.nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.version_seen = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_fresh_torch_objects_accept_what_load_returns(path):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(Versioned(3, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    def train(model, optimizer, scheduler):
        optimizer.zero_grad()
        model(torch.eye(3)).pow(3).sum().backward()
        optimizer.step()
        scheduler.step()

    first = build(0)
    train(*first)
    save(path, [part.state_dict() for part in first])
    train(*first)
    for like in (None, [build(1)[0].state_dict(), None, None]):
        second = build(1)
        for part, state in zip(second, load(path, like=like), strict=True):
            part.load_state_dict(state)
        train(*second)
        assert_identical([p.state_dict() for p in second], [p.state_dict() for p in first])
        assert second[0][0].version_seen == 7


def test_a_fresh_or_abstract_train_state_serves_as_like(path):
    tx = optax.adamw(0.1)

    def create():
        return TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=tx)

    step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    trained = step(create())
    save(path, trained)
    for like in (create(), jax.eval_shape(create), trained):
        loaded = load(path, like=like)
        assert jax.tree.structure(loaded) == jax.tree.structure(trained)
        assert_identical(step(loaded), step(trained))
    save(path, create())
    assert_identical(load(path, like=trained).step, np.int32(0))


@pytest.mark.slow
def test_an_nnx_model_and_its_state(path):
    def build(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, other = build(0), build(1)
    save(path, nnx.state(model))
    nnx.update(other, load(path, like=nnx.state(other)))
    graph, shapes = nnx.split(nnx.eval_shape(lambda: build(2)))
    abstract = nnx.merge(graph, load(path, like=shapes))
    expected = model(jnp.ones(2))
    assert_identical([other(jnp.ones(2)), abstract(jnp.ones(2))], [expected, expected])


def test_a_weak_scalar_stays_weak(path):
    save(path, jnp.asarray(0.1))
    assert (load(path, like=jnp.asarray(0.0)) * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


@every_axis_type
def test_saved_on_four_devices_and_loaded_on_any_number(path, axis_type):
    values, keys = np.arange(32.0, dtype="f4").reshape(8, 4), jax.random.split(jax.random.key(0), 4)
    four = NamedSharding(make_mesh(axis_type), P(AXIS))
    save(path, jax.device_put((values, keys), four))
    two = NamedSharding(jax.make_mesh((2,), (AXIS,), axis_types=(axis_type,)), P(AXIS))
    for sharding in (four, two, SingleDeviceSharding(jax.devices()[3])):
        abstract = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in (values, keys)
        ]
        for like in (abstract, jax.device_put([0 * values, keys[::-1]], sharding)):
            loaded = load(path, like=like)
            assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x in loaded)
            assert_identical(loaded[0], values)
            assert_identical(jax.random.key_data(loaded[1]), jax.random.key_data(keys))
    assert not load(path)[0].committed


@needs_explicit_meshes
def test_an_abstract_mesh_means_the_one_that_is_set(path):
    save(path, np.arange(8, dtype="f4"))
    with jax.set_mesh(make_mesh()):
        like = jax.eval_shape(lambda: jnp.zeros(8, out_sharding=P(AXIS)))
        loaded = load(path, like=like)
    assert loaded.sharding == NamedSharding(make_mesh(), P(AXIS))
    assert loaded.tolist() == list(range(8))
    with pytest.raises(TypeError, match=r"like cannot be filled: .*jax\.set_mesh"):
        load(path, like=like)


def test_a_python_number_fills_an_array_if_it_is_not_rounded(eager, path):
    like = [eager.array(0.0)] * 3
    save(path, [0.5, 3, float("nan")])
    for loaded, expected in zip(load(path, like=like), [0.5, 3, np.nan], strict=True):
        eager.check(loaded, expected)
    save(path, [0.5, 3, 0.1])
    with pytest.raises(ValueError, match=r"like\[2\] is an array of dtype float32"):
        load(path, like=like)


@pytest.mark.slow
def test_saved_on_four_devices_and_loaded_where_there_is_one(path):
    save(path, jax.device_put(jnp.arange(8), NamedSharding(make_mesh(), P(AXIS))))
    script = "import sys, jax, dualutils as du; print(jax.device_count(), "
    script += "du.checkpoint.load(sys.argv[1]))"
    assert run_python("-c", script, path).strip() == "1 [0 1 2 3 4 5 6 7]"


def test_none_means_as_saved_and_backend_applies_there(path):
    save(path, {"a": np.ones(2, "f4"), "b": [np.ones(1, "f4")]})
    loaded = load(path, like={"b": None, "a": torch.empty(2, device="meta")}, backend="jax")
    Runner("torch").check(loaded["a"], [1, 1])
    Runner("jax").check(loaded["b"][0], [1])


def test_integers_change_width_but_never_value(path):
    save(path, torch.tensor([5]))
    Runner("jax").check(load(path, like=jnp.array([0])), [5], "int32")
    save(path, torch.tensor([2**40 + 7]))
    with pytest.raises(ValueError, match="like is an array of dtype int32"):
        load(path, like=jnp.array([0]))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": [np.ones(3, "f4")], "n": 0}, r"\['w'\]\[0\] is .*shape \(3,\).* shape \(2,\)"),
        ({"w": [np.ones(2, "f2")], "n": 0}, r"\['w'\]\[0\] is .*float16.* holds .*float32"),
        ({"w": [None, None], "n": 0}, r"\['w'\]\[1\] is present.* holds nothing"),
        ({"w": None}, r"\['n'\] is missing.* holds a value of type float"),
        ({"w": np.ones(2, "f4"), "n": 0}, r"\['w'\] is an array.* type list"),
        ({"w": [0.0], "n": 0}, r"\['w'\]\[0\] is a float.* holds an array"),
        ({"w": None, "n": {}}, r"\['n'\] is a container"),
        ({"w": None, "n": np.int32(0)}, r"\['n'\] is an array of dtype int32"),
    ],
)
def test_a_mismatch_names_the_path_and_the_file(eager, path, like, message):
    save(path, {"w": [np.ones(2, "f4")], "n": 1.5})
    with pytest.raises(ValueError, match=f"like{message}") as caught:
        load(path, like=du.convert(like, eager.backend))
    assert str(path) in str(caught.value)


def test_a_key_needs_a_key_of_the_same_generator(path):
    for saved in (jax.random.key(0, impl="rbg"), jnp.zeros(4, jnp.uint32)):
        save(path, saved)
        with pytest.raises(ValueError, match="like is a unsafe_rbg key"):
            load(path, like=jax.random.key(0, impl="unsafe_rbg"))


@pytest.mark.gpu
def test_cuda_tensors_load_on_the_host_or_beside_like(path):
    tensor = torch.arange(4.0, device="cuda").bfloat16()
    save(path, tensor)
    assert load(path).is_cpu
    assert torch.equal(load(path, like=torch.zeros_like(tensor)), tensor)
