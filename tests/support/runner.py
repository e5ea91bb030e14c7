"""Running one test body on any backend, eager or compiled."""

import contextlib
import importlib

import numpy as np
import pytest

import dualutils as du
from dualutils._core import trees

RTOL, ATOL = 1e-4, 1e-5


class Runner:
    """Makes a backend's arrays, calls functions in its mode, and checks their results."""

    def __init__(self, backend, compiler=None, device=None):
        self.backend, self.compiler, self.device = backend, compiler, device
        self._context = contextlib.ExitStack()
        self.framework = importlib.import_module(backend)
        self.index_dtype = "int32" if backend == "jax" else "int64"

    def __enter__(self):
        if self.device:
            from support import gpu

            if not gpu.SUPPORTED:
                pytest.skip("this torch cannot register a device from Python")
            self.device = self._context.enter_context(gpu.pretend_gpu())
        return self

    def __exit__(self, *exception):
        self._context.close()
        if self.backend == "torch" and self.compiler:
            self.framework.compiler.reset()

    def array(self, values, dtype=None):
        """A fresh array on this backend. Floats are float32 unless `dtype` says otherwise."""
        values = np.array(values)
        if dtype is None and values.dtype == np.float64:
            dtype = "float32"
        array = du.asarray(values, backend=self.backend, dtype=dtype)
        return array.to(self.device) if self.device else array

    def compile(self, function):
        """`function` as this mode runs it. Its arguments are arrays; close over the settings."""
        if not self.compiler:
            return function
        if self.backend == "jax":
            return self.framework.jit(function)
        # One wrapper serves every test, so forget its earlier compilations.
        self.framework.compiler.reset()
        return self.framework.compile(function, fullgraph=True, backend=self.compiler)

    def __call__(self, function, *arrays):
        return self.compile(function)(*arrays)

    def grad(self, function, x, *others):
        """The gradient of `sum(function(x, *others))` with respect to `x`."""
        if self.backend == "jax":
            gradient = self.framework.grad(lambda *arrays: function(*arrays).sum())
            return self(gradient, x, *others)
        x = x.detach().requires_grad_()
        self(function, x, *others).sum().backward()
        return x.grad

    def check(self, actual, expected, dtype="float32", *, rtol=RTOL, atol=ATOL):
        """Assert the type, dtype, shape and values. "index" is the backend's index integer."""
        own_type = {"numpy": "ndarray", "torch": "Tensor", "jax": "Array"}[self.backend]
        scalars = (np.generic,) if self.backend == "numpy" else ()
        assert isinstance(actual, (getattr(self.framework, own_type), *scalars)), type(actual)
        assert not self.device or actual.device == self.device
        actual = du.to_numpy(actual)
        assert actual.dtype.name == (self.index_dtype if dtype == "index" else dtype)
        assert actual.shape == np.shape(expected)
        if actual.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            expected = np.asarray(expected, np.float64)
            np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=rtol, atol=atol)


def assert_identical(actual, expected):
    """Two trees, from any backends, hold the same paths, dtypes, shapes and bits."""
    actual, expected = trees.flatten(actual), trees.flatten(expected)
    assert actual.keys() == expected.keys()
    for path, leaf in actual.items():
        a, b = du.to_numpy(leaf), du.to_numpy(expected[path])
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        assert a.tobytes() == b.tobytes(), (path, a, b)


def assert_close(actual, expected, rtol=RTOL, atol=ATOL):
    """Two trees, from any backends, hold the same paths and shapes, and close values."""
    actual, expected = trees.flatten(actual), trees.flatten(expected)
    assert actual.keys() == expected.keys()
    for path, leaf in actual.items():
        a, b = (du.to_numpy(x).astype(np.float64) for x in (leaf, expected[path]))
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, err_msg=str(path), strict=True)


def snapshot(tree):
    """A NumPy copy, to show later that a call left its input alone."""
    return du.convert(tree, "numpy")
