"""The demo and the benchmarks run, and say what they should."""

import dataclasses
import json
import re
from unittest import mock

import numpy as np
import pytest
import skimage.data
from PIL import Image
from scipy.io import wavfile

from benchmarks import (
    beside_scipy,
    contenders,
    deform,
    filters,
    h100,
    layers,
    odd,
    passes,
    patches,
    pooling,
    programs,
    quantized,
    resizing,
    sampling,
    scaling,
    stencils,
    streaming,
    tiles,
    timing,
    variants,
)
from benchmarks.networks import __main__ as networks
from benchmarks.networks import models
from examples import classify, codec, denoise

SMALL = contenders.Layer(
    "small", "conv", 2, 1, 3, 4, [6, 5], [3, 4], [3, 2], [2, 1], [1, 1], [1, 0], [0, 0]
)
CODEC = [streaming.Layer(6, 4, 6, 3, 2, 2, 2), streaming.Layer(3, 6, 2, 5, 3, up=True)]


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "silence", "loud"), [("int16", 0, 2**14), ("uint8", 128, 64)])
def test_codec_restores_the_users_recording(tmp_path, capsys, dtype, silence, loud):
    recording, output = tmp_path / "in.wav", tmp_path / "out.wav"
    samples = np.round(loud * np.sin(np.arange(3001)[:, None] ** 1.3 / [20, 70]))
    wavfile.write(recording, 22_050, (silence + samples).astype(dtype))
    codec.main(["--wav", str(recording), "--output", str(output)])
    rate, decoded = wavfile.read(output)
    assert rate == 22_050 and "Streamed against offline" in capsys.readouterr().out
    np.testing.assert_allclose(decoded / 2**14, samples / loud, atol=0.1)


@pytest.mark.by_version
@pytest.mark.sweep
def test_demo_learns_from_the_users_photograph(tmp_path, capsys):
    photo, output = tmp_path / "photo.jpg", tmp_path / "out.png"
    Image.fromarray(skimage.data.camera()[100:171, 200:303]).save(photo)
    denoise.main(["--image", str(photo), "--steps", "80", "--output", str(output)])
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"([\d.]+) dB", printed))
    losses = dict(re.findall(r"step with (\w+): [\d.]+ ms, loss ([\d.]+)", printed))
    assert float(losses["jaxconv"]) == pytest.approx(float(losses["lax"]), abs=2e-6)
    assert after > before + 2
    assert output.stat().st_size > 10_000


@pytest.mark.parametrize(
    ("dtype", "white"), [("float32", 1), ("float32", 255), ("uint16", 4095), ("int32", 2**20)]
)
def test_the_examples_read_deep_grey_photographs(tmp_path, dtype, white):
    path, grey = tmp_path / "photo.tiff", skimage.data.camera()
    Image.fromarray((grey / 255 * white).astype(dtype)).save(path)
    np.testing.assert_allclose(denoise.read_photograph(path)[..., 1], grey.astype(int), atol=1)
    with Image.open(path) as photo:
        expected = classify.preprocess(Image.fromarray(grey))
        np.testing.assert_allclose(classify.preprocess(photo).mean(), expected.mean(), atol=0.01)


def test_demo_refuses_a_photograph_with_a_nan(tmp_path, capsys):
    Image.fromarray(np.full((80, 80), np.nan, "float32")).save(path := tmp_path / "photo.tiff")
    with pytest.raises(SystemExit):
        denoise.main(["--image", str(path)])
    assert "grey levels must be finite" in capsys.readouterr().err


@pytest.mark.sweep
def test_layer_benchmark_on_another_shapes_file(tmp_path, capsys):
    up = {"name": "up", "op": "deconv", "batch": 2, "groups": 1, "c_in": 4, "c_out": 3}
    up |= {"input": [5, 4], "output": [10, 9], "kernel": [3, 2], "stride": [2, 2]}
    up |= {"dilation": [1, 2], "pad_lo": [1, 0], "pad_hi": [1, 0]}
    shapes, output, chart = (tmp_path / name for name in ("shapes.jsonl", "out.json", "chart.png"))
    shapes.write_text("\n".join(map(json.dumps, [up, up | {"name": "skipped"}])))
    files = [f"--shapes={shapes}", f"--json={output}", f"--chart={chart}"]
    layers.main([*files, "--filter=up", "--rounds=1", "--dtype", "float32", "bfloat16"])
    printed, record = capsys.readouterr().out, json.loads(output.read_text())
    assert printed.count("geometric mean") == printed.count(timing.machine()) == 2
    assert list(record["milliseconds"]) == list(record["bfloat16"]["milliseconds"]) == ["up"]
    assert chart.exists()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("benchmark", "arguments", "rows"),
    [
        (passes, {"argv": ["--filter=mnist", "--batch=2"]}, 1),
        (patches, {"shape": (2, 3, 6, 5)}, 4),
        (variants, {"layers": [SMALL]}, 1),
        (scaling, {"layers": [SMALL]}, 2),
        (streaming, {"models": {"small": (2, CODEC)}, "packed": {"small": (2, 9, 4, 3)}}, 2),
        (tiles, {"volume": (9, 6, 5), "tile": 4, "layers": CODEC}, 6),
        (pooling, {"pools": {"small": ((2, 6, 5, 3), 3, 2, "channels_last")}}, 2),
        (resizing, {"maps": [((2, 6, 5, 3), (9, 4), -1)], "frames": []}, 1),
        (filters, {"filters": [((20, 17), (4, 3))], "banks": [((2, 50, 3), 8)]}, 2),
        (stencils, {"cases": {"small": (stencils.scanned(stencils.bilateral, 3), [(6, 5, 1)])}}, 1),
        (quantized, {"layers": [SMALL]}, 2),
        (sampling, {"warps": [((2, 3, 6, 5), "bicubic")], "image": (6, 5)}, 2),
        (deform, {"layers": {"small": (2, 4, 6, 2)}}, 1),
    ],
)
def test_benchmark_agrees_with_its_peers_and_prints_a_table(benchmark, arguments, rows, capsys):
    benchmark.main(**arguments, rounds=1)
    assert len(re.findall(r"\| +[\d.]+ \|$", capsys.readouterr().out, re.MULTILINE)) == rows


