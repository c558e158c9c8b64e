"""Space to depth and merged groups give the same passes, and say truly whether they are exact."""

import jax
import numpy as np
import pytest

from jaxconv._planner.arrange import arrange
from jaxconv._planner.repacking import MergeGroups, SpaceToDepth
from jaxconv._planner.rule import Form
from jaxconv._spec.axis import Axis
from jaxconv._spec.dtypes import FLOAT32
from jaxconv._spec.geometry import Geometry
from jaxconv._spec.problem import PASSES, Problem
from jaxconv._spec.target import Target
from tests import reference
from tests.helpers import assert_close, random

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.parametrize(
    ("repack", "axes", "sizes", "packed", "exact"),
    [
        (SpaceToDepth, [Axis(17, 7, 2, 1, 3, 2), Axis(20, 4, 3, 1, -1, 1)], (3, 4, 1), 18, False),
        (SpaceToDepth, [Axis(17, 4, 2, 1, 1, 0), Axis(9, 3, 1, 1, 0, 2)], (2, 3, 1), 4, True),
        (SpaceToDepth, [Axis(31, 10, 4, 1, 2, 5, "reflect")], (1, 3, 1), 4, False),
        (MergeGroups, [Axis(9, 3, 2, 1, 1, 0), Axis(7, 2, 1, 2)], (24, 36, 12), 12, False),
    ],
)
def test_passes(rng, repack, axes, sizes, packed, exact):
    (channels, features, groups), g = sizes, Geometry(tuple(axes))
    w = reference.Windows(g.size, g.kernel, g.stride, g.dilation, g.padding, [a.mode for a in axes])
    problems = [Problem(op, g, channels, FLOAT32, FLOAT32, features, groups) for op in PASSES]
    plans = [arrange(Form("xla", repack), p, (2,), Target("gpu")) for p in problems]
    assert [(p.innermost.group_channels, p.exact) for p in plans] == [
        (packed, each) for each in (exact, exact, True)
    ]
    run = jax.jit(lambda a: [p.run(*map(a.get, p.task.operand_roles)) for p in plans])
    arrays = {role: random(rng, problems[0].shape(role, (2,))) for role in ("x", "kernel", "y")}
    assert_close(run(arrays), reference.passes(*arrays.values(), w, groups))

    for role, results in [("x", (0, 2)), ("y", (1,))]:
        spoiled = arrays | {role: arrays[role].copy()}
        spoiled[role][1, *[2] * g.rank, 0] = np.nan
        actual, expected = run(spoiled), reference.passes(*spoiled.values(), w, groups)
        for i in results:
            assert not plans[i].exact or np.array_equal(np.isnan(actual[i]), np.isnan(expected[i]))
