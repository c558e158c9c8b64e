"""Times im2col and col2im against lax's patches and their transpose, and PyTorch's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from benchmarks import contenders, timing

KERNEL = (3, 3)


def calls(x, layout):
    """`{operation: {library: call}}` for a channels-first `x`, checked against each other."""
    first, size = layout == "channels_first", x.shape[2:]
    numbers = ("NCHW", "OIHW", "NCHW") if first else ("NHWC", "HWIO", "NHWC")
    options = {"kernel_size": KERNEL, "padding": 1, "layout": layout}
    x = jnp.asarray(x if first else np.moveaxis(x, 1, -1))

    def patches(x):
        return jax.lax.conv_general_dilated_patches(x, KERNEL, (1, 1), "SAME", None, None, numbers)

    ours = jaxconv.im2col(x, **options)
    theirs = patches(x)
    unfold = {"jaxconv": functools.partial(jaxconv.im2col, **options), "lax": patches}
    fold = {
        "jaxconv": (functools.partial(jaxconv.col2im, output_shape=size, **options), ours),
        "lax": (lambda columns: jax.linear_transpose(patches, x)(columns)[0], theirs),
    }
    result = {
        "im2col": {name: functools.partial(jax.jit(f), x) for name, f in unfold.items()},
        "col2im": {name: functools.partial(jax.jit(f), a) for name, (f, a) in fold.items()},
    }
    if not first:  # lax orders a column by channel, then tap.
        theirs = theirs.reshape(*x.shape, -1).swapaxes(-1, -2).reshape(ours.shape)
    timing.check_agreement("im2col", {"jaxconv": ours, "lax": theirs}, timing.float32_tolerance())
    images = {name: call() for name, call in result["col2im"].items()}
    timing.check_agreement("col2im", images, timing.float32_tolerance())
    return result


def main(shape=(4, 32, 56, 56), rounds=9):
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
