"""How many collectives a call inside a step makes, counted in torch's fake process group."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import dualutils as du
from dualutils_torch import versions


@pytest.fixture
def count():
    def gather(joined, part, group):
        joined.copy_(part.repeat(4))

    def run(call, *arguments):
        with (
            mock.patch.object(versions, "all_gather_single", side_effect=gather) as gathers,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
        ):
            call(*arguments, across="data")
        return gathers.call_count + sums.call_count

    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield run
    dist.destroy_process_group()


def mixed(rows, device="cpu"):
    return [torch.ones(rows, dtype=x, device=device) for x in (torch.bool, torch.int64, torch.half)]


def test_on_the_cpu_only_a_large_message_pays_for_the_shape_check(count):
    assert count(du.distributed.all_gather, mixed(8)) == 1
    assert count(du.distributed.all_reduce, mixed(8)) == 1
    assert count(du.distributed.all_gather, mixed(1000)) == 2
    assert count(du.distributed.all_reduce, [torch.ones(2000), torch.ones(3)]) == 2


def test_on_a_gpu_every_dtype_shares_one_collective(count, gpu):
    assert count(du.distributed.all_gather, mixed(1000, gpu)) == 1
    assert count(du.distributed.all_reduce, mixed(8, gpu)) == 1
    # Beyond a few kilobytes, a sum for each dtype moves fewer bytes than a gather.
    assert count(du.distributed.all_reduce, mixed(1000, gpu)) == 2
