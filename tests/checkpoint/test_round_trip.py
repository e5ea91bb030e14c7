"""What goes into a checkpoint comes out, bit for bit."""

import argparse
import collections
import dataclasses
import enum
import errno
import math
import tracemalloc
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import dualutils as du
import dualutils_numpy.storage
from dualutils._core.backends import framework_of, is_array
from dualutils.checkpoint import load, load_per_process, save
from support.processes import run_python
from support.runner import assert_identical
from support.versions import enable_x64

Pair = collections.namedtuple("Pair", "left right")

SHARED_DTYPES = ["bool", "uint8", "int8", "int16", "uint32", "int32", "float16", "float32"]
SHARED_DTYPES += ["complex64", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def random_bits(dtype, shape, seed=0):
    """Any bit pattern at all, so NaNs with payloads and subnormals too."""
    dtype = np.dtype(dtype)
    high = 2 if dtype.kind == "b" else 256
    data = np.random.default_rng(seed).integers(0, high, math.prod(shape) * dtype.itemsize, "u1")
    return data.view(dtype).reshape(shape)


def assert_same(actual, expected):
    """Types, keys in order, and bits."""
    assert type(actual) is type(expected)
    if is_array(expected):
        assert_identical(actual, expected)
    elif isinstance(expected, argparse.Namespace):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b)
    else:
        assert repr(actual) == repr(expected)


arrays = st.builds(
    lambda values, backend: du.convert(values, backend),
    st.builds(
        random_bits,
        st.sampled_from(SHARED_DTYPES),
        hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
        st.integers(0, 99),
    ),
    st.sampled_from(["numpy", "torch", "jax"]),
)
# Keys that could collide once they are joined into a tensor's name.
tricky = st.sampled_from(["", "0", "a", "a.0", "a.0~1", "__metadata__", "type", '"\\', "\udce9"])
keys = tricky | st.text(max_size=4) | st.integers() | st.none() | st.tuples(tricky, st.integers())
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
)


def containers(children):
    return st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        st.dictionaries(keys, children, max_size=4),
        st.dictionaries(keys, children, max_size=4).map(collections.OrderedDict),
        st.dictionaries(tricky, children, max_size=4).map(lambda d: argparse.Namespace(**d)),
    )


@settings(max_examples=150)
@given(st.recursive(arrays | scalars, containers, max_leaves=12))
@pytest.mark.slow
def test_random_trees(path, tree):
    save(path, tree)
    assert_same(load(path), tree)
    assert_same(load(path, like=tree), tree)


def test_every_dtype_moves_between_backends(eager, path):
    tree = [random_bits(dtype, (2, 3)) for dtype in SHARED_DTYPES]
    save(path, du.convert(tree, eager.backend))
    for backend in ("numpy", "torch", "jax"):
        assert_same(load(path, backend=backend), du.convert(tree, backend))


@pytest.mark.parametrize(
    "dtype",
    [
        *["float64", "uint64", "complex128", "longdouble", "S3", "V5", "M8[ms]", "m8[D]", ">i4"],
        *[ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e8m0fnu],
        [("id", "<i4"), ("box", "<f4", (2, 2))],
    ],
    ids=str,
)
def test_rare_dtypes(path, dtype):
    values = random_bits(dtype, (3, 2))
    save(path, values)
    expected = values.astype("<i4") if dtype == ">i4" else values
    loaded = load(path)
    assert (loaded.dtype, loaded.shape) == (expected.dtype, (3, 2))
    assert loaded.tobytes() == expected.tobytes()


def test_arrays_that_a_framework_would_change_stay_numpy(path):
    tree = {"id": np.array([2**40 + 7]), "sum": np.array(0.1), "names": np.array(["cat", "émeu"])}
    save(path, tree)
    on_jax, on_torch = load(path, backend="jax"), load(path, backend="torch")
    for name, values in tree.items():
        np.testing.assert_array_equal(on_jax[name], values, strict=True)
    assert [framework_of(x) for x in on_jax.values()] == [None, None, None]
    assert [framework_of(x) for x in on_torch.values()] == ["torch", "torch", None]
    with enable_x64():
        assert_same(load(path, backend="jax")["id"], jnp.array([2**40 + 7]))


def test_a_dtype_that_only_jax_has_returns_to_jax(path):
    save(path, jnp.array([-3, 7], jnp.int4))
    assert (framework_of(load(path)), load(path).dtype) == ("jax", jnp.int4)
    assert load(path, backend="torch").tolist() == load(path).tolist() == [-3, 7]


def test_views_are_saved_by_value_and_load_as_separate_writable_arrays(path):
    base = torch.arange(12.0).reshape(3, 4)
    tree = [base, base, base.T, base[1:, ::2], base[0].expand(2, 4), torch.nn.Parameter(base)]
    tree += [(base * 1j).conj(), base.bfloat16().T, base.numpy()[::-1], np.float32(2)]
    save(path, tree)
    loaded = load(path)
    assert_identical(loaded, tree)
    assert type(loaded[-1]) is np.float32
    loaded[0] += 1
    assert torch.equal(loaded[1], base)


def test_loaded_jax_arrays_can_be_donated(path):
    save(path, jnp.arange(1000.0))
    doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(load(path))
    np.testing.assert_array_equal(doubled, 2 * np.arange(1000))


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass(frozen=True)
class Settings:
    mode: Mode
    width: int


