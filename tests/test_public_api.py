"""Public names and signatures must change only on purpose.

Rewrite the snapshot with `python tests/test_public_api.py`. A change to a call that the manual
shows needs its upgrade step in CHANGELOG.md. States are listed too: files hold their fields.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import numpy as np

import dualutils as du

ROOT = Path(__file__).parents[1]
SNAPSHOT = ROOT / "tests" / "data" / "public_api.txt"
TRAINERS = ("lightning", "transformers")
PROTOCOL_METHODS = {"__call__", "__iter__", "__len__", "__enter__", "__getitem__"}
SUMMED_HOOKS = {"zeros", "terms", "result"}


def public_modules():
    for file in sorted((ROOT / "dualutils").rglob("*.py")):
        parts = [
            part for part in file.relative_to(ROOT).with_suffix("").parts if part != "__init__"
        ]
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def own_names(module):
    """Its `__all__`, less the other libraries that a compat module passes on."""
    values = {name: getattr(module, name) for name in sorted(module.__all__)}
    return [
        name
        for name, value in values.items()
        if not inspect.ismodule(value) or value.__name__.startswith("dualutils")
    ]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return re.sub(r"<[^<>]* at 0x\w+>", "<object>", str(inspect.Signature(bare)))


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("dualutils")]
    trainer_bases = [base for base in cls.__mro__ if base.__module__.startswith(TRAINERS)]
    for member in sorted({member for base in own for member in vars(base)}):
        value = inspect.getattr_static(cls, member)
        if member.startswith("_") and member not in PROTOCOL_METHODS:
            continue
        if any(hasattr(base, member) for base in trainer_bases):
            continue  # A hook that only the trainer calls, with the trainer's own signature.
        if member in SUMMED_HOOKS and du.metrics.Summed in cls.__mro__[1:]:
            continue  # A built-in metric's totals are its own affair.
        if isinstance(value, property):
            yield f"{name}.{member}"
        elif inspect.isfunction(value) or isinstance(value, (classmethod, staticmethod)):
            yield f"{name}.{member}{signature(getattr(value, '__func__', value))}"


def attributes(name, cls):
    """Those that the docstring promises, and that are not fields, which the signature shows."""
    section = re.search(r"^Attributes:\n((?: .+\n?)+)", inspect.getdoc(cls) or "", re.MULTILINE)
    names = re.findall(r"^    (\w+):", section[1], re.MULTILINE) if section else []
    fields = getattr(cls, "_fields", getattr(cls, "__dataclass_fields__", ()))
    if names := [attribute for attribute in names if attribute not in fields]:
        yield f"attributes of {name}: {', '.join(names)}"


def describe(name, value):
    if inspect.ismodule(value):
        return [name]
    if not inspect.isclass(value):
        return [name + signature(value)]
    plain = dataclasses.is_dataclass(value) or issubclass(value, tuple)
    constructor = signature(value if plain else value.__init__)
    is_private = constructor.startswith("(_")  # Only the library makes one.
    return [
        name + ("" if is_private else constructor),
        *attributes(name, value),
        *members(name, value),
    ]


def stored_states():
    fds = du.imbalance.FDS(np.arange(3), du.imbalance.kernel_window(size=1))
    yield fds, fds.init(2)
    for average in (du.ema.EMA(), du.ema.PowerEMA(), du.ema.SWA(), du.ema.PostHocEMA()):
        yield average, average.init({})
    metrics = du.metrics.Mean(), du.metrics.TopKAccuracy(), du.metrics.RealFakeAccuracy()
    for settings in (*metrics, du.generative.Moments(2), du.curriculum.DataParameters()):
        yield settings, settings.init()


def current():
    lines = [
        line
        for module in public_modules()
        for name in own_names(module)
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]
    for settings, state in stored_states():
        lines.append(f"stored by {type(settings).__name__}: {', '.join(state._fields)}")
    return lines


def test_names_and_signatures_match_the_snapshot():
    assert current() == SNAPSHOT.read_text().splitlines()


def test_documented_attributes_are_promised_and_internals_are_not():
    lines = current()
    assert "attributes of dualutils.torch.TrainSampler: start, steps_per_epoch" in lines
    assert "attributes of dualutils.flax.ModelEMA: module" in lines
    assert "dualutils.port.Link" in lines
    assert [line for line in lines if ".zeros(" in line] == ["dualutils.metrics.Summed.zeros()"]


def test_the_version_is_past_the_first_release():
    assert tuple(map(int, du.__version__.split(".")[:2])) > (0, 1)


def test_every_public_function_and_class_is_documented():
    for module in public_modules():
        for name in own_names(module):
            assert getattr(module, name).__doc__, f"{module.__name__}.{name}"


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(current()) + "\n")