@pytest.mark.sweep
def test_the_filters_are_timed_beside_scipy(capsys):
    sizes = {"image": (9, 8), "volume": (5, 4, 6), "audio": (300,), "rates": [(3, 2)]}
    beside_scipy.main(["--filter=median", "--rounds=1"], **sizes)
    rows = 6 + 2 * bool(contenders.peer("cv2"))
    assert len(re.findall(r"\| +[\d.]+ \|$", capsys.readouterr().out, re.MULTILINE)) == rows


@pytest.mark.sweep
def test_odd_layers_are_listed_worst_first_and_can_be_saved(tmp_path, capsys):
    saved = tmp_path / "worst.jsonl"
    odd.main(["--count=3", "--work=1e5", "--rounds=1", f"--save={saved}"])
    *rows, mean = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[4:]]
    worst = [min(map(float, re.findall(r"[\d.]+", " ".join(row[4:])))) for row in rows]
    assert worst == sorted(worst)
    assert [each.name for each in contenders.read_layers(saved)] == [row[0].strip() for row in rows]
    assert (len(rows), mean[0].strip()) == (3, "geometric mean")


def flax_network(net, x):
    x = net.max_pool(net.relu(models.conv_norm(net, x, 8, 3)), 3, 2, 1)
    return net.dense(net.layer_norm(net.group_norm(net.doubled(net.up(x, 8, 4, 2)))), 2)


def equinox_network(net, x):
    return net.dense(net.mean(net.max_pool(models.conv_norm(net, x, 4, 3, 2), 2, 2, 0)), 2)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model",
    [
        models.Model(flax_network, (6, 5, 3)),
        models.Model(equinox_network, (8, 7, 3), framework="Equinox"),
        models.Model(models.policy, (6, 5, 3), steps=2),
        models.Model(models.policy, (6, 5, 3), per_example=True),
    ],
)
def test_network_benchmark(model, monkeypatch, capsys):
    monkeypatch.setattr(networks, "MODELS", {"small": model})
    networks.main(["--rounds=1", "--batch=2"])
    printed = capsys.readouterr().out
    assert printed.count("| small ") == printed.count("install vs swap") == 2
    assert ("vs PyTorch" in printed) == bool(contenders.pytorch())


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_benchmarks_refuse_to_time_wrong_results(wrong):
    with pytest.raises(SystemExit, match="disagree"):
        timing.check_agreement("layer", {"a": np.ones(3), "b": np.full(3, wrong)}, 1e-4)


def test_an_accelerator_gets_a_batch_that_fills_it(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    assert contenders.sized(SMALL).batch == 16 * SMALL.batch


PROGRAM = """
%body (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %f = f32[8]{0} fusion(%p), kind=kLoop, calls=%g
}
ENTRY %main (x: bf16[2,5], w: f32[8]) -> f32[8] {
  %x = bf16[2,5]{1,0} parameter(0)
  %c = (bf16[3]{0}, u8[999]{0}) custom-call(%x, %x), window={size=3}, target="__cudnn$convForward"
  %w = f32[8]{0} parameter(1)
  ROOT %l = f32[8]{0} while(%w), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_a_gpu_program_is_counted_and_held_against_that_of_lax():
    ours = programs.Program.of(mock.Mock(as_text=lambda: PROGRAM))
    assert (ours.kernels, ours.bytes, ours.loops) == (1 + 3, 2 * 23 + 3 * 64, 1)
    assert ours.convolutions[0].endswith("window={size=3} __cudnn$convForward")
    assert not h100.faults(ours, ours, [])
    assert h100.faults(ours, dataclasses.replace(ours, bytes=1), []) == ["more bytes"]
