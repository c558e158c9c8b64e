"""Finds the prices with which the plans' estimates follow their timings."""

import numpy as np
from scipy import optimize

# The machine's speed drifts, so this much of the error that all plans of a pass share is forgiven.
_DRIFT = 0.7


def fit(races):
    """The table of prices. A race lists each candidate of one pass as `(plan, timings)`."""
    race = np.repeat(range(len(races)), list(map(len, races)))
    plans, timings = zip(*(entry for each in races for entry in each))
    calls, builds = (np.array(timings) * (1e3, 1e6)).T
    # A plan that is far behind the fastest of its pass decides nothing, so it weighs less.
    weights = (np.array([min(t[0] for _, t in each) for each in races])[race] * 1e3 / calls) ** 0.25
    return {
        "counts": _prices([plan.counts for plan in plans], calls, race, weights),
        "parts": _prices([plan.parts for plan in plans], builds, race, weights),
    }


def _prices(amounts, nanoseconds, race, weights):
    """By least squares on the logarithms, since only the ratios of estimates decide."""
    names = sorted({name for each in amounts for name, n in each.items() if n})
    shares = np.array([[each.get(name, 0) for name in names] for each in amounts], float)
    shares /= nanoseconds[:, None]
    # The search starts where no one count explains more than a tenth of most timings.
    start = np.log([0.1 / np.quantile(each[each > 0], 0.9) for each in shares.T])
    firsts = np.flatnonzero(np.diff(race, prepend=-1))

    def relative(a):
        shared = np.add.reduceat(weights[:, None] * a, firsts)
        shared /= np.add.reduceat(weights, firsts)[:, None]
        return weights[:, None] * (a - _DRIFT * shared[race])

    def errors(logs):
        found = relative(np.log(shares @ np.exp(logs))[:, None])
        return np.concatenate([found[:, 0], 0.02 * (logs - start)])

    def jacobian(logs):
        terms = shares * np.exp(logs)
        return np.vstack([relative(terms / terms.sum(1, keepdims=True)), 0.02 * np.eye(len(logs))])

    logs = optimize.least_squares(errors, start, jacobian, loss="soft_l1", f_scale=0.3).x
    return {name: float(f"{price:.3g}") for name, price in zip(names, np.exp(logs))}
