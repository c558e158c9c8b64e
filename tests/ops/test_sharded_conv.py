"""Spatially split convolution equals the one-device one, and moves only halos."""

import functools
import math
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

from jaxconv import sharded_conv, sharded_conv_transpose
from tests import reference
from tests.cases import Case
from tests.helpers import assert_close, cpu_mesh, random, shaped, with_gradients
from tests.reference import Windows

ROWS, GRID = {"a": 4}, {"a": 2, "b": 2}
CASES = {
    "strided": (
        ROWS,
        P(None, "a"),
        Windows((16, 5), (4, 2), (2, 1), (1, 2), ((1, 1), (0, 1)), ("zeros", "reflect")),
    ),
    "circular": (
        GRID,
        P(None, "b", "a"),
        Windows((8, 12), (3, 2), (1, 3), (2, 1), ((3, 1), (1, 0)), ("circular",) * 2),
    ),
    "mirrored": (
        GRID,
        P(None, "a", "b"),
        Windows((8, 6), (4, 3), (1, 1), (1, 1), ((1, 2), (1, 1)), ("reflect", "symmetric")),
    ),
    "valid": (ROWS, P(None, "a"), Windows((24,), (5,), (1,), (1,), ((0, 0),), ("zeros",))),
    "batch too": (
        GRID,
        P("a", None, "b"),
        Windows((10,), (2,), (1,), (1,), ((4, -1),), ("replicate",)),
    ),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", CASES)
def test_equals_one_device(rng, name):
    sizes, spec, w = CASES[name]
    mesh = cpu_mesh(sizes, AxisType.Auto if name in ("circular", "valid") else AxisType.Explicit)
    case = Case(w, (2,), {"layout": "channels_first" if name == "batch too" else "channels_last"})
    options = {"stride": w.stride, "dilation": w.dilation, "padding": w.padding, **case.options}
    options |= {"padding_mode": w.modes, "groups": 2, "mesh": mesh, "spec": spec}
    x, kernel, dy = (random(rng, s) for s in [(2, *w.size, 4), (*w.kernel, 2, 6), (2, *w.out, 6)])
    y, dx, dk = case.passes(reference.passes(x, kernel, dy, w, 2))
    x, dy = jax.device_put((case.image(x), case.image(dy)), NamedSharding(mesh, spec))
    for f, operands, expected in [
        (sharded_conv, (x, case.kernel(kernel), dy), (y, dx, dk)),
        (
            functools.partial(sharded_conv_transpose, output_shape=w.size),
            (dy, case.kernel(kernel), x),
            (dx, y, dk),
        ),
    ]:
        with jax.set_mesh(mesh):
            compiled = with_gradients(functools.partial(f, **options)).lower(*operands).compile()
            actual = compiled(*operands)
        assert_close(actual, expected)
        assert actual[0].sharding.is_equivalent_to(x.sharding, x.ndim)
        assert "all-gather" not in compiled.as_text()


def test_integers_under_vmap(rng):
    w = CASES["mirrored"][2]
    kernels, y = random(rng, (2, *w.kernel, 2, 3), "int8"), random(rng, (1, *w.out, 3), "int8")
    options = {"padding": w.padding, "padding_mode": w.modes, "preferred_element_type": "int32"}
    f = functools.partial(
        sharded_conv_transpose, y, mesh=cpu_mesh(GRID), spec=P(None, "a", "b"), **options
    )
    for x, kernel in zip(np.asarray(jax.vmap(f)(kernels)), kernels):
        assert_close(jax.device_put(x), reference.passes(x, kernel, y, w)[1])


def compile_step(mesh, spec, shape, kernel):
    x = jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, spec))
    f = functools.partial(sharded_conv, mesh=mesh, spec=spec, padding="SAME")
    return with_gradients(f).lower(x, shaped(*kernel), x).compile()


def test_bytes_exchanged_follow_the_documented_formula():
    text = compile_step(
        cpu_mesh(GRID, AxisType.Auto), P(None, "a", "b"), (3, 20, 28, 8), (5, 4, 8, 8)
    ).as_text()

    def moved(collective):
        shapes = re.findall(rf"= f32\[([\d,]+)\]\S* {collective}\(", text)
        return sum(4 * math.prod(map(int, shape.split(","))) for shape in shapes)

    (rows, columns), (row_halo, column_halo) = (10, 14), (4, 3)
    cells = (rows + row_halo) * (columns + column_halo) - rows * columns
    assert moved("collective-permute") == 2 * 3 * 8 * 4 * cells
    assert moved("all-reduce") == 4 * 5 * 4 * 8 * 8


@pytest.mark.sweep
def test_memory_per_device_falls_with_the_devices():
    def memory(count):
        mesh = jax.make_mesh((count,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:count])
        used = compile_step(
            mesh, P(None, "a"), (1, 256, 256, 256, 8), (3, 3, 3, 8, 8)
        ).memory_analysis()
        return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes

    assert memory(4) < 0.53 * memory(2)


@pytest.mark.parametrize(
    ("shape", "spec", "options", "message"),
    [
        (
            (2, 18, 3),
            P(None, "a"),
            {"padding": "SAME"},
            "must both divide by 4. Sizes that would work: 16 or 20",
        ),
        (
            (2, 20, 3),
            P(None, "a"),
            {"padding": "SAME", "stride": 2},
            "Sizes that would work: 16 or 24",
        ),
        (
            (2, 8, 3),
            P(None, "a"),
            {"padding": "SAME", "dilation": 3},
            "halo of 3. Sizes that would work: 12",
        ),
        ((2, 16, 3), P(None, "a"), {}, "padding='SAME' with a multiple of 4"),
        (
            (2, 8, 3),
            P(None, "a"),
            {"padding": "SAME", "dilation": 2, "padding_mode": "reflect"},
            "a shard of 2 cannot supply a halo of 2",
        ),
        ((2, 16, 3), P("a"), {}, "multiples of 4"),
        ((16, 3), P("a", None, None), {}, "has more entries than the input"),
        ((2, 16, 3), P(None, None, "a"), {}, "must leave the channels whole"),
    ],
)
def test_splits_that_cannot_work(shape, spec, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        sharded_conv(np.ones(shape), np.ones((3, 3, 2)), mesh=cpu_mesh(ROWS), spec=spec, **options)


def test_meshes_and_specs_that_cannot_work():
    f = functools.partial(sharded_conv, np.ones((16, 3)), np.ones((3, 3, 2)), padding="SAME")
    with pytest.raises(ValueError, match="over at most one mesh axis"):
        f(mesh=cpu_mesh(GRID), spec=P(("a", "b")))
    with pytest.raises(TypeError, match="must be a Mesh and a PartitionSpec"):
        f(mesh=cpu_mesh(GRID), spec=("a",))


@pytest.mark.by_version
@pytest.mark.sweep
def test_two_processes_train_a_step():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.distributed_worker", address]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    workers = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for worker, output in zip(workers, outputs):
        assert worker.returncode == 0, output
        assert "step matches" in output
