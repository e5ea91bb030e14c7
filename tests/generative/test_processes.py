"""Two real processes on each framework. One job per framework serves every test."""

import dataclasses
import hashlib
import shutil

import numpy as np
import pytest

import dualutils as du
from dualutils.generative import Inception, Moments, evaluate
from dualutils.generative._networks import _inception_weights, _vision
from generative.material import colours, moments_of, random_images, serving, write_folder
from support.processes import run_ranks
from support.runner import assert_close

pytestmark = pytest.mark.slow

FEATURES = (1000 + np.random.RandomState(0).randn(12, 3)).astype(np.float32)
PRECISE = 1e6 + np.random.RandomState(0).randn(12, 3) / 1000
# An odd number of batches, and then too few for the second process to have one.
SIZES = [(23, 5), (4, 50)]


def evaluations(backend, folder, collective):
    """For each size, the result and the seeds that `sample` was given."""
    results = []
    for count, batch_size in SIZES:
        seeds = []

        def sample(indices, seed, seeds=seeds):
            seeds.append(seed)
            noise = np.random.default_rng(seed).uniform(-1, 1, (len(indices), 4, 4, 3))
            return du.asarray(noise, backend=backend)

        settings = {"num_samples": count, "batch_size": batch_size, "collective": collective}
        result = evaluate(sample, folder, extractor=colours, value_range=(-1, 1), **settings)
        results.append((dataclasses.astuple(result)[:3], seeds))
    return results


def pair_scores(folder):
    """With an odd number of batches, and then with none for the second process."""
    fake, results = random_images(1030, 4, 4, 3, seed=1), []
    for count, batch_size in [(1030, 150), (7, 50)]:
        settings = {"num_samples": count, "batch_size": batch_size, "kid": True, "prdc": True}
        result = evaluate(
            lambda i, _: fake[i], folder, extractor=colours, collective=True, **settings
        )
        results.append((*result.kid, *result.prdc))
    return results


def failure_on_the_second_process():
    def sample(indices, seed):
        return np.full((5, 4, 4, 3), np.nan if 15 in indices else 0.0)

    settings = {"num_samples": 40, "batch_size": 5, "value_range": (-1, 1), "collective": True}
    with pytest.raises(ValueError, match="NaN") as caught:
        evaluate(sample, (np.zeros(3), np.eye(3)), extractor=colours, **settings)
    return str(caught.value)


def errors_of_any_kind():
    """The errors that this rank sees when only the second one's extractor or sampler raises."""

    class OutOfMemoryError(RuntimeError):
        pass

    def failing(function, error):
        def call(*arguments):
            if du.distributed.rank() == 1:
                raise error
            return function(*arguments)

        return call

    def sample(indices, seed):
        return np.zeros((5, 4, 4, 3), np.uint8)

    seen = []
    for sampler, extractor in [
        (sample, failing(colours, RuntimeError("no kernel"))),
        (sample, failing(colours, OutOfMemoryError("2 GB short"))),
        (failing(sample, KeyError("label")), colours),
    ]:
        settings = {"num_samples": 20, "batch_size": 5, "extractor": extractor, "collective": True}
        with pytest.raises((RuntimeError, KeyError)) as caught:
            evaluate(sampler, (np.zeros(3), np.eye(3)), **settings)
        seen.append((type(caught.value).__name__, caught.value.args[0]))
    return seen


def job(backend, folder, digest):
    import jax  # noqa: F401
    import torch  # noqa: F401

    du.set_backend(None)
    rank, moments = du.distributed.rank(), Moments(3)
    results = {"framework": _vision.onto_framework(random_images(1, 4, 4, 3), None)[0].name}
    du.set_backend(backend)
    rows = du.asarray(FEATURES[:2] if rank == 0 else FEATURES[2:])
    state = du.distributed.sync(moments, moments.update(moments.init(), rows))
    results["moments"] = [moments.compute(state)]
    with du.use_backend("numpy"):
        state = moments.init() if rank else moments.update(moments.init(), PRECISE)
        results["idle"] = moments.compute(du.distributed.sync(moments, state))
    results["pairs"] = pair_scores(folder)
    results["failure"] = failure_on_the_second_process()
    results["errors"] = errors_of_any_kind()
    results["collective"] = evaluations(backend, folder, collective=True)
    if rank == 1:
        results["alone"] = evaluations(backend, folder, collective=False)
    if backend == "torch":
        results["moments"].append(
            moments.compute(moments.update(moments.init(), rows, across="dp"))
        )
        _inception_weights.SHA256 = digest
        du.distributed.barrier()
        results["protocol"] = Inception().protocol
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("real"), random_images(13, 4, 4, 3))


