"""The pretrained ResNet-18, against PyTorch. It downloads 47 MB, once."""

import re

import jax
import numpy as np
import pytest
import skimage.data
from PIL import Image
from safetensors.numpy import load_file

from examples import classify, finetune

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, channels, features):
        super().__init__()
        stride = features // channels
        self.conv1 = nn.Conv2d(channels, features, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(features, features, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(features), nn.BatchNorm2d(features)
        shortcut = [nn.Conv2d(channels, features, 1, stride, bias=False), nn.BatchNorm2d(features)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def torch_resnet18(weights):
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.stem = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    for i, (c, o) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        model.add_module(f"layer{i}", nn.Sequential(Block(c, o), Block(o, o)))
    model.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.fc = nn.Linear(512, 1000)
    model.load_state_dict({name: torch.tensor(a) for name, a in weights.items()})
    return model.eval()


@pytest.fixture(scope="module")
def path():
    return classify.locate(classify.MODEL, "model.safetensors")


@pytest.mark.sweep
def test_logits_match_pytorch(path, optimized):
    weights, x = load_file(path), classify.preprocess(Image.fromarray(skimage.data.coffee()))
    expected = torch_resnet18(weights)(torch.tensor(x)).detach().numpy()
    np.testing.assert_allclose(classify.resnet18(weights, x), expected, rtol=0, atol=1e-3)


@pytest.mark.sweep
def test_names_the_cat(capsys, optimized):
    classify.main([])
    assert "cat" in capsys.readouterr().out.splitlines()[0]


def test_reads_a_folder(path, capsys, optimized):
    classify.main(["--model", str(path.parent)])
    assert 281 <= int(capsys.readouterr().out.split()[2]) <= 285  # ImageNet's domestic cats


@pytest.mark.sweep
def test_fine_tunes_on_the_users_folder(path, tmp_path, capsys, optimized):
    photos = {"cups": ("jpg", skimage.data.coffee()), "grey": ("PNG", skimage.data.camera())}
    for name, (suffix, photo) in photos.items():
        (folder := tmp_path / "images" / name).mkdir(parents=True)
        for i in range(5):
            Image.fromarray(photo[20 * i :, 30 * i :]).save(folder / f"{i}.{suffix}")
        for stray in ("._0.jpg", "notes.txt"):
            (folder / stray).write_text("no image")
    output = str(tmp_path / "out")
    options = ["--images", str(folder.parent), "--model", str(path.parent), "--output", output]
    finetune.main([*options, "--steps=8", "--batch=2"])
    printed = capsys.readouterr().out
    assert "2 of 2 held-out" in printed and "times the speed of plain JAX" in printed
    assert re.search(r"finetune.py:\d+ +kernel gradient", printed)
    weights = finetune.load_file(tmp_path / "out" / "model.safetensors")
    x, _ = finetune.batch_of([(folder / "0.PNG", 1)])
    ours, plain = (jax.jit(f)(weights, x) for f in (finetune.network, finetune.network.__wrapped__))
    np.testing.assert_allclose(ours, plain, rtol=0, atol=1e-4)
    classify.main(["--model", output, "--labels", output, "--image", str(folder / "0.PNG")])
    assert capsys.readouterr().out.split()[1] == "grey"
    (folder / "5.jpg").write_text("no image")
    with pytest.raises(SystemExit):
        finetune.main(options)
    assert "5.jpg" in capsys.readouterr().err
