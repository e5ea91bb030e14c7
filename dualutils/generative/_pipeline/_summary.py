"""Reducing a stream of extractor outputs to statistics and a score, in bounded memory."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import dualutils as du
from dualutils._core.backends import use_backend
from dualutils._core.images import Layout
from dualutils.generative import _inception_score
from dualutils.generative._inception_score import InceptionScore, SplitSums
from dualutils.generative._moments import Moments, MomentsState
from dualutils.generative._pipeline._batches import Outputs
from dualutils.generative._statistics import Statistics, require_same_dim

_SPLITS = 10
# An update passes over the whole covariance, so it pays to collect some rows first.
_ROWS_PER_UPDATE = 1024


class Summary(NamedTuple):
    statistics: Statistics
    score: InceptionScore | None = None
    features: NDArray[Any] | None = None  # In the samples' order, if they were kept.


class Summariser:
    """Accumulates on the host in float64, so that batching and processes leave no trace.

    Given the `total` number of samples, it also computes their Inception Score.
    """

    def __init__(self, protocol: str | None, total: int | None, *, keep_features: bool) -> None:
        self._protocol = protocol
        self._kept: list[tuple[NDArray[Any], NDArray[Any]]] | None = [] if keep_features else None
        self._splits = min(_SPLITS, total or 0)
        self._split_of = _inception_score.shuffled_splits(total, self._splits) if total else None
        self._sums: SplitSums | None = None
        self._state: MomentsState | None = None
        self._waiting: list[NDArray[Any]] = []
        self._dim: int | None = None

    def add(self, outputs: Outputs, indices: NDArray[Any]) -> None:
        """Take the outputs for the samples with these numbers. There may be none."""
        features, probabilities = outputs
        self._dim = self._dim or features.shape[1]
        require_same_dim("one batch", features.shape[1], "an earlier one", self._dim)
        self._waiting.append(features)
        if self._kept is not None:
            self._kept.append((features, indices))
        if sum(map(len, self._waiting)) >= _ROWS_PER_UPDATE:
            self._flush()
        if probabilities is not None and self._split_of is not None:
            sums = _inception_score.sum_by_split(
                probabilities, self._split_of[indices], self._splits
            )
            self._sums = sums if self._sums is None else _inception_score.merge(self._sums, sums)

    def finish(self, collective: bool = False, layout: Layout | None = None) -> Summary:
        """The result; if `collective`, over what every process has added."""
        moments, state = self._flush()
        sums = self._sums
        if collective:
            with use_backend("numpy"):
                state = du.distributed.sync(moments, state)
                sums = sums and du.distributed.sync(_inception_score, sums)
        score = None if sums is None else _inception_score.score(sums)
        statistics = moments.compute(state, protocol=self._protocol)
        if layout is not None:
            statistics = dataclasses.replace(statistics, layout=layout)
        return Summary(statistics, score, self._take_features(collective))

    def _take_features(self, collective: bool) -> NDArray[Any] | None:
        if self._kept is None:
            return None
        features, indices = map(np.concatenate, zip(*self._kept, strict=True))
        self._kept = None
        joined: NDArray[Any] = (
            du.distributed.gather(features, indices=indices) if collective else features
        )
        return joined

    def _flush(self) -> tuple[Moments, MomentsState]:
        assert self._dim is not None
        moments = Moments(self._dim)
        state = self._state or moments.init()
        if self._waiting:
            # Another default backend would cut the features to float32.
            with use_backend("numpy"):
                state = moments.update(state, np.concatenate(self._waiting, dtype=np.float64))
        self._state, self._waiting = state, []
        return moments, state
