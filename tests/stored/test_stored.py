"""What each release stored still loads, gives that release's results, and goes on as it did."""

import functools
import importlib
import io
import json
import pickle
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import dualutils as du
from stored import trainers
from stored.samples import HOT, SAMPLES, STATES, flat
from support.versions import needs

DATA = Path(__file__).parents[1] / "data"
RELEASES = sorted(folder.name.removeprefix("stored-") for folder in DATA.glob("stored-*"))
NEEDS_NEW_FLAX = needs("flax", "0.12", "the classes that these pickles name")


@functools.cache
def files_of(release):
    files = {}
    for path in (DATA / f"stored-{release}").glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            files |= {name: archive.read(name) for name in archive.namelist()}
    return files


@functools.cache
def results_of(release):
    tables = [
        json.loads(x) for name, x in files_of(release).items() if name.endswith("results.json")
    ]
    return {name: results for table in tables for name, results in table.items()}


def each(form, names):
    """One case for each of these samples that a release has stored in this form."""

    def marks(name):
        is_flax = name.startswith("flax")
        slow = [pytest.mark.slow] if is_flax else []
        return [*slow, NEEDS_NEW_FLAX] if is_flax and form == "pickle" else slow

    cases = [
        pytest.param(release, name, marks=marks(name))
        for release in RELEASES
        for name in names
        if f"{name}/{form}" in files_of(release)
    ]
    assert cases
    return pytest.mark.parametrize(("release", "name"), cases)


def extracted(release, name, file, folder):
    path = folder / file
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(files_of(release)[f"{name}/{file}"])
    return path


def unpickled(release, name, form):
    data = io.BytesIO(files_of(release)[f"{name}/{form}"])
    return torch.load(data, weights_only=form == "state_dict")


def assert_as_released(actual, release, name, prefix=""):
    """Every result that the release gave is given again. A later one may give more."""
    expected = {k: x for k, x in results_of(release)[name].items() if k.startswith(prefix)}
    if "for_run" in name and release == "0.2.0":
        # Its rule has been replaced. The hot samples stay out, and the others go on as before.
        expected = {
            k: x for k, x in expected.items() if "temperature" not in k and "exact" not in k
        }
        for when in ["loaded"] if prefix else ["loaded", "next"]:
            expected[f"{when}/left_out"] = (
                np.array(results_of(release)[name]["loaded/temperature"]) > 2
            )
            assert np.flatnonzero(expected[f"{when}/left_out"]).tolist() == HOT
    assert expected
    for key, value in expected.items():
        if key.startswith("loaded/exact/") or np.asarray(value).dtype.kind in "biu":
            np.testing.assert_array_equal(actual[key], value, err_msg=key)
        else:
            np.testing.assert_allclose(actual[key], value, rtol=2e-5, atol=2e-6, err_msg=key)
        assert np.shape(actual[key]) == np.shape(value), key


@pytest.mark.parametrize("release", RELEASES)
def test_no_stored_sample_has_left_the_table(release):
    assert results_of(release).keys() <= {*SAMPLES, *trainers.TRAINERS}


@each("checkpoint", SAMPLES)
def test_a_checkpoint_goes_on(release, name, tmp_path):
    sample, path = SAMPLES[name], extracted(release, name, "checkpoint", tmp_path)
    new = sample.new()
    subject = sample.restore(new, du.checkpoint.load(path, like=sample.save(new)))
    assert_as_released(sample.go_on(subject), release, name)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
@each("checkpoint", [f"{name}_on_torch" for name in STATES])
def test_a_state_alone_loads_under_new_settings_on_another_backend(
    release, name, backend, tmp_path
):
    sample = STATES[name.removesuffix("_on_torch")](backend)
    settings, like = sample.new()
    path = extracted(release, name, "checkpoint", tmp_path)
    subject = settings, du.checkpoint.load(path, like={"state": like}, only=["state"])["state"]
    if backend == "jax":  # Each step would be compiled. The Flax adapters' samples take some.
        assert_as_released(flat(sample.read(subject), "loaded"), release, name, "loaded")
    else:
        assert_as_released(sample.go_on(subject), release, name)


