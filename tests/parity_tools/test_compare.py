import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import dualutils as du
from dualutils.testing import compare


def problem(a, b, **tolerance):
    (leaf,) = compare(a, b, **tolerance).leaves
    return leaf.problem


def test_equal_trees_agree_across_backends(eager, dtype):
    tree = {"w": [du.asarray([1.5, math.nan, -math.inf], dtype=dtype)], "n": np.arange(3), "s": "x"}
    report = compare(du.convert(tree, eager.backend), tree)
    assert report
    assert [(leaf.error, leaf.relative_error) for leaf in report.leaves] == [(0, 0)] * 3


def test_leaves_come_worst_first_with_their_errors():
    b = {"exact": [4.0], "near": [1e6], "far": [2.0, 8.0], "farthest": [1.0]}
    a = {"exact": [4.0], "near": [1e6 + 16], "far": [2.5, 8.0], "farthest": [-2.0]}
    report = compare(
        {name: torch.tensor(x) for name, x in a.items()},
        {name: jnp.array(x) for name, x in b.items()},
    )
    found = [(x.path[0], x.error, x.relative_error, bool(x.problem)) for x in report.leaves]
    assert found == [
        ("farthest", 3, 3, True),
        ("far", 0.5, 0.25, True),
        ("near", 16, 1.6e-5, False),
        ("exact", 0, 0, False),
    ]
    assert not report.ok
    assert [line.split()[0] for line in str(report).splitlines()[1:3]] == [
        "['farthest']",
        "['far']",
    ]
    assert "at [0], is 2.5 against 2.0" in str(report)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (torch.ones(2).half(), jnp.ones(2), "dtype float16 against float32"),
        (torch.ones(2).double(), jnp.ones(2), "dtype float64 against float32"),
        (torch.ones(2).int(), torch.ones(2).long(), "dtype int32 against int64"),
        (jnp.ones(2, jnp.int16), torch.ones(2).long(), "dtype int16 against int64"),
        (torch.ones(2).bool(), jnp.ones(2, int), "dtype bool against int32"),
        (1, jnp.ones(()), "dtype int64 against float32"),
        (torch.ones(2, 1), jnp.ones(2), "shape (2, 1) against (2,)"),
        (math.nan, 1.0, "nan against 1.0"),
        (1.0, math.nan, "1.0 against nan"),
        (1e300, math.inf, "1e+300 against inf"),
        (-math.inf, math.inf, "-inf against inf"),
        (1_000_001, 1_000_000, "1000001 against 1000000"),
        (torch.tensor(2**60 + 1), np.int64(2**60), f"{2**60 + 1} against {2**60}"),
        (np.uint8(0), np.uint8(255), "0 against 255"),
        (True, False, "True against False"),
        (1 + 1j, 1 - 1j, "(1+1j) against (1-1j)"),
        ("adam", "sgd", "'adam' against 'sgd'"),
        ("1", 1, "'1' against 1"),
        ({"a": 1}, {}, "only in the first"),
        ({"a": None}, {"a": 1}, "only in the second"),
    ],
)
def test_each_kind_of_difference_is_named(a, b, expected):
    assert problem(a, b) == expected


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.arange(3), jnp.arange(3)),
        (torch.arange(3).int(), jnp.arange(3)),
        (0.1, torch.tensor(0.1, requires_grad=True)),
        (torch.zeros(0, 3), jnp.zeros((0, 3))),
        (np.array(["a", "b"]), np.array(["a", "b"])),
    ],
)
def test_what_counts_as_the_same(a, b):
    assert problem(a, b) is None


def test_tolerance_is_relative_to_the_second_tree():
    assert problem(1.0, 2.0, rtol=0.5, atol=0) is None
    assert problem(2.0, 1.0, rtol=0.5, atol=0)
    assert problem(2.0, 1.0, rtol=0.5, atol=0.5) is None
    with pytest.raises(ValueError, match="rtol"):
        compare(1.0, 1.0, rtol=math.nan)


def test_dataclasses_flax_states_and_keys_are_opened():
    @dataclasses.dataclass
    class Result:
        mean: object

    assert compare(Result(torch.ones(2)), Result(jnp.zeros(2))).leaves[0].path == ("mean",)
    a, b = (nnx.state(nnx.Dropout(0.5, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    assert compare(a, a)
    (differing,) = [leaf.path for leaf in compare(a, b).leaves if leaf.problem]
    # Older releases of Flax also name the stream.
    assert [part for part in differing if part != "default"][:2] == ["rngs", "key"]
    assert compare(jax.random.key(0), jax.random.key(0))
