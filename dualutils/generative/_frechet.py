"""The Fréchet distance between two Gaussians, without a matrix square root."""

import numpy as np
from numpy.typing import NDArray

from dualutils.generative import _statistics
from dualutils.generative._statistics import StatisticsLike


def frechet_distance(a: StatisticsLike, b: StatisticsLike) -> float:
    """`|mu1 - mu2|² + tr(S1 + S2 - 2 √(S1 S2))`: the FID, given Inception features.

    It is computed in float64 on the host.

    Args:
        a: `Statistics`, or a pair of a `(dim,)` mean and a `(dim, dim)` covariance.
        b: The same for the other set.

    Returns:
        The distance, which is real and not negative, also for singular covariances.

    Raises:
        ValueError: If the two differ in `dim`, protocol or layout, or one is no finite covariance.

    Examples:
        >>> frechet_distance(([0.0], [[1.0]]), ([3.0], [[9.0]]))
        13.0
    """
    a, b = _statistics.read_statistics("a", a), _statistics.read_statistics("b", b)
    _statistics.require_same_protocol("a", a.protocol, "b", b.protocol)
    _statistics.require_same_dim("a", a.mu.size, "b", b.mu.size)
    if {a.layout, b.layout} == {"NCHW", "NHWC"}:
        raise ValueError(_statistics.other_layout("a", a.layout, "b", b.layout))
    shift = a.mu - b.mu
    overlap = np.sqrt(_above_noise(_product_eigenvalues(a.sigma, b.sigma))).sum()
    return float(shift @ shift + max(a.sigma.trace() + b.sigma.trace() - 2 * overlap, 0.0))


def _product_eigenvalues(s1: NDArray[np.float64], s2: NDArray[np.float64]) -> NDArray[np.float64]:
    """The eigenvalues of `S1 S2`, from the symmetric `Lᵀ S2 L` with `L Lᵀ = S1`."""
    from scipy import linalg

    try:
        # LAPACK takes the Cholesky factor itself. The transposes are its memory order.
        values = linalg.eigh(s2.T, s1.T, type=2, eigvals_only=True, driver="gv", check_finite=False)
    except linalg.LinAlgError:
        variances, axes = np.linalg.eigh(s1)
        variances = _above_noise(variances)
        factor = axes[:, variances > 0] * np.sqrt(variances[variances > 0])
        values = np.linalg.eigvalsh(factor.T @ s2 @ factor)
    return np.asarray(values, np.float64)


def _above_noise(eigenvalues: NDArray[np.float64]) -> NDArray[np.float64]:
    """Zero the eigenvalues that are only rounding error, which a square root would magnify.

    None is truly negative, so the most negative one shows how large that error is.
    """
    return np.where(eigenvalues > -eigenvalues.min(initial=0.0), eigenvalues, 0.0)
