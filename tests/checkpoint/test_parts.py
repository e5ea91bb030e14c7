"""Reading parts of a file, plain safetensors files, and folders of shards."""

import json
import re

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import dualutils as du
from dualutils.checkpoint import _container, load, open_parts, save
from support.runner import assert_identical

WEIGHTS = {f"layer{i}.weight": np.full((4, 8), i, np.float32) for i in range(3)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


@pytest.fixture
def reads(monkeypatch):
    """The name of each tensor whose bytes are read or checked."""
    names, fill = [], _container.Reader._fill

    def recording(self, name, chunks):
        names.append(name)
        fill(self, name, chunks)

    monkeypatch.setattr(_container.Reader, "_fill", recording)
    return names


@pytest.fixture
def shards(tmp_path):
    state = {name: torch.tensor(x) for name, x in WEIGHTS.items()}
    huggingface_hub.save_torch_state_dict(state, tmp_path, max_shard_size=130)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    return tmp_path


def test_only_touches_nothing_else(path, reads):
    save(path, {"model": WEIGHTS, "ema": {"w": np.ones(2)}, "step": 7}, per_process=np.ones(1))
    assert_identical(load(path, only=["ema"]), {"ema": {"w": np.ones(2)}})
    assert load(path, only=("step",)) == {"step": 7}
    assert load(path, only=[]) == {}
    assert reads == ["ema.w"]


def test_only_checks_what_it_reads(path):
    save(path, {"good": np.ones(2), "bad": np.ones(2)})
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert load(path, only=["good"])["good"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="'bad' does not match its checksum"):
        load(path, only=["bad"])


def test_like_may_be_the_whole_tree_or_just_the_parts(eager, path):
    ema = du.ema.EMA()
    save(path, {"ema": ema.init(np.float32([3])), "model": WEIGHTS})
    fresh = ema.init(eager.array([0.0]))
    for like in ({"ema": fresh}, {"ema": fresh, "model": "anything"}):
        loaded = load(path, like=like, only=["ema"])
        assert (list(loaded), type(loaded["ema"])) == (["ema"], type(fresh))
        eager.check(loaded["ema"].average, [3.0])
    save(path, ema.init(np.float32([4])))
    eager.check(load(path, like=fresh, only=["average"])["average"], [4.0])


def test_bad_requests_for_parts_are_named(path):
    save(path, {"ema": 1, "model": 2})
    with pytest.raises(ValueError, match="has no part 'emma'; its parts are 'ema', 'model'"):
        load(path, only=["emma"])
    with pytest.raises(TypeError, match=r"such as \['ema'\]"):
        load(path, only="ema")
    with pytest.raises(ValueError, match="like has no part 'ema'"):
        load(path, only=["ema"], like={"w": 0})
    save(path, np.ones(2))
    with pytest.raises(ValueError, match="a single value"):
        load(path, only=[0])


def test_open_parts_reads_on_demand(eager, path, reads):
    save(path, WEIGHTS)
    with open_parts(path, backend=eager.backend) as parts:
        assert (list(parts), len(parts), "layer1.weight" in parts) == (list(WEIGHTS), 3, True)
        assert (parts.get("absent"), reads) == (None, [])
        for _ in range(2):
            eager.check(parts["layer2.weight"], WEIGHTS["layer2.weight"])
    assert reads == ["layer2.weight"] * 2


def test_open_parts_outlines_and_verifies_without_loading(path):
    save(path, WEIGHTS)
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with open_parts(path) as parts:
        assert {k: x.shape for k, x in parts.outline().items()} == dict.fromkeys(WEIGHTS, (4, 8))
        with pytest.raises(ValueError, match=r"layer2\.weight"):
            parts.verify()


def test_plain_files_load_with_every_dtype_of_torch(path):
    names = "bool uint8 int16 int64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"
    state = {
        name: torch.arange(6.0).reshape(2, 3).to(getattr(torch, name)) for name in names.split()
    }
    state |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3)}
    safetensors.torch.save_file(state, path)
    assert {type(x) for x in load(path).values()} == {np.ndarray}
    safetensors.torch.save_file(state, path, {"format": "pt"})
    assert_identical({name: load(path)[name] for name in state}, state)
    assert_identical(load(path, like=state), state)


def test_a_plain_file_that_is_cut_short_is_named(path):
    data = safetensors.numpy.save(WEIGHTS)
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"{re.escape(str(path))} is truncated"):
            load(path)


