"""Objects that release 0.1.0 pickled still load, and go on from where they were."""

import pickle
import pkgutil
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import dualutils as du
from support.processes import ROOT, run_python
from support.versions import needs

ARCHIVE = ROOT / "tests" / "data" / "pickles-0.1.0.zip"
LOGITS, LABELS = np.float32([[2, 0, 1], [0, 1, 3]]), [0, 1]


def stored(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return pickle.loads(archive.read(f"{name}.pkl"))


def test_every_function_and_class_is_found():
    names = stored("names")
    assert len(names) > 140
    for name, value in names.items():
        assert value is pkgutil.resolve_name(name), name


@pytest.mark.slow
def test_a_module_that_has_moved_is_found_before_anything_is_imported():
    script = f"""
import pickle, zipfile
print(pickle.loads(zipfile.ZipFile({str(ARCHIVE)!r}).read("evaluation.pkl")).fid)
print(pickle.loads(b"cdualutils._arrays\\nto_numpy\\n.")([2]))
"""
    assert run_python("-c", script).split() == ["1.0", "[2]"]


def test_metrics_go_on():
    mean, state = stored("mean")
    assert mean.compute(mean.update(state, [0.0])) == 1.0
    topk, state = stored("topk")
    assert topk.compute(topk.update(state, LOGITS, [0, 2])) == {"top1": 0.75, "top2": 1.0}
    real_fake, state = stored("real_fake")
    assert real_fake.compute(state)["overall"] == 1.0
    moments, state = stored("moments")
    assert moments.compute(moments.merge(state, state)).mu.tolist() == [1.0]


def test_averages_go_on():
    ema, state = stored("ema")
    assert ema.update(state, {"w": np.float32(1)}).average["w"] == 0.4375

    ema, model = stored("torch_ema"), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    ema.update(model)
    assert ema.module.weight.item() == 0.4375


@needs("flax", "0.12", "the classes that these pickles name")
def test_flax_modules_go_on():
    _check_the_modules("flax", jnp.asarray)
    ema, model = stored("flax_ema"), nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    model.bias[...] += 1
    ema.update(model)
    assert ema.module.bias[...].item() == 0.4375


def test_the_curriculum_and_fds_go_on():
    curriculum, state = stored("curriculum")
    assert curriculum.hardest(curriculum.step(state, LOGITS, LABELS, [0, 2])[1], 1).tolist() == [2]
    fds, state = stored("fds")
    assert fds.apply(state, [[0.0], [10.0]], [0.5, 1.5]).tolist() == [[4.0], [6.0]]
    _check_the_modules("torch", torch.tensor)


def _check_the_modules(name, array):
    plain = torch.nn.functional.cross_entropy(torch.tensor(LOGITS), torch.tensor(LABELS)).item()
    loss = stored(f"{name}_curriculum")(array(LOGITS), LABELS, [0, 2])
    assert float(loss) == pytest.approx(plain)
    assert stored(f"{name}_fds")(array([[3.0]]), [0.5]).tolist() == [[3.0]]


def test_results_and_tools_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager = stored("manager")
    for step in range(2):
        manager.save(step, {}, {"loss": step})
    assert manager.best().name == "step_00000000.safetensors"
    assert (stored("meter").mean, stored("meter").count) == (2.0, 3)
    assert stored("schedule")(2) == pytest.approx(0.1)
    assert list(stored("sampler")) == [[0, 1], [2, 0]]
    assert stored("evaluation") == du.generative.Evaluation(1.0, 2.0, 0.5, "protocol")
    assert stored("statistics").count == 100
    assert not stored("report").ok
    assert stored("inception_parameters").classifier.tolist() == [1.0]
