"""Runs a network of `models` in ONNX Runtime, as PyTorch exports it."""

import io
import warnings

import numpy as np
import onnxruntime
import torch

from benchmarks.networks import in_torch


def call(model, flax_params, x):
    """A call that infers, and returns the output. The weights are constants, as ONNX has them."""
    params = in_torch.weights(flax_params, torch.contiguous_format)
    x, file = np.moveaxis(x, -1, 1 + bool(model.steps)).copy(), io.BytesIO()

    class Network(torch.nn.Module):
        def forward(self, x):
            return in_torch.output(model, params, x if model.steps else [x], training=False)

    with warnings.catch_warnings(action="ignore"):  # It warns of each shape that a model reads.
        torch.onnx.export(Network(), (torch.tensor(x),), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    # Between calls, its threads would spin on the cores that the other contenders need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda: session.run(None, {"x": x})[0]
