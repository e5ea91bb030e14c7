import importlib
import math

import numpy as np
import pytest
from scipy.special import softmax

import dualutils as du
from dualutils.tokens import class_attention, confident, smoothness_loss
from support.reference import reference_cases
from support.runner import assert_close

LAYERS = softmax(np.random.default_rng(0).normal(size=(3, 2, 4, 6, 6)), axis=-1)


def test_class_attention_weighs_later_layers_more(eager, dtype):
    layers = [eager.array(layer, dtype) for layer in LAYERS]
    rounded = np.array([du.to_numpy(layer) for layer in layers], np.float64)
    expected = np.einsum("l,lbhn->bn", [0.2 * 0.8**2, 0.2 * 0.8, 0.2], rounded[:, :, :, 0, 2:]) / 4
    eager.check(
        eager(lambda *maps: class_attention(maps, momentum=0.8, prefix=2), *layers), expected
    )


def test_class_attention_takes_a_stack_or_a_generator(eager):
    last = LAYERS[-1, :, :, 0, 1:].mean(1)
    eager.check(class_attention(eager.array(LAYERS), momentum=0), last)
    eager.check(class_attention(map(eager.array, LAYERS[-1:])), 0.01 * last, atol=0)


def test_class_attention_gradient(autodiff):
    first, last = autodiff.array(LAYERS[0]), autodiff.array(LAYERS[1])
    expected = np.zeros_like(LAYERS[0])
    expected[:, :, 0, 1:] = 0.25 / 4
    gradient = autodiff.grad(lambda *maps: class_attention(maps, momentum=0.5), first, last)
    autodiff.check(gradient, expected)


@pytest.mark.parametrize(
    ("layers", "arguments", "error", "message"),
    [
        ([], {}, ValueError, "layers must hold at least one"),
        (None, {}, TypeError, "layers must be a sequence"),
        ([None], {}, TypeError, r"layers\[0\] must be an array, got None"),
        (LAYERS[0], {}, ValueError, r"layers\[0\] must have shape \(batch, heads, T, T\)"),
        ([LAYERS[0], LAYERS[1, :1]], {}, ValueError, r"layers\[1\] must have the batch and tokens"),
        (LAYERS, {"prefix": 0}, ValueError, "prefix must be at least 1"),
        (LAYERS, {"prefix": 7}, ValueError, "prefix must be at most the 6 tokens"),
        (LAYERS, {"momentum": 99}, ValueError, "momentum must be"),
    ],
)
def test_class_attention_bad_input(layers, arguments, error, message):
    with pytest.raises(error, match=message):
        class_attention(layers, **arguments)


def test_confident_agrees_with_scipy(eager, dtype):
    logits = eager.array(np.random.default_rng(1).normal(size=(5, 20, 7)) * 3, dtype)
    expected = softmax(du.to_numpy(logits).astype(np.float64), axis=-1).max(-1) >= 0.7
    assert 0.2 < expected.mean() < 0.8
    eager.check(eager(lambda x: confident(x, 0.7), logits), expected, "bool")


def test_confident_includes_the_threshold_and_excludes_nan(run):
    logits = run.array([[3.0] * 5, [9, math.nan, 0, 0, 0], [1e4, 0, 0, 0, -math.inf]])
    at_least = run.compile(confident)
    run.check(at_least(logits, run.array(0.2)), [True, False, True], "bool")
    run.check(at_least(logits, run.array(1.0)), [False, False, True], "bool")
    run.check(confident(logits, 0.2), [True, False, True], "bool")


@pytest.mark.parametrize("threshold", [90, -0.1, math.nan, [0.5, 0.5]])
def test_confident_bad_threshold(threshold):
    with pytest.raises(ValueError, match="threshold must be a"):
        confident([[1.0, 2.0]], threshold)


@reference_cases("tokens", "smoothness_loss")
def test_smoothness_reference(eager, inputs, expected):
    eager.check(eager(smoothness_loss, eager.array(inputs["maps"])), expected["loss"])


@reference_cases("tokens", "smoothness_loss")
def test_smoothness_gradient_reference(autodiff, inputs, expected):
    gradient = autodiff.grad(smoothness_loss, autodiff.array(inputs["maps"]))
    autodiff.check(gradient, expected["gradient_of_sum"])


def test_a_flat_map_has_no_gradient(autodiff):
    flat = np.ones((1, 2, 1, 3, 3))
    autodiff.check(autodiff.grad(smoothness_loss, autodiff.array(flat)), 0 * flat, atol=0)


def test_smoothness_of_one_row_is_summed_in_float32(eager, dtype):
    zigzag = eager.array((np.arange(1001) % 2).reshape(1, 1, 1, 1, -1), dtype)
    eager.check(smoothness_loss(zigzag), [[0.25]])


def test_smoothness_shapes(eager):
    eager.check(smoothness_loss(eager.array(np.zeros((0, 2, 3, 4, 4)))), np.zeros((0, 3)))
    with pytest.raises(ValueError, match=r"maps must have shape \(B, A, C, H, W\)"):
        smoothness_loss(eager.array(np.zeros((2, 3, 4, 4))))


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_vmap_gives_each_sample_the_gradient_of_its_smoothness(backend):
    framework = importlib.import_module(backend)
    grad = framework.func.grad if backend == "torch" else framework.grad
    values = np.random.default_rng(0).integers(0, 3, (2, 1, 2, 3, 3))
    maps = du.asarray(values, backend=backend, dtype="float32")
    each = framework.vmap(grad(lambda one: smoothness_loss(one[None]).sum()))(maps)
    assert_close(each, grad(lambda batch: smoothness_loss(batch).sum())(maps))


def test_confident_refuses_probabilities_and_one_column(eager):
    with pytest.raises(ValueError, match="they are probabilities"):
        confident(eager.array([[0.99, 0.01]] * 4), 0.9)
    with pytest.raises(ValueError, match="at least 2 classes"):
        confident(eager.array([[0.1], [3.0]]), 0.9)
