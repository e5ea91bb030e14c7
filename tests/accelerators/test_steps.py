"""Every per-step call, from the catalogue of `dualutils check`, is fit for an accelerator."""

import re

import jax
import pytest
import torch

import dualutils as du
from dualutils._cli.check.catalogue import all_steps
from dualutils._core import trees
from dualutils._core.backends import is_array
from dualutils.testing import compare
from support.gpu import costs

every_step = pytest.mark.parametrize("step", all_steps(), ids=lambda step: step.utility)
# A conditional or a loop makes the host wait for its predicate on a GPU.
UNFIT = re.compile(r"f64|callback|stablehlo\.(?:case|if|while)\b")


def placed(arguments, backend, like=None):
    def place(_, x):
        return du.asarray(x.copy(), backend=backend, like=like) if is_array(x) else x

    return trees.map_leaves(place, arguments)


def unfit_operations(function, arguments, platform):
    leaves = list(trees.flatten(arguments).values())

    def program(arrays):
        merged = [leaf if x is None else x for leaf, x in zip(leaves, arrays, strict=True)]
        return function(*trees.refill(arguments, merged))

    traced = jax.jit(program).trace([x if is_array(x) else None for x in leaves])
    return set(UNFIT.findall(traced.lower(lowering_platforms=(platform,)).as_text()))


@every_step
@pytest.mark.slow
def test_torch_neither_waits_nor_uploads(gpu, step):
    arguments = step.start(placed(step.arguments, "torch", torch.zeros((), device=gpu)))
    found = costs(lambda: step.function(*arguments))
    assert (found.waits, found.uploads) == ([], [])
    assert found.launches


@every_step
@pytest.mark.slow
def test_torch_gives_the_cpu_s_results(gpu, step):
    on_gpu = step.call(*placed(step.arguments, "torch", torch.zeros((), device=gpu)))
    report = compare(on_gpu, step.call(*placed(step.arguments, "torch")))
    assert report, report


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@every_step
def test_jax_lowers_without_float64_callbacks_or_conditionals(step, platform):
    arguments = step.start(placed(step.arguments, "jax"))
    assert unfit_operations(step.function, arguments, platform) == set()


def test_the_checks_see_what_they_look_for(gpu):
    x = torch.ones(3, device=gpu)
    assert costs(lambda: x.sum().item()).waits
    assert costs(lambda: x[x > 0]).waits
    assert costs(lambda: x.new_tensor([1.0, 2.0])).uploads
    assert costs(lambda: x[[0, 1]]).uploads
    assert costs(lambda: (x + 1)[None].sum()).launches == ["add", "sum"]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)

    def branch(x):
        return jax.lax.cond(x > 0, jax.numpy.sin, lambda x: jax.pure_callback(abs, x, x), x)

    found = unfit_operations(branch, (jax.numpy.ones(()),), "cpu")
    assert found == {"stablehlo.case", "callback"}