@pytest.mark.slow
def test_the_changelog_s_step_upgrades_the_states_that_orbax_holds(tmp_path):
    import orbax.checkpoint

    names = [name for name in STATES if f"{name}_on_numpy/checkpoint" in files_of("0.2.0")]
    paths = (extracted("0.2.0", f"{name}_on_numpy", "checkpoint", tmp_path) for name in names)
    stored = [du.checkpoint.load(path, only=["state"])["state"] for path in paths]
    with orbax.checkpoint.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", stored)
        plain = checkpointer.restore(tmp_path / "orbax")
    for name, tree in zip(names, plain, strict=True):
        sample = STATES[name]("numpy")
        settings, like = sample.new()
        du.checkpoint.save(tmp_path / "plain", tree)
        state = du.checkpoint.load(tmp_path / "plain", like=like)
        assert_as_released(sample.go_on((settings, state)), "0.2.0", f"{name}_on_numpy")


def test_a_pooled_regression_loads_whatever_the_number_of_outputs(tmp_path):
    name, metric = "regression_on_numpy", du.metrics.Regression(num_outputs=1)
    path = extracted("0.2.0", name, "checkpoint", tmp_path)
    loaded = du.checkpoint.load(path, like={"state": metric.init()}, only=["state"])["state"]
    for state in (loaded, unpickled("0.2.0", name, "pickle")[1]):
        assert_as_released(SAMPLES[name].go_on((metric, state)), "0.2.0", name)


@each("state_dict", SAMPLES)
def test_a_state_dict_goes_on(release, name):
    sample = SAMPLES[name]
    subject = sample.restore(sample.new(), unpickled(release, name, "state_dict"))
    assert_as_released(sample.go_on(subject), release, name)


@each("checkpoint", [name for name in SAMPLES if "default" in name or "post_hoc_ema_as" in name])
def test_an_old_default_outlasts_the_next_checkpoint(release, name, tmp_path):
    sample, path = SAMPLES[name], extracted(release, name, "checkpoint", tmp_path)
    for _ in range(2):
        new = sample.new()
        subject = sample.restore(new, du.checkpoint.load(path, like=sample.save(new)))
        du.checkpoint.save(path, sample.save(subject))
    assert_as_released(sample.go_on(subject), release, name)


@each("pickle", SAMPLES)
def test_a_pickle_goes_on(release, name):
    assert_as_released(SAMPLES[name].go_on(unpickled(release, name, "pickle")), release, name)


@pytest.mark.slow
def test_the_replaced_rule_s_pickled_state_goes_straight_into_jit():
    rule, state = unpickled("0.2.0", "for_run_on_numpy", "pickle")
    _, state = jax.jit(rule.step)(state, np.eye(3), np.arange(3), np.arange(3))
    assert sorted(rule.compute(state)["left_out"]) == HOT


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", trainers.TRAINERS)
def test_a_trainer_resumes_its_callback(release, name, tmp_path):
    pytest.importorskip({"lightning": "lightning.pytorch", "transformers": "accelerate"}[name])
    for file in trainers.FILES[name]:
        if f"{name}/{file}" in files_of(release):
            extracted(release, name, file, tmp_path)
    assert_as_released(trainers.go_on(trainers.TRAINERS[name], tmp_path), release, name)


def pickled_modules():
    for release in RELEASES:
        for file in files_of(release):
            if file.startswith("names/"):
                module = file.removeprefix("names/")
                is_slow = module.removeprefix("dualutils.") in trainers.TRAINERS
                yield pytest.param(release, module, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(("release", "module"), list(pickled_modules()))
def test_every_function_and_class_is_found(release, module):
    if (name := module.removeprefix("dualutils.")) in trainers.TRAINERS:
        pytest.importorskip(name)
    values = pickle.loads(files_of(release)[f"names/{module}"])
    assert values
    for name, value in values.items():
        assert value is getattr(importlib.import_module(module), name), name
