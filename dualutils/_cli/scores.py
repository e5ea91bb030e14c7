"""`dualutils stats` and `dualutils fid`."""

import dataclasses
import json
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from dualutils._core import validation
from dualutils._core.backends import chosen_backend, use_backend
from dualutils.generative import _statistics
from dualutils.generative._networks._extractors import DINOv2, Extractor, GanMetricsInception
from dualutils.generative._networks._inception import Inception
from dualutils.generative._pipeline import _evaluate, _sources
from dualutils.generative._pipeline._evaluate import Evaluation, PairScores
from dualutils.generative._pipeline._scorer import Scorer
from dualutils.generative._pipeline._summary import Summary


def stats(arguments: Namespace) -> None:
    samples = _sources.open_samples("folder", arguments.folder)
    _require_writable(arguments.out)
    with use_backend(arguments.backend or chosen_backend()):
        result = _scorer(arguments).summarise(samples).statistics
    _statistics.save_statistics(arguments.out, result)
    print(f"{arguments.out}: {result.count} images, {result.mu.size} features, {result.protocol}")


def fid(arguments: Namespace) -> None:
    wanted = PairScores(
        arguments.kid, arguments.prdc, validation.integer("--prdc-k", arguments.prdc_k)
    )
    a, b = (_evaluate.open_side(str(path), wanted) for path in (arguments.a, arguments.b))
    with use_backend(arguments.backend or chosen_backend()):
        result = _compare(arguments, a, b, wanted)
    print(json.dumps(_flatten(result)) if arguments.json else _describe(result))


def _compare(
    arguments: Namespace, a: _sources.Reference, b: _sources.Reference, wanted: PairScores
) -> Evaluation:
    saved = {side.name: side.statistics for side in (a, b) if side.statistics}
    if a.samples is None and b.samples is None:
        scorer, fake, real = None, Summary(saved[a.name]), Summary(saved[b.name])
    else:
        scorer = _scorer(arguments, keep_features=bool(wanted))
        for side in (a, b):
            scorer.require_comparable(side)
        fake, real = (scorer.summarise_side(side, match=saved) for side in (a, b))
    first, second = fake.statistics, real.statistics
    _statistics.require_same_protocol(a.name, first.protocol, b.name, second.protocol)
    _statistics.require_same_dim(a.name, first.mu.size, b.name, second.mu.size)
    return _evaluate.compare(fake, real, wanted, scorer)


def _flatten(result: Evaluation) -> dict[str, Any]:
    scores = {field.name: getattr(result, field.name) for field in dataclasses.fields(Evaluation)}
    if result.kid is not None:
        scores |= {"kid": result.kid.mean, "kid_std": result.kid.std}
    return scores if result.prdc is None else scores | result.prdc._asdict()


def _describe(result: Evaluation) -> str:
    lines = [f"FID: {result.fid:.4f}"]
    if result.inception_score is not None:
        spread = result.inception_score_std
        lines.append(f"Inception Score: {result.inception_score:.4f} +/- {spread:.4f}")
    if result.kid is not None:
        # Sets that fit in one subset give one estimate, whose spread is unknown rather than 0.
        margin = f" +/- {result.kid.std:.6f}" if result.kid.std else ""
        lines.append(f"KID: {result.kid.mean:.6f}{margin}")
    if result.prdc is not None:
        lines += [f"{name.title()}: {value:.4f}" for name, value in result.prdc._asdict().items()]
    if result.protocol is not None:
        lines.append(f"Protocol: {result.protocol}")
    return "\n".join(lines)


def _scorer(arguments: Namespace, keep_features: bool = False) -> Scorer:
    return Scorer(
        batch_size=validation.integer("--batch-size", arguments.batch_size),
        extractor=_extractor(arguments.extractor, arguments.weights),
        progress=not arguments.quiet,
        keep_features=keep_features,
    )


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
    _statistics.require_replaceable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
