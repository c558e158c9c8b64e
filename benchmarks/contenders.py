"""One layer, as jaxconv, lax and PyTorch each compute it."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv

SUITE = Path(__file__).with_name("suite.jsonl")
ACCELERATOR_BATCH = 16  # Times a layer's own, which is for a CPU.


@dataclasses.dataclass
class Layer:
    """A line of a shapes file. A "deconv" has its own sizes and the forward layer's padding."""

    name: str
    op: str
    batch: int
    groups: int
    c_in: int
    c_out: int
    input: list
    output: list
    kernel: list
    stride: list
    dilation: list
    pad_lo: list
    pad_hi: list

    @property
    def padding(self):
        return list(zip(self.pad_lo, self.pad_hi))

    @property
    def output_padding(self):
        axes = zip(self.input, self.output, self.kernel, self.stride, self.dilation, self.padding)
        return [m - ((n - 1) * s + (k - 1) * d + 1 - sum(p)) for n, m, k, s, d, p in axes]

    def shapes(self):
        """Of the input, the kernel and the result, channels last."""
        c, o = (self.c_in, self.c_out) if self.op == "conv" else (self.c_out, self.c_in)
        return [
            (self.batch, *self.input, self.c_in),
            (*self.kernel, c // self.groups, o),
            (self.batch, *self.output, self.c_out),
        ]

    def arrays(self, dtype="float32"):
        """A random input, kernel and cotangent."""
        rng = np.random.default_rng(0)
        return [rng.standard_normal(s, np.float32).astype(dtype, copy=False) for s in self.shapes()]

    def transposed(self):
        sizes = {"input": self.output, "output": self.input, "c_in": self.c_out, "c_out": self.c_in}
        return dataclasses.replace(self, op="deconv" if self.op == "conv" else "conv", **sizes)


def read_layers(path=SUITE):
    return [Layer(**json.loads(line)) for line in Path(path).read_text().splitlines() if line]


def batch_factor():
    return 1 if jax.default_backend() == "cpu" else ACCELERATOR_BATCH


def sized(layer, factor=None):
    """With `factor` times its batch. By default with one that fills JAX's device."""
    return dataclasses.replace(layer, batch=(factor or batch_factor()) * layer.batch)


def add_layer_arguments(parser):
    parser.add_argument("--shapes", type=Path, default=SUITE, help="a JSON Lines file")
    parser.add_argument("--filter", default="", help="a regular expression for layer names")
    parser.add_argument("--batch", type=int, help="use this batch size for every layer")


def chosen_layers(parser, args, factor=None):
    layers = [each for each in read_layers(args.shapes) if re.search(args.filter, each.name)]
    if not layers:
        parser.error(f"no layer in {args.shapes} matches {args.filter!r}")
    if args.batch:
        return [dataclasses.replace(layer, batch=args.batch) for layer in layers]
    return [sized(layer, factor) for layer in layers]


def peer(name):
    """That library, if it is installed and would run on the same device as JAX."""
    usable = jax.default_backend() == "cpu" and importlib.util.find_spec(name)
    return importlib.import_module(name) if usable else None


def pytorch():
    return peer("torch")


def channels_first(x, kernel, dy):
    return np.moveaxis(x, -1, 1), np.moveaxis(kernel, (-1, -2), (0, 1)), np.moveaxis(dy, -1, 1)


def by_jaxconv(layer, **options):
    options |= {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    if layer.op == "conv":
        return functools.partial(jaxconv.conv, groups=layer.groups, **options)
    return functools.partial(
        jaxconv.conv_transpose, output_shape=layer.output, groups=layer.groups, **options
    )


LIBRARIES = {"oneDNN": "onednn", "XLA": "xla"}  # Each with the start of its lowerings' names.
LEGEND = "By a library: which of the result (y) and its gradients (dx, dw) it computes."


def passes_by(library, layer, dtype="float32", **options):
    """The passes that go to a library. In brackets, those with `exact=False`, if others."""
    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in layer.shapes()[:2]]
    options |= by_jaxconv(layer).keywords | {"transposed": layer.op == "deconv"}

    def marks(exact):
        steps = zip(("y", "dx", "dw"), jaxconv.explain(*operands, exact=exact, **options).steps)
        return " ".join(n for n, s in steps if s.lowering.startswith(LIBRARIES[library])) or "-"

    default, loose = marks(True), marks(False)
    return default if default == loose else f"{default} ({loose})"


def onednn(allowed):
    """A context for compiling. Without oneDNN, plans are those of Arm processors and exports.

    No program may be running as it starts or ends, since XLA's threads read the environment.
    """
    return contextlib.nullcontext() if allowed else mock.patch.dict(os.environ, JAXCONV_ONEDNN="0")


@contextlib.contextmanager
def installed(**options):
    """A context for compiling. A program that is compiled ahead of time outlasts it."""
    jaxconv.install(**options)
    try:
        yield
    finally:
        jaxconv.uninstall()


def by_lax(layer, layout="channels_last", **options):
    s = "DHW"[-len(layer.kernel) :]
    image, kernel = (f"N{s}C", f"{s}IO") if layout == "channels_last" else (f"NC{s}", f"OI{s}")
    options |= {"rhs_dilation": layer.dilation, "dimension_numbers": (image, kernel, image)}
    if layer.op == "conv":
        options |= {"window_strides": layer.stride, "feature_group_count": layer.groups}
        return functools.partial(lax.conv_general_dilated, padding=layer.padding, **options)
    if layer.groups != 1:  # lax.conv_transpose has none, so JAX transposes the forward layer.
        options |= {"window_strides": layer.stride, "feature_group_count": layer.groups}
        forward = functools.partial(lax.conv_general_dilated, padding=layer.padding, **options)

        def transposed(y, kernel):
            sizes = [*layer.output]
            sizes.insert(len(sizes) if layout == "channels_last" else 0, layer.c_out)
            x = jax.ShapeDtypeStruct((len(y), *sizes), y.dtype)
            return jax.linear_transpose(lambda x: forward(x, kernel), x)(y)[0]

        return transposed
    axes = zip(layer.kernel, layer.dilation, layer.padding, layer.output_padding)
    padding = [((k - 1) * d - lo, (k - 1) * d - hi + extra) for k, d, (lo, hi), extra in axes]
    return functools.partial(
        lax.conv_transpose, strides=layer.stride, padding=padding, transpose_kernel=True, **options
    )


def training_step(f):
    def step(x, kernel, dy):
        y, pull_back = jax.vjp(f, x, kernel)
        return y, *pull_back(dy)

    return step


def jax_calls(f, arrays):
    """The forward pass and the training step, as calls without arguments."""
    x, kernel, dy = map(jnp.asarray, arrays)
    return {
        "forward": functools.partial(jax.jit(f), x, kernel),
        "train": functools.partial(jax.jit(training_step(f)), x, kernel, dy),
    }


def program(call):
    """The text of one of `jax_calls`."""
    return call.func.lower(*call.args).as_text()


def torch_calls(torch, layer, arrays):
    """The same calls for each of PyTorch's memory formats, with channels-last views as results."""
    rank, functional = len(layer.kernel), torch.nn.functional
    options = {"stride": layer.stride, "dilation": layer.dilation, "groups": layer.groups}
    if layer.op == "conv":
        f = functools.partial(getattr(functional, f"conv{rank}d"), **options)
    else:
        options["output_padding"] = layer.output_padding
        f = functools.partial(getattr(functional, f"conv_transpose{rank}d"), **options)

    def calls(memory_format):
        x, kernel, dy = (
            torch.tensor(a).contiguous(memory_format=memory_format).requires_grad_()
            for a in channels_first(*arrays)
        )

        def view(a, source=1, destination=-1):
            return a.detach().movedim(source, destination).numpy()

        @torch.no_grad()
        def forward():
            return view(f(x, kernel, padding=layer.pad_lo))

        def train():
            y = f(x, kernel, padding=layer.pad_lo)
            dx, dk = torch.autograd.grad(y, (x, kernel), dy)
            return view(y), view(dx), view(dk, (0, 1), (-1, -2))

        return {"forward": forward, "train": train}

    last = {2: [torch.channels_last], 3: [torch.channels_last_3d]}.get(rank, [])
    return [calls(memory_format) for memory_format in (torch.contiguous_format, *last)]
