"""Loads node tests from the `onnx` package."""

import importlib
import warnings
from typing import NamedTuple

import onnx
from onnx.backend.test.case import node


class NodeCase(NamedTuple):
    name: str
    op: str
    attributes: dict
    inputs: list  # None for an optional input that is left out
    outputs: list
    rtol: float


def node_cases(*ops):
    """Importing an operator's module registers its cases; `collect_testcases` imports hundreds."""
    for op in ops:
        module = {"CausalConvWithState": "causal_conv_with_state"}.get(op, op.lower())
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # onnx's own
            importlib.import_module(f"{node.__name__}.{module}")
    cases = []
    for case in node._NodeTestCases:
        first, *others = case.model.graph.node
        if first.op_type in ops and not others:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in first.attribute}
            inputs, outputs = case.data_sets[0]
            given = iter(inputs)
            inputs = [next(given) if name else None for name in first.input]
            cases.append(NodeCase(case.name, first.op_type, attributes, inputs, outputs, case.rtol))
    return cases