@pytest.fixture(scope="module")
def jobs(folder, pth, tmp_path_factory):
    body, cache = pth.read_bytes(), tmp_path_factory.mktemp("cache")
    digest = hashlib.sha256(body).hexdigest()
    with serving(body, delay=0.5) as (url, requests):
        variables = {"DUALUTILS_INCEPTION_WEIGHTS": url, "DUALUTILS_CACHE": cache}
        results = {
            backend: run_ranks(job, backend, 2, folder, digest, no_proxy="127.0.0.1", **variables)
            for backend in ("torch", "jax")
        }
    shutil.rmtree(cache)
    return results | {"requests": requests}


@pytest.fixture(scope="module")
def pairs_alone(folder):
    return pair_scores(folder)


on_each_framework = pytest.mark.parametrize("backend", ["torch", "jax"])


@on_each_framework
def test_two_processes_give_the_figures_of_one(jobs, folder, backend):
    single = [figures for figures, _ in evaluations(backend, folder, collective=True)]
    first, second = jobs[backend]
    for results in (first["collective"], second["collective"], second["alone"]):
        assert_close([figures for figures, _ in results], single, rtol=1e-10, atol=1e-12)


@on_each_framework
def test_ranks_with_one_seed_draw_different_samples_equally_often(jobs, backend):
    for (_, first), (_, second) in zip(*(r["collective"] for r in jobs[backend]), strict=True):
        assert len(first) == len(second) > 0
        assert len({*first, *second}) == 2 * len(first)


@on_each_framework
def test_bad_samples_on_one_process_stop_both(jobs, backend):
    first, second = (results["failure"] for results in jobs[backend])
    assert first == second
    assert first.startswith("evaluate failed on rank 1: ")
    assert second.endswith("in sample 15")


@on_each_framework
def test_an_error_of_any_kind_on_one_process_is_raised_on_both(jobs, backend):
    first, second = (results["errors"] for results in jobs[backend])
    assert first == [
        ("RuntimeError", "evaluate failed on rank 1: no kernel"),
        ("RuntimeError", "evaluate failed on rank 1: OutOfMemoryError: 2 GB short"),
        ("KeyError", "evaluate failed on rank 1: 'label'"),
    ]
    assert second == [first[0], ("OutOfMemoryError", "2 GB short"), first[2]]


@on_each_framework
def test_moments_of_uneven_shards(jobs, backend):
    for results in jobs[backend]:
        for result in results["moments"]:
            assert_close((result.mu, result.sigma), moments_of(np.float64(FEATURES)), rtol=0)


@on_each_framework
def test_float64_moments_with_an_idle_rank(jobs, backend):
    for results in jobs[backend]:
        found = results["idle"]
        assert found.count == 12
        assert_close((found.mu, found.sigma), moments_of(PRECISE), rtol=1e-9, atol=0)


@on_each_framework
def test_two_processes_give_the_kid_and_prdc_of_one(jobs, pairs_alone, backend):
    for results in jobs[backend]:
        assert_close(results["pairs"], pairs_alone, rtol=1e-10, atol=0)


@on_each_framework
def test_host_images_run_on_the_job_s_framework_when_both_are_imported(jobs, backend):
    assert [results["framework"] for results in jobs[backend]] == [backend] * 2


def test_ranks_that_start_together_download_once(jobs, inception):
    assert [results["protocol"] for results in jobs["torch"]] == [inception.protocol] * 2
    assert len(jobs["requests"]) == 1
