"""asarray, to_numpy, convert, namespace and scale_gradient."""

import collections
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from flax.core import FrozenDict

import dualutils as du
from dualutils._core import numerics
from dualutils._core.backends import backend_of
from support.runner import assert_identical
from support.versions import enable_x64

Pair = collections.namedtuple("Pair", "left right")
PAIRS = list(itertools.product(["numpy", "torch", "jax"], repeat=2))


@pytest.mark.parametrize("spelling", ["bfloat16", torch.bfloat16, jnp.bfloat16, ml_dtypes.bfloat16])
def test_asarray_takes_any_frameworks_dtype(eager, spelling):
    eager.check(du.asarray([1.5], backend=eager.backend, dtype=spelling), [1.5], "bfloat16")


def test_asarray_clips_floats_to_uint8(run, dtype):
    x = run.array([300.0, -5.0, np.nan, np.inf, 7.5], dtype)
    run.check(run(lambda x: du.asarray(x, dtype="uint8"), x), [255, 0, 0, 255, 7], "uint8")


def test_asarray_keeps_an_array_and_its_gradient():
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    du.set_backend("jax")
    assert du.asarray(x) is x
    assert du.asarray(x, dtype="float32").grad_fn is not None
    assert isinstance(du.asarray(x, backend="jax"), jax.Array)
    assert du.asarray([1.0], like=torch.empty(0, device="meta")).is_meta
    with pytest.raises(TypeError, match="dtype"):
        du.asarray(x, dtype="text")


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_convert_keeps_structure_dtypes_and_bits(source, target, copy):
    names = [
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "int32",
        "uint8",
        "bool",
        "complex64",
    ]
    leaves = [np.array([[0, 1, 3]]).astype(getattr(ml_dtypes, name, name)) for name in names]
    scalar, empty = np.array(-0.0, np.float32), np.ones((0, 2), np.float32)
    tree = collections.OrderedDict(b=Pair(leaves, None), a={3: (scalar, empty)})
    result = du.convert(du.convert(tree, source), target, copy=copy)
    assert_identical(result, tree)
    assert (type(result), type(result["b"]), list(result)) == (type(tree), Pair, ["b", "a"])
    assert {backend_of(x).name for x in result["b"].left} == {target}


def test_convert_opens_registered_nodes_and_leaves_other_values():
    result = du.convert(FrozenDict(w=jnp.ones(2), name="head", step=3), "torch")
    assert isinstance(result, FrozenDict)
    assert (type(result["w"]), result["name"], result["step"]) == (torch.Tensor, "head", 3)


@pytest.mark.parametrize("target", ["numpy", "torch", "jax"])
def test_only_copy_false_shares_memory(target):
    tensor = torch.zeros(1024)
    copied, shared = du.convert(tensor, target), du.convert(tensor, target, copy=False)
    jax.block_until_ready((copied, shared))
    tensor += 1
    assert (du.to_numpy(copied)[0], du.to_numpy(shared)[0]) == (0, 1)


@pytest.mark.parametrize("copy", [True, False])
def test_strided_expanded_and_tracked_tensors_convert(copy):
    base = torch.arange(12.0).reshape(3, 4)
    for tensor in (base[:, ::2], base.T, base[0].expand(2, 4), base.clone().requires_grad_() * 2):
        assert_identical(du.convert(tensor, "jax", copy=copy), tensor)


def test_to_numpy_is_a_writable_copy(eager):
    x = eager.array([1.0, 2.0])
    du.to_numpy(x)[0] = 9
    eager.check(x, [1.0, 2.0])


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("source", ["numpy", "torch"])
def test_an_integer_too_large_for_jax_raises(source, copy):
    fits, large = (du.asarray([value], backend=source) for value in (2**31 - 1, 2**40 + 7))
    assert du.convert(fits, "jax", copy=copy).item() == 2**31 - 1
    with pytest.raises(ValueError, match=rf"tree\['ids'\] holds {2**40 + 7}"):
        du.convert({"ids": large}, "jax", copy=copy)
    with enable_x64():
        assert du.convert(large, "jax", copy=copy).item() == 2**40 + 7


def test_a_prng_key_has_no_torch_form():
    with pytest.raises(TypeError, match=r"tree\['key'\]"):
        du.convert({"key": jax.random.key(0)}, "torch")


def test_namespace_serves_one_function_for_all(run):
    def norm(tree):
        xp = du.namespace(tree, 2.0)
        return xp.sqrt(xp.sum(tree["x"] ** 2, axis=-1))

    run.check(run(norm, {"x": run.array([[3.0, 4.0]])}), [5.0])


def test_scale_gradient_returns_its_input_exactly(run, dtype):
    x = run.array([np.inf, -np.inf, 1000.0, -0.0], dtype)
    for result in run(lambda x: (du.scale_gradient(x, 1), du.scale_gradient(x, 100)), x):
        assert_identical(result, x)


def test_scale_gradient_scales_the_gradient(autodiff, dtype):
    x = autodiff.array([np.inf, 2.0], dtype)
    autodiff.check(autodiff.grad(lambda x: du.scale_gradient(x, -0.5) * 3, x), [-1.5] * 2, dtype)
    autodiff.check(autodiff.grad(du.scale_gradient, x, autodiff.array(4.0)), [4.0] * 2, dtype)


def test_scale_gradient_allows_in_place_layers_and_torch_func():
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    du.scale_gradient(x, 2.0).relu_().sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([-1, 1], [0, 2])
    per_sample = torch.func.vmap(torch.func.grad(lambda x: du.scale_gradient(x, 2.0) ** 2))
    assert per_sample(x).tolist() == [-4, 4]


def test_scale_gradient_rejects_bad_input(eager):
    with pytest.raises(TypeError, match="x must"):
        du.scale_gradient(eager.array([1]), 2.0)
    with pytest.raises(ValueError, match="rate must be a scalar"):
        du.scale_gradient(eager.array([1.0]), [2.0, 3.0])


def test_gradients_of_abs_at_zero_and_clip_at_its_bounds(autodiff):
    x = autodiff.array([-2.0, -1.0, 0.0, 1.0, 2.0])
    autodiff.check(
        autodiff.grad(lambda x: numerics.absolute(backend_of(x), x), x), [-1, -1, 0, 1, 1]
    )
    autodiff.check(
        autodiff.grad(lambda x: numerics.clip(backend_of(x), x, -1, 1), x), [0, 1, 1, 1, 0]
    )


def test_matmul_keeps_full_precision_under_autocast_and_reduced_settings():
    a = torch.full((64, 64), 1 + 2.0**-12)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            product = backend_of(a).matmul(a, torch.eye(64))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_identical(product, a)
