"""What a plan costs on a CPU: the time of a call, and that call's share of the time to build."""

import json
import math
from collections.abc import Mapping
from importlib import resources

from jaxconv._planner.plan import Plan

CALLS = 1000  # A program is planned for this many calls.

# The nanoseconds for each of a plan's `counts` and `parts`. `make prices` writes the file.
FILE = resources.files(__package__) / "cpu_prices.json"
TABLE = json.loads(FILE.read_text())


def estimate(plan: Plan) -> float:
    """Nanoseconds. They are infinite if something has no price yet."""
    return _total(plan.counts, TABLE["counts"]) + _total(plan.parts, TABLE["parts"]) / CALLS


def _total(amounts: Mapping[str, float], prices: Mapping[str, float]) -> float:
    return sum(n * prices.get(name, math.inf) for name, n in amounts.items() if n)
