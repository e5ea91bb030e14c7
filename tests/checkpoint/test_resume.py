"""Exact resume in one process and in two, and the rest of what a collective save promises."""

import errno
from types import SimpleNamespace

import numpy as np
import pytest

from checkpoint import jobs
from dualutils.checkpoint import load, load_per_process
from support.processes import run_ranks
from support.runner import assert_identical

pytestmark = pytest.mark.slow

FRAMEWORKS = ["torch", "jax"]


def assert_resumed_exactly(ends):
    assert_identical(ends["resumed"], ends["straight"])
    with pytest.raises(AssertionError):
        assert_identical(ends["unseeded"], ends["straight"])


@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_one_process_resumes_bit_for_bit(backend, tmp_path):
    assert_resumed_exactly(jobs.stop_and_resume(backend, tmp_path))


@pytest.fixture(scope="module", params=FRAMEWORKS)
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    ranks = run_ranks(jobs.everything, request.param, 2, folder)
    return SimpleNamespace(ranks=ranks, folder=folder, path=folder / "sharded")


def test_two_processes_resume_bit_for_bit(job):
    for ends in job.ranks:
        assert_resumed_exactly(ends)


def test_shards_of_two_processes_load_in_one_despite_the_failed_saves_since(job):
    assert_identical(load(job.path), {"w": jobs.FEATURES, "rank": 0})
    names = {path.name for path in job.folder.iterdir()}
    assert names == {"alone", "background", "own", "run", "sharded"}


def test_a_background_save_of_shards_is_there_for_every_rank_after_a_collective_wait(job):
    for rank in job.ranks:
        assert_identical(rank["background"], jobs.FEATURES)


def test_one_rank_can_save_and_load_its_shard_alone(job):
    assert load(job.folder / "alone") == "rank 1"
    assert_identical(job.ranks[1]["part"], jobs.FEATURES[8:])


def test_each_process_gets_its_own_tree(job):
    assert job.ranks[0]["own"] is None
    assert job.ranks[1]["own"]["rows"].tolist() == [0, 1, 2]
    assert load_per_process(job.path, rank=1)["rows"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="of 2 processes, but this job has 1"):
        load_per_process(job.path)


def test_a_failure_on_one_rank_is_raised_on_every_rank(job):
    expected = {
        "disk full": (OSError, "No space left"),
        "disk full, at the next save": (OSError, "No space left"),
        "disk full, at wait": (OSError, "No space left"),
        "no folder": (OSError, "sharded"),
        "bad leaf": (TypeError, "per_process is a object"),
        "bad step": (ValueError, "step must be at least 0"),
        "other shards": (ValueError, "the same sharded arrays"),
        "shard per process": (ValueError, "it belongs in tree"),
        "not collective": (ValueError, "tree['w'] is spread over several processes"),
        "per_process alone": (ValueError, "per_process needs collective=True"),
    }
    first, second = (rank["errors"] for rank in job.ranks)
    for case, (kind, text) in expected.items():
        assert type(first[case]) is type(second[case]), case
        assert isinstance(first[case], kind), case
        assert text in str(first[case]), case
        assert text in str(second[case]), case
    assert second["disk full"].errno == errno.ENOSPC
    assert "save failed on rank 0" in str(second["disk full"])


def test_a_sharded_average_continues_after_the_framework_s_own_format(job):
    parts, steps = zip(*[rank["average"] for rank in job.ranks], strict=True)
    np.testing.assert_allclose(np.concatenate(parts), 0.75 * jobs.FEATURES, rtol=1e-6)
    assert steps == (2, 2)