def test_a_namespace_and_what_scripts_keep_in_it(path):
    args = argparse.Namespace(
        lr=np.float64(0.1),
        mean=np.array([0.5, 0.4]),
        data=Path("data/train"),
        device=torch.device("cuda", 1),
        dtypes=[torch.bfloat16, jnp.bfloat16, np.dtype("float32")],
        frozen={3},
        milestones=collections.Counter([30, 60]),
    )
    save(path, {"args": args})
    assert_same(load(path), {"args": args})
    assert_same(load(path, like={"args": args}), {"args": args})
    save(path, types.SimpleNamespace(lr=0.5))
    assert_same(load(path), argparse.Namespace(lr=0.5))
    assert_same(load(path, like=types.SimpleNamespace(lr=0)), types.SimpleNamespace(lr=0.5))


def test_classes_come_back_as_dicts_unless_like_names_them(path):
    tree = Pair(Settings(Mode.FAST, 8), collections.defaultdict(list, {np.int64(1): [2]}))
    save(path, tree)
    assert_same(load(path), {"left": {"mode": "fast", "width": 8}, "right": {1: [2]}})
    restored = load(path, like=tree._replace(left=Settings(Mode.FAST, 0)))
    assert (restored, type(restored), restored.right.default_factory) == (tree, Pair, list)
    assert b"Settings" not in path.read_bytes()


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_prng_keys(path, impl):
    keys = jax.random.split(jax.random.key(3, impl=impl), 2)
    save(path, keys)
    for like in (None, keys, jax.eval_shape(lambda: keys)):
        loaded = load(path, like=like)
        assert loaded.dtype == keys.dtype
        assert jax.random.normal(loaded[1]) == jax.random.normal(keys[1])
    assert_same(load(path, backend="numpy"), np.asarray(jax.random.key_data(keys)))


@pytest.mark.slow
def test_without_the_saving_framework_arrays_load_as_numpy(path):
    save(path, [torch.ones(1, dtype=torch.bfloat16), jax.random.key(7), torch.device("cpu")])
    script = """
import sys
sys.modules.update(torch=None, jax=None)
import dualutils as du
print(du.checkpoint.load(sys.argv[1]))
"""
    expected = [np.ones(1, ml_dtypes.bfloat16), np.uint32([0, 7]), "cpu"]
    assert run_python("-c", script, path).strip() == repr(expected)


def test_one_process_has_a_per_process_tree_too(path):
    save(path, {"per_process": [1]}, collective=True, per_process=Pair(np.ones(2), "a"))
    assert load(path) == {"per_process": [1]}
    assert_same(load_per_process(path, like=Pair(None, "")), Pair(np.ones(2), "a"))
    with pytest.raises(ValueError, match="rank must be below 1"):
        load_per_process(path, rank=1)
    save(path, {})
    with pytest.raises(ValueError, match=r"run\.safetensors was saved without per_process"):
        load_per_process(path)


def donated():
    array = jnp.ones(2)
    array.delete()
    return array


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (object, "is a object"),
        (lambda: torch.nn.Linear(1, 1), r"save its state_dict\(\)"),
        (lambda: np.array([{}]), "would need pickle"),
        (lambda: np.ma.masked_equal([1, 2], 1), "masked array"),
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.empty(2, dtype=torch.uint4), "torch.uint4"),
        (lambda: torch.empty(2, device="meta"), "has no values"),
        (lambda: torch.zeros(2, dtype=torch.int32).view(torch.complex32), "torch.complex32"),
        (torch.nn.UninitializedParameter, "has no values"),
        (donated, "has no values"),
        (lambda: {Path("a"): 1}, "key or member"),
        (endless, "holds itself"),
    ],
)
def test_what_cannot_be_saved_is_named_and_costs_nothing(path, make, message):
    save(path, "good")
    with pytest.raises((TypeError, ValueError), match=rf"tree\['bad'\].*{message}"):
        save(path, {"fine": np.ones(2), "bad": make()})
    assert (load(path), list(path.parent.iterdir())) == ("good", [path])


def test_a_save_that_fails_halfway_leaves_the_last_good_file(path, monkeypatch):
    save(path, "good")

    def fetch(x):
        if x[0] == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return x

    monkeypatch.setattr(dualutils_numpy.storage, "fetch", fetch)
    with pytest.raises(OSError, match="No space left"):
        save(path, [np.full(10**5, 1), np.full(10**5, 2)])
    assert (load(path), list(path.parent.iterdir())) == ("good", [path])


def test_paths(tmp_path):
    save(tmp_path / ("x" * 255), 1)
    save(str(tmp_path / "a/b/c"), 1)
    assert load(tmp_path / "a/b/c") == 1
    with pytest.raises(IsADirectoryError, match="path must name a file"):
        save(tmp_path / "a", 1)
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")
    with pytest.raises(TypeError, match="path must be"):
        save({"weights": 1}, tmp_path / "swapped")
    with pytest.raises(ValueError, match="backend must be one of"):
        load(tmp_path / "a/b/c", backend="tensorflow")


def test_saving_copies_one_array_at_a_time(path):
    tree = [np.zeros((1000, 1000), np.float32).T for _ in range(10)]
    tracemalloc.start()
    try:
        save(path, tree)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert tree[0].nbytes <= peak < 3 * tree[0].nbytes
