"""Which backend a call runs on, and what importing the package costs."""

import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import dualutils as du
from support.processes import run_python
from support.versions import enable_x64

LOGITS, LABELS = [[0.0, 1.0], [1.0, 0.0]], [1, 1]


def test_arrays_decide_over_the_default(eager):
    du.set_backend({"torch": "jax", "jax": "torch", "numpy": None}[eager.backend])
    eager.check(du.metrics.topk_accuracy(eager.array(LOGITS), LABELS), 0.5)
    eager.check(du.metrics.topk_accuracy(LOGITS, eager.array(LABELS)), 0.5)


def test_the_default_decides_for_host_data(eager):
    du.set_backend(eager.backend)
    eager.check(du.metrics.topk_accuracy(np.array(LOGITS), LABELS), 0.5)


@pytest.mark.parametrize(
    "labels",
    [
        (1, 1),
        pd.Series(LABELS, index=[7, 3]),
        pd.Series(LABELS, dtype="Int64"),
        pd.Series(LABELS, dtype=object),
        pd.DataFrame({"label": LABELS}),
        np.array([1, 0, 1])[::-2],
        np.array(LABELS, ">i4"),
        np.array(LABELS, np.uint16),
        np.broadcast_to(1, 2),
        np.array([(0, 1), (0, 1)], "u1,i8")["f1"],
    ],
)
def test_host_data_of_any_form_is_converted(eager, labels):
    eager.check(du.metrics.topk_accuracy(eager.array(LOGITS), labels), 0.5)


def test_a_list_of_arrays_is_stacked(run):
    mean = du.metrics.Mean()
    state = run(lambda a, b: mean.update(mean.init(), [a, b]), run.array(1.0), run.array(4.0))
    assert mean.compute(state) == 2.5


def test_host_float64_follows_the_array_beside_it():
    logits = np.array(LOGITS)
    curriculum = du.curriculum.DataParameters()
    assert (
        curriculum.step(curriculum.init(), logits, torch.tensor(LABELS))[0].dtype == torch.float32
    )
    assert du.asarray([0.1], like=torch.zeros(1, dtype=torch.float64)).item() == 0.1
    with enable_x64():
        assert du.asarray([0.1], like=jnp.zeros(1, jnp.float64)).item() == 0.1
        assert du.asarray([0.1], like=jnp.zeros(1, jnp.float32)).dtype == jnp.float32


def test_mixing_frameworks_points_to_convert():
    with pytest.raises(TypeError, match=r"logits is a torch.*labels is a jax.*convert"):
        du.metrics.topk_accuracy(torch.tensor(LOGITS), jnp.array(LABELS))
    mean = du.metrics.Mean()
    with pytest.raises(TypeError, match=r"values is a torch.*state is a jax.*convert"):
        mean.update(mean.init(like=jnp.zeros(1)), torch.ones(2))


def test_different_devices_name_like():
    with pytest.raises(ValueError, match=r"labels is on meta.*like="):
        du.metrics.topk_accuracy(torch.tensor(LOGITS), torch.tensor(LABELS, device="meta"))
    first, second = (jax.device_put(jnp.ones(2), device) for device in jax.devices()[:2])
    mean = du.metrics.Mean()
    with pytest.raises(ValueError, match="like="):
        mean.update(mean.init(like=first), second)
    assert mean.update(mean.init(like=second), second).total.devices() == second.devices()


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (["a", "b"], TypeError),
        ([[1], [1, 2]], ValueError),
        (None, TypeError),
        ([1, None], TypeError),
        (np.ma.array([1, 1], mask=[True, False]), TypeError),
    ],
)
def test_what_is_not_an_array_names_its_argument(eager, value, error):
    with pytest.raises(error, match="labels"):
        du.metrics.topk_accuracy(eager.array(LOGITS), value)


def test_use_backend_nests_and_is_per_thread():
    du.set_backend("torch")
    seen = []
    with du.use_backend("jax"):
        thread = threading.Thread(target=lambda: seen.append(du.get_backend()))
        thread.start()
        thread.join()
        with pytest.raises(KeyError), du.use_backend("numpy"):
            raise KeyError
        seen.append(du.get_backend())
    assert [*seen, du.get_backend()] == ["torch", "jax", "torch"]


def test_the_variable_comes_last(monkeypatch):
    monkeypatch.setenv("DUALUTILS_BACKEND", "jax")
    assert isinstance(du.asarray([1.0]), jax.Array)
    monkeypatch.setenv("DUALUTILS_BACKEND", "flax")
    with pytest.raises(ValueError, match=r"DUALUTILS_BACKEND.*'flax'"):
        du.get_backend()
    du.set_backend("torch")
    assert du.get_backend() == "torch"


def test_bad_backend_names_change_nothing():
    with pytest.raises(ValueError, match="'pytorch'"):
        du.set_backend("pytorch")
    assert du.get_backend() == "numpy"
    with pytest.raises(ValueError, match="like is a torch"):
        du.asarray([1], backend="jax", like=torch.zeros(1))


def test_a_missing_framework_names_its_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("dualutils_jax")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.setitem(sys.modules, "jax.numpy", None)
    with pytest.raises(ModuleNotFoundError, match=r"dualutils\[jax\]"):
        du.set_backend("jax")


@pytest.mark.slow
def test_importing_loads_no_framework_and_starts_no_device():
    script = """
import sys
import dualutils as du
assert "dualutils.metrics" not in sys.modules
assert du.get_backend() == "jax"
for name in du.__all__:
    getattr(du, name)
assert not {"torch", "jax", "flax"} & set(sys.modules)
du.set_backend("jax")
assert du.distributed.is_main()
from jax._src import xla_bridge
print(xla_bridge.backends_are_initialized(), "torch" in sys.modules)
"""
    assert run_python("-c", script, DUALUTILS_BACKEND="jax").split() == ["False", "False"]


@pytest.mark.slow
def test_the_first_use_of_a_topic_may_be_inside_torch_compile():
    script = """
import torch, dualutils as du
from torch._dynamo.testing import CompileCounter
counter = CompileCounter()
top = torch.compile(lambda z, y: du.metrics.topk_accuracy(z, y), fullgraph=True, backend=counter)
for default in (None, "torch", "numpy"):
    du.set_backend(default)
    accuracy = top(torch.eye(4), torch.arange(4))
print(accuracy.item(), counter.frame_count)
"""
    assert run_python("-c", script, imported="torch").split() == ["1.0", "1"]


@pytest.mark.parametrize("name", ["compat", "flax", "lightning", "torch", "transformers"])
def test_an_adapter_that_is_not_imported_says_how(name):
    with pytest.raises(AttributeError, match=f"write `import dualutils.{name}`"):
        du.__getattr__(name)
