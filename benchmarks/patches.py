"""Times im2col and col2im against lax's patches and their transpose, and PyTorch's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from benchmarks import contenders, timing

KERNEL = (3, 3)


def functions(x, layout):
    """`{operation: {library: function}}` for images of the type of `x`."""
    first = layout == "channels_first"
    numbers = ("NCHW", "OIHW", "NCHW") if first else ("NHWC", "HWIO", "NHWC")
    options = {"kernel_size": KERNEL, "padding": 1, "layout": layout}
    size = x.shape[2:] if first else x.shape[1:-1]

    def patches(x):
        return jax.lax.conv_general_dilated_patches(x, KERNEL, (1, 1), "SAME", None, None, numbers)

    return {
        "im2col": {"jaxconv": functools.partial(jaxconv.im2col, **options), "lax": patches},
        "col2im": {
            "jaxconv": functools.partial(jaxconv.col2im, output_shape=size, **options),
            "lax": lambda columns: jax.linear_transpose(patches, x)(columns)[0],
        },
    }


def calls(x, layout):
    """The same as calls, for a channels-first `x`, checked against each other."""
    first = layout == "channels_first"
    x = jnp.asarray(x if first else np.moveaxis(x, 1, -1))
    unfold, fold = functions(x, layout).values()
    columns = {name: f(x) for name, f in unfold.items()}
    ours, theirs = columns.values()
    result = {
        "im2col": {name: functools.partial(jax.jit(f), x) for name, f in unfold.items()},
        "col2im": {name: functools.partial(jax.jit(f), columns[name]) for name, f in fold.items()},
    }
    if not first:  # lax orders a column by channel, then tap.
        theirs = theirs.reshape(*x.shape, -1).swapaxes(-1, -2).reshape(ours.shape)
    timing.check_agreement("im2col", {"jaxconv": ours, "lax": theirs}, timing.float32_tolerance())
    images = {name: call() for name, call in result["col2im"].items()}
    timing.check_agreement("col2im", images, timing.float32_tolerance())
    return result


def main(shape=None, rounds=9):
    shape = shape or (4 * contenders.batch_factor(), 32, 56, 56)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    peer = {}
    if torch := contenders.pytorch():
        functional = torch.nn.functional
        peer["im2col"] = functools.partial(functional.unfold, torch.tensor(x), KERNEL, padding=1)
        columns = peer["im2col"]()
        peer["col2im"] = functools.partial(functional.fold, columns, shape[2:], KERNEL, padding=1)
    rows = [["operation", "ms", "vs lax", *(["vs torch"] if peer else [])]]
    for layout in ("channels_last", "channels_first"):
        for operation, racing in calls(x, layout).items():
            ms = timing.race(racing | ({"torch": peer[operation]} if peer else {}), rounds)
            ours = ms.pop("jaxconv")
            rows.append([f"{operation}, {layout}", ours, *(t / ours for t in ms.values())])
    timing.show(rows)


if __name__ == "__main__":
    main()
