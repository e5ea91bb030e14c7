"""Format 1 is promised for good. If a test here fails, fix the reader: never touch the sample."""

import argparse
import collections
import hashlib
import json
import math
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
import xxhash

import dualutils as du
from dualutils.checkpoint import Manager, load, load_per_process, save
from support.runner import assert_identical

SAMPLE = Path(__file__).parents[1] / "data/checkpoint-format-1.safetensors"


def test_the_sample_has_not_been_regenerated():
    digest = "08eede85623780d4ac402efd7c1ca94906e9e2ffb3a50d2ad46d8f9b00332270"
    assert hashlib.sha256(SAMPLE.read_bytes()).hexdigest() == digest


def test_the_sample_loads():
    tree = load(SAMPLE)
    assert tree["model"]["0.weight"].dtype == torch.bfloat16
    assert tree["model"]["0.weight"].tolist() == [[1.5, -2.0]]
    assert tree["model"]["0.count"].item() == 2**40 + 7
    assert tree["model"]._metadata == {"": {"version": 1}, "0": {"version": 2}}
    assert tree["key"] == jax.random.key(7)
    assert tree["args"] == argparse.Namespace(
        data=Path("data/train"), device=torch.device("cuda:1"), dtype=torch.half, betas=(0.9, 0.999)
    )
    values = [1, 1.0, -(2**70), -math.inf, 1 - 2j, "é", b"\x00\xff", {3}, collections.Counter([30])]
    assert repr(tree["python"]) == repr({0: None, "0": True, (1, "a"): values})
    arrays = [
        np.float32(0.25),
        np.array([1 + 2j]),
        np.array(["cat", "émeu"]),
        np.array([0.5], ml_dtypes.float8_e4m3fn),
        np.array([True, False]),
        np.zeros((0, 3)),
        np.array([(1, 0.5)], [("id", "<i4"), ("score", "<f4")]),
    ]
    assert repr(tree["numpy"]) == repr(arrays)
    assert_identical(tree["twins"], {1: np.uint8([1]), "1": np.uint8([2])})
    assert_identical(load_per_process(SAMPLE), {"batch": np.int16([4, 5])})


def test_the_sample_s_states_continue(eager):
    ema, curriculum = (
        du.ema.EMA(0.5),
        du.curriculum.DataParameters(num_instances=3, instance_lr=0.1),
    )
    accuracy, mean, x = (
        du.metrics.TopKAccuracy(k=(1, 2)),
        du.metrics.Mean(),
        eager.array([3.0, 4.0]),
    )
    like = dict.fromkeys(["model", "key", "numpy", "args", "python", "twins"])
    like |= {"ema": ema.init({"w": x}), "curriculum": curriculum.init(x)}
    tree = load(SAMPLE, like=like | {"accuracy": accuracy.init(x), "mean": mean.init(x)})
    eager.check(ema.update(tree["ema"], {"w": x}).average["w"], [2.0, 3.0])
    eager.check(curriculum.temperature(tree["curriculum"], [0], [1]), [math.exp(0.5)])
    assert accuracy.compute(tree["accuracy"]) == {"top1": 0.25, "top2": 0.75}
    assert mean.compute(mean.update(tree["mean"], x)) == pytest.approx(16 / 5)


def test_a_manager_still_knows_the_sample_as_its_own(tmp_path):
    old = shutil.copy(SAMPLE, tmp_path / "step_00000012.safetensors")
    manager = Manager(tmp_path, keep=1, best=("loss", "min"))
    manager.save(13, {}, {"loss": 0.26})
    assert manager.best() == old
    best = manager.save(14, {}, {"loss": 0.24})
    assert list(tmp_path.iterdir()) == [best]


def test_safetensors_reads_a_new_file_and_its_checksums_are_as_documented(tmp_path):
    path = tmp_path / "again.safetensors"
    save(path, load(SAMPLE) | {"__metadata__": np.ones(1), "\udce9": np.ones(1)}, per_process=1)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    data = path.read_bytes()
    tensors = safetensors.deserialize(data)
    checksums = {name: xxhash.xxh3_64_hexdigest(entry["data"]) for name, entry in tensors}
    assert json.loads(metadata["dualutils.checksums"]) == checksums
    header, seal = data[8 : 8 + int.from_bytes(data[:8], "little")], "dualutils.header_checksum"
    blanked = header.replace(metadata[seal].encode(), b"0" * 16)
    assert (metadata[seal], metadata["dualutils.format"]) == (
        xxhash.xxh3_64_hexdigest(blanked),
        "1",
    )


def test_a_saved_state_dict_is_an_ordinary_safetensors_model(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 1).bfloat16(), torch.nn.BatchNorm1d(1))
    save(tmp_path / "model.safetensors", model.state_dict())
    assert_identical(
        safetensors.torch.load_file(tmp_path / "model.safetensors"), model.state_dict()
    )


def test_settings_saved_before_they_gained_a_field_take_its_default():
    sample = Path(__file__).parents[1] / "data" / "ema-settings-0.1.0.safetensors"
    assert load(sample, like=du.ema.EMA(start=5)) == du.ema.EMA(0.9, start=0)
