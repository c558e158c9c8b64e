"""Which lowering runs a problem."""

from typing import Any

from jaxconv._lowerings import LOWERINGS
from jaxconv._options import choice
from jaxconv._problem import Problem


def parse_algorithm(algorithm: Any) -> str:
    return choice("algorithm", algorithm, ("auto", *LOWERINGS))


def check_algorithm(p: Problem) -> None:
    if p.algorithm in LOWERINGS and (why := LOWERINGS[p.algorithm].obstacle(p)):
        raise ValueError(f"algorithm={p.algorithm!r} does not apply: {why}. Use 'auto'.")


def choose(p: Problem) -> str:
    return p.algorithm if p.algorithm in LOWERINGS else _by_rules(p)


def _by_rules(p: Problem) -> str:
    def applies(name: str) -> bool:
        return LOWERINGS[name].obstacle(p) is None

    # A GEMM over one channel per group is all overhead.
    if applies("depthwise") and p.groups > 1:
        return "depthwise"
    # Disjoint windows need no gather.
    if applies("reshape"):
        return "reshape"
    return "im2col"
