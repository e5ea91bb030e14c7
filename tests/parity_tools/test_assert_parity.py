import functools
import re
import runpy

import jax
import numpy as np
import pandas as pd
import pytest
import torch

import dualutils as du
from dualutils.testing import assert_parity
from support.processes import ROOT

X = np.array([[0.5, -1.0, 2.0], [0.0, 3.0, 1.0]])


def softmax(x):
    xp = du.namespace(x)
    return xp.exp(x) / xp.sum(xp.exp(x), axis=-1, keepdims=True)


def doubled_when_compiled(x):
    return x * (2 if torch.compiler.is_compiling() or isinstance(x, jax.core.Tracer) else 1)


def planted(kind, fault):
    """A softmax, with `fault` applied to the input on one framework."""
    return lambda x: softmax(fault(x) if isinstance(x, kind) else x)


def failures(fn, *args, **options):
    with pytest.raises(AssertionError) as caught:
        assert_parity(fn, *args, **options)
    return re.findall(r"^(\w+) of (\S+) against", str(caught.value), re.MULTILINE), str(
        caught.value
    )


@pytest.mark.slow
def test_a_portable_function_passes_with_trees_settings_and_indices():
    def fn(params, x, axes, scale, name):
        xp = du.namespace(x)
        y = softmax(x * params["w"]) * scale
        return {name: xp.sum(y * y, axis=axes), "best": xp.argmax(y, axis=-1), "size": x.shape[0]}

    params = {"w": [1.0, 2.0, 3.0], "unused": pd.Series([1.0])}
    assert_parity(fn, params, torch.tensor(X), (0, 1), 2.0, "sum", grad=True)


@pytest.mark.parametrize(("kind", "backend"), [(torch.Tensor, "torch"), (jax.Array, "jax")])
class TestPlantedDifference:
    def test_in_value(self, kind, backend):
        fn = planted(kind, lambda x: x * 1.001)
        assert failures(fn, X, jit=False)[0] == [("results", backend)]
        assert_parity(fn, X, jit=False, rtol=1e-2)

    def test_in_dtype(self, kind, backend):
        def fn(x):
            return du.asarray(x, dtype="float16") if isinstance(x, kind) else x

        found, message = failures(fn, X, jit=False)
        assert found == [("results", backend)]
        assert message.endswith("dtype float16 against float32")

    def test_in_gradient_even_where_the_plain_sum_is_constant(self, kind, backend):
        fn = planted(kind, lambda x: du.scale_gradient(x, 1.1))
        assert_parity(fn, X, jit=False)
        assert failures(fn, X, grad=True, jit=False)[0] == [("gradients", "jax")]


@pytest.mark.slow
def test_differences_that_only_appear_when_compiled():
    fn = doubled_when_compiled
    assert failures(fn, X)[0] == [("results", "torch.compile"), ("results", "jax.jit")]
    assert failures(fn, X, backends=["torch"], grad=True)[0] == [
        ("results", "torch.compile"),
        ("gradients", "torch.compile"),
    ]


@pytest.mark.slow
def test_torch_keeps_compiling_past_its_limit_for_one_function():
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (1, 2, 3):
            found, _ = failures(
                lambda x: x + torch.compiler.is_compiling(), np.ones(size), backends="torch"
            )
            assert found == [("results", "torch.compile")]


@pytest.mark.slow
def test_callables_of_every_kind_are_compiled():
    names = {"__name__": "__main__", "torch": torch}
    exec("def fn(x, a=1, *, b=2): return x + a * b * torch.compiler.is_compiling()", names)
    for fn in (names["fn"], functools.partial(doubled_when_compiled)):
        assert failures(fn, X, backends="torch")[0] == [("results", "torch.compile")]
    assert_parity(torch.nn.functional.relu, X, backends="torch", grad=True)


def test_a_gradient_that_one_framework_drops():
    def fn(x, y):
        return x * (y.detach() if isinstance(y, torch.Tensor) else y)

    _, message = failures(fn, X, X, grad=True, jit=False)
    assert re.findall(r"^  (\[\d\])", message, re.MULTILINE) == ["[1]"]


def test_each_run_gets_fresh_arguments_and_its_own_default_backend():
    seen, x = [], np.ones(2, np.float32)

    def fn(x):
        seen.append(du.get_backend())
        x += du.asarray([1, 2], dtype="float32")
        return x

    assert_parity(fn, x, grad=True, jit=False)
    assert seen == ["numpy", "torch", "jax", "torch", "jax"]
    assert x.tolist() == [1, 1]


def test_an_error_in_the_function_says_where_it_happened():
    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        assert_parity(lambda x: x if x.sum() > 0 else -x, X, backends=["jax"])
    assert "assert_parity was computing results with jax.jit." in caught.value.__notes__


@pytest.mark.parametrize(
    ("fn", "args", "options", "message"),
    [
        (softmax, [X], {"backends": ["numpy"]}, "backends must give at least two"),
        (softmax, [X], {"backends": ["numpy", "jax"], "grad": True}, "with grad=True, backends"),
        (softmax, [X], {"backends": ["tensorflow"]}, "backends must be one of"),
        (softmax, [[1, 2]], {"grad": True}, "floating-point array in args"),
        (softmax, [[[1], [2, 3]]], {}, r"args\[0\] must be a rectangular"),
        (softmax, [X], {"atol": -1}, "atol"),
        (lambda x: x > 0, [X], {"grad": True}, "fn to return a floating-point"),
        (lambda x: None, [X], {}, "fn must return something"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(fn, args, options, message):
    with pytest.raises(ValueError, match=message):
        assert_parity(fn, *args, jit=False, **options)


@pytest.mark.slow
def test_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_function.py"), run_name="__main__")
    draft, final = capsys.readouterr().out.split("margin_loss agrees")
    assert "gradients of jax against torch" in draft
    assert "results of" not in draft
    assert final.count("  ok") == 2
