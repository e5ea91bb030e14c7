"""Files that are not what `save` wrote. The helpers follow docs/checkpoint-format.md."""

import argparse
import collections
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from dualutils.checkpoint import Manager, _container, load, load_per_process, save

NESTED = ("dualutils.tree", "dualutils.checksums", "dualutils.processes", "dualutils.manager")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step_00000001.safetensors"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    model = collections.OrderedDict(w=torch.ones(2, 2), empty=np.zeros((0, 3), "c8"))
    model._metadata = {"": {"version": 1}}
    args = argparse.Namespace(a=Path("a"), b=torch.float16, c={1}, d=2j, e=2**60, f=float("inf"))
    tree = {"model": model, (1, "k"): [jax.random.key(0), np.int8(1), b"raw"], "args": args}
    manager = Manager(tmp_path_factory.mktemp("good"), best=("loss", "min"))
    return manager.save(1, tree, {"loss": 0.5}, per_process=np.ones(1)).read_bytes()


def split(data):
    end = 8 + int.from_bytes(data[:8], "little")
    table = json.loads(data[8:end])
    metadata = table["__metadata__"]
    metadata.update({key: json.loads(metadata[key]) for key in NESTED if key in metadata})
    return table, data[end:]


def seal(table, body):
    """A file whose header has the right checksum, whatever it says."""
    metadata = table.get("__metadata__")
    if isinstance(metadata, dict):
        metadata.update({key: json.dumps(metadata[key]) for key in NESTED if key in metadata})
        metadata["dualutils.header_checksum"] = "0" * 16
    header = json.dumps(table, separators=(",", ":")).encode()
    digits = xxhash.xxh3_64_hexdigest(header).encode()
    header = header.replace(b'checksum":"' + b"0" * 16, b'checksum":"' + digits)
    return len(header).to_bytes(8, "little") + header + body


def refused(path, data, cause=""):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))} .*{cause}"):
        load(path)


def test_a_resealed_file_loads(path, good):
    path.write_bytes(seal(*split(good)))
    assert load(path)["args"].e == 2**60


@pytest.mark.slow
def test_every_truncation_is_reported_as_one(path, good):
    for size in range(len(good)):
        refused(path, good[:size], "is truncated")
    refused(path, good + b"\0", "has been altered")


@pytest.mark.slow
def test_a_flipped_bit_in_any_byte_is_noticed(path, good):
    for index in range(len(good)):
        data = bytearray(good)
        data[index] ^= 1 << index % 8
        refused(path, data)


def test_an_altered_tensor_is_named(path):
    # Each is several chunks long.
    weight, *others = np.random.default_rng(0).random((4, 300_001))
    save(path, {"others": others, "model": {"bias": np.ones(3), "weight": weight}})
    np.testing.assert_array_equal(load(path)["others"], others)
    data = path.read_bytes().replace(weight[-2:].tobytes(), weight[:2].tobytes())
    refused(path, data, r"has been altered: 'model\.weight' does not match its checksum")


def test_a_newer_format_asks_for_an_upgrade_and_is_not_passed_over(path, good):
    table, body = split(good)
    table["__metadata__"]["dualutils.format"] = "2"
    refused(path, seal(table, body), "newer format 2.*upgrade dualutils")
    manager = Manager(path.parent, keep=1)
    with pytest.raises(ValueError, match="upgrade dualutils"):
        manager.latest()
    manager.save(2, {})
    assert path.exists()


def test_other_kinds_of_file_are_told_apart(path):
    torch.save({}, path)
    refused(path, path.read_bytes(), "use load_torch")
    refused(path, b"<html>404 Not Found</html>", "not a dualutils checkpoint: it is a web page")
    refused(path, b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a", "git lfs pull")
    refused(path, b"some notes on the run", "not a dualutils checkpoint")
    path.write_bytes(safetensors.numpy.save({"w": np.ones(1)}))
    with pytest.raises(ValueError, match="plain safetensors"):
        Manager(path.parent).latest()


def test_limits_apply_before_anything_is_parsed(path, good, monkeypatch):
    table, body = split(good)
    for _ in range(201):
        table["__metadata__"]["dualutils.tree"] = [table["__metadata__"]["dualutils.tree"]]
    refused(path, seal(table, body), "more than 200 levels deep")
    monkeypatch.setattr(_container.json, "loads", lambda _: pytest.fail("parsed"))
    refused(path, (2**25 + 1).to_bytes(8, "little") + b"{}", "over the limit of 33,554,432")
    header = b'{"a\\\\":"\\"]]]]","b":' + b"[" * 200
    refused(path, len(header).to_bytes(8, "little") + header, "more than 200 levels deep")


def test_save_refuses_whatever_load_would(path, monkeypatch):
    tree = np.ones(1)
    for _ in range(64):
        tree = {"[" * 300: tree}
    save(path, tree)
    assert repr(load(path)) == repr(tree)
    with pytest.raises(ValueError, match="over 64 levels deep"):
        save(path, [tree])
    monkeypatch.setattr(_container, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="the limit is 1,000"):
        save(path, list(range(1000)))


@pytest.mark.parametrize("dtype", ["object", "|O", '[["a", "|O"]]', "object_"])
def test_bytes_are_never_read_as_objects(path, dtype):
    save(path, np.ones(1, "c8"))
    table, body = split(path.read_bytes())
    table["__metadata__"]["dualutils.tree"]["dtype"] = dtype
    refused(path, seal(table, body), "damaged header: (unknown|unusable) dtype")


def test_a_dtype_that_numpy_cannot_parse_is_our_error(path):
    save(path, np.dtype("f4"))
    table, body = split(path.read_bytes())
    table["__metadata__"]["dualutils.tree"]["value"] = "(,)f4,f4"
    refused(path, seal(table, body), "damaged header")


def slots(node):
    """Every place in a JSON value, as its container and its key."""
    if isinstance(node, (dict, list)):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


WORDS = ["array", "bytes", "dict", "tuple", "set", "int", "float", "namespace", "constant", "jax"]
WORDS += ["torch", "device", "F64", "U8", "int4", "float8_e3m4", "<U0", "model.w", "rbg", "[[", ""]
junk = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2**63, 10**400, 1.5, *WORDS]) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


@pytest.mark.filterwarnings("ignore:skipping a checkpoint")
@settings(max_examples=300)
@given(st.data())
@pytest.mark.slow
def test_damaged_headers_give_only_our_own_errors(path, good, data):
    table, body = split(good)
    places = list(slots(table))
    rng = data.draw(st.randoms(use_true_random=True))
    parent, key = rng.choice(places)
    match rng.choice(["delete", "junk", "junk", "copy"]):
        case "delete":
            del parent[key]
        case "junk":
            parent[key] = data.draw(junk)
        case "copy":
            other, other_key = rng.choice(places)
            parent[key] = json.loads(json.dumps(other[other_key]))
    path.write_bytes(seal(table, body))
    for read in (load, load_per_process):
        try:
            read(path)
        except ValueError as error:
            assert str(error).startswith(str(path))  # noqa: PT017
    # Whatever the file says, a later save must succeed.
    assert load(Manager(path.parent, keep=1).save(2, "next")) == "next"
