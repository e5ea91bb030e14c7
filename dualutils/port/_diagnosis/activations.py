"""Activations, recognised by their values, however each side has spelled them."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import erf, expit

from dualutils.port._diagnosis.stretch import Cause, Side, Stretch
from dualutils.port._search.problem import TOLERANCE
from dualutils.port._tracing.graph import Node, ancestors
from dualutils.port._views import Values

_SAMPLES = 256


class Activation(NamedTuple):
    name: str
    in_flax: str
    function: Callable[[Values], Values]


def _tanh_gelu(x: Values) -> Values:
    gate: Values = 0.5 + 0.5 * np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    return x * gate


def _elu(x: Values, alpha: float = 1.0) -> Values:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _leaky_relu(slope: float) -> Activation:
    name, call = f"leaky ReLU of slope {slope}", f"jax.nn.leaky_relu(x, {slope})"
    return Activation(name, call, lambda x: np.where(x > 0, x, slope * x))


CATALOGUE = [
    Activation("ReLU", "jax.nn.relu", lambda x: np.maximum(x, 0)),
    Activation("ReLU6", "jax.nn.relu6", lambda x: np.clip(x, 0, 6)),
    Activation("squared ReLU", "jax.nn.relu(x) ** 2", lambda x: np.maximum(x, 0) ** 2),
    Activation("exact GELU", "gelu(x, approximate=False)", lambda x: x * (1 + erf(x / 2**0.5)) / 2),
    Activation("tanh GELU", "gelu(x, approximate=True)", _tanh_gelu),
    Activation("quick GELU", "x * jax.nn.sigmoid(1.702 * x)", lambda x: x * expit(1.702 * x)),
    Activation("SiLU", "jax.nn.silu", lambda x: x * expit(x)),
    Activation("Mish", "jax.nn.mish", lambda x: x * np.tanh(np.logaddexp(x, 0))),
    Activation("ELU", "jax.nn.elu", _elu),
    Activation("SELU", "jax.nn.selu", lambda x: 1.050700987 * _elu(x, 1.673263242)),
    Activation("softplus", "jax.nn.softplus", lambda x: np.logaddexp(x, 0)),
    Activation("sigmoid", "jax.nn.sigmoid", expit),
    Activation("tanh", "jnp.tanh", np.tanh),
    Activation("hard tanh", "jax.nn.hard_tanh", lambda x: np.clip(x, -1, 1)),
    Activation("hard sigmoid", "jax.nn.hard_sigmoid", lambda x: np.clip(x + 3, 0, 6) / 6),
    Activation("hard swish", "jax.nn.hard_swish", lambda x: x * np.clip(x + 3, 0, 6) / 6),
    *map(_leaky_relu, (0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.3)),
]


def activation(stretch: Stretch) -> Iterator[Cause]:
    if stretch.error <= TOLERANCE:
        return
    torch, flax = (_applied(side, stretch.tolerance / 2) for side in (stretch.torch, stretch.flax))
    if stretch.has_experts:  # One side may call each expert, and the other all at once.
        torch, flax = Counter(set(torch)), Counter(set(flax))
    only_torch, only_flax = list(torch - flax), list(flax - torch)
    if only_torch or only_flax:
        names = [
            " and ".join(a.name for a in x) or "no activation" for x in (only_flax, only_torch)
        ]
        fix = "Use " + " and ".join(a.in_flax for a in only_torch) if only_torch else "Remove it"
        is_subtle = {a.name for a in only_torch + only_flax} == {"exact GELU", "tanh GELU"}
        sentence = f"Before this, Flax applies {names[0]} where torch applies {names[1]}. {fix}."
        if stretch.differs or is_subtle:  # The two GELUs are closer than half precision rounds.
            yield Cause(sentence, explains=5e-3 if is_subtle else np.inf)


def _applied(side: Side, tolerance: float) -> Counter[Activation]:
    samples = {
        node: x.flat[np.random.default_rng(0).integers(x.size, size=_SAMPLES)].astype(np.float64)
        for node, x in side.activations.items()
    }
    found: dict[tuple[Node, Node], Activation] = {}
    for before, x in samples.items():
        later = [n for n in samples if n.index > before.index and n.shape == before.shape]
        with np.errstate(all="ignore"):
            results = np.stack([entry.function(x) for entry in CATALOGUE])
            sizes = np.linalg.norm(results, axis=1)
            is_telling = (_beyond_arithmetic(results, x) > 0.01 * sizes) & (sizes > 0)
            for after in later if np.ptp(x) > 0 else ():
                errors = np.where(
                    is_telling, np.linalg.norm(results - samples[after], axis=1) / sizes, 1
                )
                if errors.min() < tolerance:
                    found[before, after] = CATALOGUE[errors.argmin()]
    # SiLU holds a sigmoid, and tanh GELU a tanh. Copies of a value would count twice.
    inner = {
        n
        for before, after in found
        for n in ancestors(after.inputs, {before})
        if n.index > before.index
    }
    distinct = {samples[b].tobytes(): entry for (_, b), entry in found.items() if b not in inner}
    return Counter(distinct.values())


def _beyond_arithmetic(results: Values, x: Values) -> Values:
    """How far each result is from `x`, from its square, and from a multiple of it.

    On values of one sign, a norm's square would pass for squared ReLU, and a mean's division for
    leaky ReLU.
    """
    # With both signs, a multiple is an activation that is nearly straight, as SiLU is near zero.
    has_one_sign = x.min() >= 0 or x.max() <= 0
    multiples = np.outer(results @ x / (x @ x), x) if has_one_sign else x
    distances: Values = np.min(
        [np.linalg.norm(results - plain, axis=1) for plain in (x, x * x, multiples)], axis=0
    )
    return distances
