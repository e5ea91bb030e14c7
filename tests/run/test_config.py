import argparse
import codecs
import dataclasses
import enum
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from dualutils.run import load_config, save_config

TEXT = '{\n  "name": "café: {1}",\n  "lr": 1e-3,\n  "head": {"lr": 0.5, "name": "\\""}\n}\n'
VALUES = {"name": "café: {1}", "lr": 0.001, "head": {"lr": 0.5, "name": '"'}}


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Head:
    width: int = 8


def test_a_numpy_float_or_any_backend_s_array_is_saved(eager, tmp_path):
    config = {"lr": np.float32(0.5), "n": eager.array(3), "mean": eager.array([0.25], "bfloat16")}
    assert save_config(tmp_path / "new", config) == tmp_path / "new/config.json"
    assert load_config(tmp_path / "new") == {"lr": 0.5, "n": 3, "mean": [0.25]}


def test_what_scripts_put_in_a_namespace_is_saved(tmp_path):
    pairs = {
        "data": (Path("data"), "data"),
        "file": ("caf\udce9", "caf\udce9"),
        "device": (torch.device("cuda", 1), "cuda:1"),
        "dtype": (torch.float16, "torch.float16"),
        "activation": (math.tanh, "math.tanh"),
        "method": (str.lower, "str.lower"),
        "mode": (Mode.FAST, "fast"),
        "head": (Head(), {"width": 8}),
        "tags": ({"b", "a"}, ["a", "b"]),
        "weights": ({0: np.bool_(True), None: np.longdouble(2)}, {"0": True, "null": 2.0}),
        "classes": (np.array(["cat", "dog"]), ["cat", "dog"]),
        "clip": (math.inf, math.inf),
        "seed": (2**70, 2**70),
    }
    save_config(tmp_path, argparse.Namespace(**{key: pair[0] for key, pair in pairs.items()}))
    assert load_config(tmp_path) == {key: pair[1] for key, pair in pairs.items()}


def test_a_failed_save_keeps_the_old_file_and_does_not_block_the_retry(tmp_path):
    save_config(tmp_path, {"lr": 1})
    loop = {}
    loop["again"] = loop
    for config, message in [
        ({"lr": 2, "hooks": [object()]}, r"config\['hooks'\]\[0\] is a object"),
        ({1: "a", "1": "b"}, "same as text"),
        (loop, "holds itself"),
        ([1], "config must be a mapping"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            save_config(tmp_path, config)
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]
    assert load_config(tmp_path) == {"lr": 1}
    assert load_config(save_config(tmp_path, {"lr": 2})) == {"lr": 2}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_reads_files_as_editors_save_them(tmp_path, encoding, mark, newline):
    def write(text):
        (tmp_path / "config.json").write_bytes(
            (mark + text).replace("\n", newline).encode(encoding)
        )

    write(TEXT)
    assert load_config(tmp_path) == VALUES
    write(TEXT.replace("1e-3", "True"))
    with pytest.raises(ValueError, match="line 1 column" if newline == "\r" else "line 3 column 9"):
        load_config(tmp_path)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (TEXT.encode("cp1252"), "Expected JSON in UTF-8"),
        (codecs.BOM_UTF8 + TEXT.encode("cp1252"), "can't decode byte 0xe9"),
        (TEXT.encode("utf-16")[:-1], "truncated data"),
        (TEXT.replace("1e-3,", "1e-3").encode(), "Expecting ',' delimiter: line 4"),
        (TEXT.replace("1e-3,", "1e-3, // fast").encode(), "line 3 column 15"),
        (TEXT.replace('"head"', '"lr"').encode(), "'lr' is given twice"),
        (TEXT.replace('{"lr"', '{"name"').encode(), "'name' is given twice"),
        (b"\n[1]", "between { and }"),
        (b"", "Expecting value: line 1"),
    ],
)
def test_names_the_file_and_its_fault(tmp_path, data, problem):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ValueError, match=rf"config\.json .*{re.escape(problem)}"):
        load_config(tmp_path)


def test_missing_and_bottomless_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        load_config(tmp_path)
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match=r"deep\.json cannot be read"):
        load_config(tmp_path / "deep.json")
