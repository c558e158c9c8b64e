"""Descriptions of what to compute and where. No arrays."""

from jaxconv._spec.axis import Axis
from jaxconv._spec.geometry import Geometry, channels_last_numbers, each_of_axes
from jaxconv._spec.kernel_form import MIRRORED, USUAL, KernelForm
from jaxconv._spec.phases import Phases
from jaxconv._spec.problem import PASSES, ROLES, Op, Problem, Task
from jaxconv._spec.sizes import INDEX_LIMIT, MIB, Shape, ceil_div, is_symbolic, known
from jaxconv._spec.target import PLATFORMS, Target