def test_four_bit_floats_are_read_and_an_unknown_dtype_spoils_no_other_tensor(path):
    # Two values a byte, the first in the low half: 0.5, 1 and 6, -2.
    packed = torch.tensor([[0x21], [0xC7]], dtype=torch.uint8)
    header = {"small": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]}}
    header |= {"w": {"dtype": "U8", "shape": [1], "data_offsets": [2, 3]}}
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + packed.numpy().tobytes() + b"\7"
    if hasattr(torch, "float4_e2m1fn_x2"):
        state = {"small": packed.view(torch.float4_e2m1fn_x2), "w": torch.tensor([7]).byte()}
        data = safetensors.torch.save(state)
    path.write_bytes(data)
    assert load(path)["small"].astype(float).tolist() == [[0.5, 1], [6, -2]]
    path.write_bytes(data.replace(b'"F4"', b'"Q4"'))
    assert load(path, only=["w"])["w"].tolist() == [7]
    with pytest.raises(ValueError, match="'small' in the unsupported dtype 'Q4'; only="):
        load(path)


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors.index.json",
        "model.safetensors.index.fp16.json",
        "diffusion_pytorch_model.safetensors.fp16.index.json",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_by_any_of_its_names_among_a_mac_s_files(shards, name, encoding):
    index = (shards / "model.safetensors.index.json").rename(shards / name)
    index.write_text(index.read_text(), encoding, newline="\r\n")
    for path in list(shards.iterdir()):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7Mac OS X")
    assert list(load(index)) == list(load(shards)) == list(WEIGHTS)


@pytest.mark.parametrize(
    "names",
    [
        ["adapter_model"],
        ["optimus", "optimizer", "scheduler"],
        ["model-00001-of-00001"],
        ["model", "adapter_model", "model.fp16"],
        ["diffusion_pytorch_model.fp16"],
    ],
)
def test_a_folder_stands_for_its_default_model_or_its_only_one(tmp_path, names):
    for name in names:
        safetensors.numpy.save_file({name: np.ones(1)}, tmp_path / f"{name}.safetensors")
    assert list(load(tmp_path)) == names[:1]


@pytest.mark.parametrize(
    "names",
    [
        "pytorch_model.bin optimizer.safetensors",
        "pytorch_model-00001-of-00002.bin ema.safetensors",
        "flax_model.msgpack adapter_model.safetensors",
        "last.pt optimizer.safetensors",
    ],
)
def test_another_file_is_not_taken_for_the_model(tmp_path, names):
    for name in names.split():
        safetensors.numpy.save_file(WEIGHTS, tmp_path / name)
    with pytest.raises(IsADirectoryError, match="load_torch reads"):
        load(tmp_path)


def test_half_a_download_is_not_taken_for_the_model(shards):
    index = shards / "model.safetensors.index.json"
    index.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="git lfs pull"):
        load(shards)
    for path in (index, *shards.glob("model-0000[23]*")):
        path.unlink()
    with pytest.raises(IsADirectoryError, match="nor an index"):
        load(shards)


def test_shards_load_by_folder_or_index(eager, shards):
    for source in (shards, shards / "model.safetensors.index.json"):
        loaded = load(source, backend=eager.backend)
        assert list(loaded) == list(WEIGHTS)
        for name, x in WEIGHTS.items():
            eager.check(loaded[name], x)


def test_only_opens_just_the_shards_that_it_needs(shards):
    (shards / "model-00001-of-00003.safetensors").unlink()
    assert load(shards, only=["layer2.weight"])["layer2.weight"].unique().tolist() == [2]
    with pytest.raises(FileNotFoundError, match="00001-of-00003"):
        load(shards)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"w": "../other.safetensors"}}, "outside its folder"),
        ({"weight_map": {"w": "/other.safetensors"}}, "outside its folder"),
        ({"weight_map": {"w": "model-00001-of-00003.safetensors"}}, "which lacks it"),
        ({"weight_map": {"w": 1}}, "weight_map"),
        ([], "weight_map"),
    ],
)
def test_a_bad_index_is_named(shards, index, message):
    (shards / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=rf"index\.json .*{message}"):
        load(shards)


def test_a_folder_must_hold_exactly_one_model(shards):
    safetensors.numpy.save_file({"newer": np.ones(1)}, shards / "model.safetensors")
    with pytest.raises(ValueError, match="several models"):
        load(shards)
    (shards / "model.safetensors.index.json").unlink()
    assert list(load(shards)) == ["newer"]
    (shards / "model.safetensors").unlink()
    with pytest.raises(IsADirectoryError, match=r"latest\(\)"):
        load(shards)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        pytest.param(name, marks=pytest.mark.download(name))
        for name in ("timm/resnet18.a1_in1k", "distilbert/distilgpt2")
    ],
)
def test_published_models_load(eager, model):
    file = huggingface_hub.hf_hub_download(model, "model.safetensors")
    loaded, kind = load(file, backend=eager.backend), type(eager.array(0.0))
    with safetensors.safe_open(file, "np") as expected:
        assert sorted(loaded) == sorted(expected.keys())
        for name, x in loaded.items():
            values = expected.get_tensor(name)
            # JAX would narrow batch norm's int64 counters, so those stay NumPy.
            assert type(x) is kind or (eager.backend, values.dtype) == ("jax", np.int64)
            assert np.asarray(x).dtype == values.dtype
            assert np.array_equal(np.asarray(x), values)
