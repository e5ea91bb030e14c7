"""Write `tests/data/stored-VERSION`: what a release stores, and the results that it computes.

Run it once for each release, with that release's checkout first on the path:

    cd RELEASE && PYTHONPATH=.:backends:REPOSITORY/tests python -m stored.write

Its `samples.zip` holds a folder for each sample, one of pickled names, and `results.json`. It is
never regenerated.
"""

import importlib
import inspect
import io
import json
import pickle
import tempfile
import zipfile
from pathlib import Path

import torch

import dualutils as du
from stored import trainers
from stored.samples import SAMPLES, STATES

RELEASE, TESTS = Path.cwd(), Path(__file__).parents[1]


def pickled(subject):
    torch.save(subject, buffer := io.BytesIO())
    return buffer.getvalue()


def public_names():
    """The functions and classes of each public module, by name."""
    for file in sorted((RELEASE / "dualutils").rglob("*.py")):
        parts = [x for x in file.relative_to(RELEASE).with_suffix("").parts if x != "__init__"]
        if not any(part.startswith("_") for part in parts):
            module = importlib.import_module(".".join(parts))
            values = {name: getattr(module, name) for name in module.__all__}
            if own := {name: x for name, x in values.items() if is_ours(x)}:
                yield module.__name__, own


def is_ours(x):
    return (inspect.isclass(x) or inspect.isroutine(x)) and x.__module__.startswith("dualutils")


def stored_forms(sample, subject, scratch):
    for form in sample.forms:
        if form == "checkpoint":
            du.checkpoint.save(scratch / form, sample.save(subject))
            yield form, (scratch / form).read_bytes()
        else:
            yield form, pickled(subject if form == "pickle" else sample.save(subject))


def collect(scratch):
    files, results, names = {}, {}, dict(public_names())
    for module, values in names.items():
        files[f"names/{module}"] = pickle.dumps(values)
    states = {
        x for values in names.values() for name, x in values.items() if name.endswith("State")
    }
    assert states == {type(sample("numpy").new()[1]) for sample in STATES.values()}

    for name, sample in SAMPLES.items():
        subject = sample.trained()
        files |= {f"{name}/{form}": data for form, data in stored_forms(sample, subject, scratch)}
        results[name] = sample.go_on(subject)

    for name, train in trainers.TRAINERS.items():
        folder = scratch / name
        train(folder)
        files |= {f"{name}/{file}": (folder / file).read_bytes() for file in trainers.FILES[name]}
        results[name] = trainers.go_on(train, folder)
    return files, results


def main():
    for name in ("dualutils", "dualutils_numpy", "dualutils_torch", "dualutils_jax"):
        origin = Path(importlib.import_module(name).__file__).resolve()
        assert origin.is_relative_to(RELEASE), f"{name} is not the release's, but {origin}"
    with tempfile.TemporaryDirectory() as scratch:
        files, results = collect(Path(scratch))
    files["results.json"] = json.dumps(results).encode()
    for name, data in files.items():
        for path in (RELEASE, TESTS.parent, scratch):
            assert str(path).encode() not in data, f"{name} holds the path {path}"

    folder = TESTS / "data" / f"stored-{du.__version__}"
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / "samples.zip", "x") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 9)


if __name__ == "__main__":
    main()
