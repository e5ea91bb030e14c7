"""`dualutils stats` and `dualutils fid`."""

import dataclasses
import json
import tempfile
from argparse import Namespace
from pathlib import Path

from dualutils._core.backends import chosen_backend, use_backend
from dualutils.generative import _statistics
from dualutils.generative._networks._extractors import DINOv2, Extractor, GanMetricsInception
from dualutils.generative._networks._inception import Inception
from dualutils.generative._pipeline import _evaluate, _folders
from dualutils.generative._pipeline._scorer import Scorer
from dualutils.generative._pipeline._summary import Summary
from dualutils.generative._statistics import Statistics


def stats(arguments: Namespace) -> None:
    files = _folders.list_images(arguments.folder)
    _require_writable(arguments.out)
    with use_backend(arguments.backend or chosen_backend()):
        result = _scorer(arguments).summarise_folder(files).statistics
    _statistics.save_statistics(arguments.out, result)
    print(f"{arguments.out}: {result.count} images, {result.mu.size} features, {result.protocol}")


def fid(arguments: Namespace) -> None:
    names = [str(arguments.a), str(arguments.b)]
    sides = [_evaluate.open_reference(name) for name in names]
    with use_backend(arguments.backend or chosen_backend()):
        a, b = _summarise(arguments, names, sides)
    first, second = a.statistics, b.statistics
    _statistics.require_same_protocol(names[0], first.protocol, names[1], second.protocol)
    _statistics.require_same_dim(names[0], first.mu.size, names[1], second.mu.size)
    result = _evaluate.compare(a, second)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result)))
        return
    print(f"FID: {result.fid:.4f}")
    if result.inception_score is not None:
        print(f"Inception Score: {result.inception_score:.4f} +/- {result.inception_score_std:.4f}")
    if result.protocol is not None:
        print(f"Protocol: {result.protocol}")


def _summarise(
    arguments: Namespace, names: list[str], sides: list[Statistics | list[Path]]
) -> list[Summary]:
    saved = {name: x for name, x in zip(names, sides, strict=True) if isinstance(x, Statistics)}
    if all(name in saved for name in names):
        return [Summary(saved[name], None) for name in names]
    scorer = _scorer(arguments)
    for name, statistics in saved.items():
        scorer.require_protocol(name, statistics)
    return [
        Summary(side, None)
        if isinstance(side, Statistics)
        else scorer.summarise_folder(side, match=saved)
        for side in sides
    ]


def _scorer(arguments: Namespace) -> Scorer:
    if arguments.batch_size < 1:
        raise ValueError(f"--batch-size must be at least 1, got {arguments.batch_size}")
    extractor = _extractor(arguments.extractor, arguments.weights)
    return Scorer(extractor, batch_size=arguments.batch_size, progress=not arguments.quiet)


def _extractor(kind: str, weights: str | None) -> Extractor:
    if kind == "inception":
        return Inception(weights)
    if kind == "dinov2":
        return DINOv2() if weights is None else DINOv2(weights)
    if weights is not None:
        raise ValueError("--weights does not apply to gan-metrics, which fetches its own")
    return GanMetricsInception()


def _require_writable(path: Path) -> None:
    """Fail now, and not after an hour of reading images."""
    if path.suffix.lower() != ".npz" or path.is_dir():
        raise ValueError(f"the output must be an .npz file, got {path}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
