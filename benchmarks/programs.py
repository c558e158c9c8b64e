"""What a compiled GPU program launches and moves, read from its text."""

import dataclasses
import math
import re

# Instructions that launch nothing.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Program:
    """A call to cuDNN or cuBLAS counts as one kernel, and its own workspace is not seen."""

    kernels: int
    bytes: int  # the operands and results of every kernel
    temporaries: int
    loops: int
    convolutions: tuple[str, ...]  # each call to cuDNN, with its shapes and windows
    gathers: int  # all-gathers between devices

    @classmethod
    def of(cls, compiled):
        text = compiled.as_text()
        launches = list(_launches(text, re.search(r"^ENTRY (%\S+)", text, re.MULTILINE)[1]))
        # A call to cuDNN is a custom call or, in a newer XLA, a convolution inside a fusion.
        calls = [_call(*each) for each in launches if "__cudnn$conv" in each[1]]
        calls += [_call(*each) for each in re.findall(r"= (\S+) convolution\((.*)", text)]
        return cls(
            kernels=len(launches),
            bytes=sum(_bytes(types) for types, _ in launches),
            temporaries=compiled.memory_analysis().temp_size_in_bytes,
            loops=text.count(" while("),
            convolutions=tuple(sorted(calls)),
            gathers=len(re.findall(r" all-gather(?:-start)?\(", text)),
        )


def _launches(text, computation):
    """The types and the attributes of each kernel, as often as it runs."""
    header = rf"^(?:ENTRY )?{re.escape(computation)} .*?^}}"
    types = {}
    for found in INSTRUCTION.finditer(re.search(header, text, re.MULTILINE | re.DOTALL)[0]):
        name, types[found[1]], opcode, operands, attributes = found.groups()
        if opcode == "while":
            trips = int(re.search(r'"known_trip_count":{"n":"(\d+)"', attributes)[1])
            yield from trips * list(_launches(text, re.search(r"body=(%[^,]+)", attributes)[1]))
        elif opcode not in FREE and not opcode.endswith("-done"):
            result = types[name]
            if opcode == "custom-call":  # Its last result is a workspace.
                result = re.sub(r", [su]8\[\d+\]\S*\)$", ")", result)
            yield " ".join([*map(types.get, re.findall(r"%[^, ]+", operands)), result]), attributes


def _bytes(types):
    return sum(
        math.prod(map(int, re.findall(r"\d+", shape))) * int(bits or 8) // 8
        for bits, shape in re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types)
    )


def _call(types, attributes):
    fields = r'window={.*?}|dim_labels=[^,]+|\w+_group_count=\d+|convolution_kind=\w+|__cudnn[^"]*'
    return " ".join([types, *re.findall(fields, attributes)])
