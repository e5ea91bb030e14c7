"""Differences that outputs in evaluation mode do not show: modes, momenta, and what cannot move."""

import math
import re
from collections.abc import Iterator

from torch import nn

from dualutils.port._diagnosis.stretch import Cause, Stretch
from dualutils.port._recipes import WeightMap, size_of
from dualutils.port._report import Finding
from dualutils.port._tracing.flax_model import FlaxModel, FlaxTrace
from dualutils.port._tracing.torch_model import TorchModel

_RANDOM_OP = re.compile(r"random_bits|bernoulli|native_dropout|randn?(_like)?")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def randomness(stretch: Stretch) -> Iterator[Cause]:
    fixes = {"Flax": "deterministic=True", "torch": "training=self.training"}
    for (name, fix), side in zip(fixes.items(), (stretch.flax, stretch.torch), strict=True):
        if stretch.differs and any(_RANDOM_OP.fullmatch(node.op) for node in side.nodes):
            yield Cause(
                f"Before this, {name} draws random numbers, as dropout does in training mode. "
                f"Pass {fix} there, or return a value that comes before the draw."
            )


def layer_findings(
    torch: TorchModel, flax: FlaxModel, trace: FlaxTrace, weights: WeightMap
) -> Iterator[tuple[int, Finding]]:
    """Each with its position in the Flax graph."""
    owners: dict[str, tuple[int, str]] = {}
    for name, leaves in trace.graph.leaves.items():
        if name in weights.by_flax:
            position = trace.graph.uses[leaves[0]].applied_to.index
            owners.setdefault(flax.layer_of(name), (position, weights.sources_of_flax(name)[0]))
    ours = [layer for layer, settings in trace.settings.items() if settings["kind"] == "Dropout"]
    modules = dict(torch.module.named_modules())
    theirs = [name for name, module in modules.items() if isinstance(module, _DROPOUTS)]
    dropouts = dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else {}

    for layer, settings in trace.settings.items():
        position, source = owners.get(layer, (trace.graph.marks.get(layer, 0), None))
        partner = torch.layer_of(source) if source else dropouts.get(layer, "")
        is_norm = settings["kind"] == "BatchNorm"
        is_alone = settings.get("training") and not modules.get(partner, torch.module).training
        if is_alone and (is_norm or _rate(settings)):
            what, switch = (
                ("BatchNorm", "use_running_average") if is_norm else ("Dropout", "deterministic")
            )
            cause = (
                f"Flax's {what} is in training mode, and torch's is in evaluation mode. "
                f"Call eval() on the model, or pass {switch}=True."
            )
            yield position, Finding(partner, layer, math.nan, cause)
        if is_norm and source and hasattr(module := torch.owner_of(source), "momentum"):
            for error, cause in _momentum(module.momentum, settings["momentum"]):
                yield position, Finding(partner, layer, error, cause)


def _momentum(torch: object, flax: float) -> Iterator[tuple[float, str]]:
    if not isinstance(torch, (int, float)):
        cause = "torch's BatchNorm has momentum=None, a plain average, which Flax lacks. Set one."
        yield math.nan, cause
    elif not math.isclose(1 - flax, torch, rel_tol=1e-4, abs_tol=1e-9):
        cause = (
            f"Flax's BatchNorm has momentum {flax:g}, but it is 1 minus torch's {torch:g}, so the "
            f"running statistics drift apart in training. Use momentum={1 - torch:g}."
        )
        yield abs(1 - flax - torch) / (torch or 1), cause


def _rate(settings: dict[str, float]) -> float:
    return settings.get("rate") or settings.get("dropout_rate") or 0.0


def missing_biases(torch: TorchModel, flax: FlaxModel, weights: WeightMap) -> Iterator[Finding]:
    for name in weights.zero:
        if weights.would_lose(name, torch.real_value(name)):
            yield Finding(
                torch.layer_of(name),
                flax.layer_of(weights.sources_of_torch(name)[0]),
                math.nan,
                f"Flax's GRU has no b_hn, the last third of {name}, and it is not zero. Use a cell "
                "that has it, such as Linen's GRUCell, or keep that third at zero in torch.",
            )


def notes(torch: TorchModel, trace: FlaxTrace, weights: WeightMap) -> Iterator[str]:
    """What cannot be carried, however faithful the port."""
    modules = list(torch.module.modules())
    if any(name.endswith("running_var") for name in weights.by_torch):
        yield (
            "torch's running variance is unbiased and Flax's is not, so in further training they "
            "come to differ by n / (n - 1), for n values per channel in a batch."
        )
    rates = {m.p for m in modules if isinstance(m, _DROPOUTS)}
    rates |= {m.dropout for m in modules if isinstance(m, (nn.MultiheadAttention, nn.RNNBase))}
    theirs, ours = sorted(rates - {0}), sorted(set(map(_rate, trace.settings.values())) - {0})
    if theirs or ours:
        same = "" if theirs == ours else f" torch's rates are {theirs}, and Flax's are {ours}."
        yield f"Dropout's random streams cannot be carried, so other units will drop.{same}"
    if summed := _layers(torch, [p.torch.weight for p in weights.pieces if p.added]):
        yield (
            f"The two biases of {summed} are one in Flax, which gets their sum. They train as two "
            "in torch, so make_optax doubles the sum's steps."
        )
    if weights.zero:
        yield f"Flax has no b_hn for {_layers(torch, list(weights.zero))}, which trains in torch."
    if flipped := _layers(torch, [p.torch.weight for p in weights.pieces if p.is_flipped]):
        yield (
            f"The kernels of {flipped} are flipped as they move, as Flax's ConvTranspose has the "
            "other kernel convention unless transpose_kernel=True."
        )
    if shifted := _layers(torch, [p.torch.weight for p in weights.pieces if p.shift]):
        yield f"The weights of {shifted} are shifted, as is make_optax's weight decay."
    if copied := ", ".join(weights.copied):
        yield f"Only torch ties {copied}. Flax's copies move back only while they are equal."
    sizes = {name: math.prod(shape) for name, shape in weights.flax_shapes.items()}
    if longer := [name for name, own in weights.by_flax.items() if size_of(own) < sizes[name]]:
        yield f"Flax pads the vocabulary of {', '.join(longer)}. The padding gets zeros."
    rows = {name: getattr(torch.owner_of(name), "padding_idx", None) for name in weights.by_torch}
    if padded := _layers(torch, [name for name, row in rows.items() if row is not None]):
        yield f"torch gives the padding row of {padded} no gradient, and Flax does."


def _layers(torch: TorchModel, weights: list[str]) -> str:
    layers = list(dict.fromkeys(map(torch.layer_of, weights)))
    return ", ".join(layers[:3]) + (f" and {len(layers) - 3} more" if len(layers) > 3 else "")
