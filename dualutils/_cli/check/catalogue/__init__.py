"""The calls that `dualutils check` makes. Inputs hold ties and NaN, where devices differ most.

This is also the one list of per-step calls: the tests of accelerators run every `Step` in it.
"""

from dualutils._cli.check.case import Case, Inputs, Step
from dualutils._cli.check.catalogue import (
    core,
    curriculum,
    ema,
    generative,
    imbalance,
    logits,
    metrics,
    tokens,
    tools,
    worked,
)


def all_cases() -> list[Case]:
    topics = [core, ema, logits, metrics, curriculum, imbalance, tokens, generative, tools, worked]
    return [case for topic in topics for case in topic.cases(Inputs())]


def all_steps() -> list[Step]:
    return [case for case in all_cases() if isinstance(case, Step)]
