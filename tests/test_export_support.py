"""Trained-looking models, and the three runtimes, called without any of gradckpt's own verification."""

import json
import os
import subprocess
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn


class Apply(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def as_if_trained(model, shape):
    """Give every weight and statistic a value that matters: fresh models have zeroed branches and unit variances."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.min() == parameter.max():
                parameter.uniform_(*((-0.1, 0.3) if name.endswith("bias") else (0.3, 0.9)))
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
        model.train()(torch.randn(8, *shape[1:]))
    return model.eval()


def small_net():
    layers = {"conv": nn.Conv2d(3, 4, 3), "bn": nn.BatchNorm2d(4), "relu": nn.ReLU(), "pool": nn.AdaptiveAvgPool2d(1)}
    head = {"flatten": nn.Flatten(), "dropout": nn.Dropout(), "fc": nn.Linear(4, 5)}
    return as_if_trained(nn.Sequential(OrderedDict(layers | head)), (2, 3, 8, 8))


def assert_matches(results, model, *inputs):
    with torch.no_grad():
        expected = model(*(tensor.clone() for tensor in inputs))
    expected = [expected] if isinstance(expected, torch.Tensor) else expected
    for result, output in zip(results, expected, strict=True):
        assert result.squeeze().shape == output.squeeze().shape
        # Two samples with one answer would mean that the comparison sees only the last bias.
        assert len(output) == 1 or (output[0] - output[1]).abs().max() > 1e-3 * output.abs().max()
        assert np.abs(result.reshape(output.shape) - output.numpy()).max() <= 1e-4 * output.abs().max()


def run_onnxruntime(path, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, {name: x.numpy() for name, x in inputs.items()})


def run_opencv(prototxt, outputs=("output",), **inputs):
    net = pytest.importorskip("cv2").dnn.readNetFromCaffe(str(prototxt), str(prototxt.with_suffix(".caffemodel")))
    for name, x in inputs.items():
        net.setInput(x.numpy(), name)
    return net.forward(list(outputs))


class Bvlc:
    """BVLC Caffe in a process of its own, as a bad net aborts it. Call it like `run_opencv`."""

    def __init__(self, python, folder):
        self.command = [python, str(Path(__file__).with_name("bvlc_worker.py"))]
        self.folder, self.process = folder, None

    def __call__(self, prototxt, outputs=("output",), **inputs):
        given, made, log = (self.folder / name for name in ["inputs.npz", "outputs.npz", "log"])
        if self.process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with log.open("w") as errors:
                self.process = subprocess.Popen(self.command, stderr=errors, **pipes)
        np.savez(given, **{name: x.numpy() for name, x in inputs.items()})
        job = [prototxt, prototxt.with_suffix(".caffemodel"), given, made]
        print(json.dumps(list(map(str, job))), file=self.process.stdin, flush=True)
        if not self.process.stdout.readline():
            self.close()
            pytest.fail(f"BVLC Caffe stopped:\n{log.read_text(errors='replace')[-2000:]}")
        with np.load(made) as results:
            assert sorted(results) == sorted(outputs)
            return [results[name] for name in outputs]

    def close(self):
        if self.process:
            self.process.communicate()
            self.process = None


@pytest.fixture(scope="session")
def run_bvlc(tmp_path_factory):
    python = os.environ.get("CAFFE_PYTHON") or Path(__file__).parents[1] / ".venv/caffe/bin/python"
    if "CAFFE_PYTHON" not in os.environ and not python.exists():
        pytest.skip("BVLC Caffe is not installed: run .ci/install-caffe (needs micromamba), or set CAFFE_PYTHON")
    bvlc = Bvlc(str(python), tmp_path_factory.mktemp("bvlc"))
    yield bvlc
    bvlc.close()


@pytest.fixture(params=["opencv", "bvlc"])
def run_caffe(request):
    pytest.importorskip("cv2")
    return run_opencv if request.param == "opencv" else request.getfixturevalue("run_bvlc")
