import argparse
import collections
import datetime
import decimal
import fractions
import functools
import pickle
import tarfile
import types
import uuid
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
import torch.utils.serialization

from dualutils.checkpoint import load_torch, save
from support.runner import assert_identical


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt.pth.tar"


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_namespace_and_numpy_arrays_load(path, zipped):
    model = torch.nn.BatchNorm1d(2)
    arrays = {
        "table": np.arange(6, dtype="f4").reshape(2, 3),
        "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
        "more": (np.zeros((0, 2)), [np.array(True), np.float32(0.5), np.array([1j])]),
    }
    args = argparse.Namespace(best=np.float64(0.25), names=np.array(["a", "émeu"]), out=Path("o"))
    ragged = np.array([np.ones(2), "b"], object)
    saved = {"args": args, "model": model.state_dict(), "arrays": arrays, "ragged": ragged}
    saved |= {"again": arrays["table"], "swapped": np.array([1, 2], ">i2")}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(path)

    loaded = load_torch(path)
    assert repr(loaded["args"]) == repr(args)
    assert repr(loaded["ragged"]) == repr(ragged)
    assert_identical(loaded["arrays"], arrays)
    assert loaded["swapped"].tolist() == [1, 2]
    assert loaded["again"] is loaded["arrays"]["table"]
    assert loaded["again"].flags.writeable
    assert loaded["model"]._metadata == model.state_dict()._metadata
    model.load_state_dict(loaded["model"])


def test_files_from_numpy_1_load(path):
    torch.save([np.arange(3), np.float32(2)], path, _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    assert b"numpy._core." in data
    path.write_bytes(data.replace(b"numpy._core.", b"numpy.core."))
    assert_identical(load_torch(path), [np.arange(3), np.float32(2)])


def test_versions_and_python_s_other_containers_load(path):
    history = collections.defaultdict(list, loss=[np.float32(1), np.arange(2)])
    recent = collections.deque([np.ones(1), 2.0], maxlen=5)
    saved = {"torch": torch.__version__, "history": history, "recent": recent, "again": history}
    saved |= {"counts": collections.defaultdict(int, a=1), "empty": collections.deque()}
    saved |= {
        "epochs": range(2, 9, 3),
        "frozen": frozenset([1]),
        "args": types.SimpleNamespace(a=1),
    }
    torch.save(saved, path)
    loaded = load_torch(path)
    assert repr(loaded) == repr(saved)
    assert loaded["again"] is loaded["history"]
    assert loaded["torch"] > "2.1"


def test_dates_and_the_other_plain_values_load(path):
    now = datetime.datetime(2024, 5, 6, 7, 8, 9, 200, datetime.UTC)
    saved = [now, now.replace(tzinfo=None), now.date(), now.time(), datetime.timedelta(1, 2)]
    saved += [decimal.Decimal("0.1"), fractions.Fraction(1, 3), uuid.UUID(int=7), slice(1, None)]
    saved += [np.datetime64("2024-05-06T07:08"), np.array([1, 2], "m8[10ms]"), {now: 1j}]
    torch.save([saved, PureWindowsPath("data")], path)
    assert repr(load_torch(path)) == repr([saved, Path("data")])


def test_lightning_s_hyperparameters_load(path):
    from lightning_fabric.utilities.data import AttributeDict

    torch.save({"hyper_parameters": AttributeDict(lr=0.1)}, path)
    assert load_torch(path) == {"hyper_parameters": {"lr": 0.1}}


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike, with the opcodes of Python 2's `str`."""

    def save_string(self, value):
        data = value.encode() if isinstance(value, str) else value
        short = len(data) < 256
        self.write(pickle.SHORT_BINSTRING if short else pickle.BINSTRING)
        self.write(len(data).to_bytes(1 if short else 4, "little") + data)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def save_as_python_2(contents, path):
    module = types.SimpleNamespace(__name__="pickle", Pickler=Python2Pickler, dump=pickle.dump)
    torch.save(contents, path, module, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("best", [np.float64(76.13), np.uint16(0xA9C3)], ids=["bytes", "like_utf8"])
def test_a_file_of_python_2_loads(path, best):
    saved = {"state_dict": {"w": torch.ones(2)}, "best": best, "steps": np.arange(3)}
    save_as_python_2(saved, path)
    assert_identical(load_torch(path), saved)


def save_as_tar(contents, path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("pickle"))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (functools.partial(torch.save, pickle_protocol=4), "pickle protocol 4 or later.*again"),
        (
            functools.partial(torch.save, pickle_protocol=5, _use_new_zipfile_serialization=False),
            "pickle protocol 4 or later",
        ),
        (save_as_python_2, "written by Python 2"),
        (save_as_tar, "a tar archive"),
        (lambda _, path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda _, path: path.write_text("<!DOCTYPE html><html>Quota"), "a web page"),
        (lambda _, path: path.write_text("some notes on the run"), "."),
        (lambda contents, path: save(path, contents), "safetensors"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_what_cannot_be_read_has_its_cause_named(path, write, cause):
    write({"table": np.ones(100)}, path)
    with pytest.raises(ValueError, match=f"as a torch file: .*{cause}") as caught:
        load_torch(path)
    assert "operand" not in str(caught.value)


class Calls:
    def __init__(self, function, *arguments):
        self.recipe = function, arguments

    def __reduce__(self):
        return self.recipe


def test_code_in_a_file_is_not_run(path):
    marker = path.with_name("ran")
    touch = Calls(open, str(marker), "w")
    for contents in (touch, np.array([touch], object), collections.OrderedDict(a=[touch])):
        torch.save(contents, path)
        with pytest.raises(ValueError, match=r"ckpt\.pth\.tar .*refers to \S*open, and building"):
            load_torch(path)
    assert not marker.exists()


def test_numpy_s_own_constructor_is_never_called(path):
    torch.save(Calls(np.ndarray, (1,), "f8", bytes(8)), path)
    with pytest.raises(ValueError, match="cannot be read"):
        load_torch(path)


def test_torch_s_own_list_of_safe_classes_is_left_as_it_was(path):
    torch.save(argparse.Namespace(), path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        load_torch(path)
        assert set(torch.serialization.get_safe_globals()) == before


def test_an_altered_weight_is_refused(path):
    torch.save(torch.ones(4), path)
    path.write_bytes(path.read_bytes().replace(np.ones(4, "f4").tobytes(), bytes(16)))
    with pytest.raises(ValueError, match=r"damaged .*Bad CRC"):
        load_torch(path)


def test_a_file_without_checksums_loads(path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(torch.ones(4), path)
    assert zipfile.ZipFile(path).testzip() is not None
    assert load_torch(path).tolist() == [1] * 4


def test_a_whole_module_is_refused_with_a_remedy(path):
    torch.save(torch.nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match=r"Linear.*If you trust.*state_dict"):
        load_torch(path)


def test_damaged_and_foreign_files_are_named(path):
    torch.save(torch.ones(100), path)
    truncated = path.read_bytes()[:-100]
    save(path, {})
    for data in (truncated, b"", b"not a pickle", path.read_bytes()):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"ckpt\.pth\.tar cannot be read as a torch file: ."):
            load_torch(path)
    with pytest.raises(FileNotFoundError):
        load_torch(path.with_name("absent"))


@pytest.mark.gpu
def test_cuda_tensors_come_back_on_the_cpu(path):
    torch.save(torch.ones(1, device="cuda"), path)
    assert load_torch(path).is_cpu
