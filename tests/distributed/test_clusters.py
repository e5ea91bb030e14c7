"""Signals, failures, and machines that are not here. No socket leaves loopback: those are mocks."""

import signal
import time
import types
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist

import dualutils as du
import dualutils_jax.group
import dualutils_torch.group
from dualutils_jax import failures, versions
from support.processes import run_python, start_ranks


@pytest.fixture
def environment(monkeypatch):
    """No variables but those that the test sets, and none that the library sets outlives it."""
    variables = {}
    monkeypatch.setattr("os.environ", variables)
    return variables


@pytest.mark.slow
def test_a_sigterm_handler_survives_init_and_one_jax_ranks_error_ends_all():
    script = """
import signal, time, dualutils as du
signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
du.distributed.init("jax", timeout=200)
signal.raise_signal(signal.SIGTERM)
try:
    du.distributed.barrier()
    print("at", time.time(), flush=True)
    if du.distributed.rank() == 1:
        raise KeyError("a bad batch")
    time.sleep(200)
finally:
    du.distributed.shutdown()
"""
    outcomes = start_ranks(2, ["-c", script], timeout=150, imported="jax")
    ended = time.time()
    for code, log in outcomes:
        assert "handled" in log, log
        assert code not in (0, None), log
        # Far below the timeout, and the heartbeat's 100 seconds.
        assert ended - float(log.split("\nat ")[1].split()[0]) < 12 * failures.GRACE_SECONDS
    assert "KeyError: 'a bad batch'" in outcomes[1][1]


@pytest.mark.slow
def test_jax_ranks_that_fail_together_exit_in_good_order():
    script = """
import atexit
atexit.register(print, "cleaned up")
import dualutils as du
du.distributed.init("jax", timeout=200)
du.distributed.gather("text")
"""
    for code, log in start_ranks(2, ["-c", script], timeout=150):
        assert (code, "cleaned up" in log, "TypeError" in log) == (1, True, True), log


def test_without_a_handler_jax_keeps_sigterm():
    with (
        mock.patch("signal.getsignal", return_value=signal.SIG_DFL),
        mock.patch("signal.signal") as install,
        dualutils_jax.group._keeping_sigterm_handler(),
    ):
        pass
    install.assert_not_called()


@pytest.fixture
def pod(environment, monkeypatch):
    """A host whose devices have not started. Nothing may look for a cluster."""
    monkeypatch.setattr(versions, "has_started", lambda: False)
    monkeypatch.setattr(dualutils_jax.group, "_may_be_a_pod", False)
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock(side_effect=AssertionError))
    devices = mock.Mock(return_value=4)
    monkeypatch.setattr(jax, "process_count", devices)
    monkeypatch.setattr(jax, "process_index", lambda: 3)
    return devices


def test_a_tpu_pods_hosts_know_their_ranks(pod, environment):
    environment["TPU_WORKER_HOSTNAMES"] = "a,b,c,d"
    du.distributed.init("jax")
    pod.assert_not_called()  # So jax.distributed.initialize may still follow.
    assert (du.distributed.rank(), du.distributed.world_size()) == (3, 4)
    pod.return_value = 1
    with pytest.raises(RuntimeError, match=r"Call jax\.distributed\.initialize\(\)"):
        du.distributed.rank()


def test_elsewhere_the_rank_starts_no_device(pod):
    du.distributed.init("jax")
    assert du.distributed.rank() == 0
    pod.assert_not_called()


@pytest.mark.parametrize(
    ("variables", "one_node"),
    [
        ({}, True),
        ({"LOCAL_WORLD_SIZE": "8"}, True),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_JOB_NUM_NODES": "2"}, True),
        ({"SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_NUM_NODES": "2"}, True),
        ({"LOCAL_WORLD_SIZE": "4"}, False),
        ({"SLURM_STEP_NUM_NODES": "2"}, False),
    ],
)
def test_only_a_job_on_one_node_stays_on_loopback(environment, monkeypatch, variables, one_node):
    environment.update(variables)
    monkeypatch.setattr(dualutils_torch.group, "_stores", {})
    with (
        mock.patch("socket.create_server") as listen,
        mock.patch.multiple(dist, TCPStore=mock.DEFAULT, PrefixStore=mock.DEFAULT),
        mock.patch.object(dist, "init_process_group"),
        mock.patch("torch.cuda.is_available", return_value=False),
    ):
        dualutils_torch.group.start(0, 8, 0, "tcp://localhost:1234", 5)
    bound = [
        listen.called,
        "GLOO_SOCKET_IFNAME" in environment,
        "NCCL_SOCKET_IFNAME" in environment,
    ]
    assert bound == [one_node] * 3

    monkeypatch.setattr(dualutils_jax.group, "_watcher", None)
    with (
        mock.patch.object(versions, "has_started", return_value=False),
        mock.patch.object(versions, "initialize") as initialize,
        mock.patch.object(versions, "keep_gloo_on") as keep_gloo_on,
        mock.patch.object(failures, "Watcher"),
        mock.patch.object(dualutils_jax.group, "all_gather_bytes"),
    ):
        dualutils_jax.group.start(0, 8, 0, "tcp://localhost:1234", 5)
    address = initialize.call_args.kwargs["coordinator_bind_address"]
    assert (address, keep_gloo_on.called) == (
        ("127.0.0.1:1235", True) if one_node else (None, False)
    )


def test_a_cluster_without_gloo_is_told_how_to_leave_it_out(environment):
    def start(backend, **_):
        if "gloo" in backend:
            raise RuntimeError("Gloo connectFullMesh failed")

    with (
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, device_count=lambda: 2, set_device=mock.DEFAULT
        ),
        mock.patch.object(dist, "is_nccl_available", return_value=True),
        mock.patch.object(dist, "init_process_group", side_effect=start) as started,
    ):
        with pytest.raises(RuntimeError, match="DUALUTILS_USE_GLOO=0"):
            dualutils_torch.group.start(2, 8, 2, "env://", 5)
        environment["DUALUTILS_USE_GLOO"] = "0"
        dualutils_torch.group.start(2, 8, 2, "env://", 5)
        assert started.call_args.args == ("nccl",)
        assert started.call_args.kwargs["device_id"] == torch.device("cuda", 0)
        environment["DUALUTILS_USE_GLOO"] = "no"
        with pytest.raises(ValueError, match="must be 0 or 1, got 'no'"):
            dualutils_torch.group.start(2, 8, 2, "env://", 5)


def test_without_gloo_bytes_go_to_the_groups_own_device(monkeypatch):
    world = types.SimpleNamespace(bound_device_id=torch.device("meta"))
    monkeypatch.setattr(dist, "group", types.SimpleNamespace(WORLD=world))
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    assert dualutils_torch.group._to_wire(np.zeros(4, np.uint8)).is_meta


@pytest.mark.slow
def test_the_library_survives_the_removal_of_jaxs_private_modules():
    script = """
import sys, jax
sys.modules.update({f"jax._src.{name}": None for name in ("xla_bridge", "distributed", "mesh")})
import dualutils as du
from dualutils_jax import probes, seeding, versions
du.distributed.init("jax")
print(du.distributed.rank(), du.distributed.world_size(), probes.peak_memory())
print(versions.has_started(), versions.coordinator(), versions.legacy_mesh_axes())
versions.keep_gloo_on("127.0.0.1")
"""
    assert run_python("-c", script).splitlines() == ["0 1 None", "False None ()"]
