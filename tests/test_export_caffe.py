"""The Caffe files themselves: their layers' names, and what is refused."""

import re
import sys

import pytest
import torch
import torch.nn.functional as F
from google.protobuf import text_format
from test_export_support import Apply, assert_matches, small_net
from torch import nn

import gradckpt
from gradckpt import GradckptError
from gradckpt.exporting import caffe_files
from gradckpt.exporting.caffe.schema import NetParameter

pytest_plugins = ["test_export_support"]
cv2 = pytest.importorskip("cv2")

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.prototxt"


def layers_in(path):
    return text_format.Parse(path.read_text(), NetParameter()).layer


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(3, 3, 1), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.relu(self.conv(x)) + x)


def test_layers_are_named_after_modules(path):
    model = nn.Sequential()
    model.block, model.head = Residual(), small_net()
    gradckpt.export(model, torch.randn(5, 3, 8, 8), path)
    layers = layers_in(path)
    assert [(layer.name, layer.type) for layer in layers] == [
        ("input", "Input"),
        ("block.conv", "Convolution"),
        ("block.relu", "ReLU"),
        ("block/add", "Eltwise"),
        ("block.relu_2", "ReLU"),
        ("head.conv", "Convolution"),
        ("head.bn", "BatchNorm"),
        ("head.bn/scale", "Scale"),
        ("head.relu", "ReLU"),
        ("head.pool", "Pooling"),
        ("head.fc/reshape", "Reshape"),
        ("head.fc", "InnerProduct"),
        ("output", "Reshape"),
    ]
    assert layers[0].input_param.shape[0].dim == [5, 3, 8, 8]


def test_odd_names_stay_text(path, run_caffe):
    names = ['a" }\nlayer { name: "b', "größe #1 \\", "output", "input", "input_2"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Conv2d(3, 3, 1))
    type_with_odd_name = type('Net"\nlayer {', (nn.Sequential,), {})
    model.__class__ = type_with_odd_name
    gradckpt.export(model, X, path)
    expected = ["input", *names[:2], "output_2", "input_2", "input_2_2", "output"]
    assert [layer.name for layer in layers_in(path)] == expected
    assert_matches(run_caffe(path, input=X), model, X)


class TwoInputs(nn.Module):
    def forward(self, image, unused, depth):
        return image * depth


def test_several_inputs_of_which_one_is_unused(path, run_caffe):
    inputs = {"image": X, "unused": X + 1, "depth": X[:, :1].exp()}
    gradckpt.export(TwoInputs(), tuple(inputs.values()), path)
    assert_matches(run_caffe(path, **inputs), TwoInputs(), *inputs.values())


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.pool = nn.GELU(), nn.GELU(), nn.MaxPool2d(2, dilation=2)

    def forward(self, x):
        x.cumsum(1)
        for activation in [self.first, self.second]:
            x = activation(x)
        x = self.pool(x)
        return x.sin().relu()


def test_every_op_that_caffe_lacks_is_listed_at_once(path):
    with pytest.raises(GradckptError) as refusal:
        gradckpt.export(Unusual(), X, path)
    line = Unusual.forward.__code__.co_firstlineno
    assert refusal.value.cause == "Caffe cannot express 4 ops of Unusual"
    assert refusal.value.detail.splitlines() == [
        "gelu: Caffe has no erf; `approximate='tanh'` works",
        f"  test_export_caffe.py:{line + 3}, in first, second",
        "      x = activation(x)",
        "max_pool2d_with_indices: Caffe's pooling has no dilation",
        f"  test_export_caffe.py:{line + 4}, in pool",
        "      x = self.pool(x)",
        "sin: Caffe has no layer for it",
        f"  test_export_caffe.py:{line + 5}",
        "      return x.sin().relu()",
    ]
    assert not list(path.parent.iterdir())


def scale_one_channel(x):
    x = x.relu()
    x[:, 0] *= 2
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (scale_one_channel, "through a view or an index"),
        (lambda x: x - x.mean(0), "along the batch axis"),
        (lambda x: x.max(), "max: it works along the batch axis"),
        (lambda x: x.argmax(1), "cannot express 1 op "),
        (lambda x: F.batch_norm(x, None, None, training=True), "statistics of the batch"),
        (lambda x: F.conv2d(x, x.mean(0, True)), "weights depend on the input"),
        (lambda x: x.max(1).indices, "not its indices"),
        (lambda x: x.long(), "float32 only"),
        (lambda x: F.pad(x, [1, 1], value=3), "zeros only"),
        (lambda x: x.div(2, rounding_mode="floor"), "rounds"),
        (lambda x: x.unsqueeze(0).relu(), "batch is not on its first axis"),
        (lambda x: (x, torch.ones(3)), "does not depend on the input"),
        (lambda x: torch.cat([x, torch.ones(len(x), 1, 8, 8)], 1), "is a constant"),
        (lambda x: torch.max(x, x.tanh()).repeat(1, 2, 1, 1), "repeat: Caffe has no layer"),
    ],
)
def test_a_refusal_gives_its_reason_and_line(path, function, reason):
    with pytest.raises(GradckptError, match=reason) as refusal:
        gradckpt.export(Apply(function), X, path)
    assert re.search(r"test_export_caffe.py:\d+", refusal.value.detail)


def test_a_crash_of_opencv_is_an_error_that_leaves_no_files(path, monkeypatch, tmp_path_factory):
    crashing = tmp_path_factory.mktemp("site")
    (crashing / "cv2.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    monkeypatch.setenv("PYTHONPATH", str(crashing))
    with pytest.raises(GradckptError, match="OpenCV stopped with status -9"):
        gradckpt.export(nn.ReLU(), X, path)
    assert not list(path.parent.iterdir())


def test_an_integer_input_is_refused(path):
    with pytest.raises(GradckptError, match="input 'input': Caffe's inputs are batches of floats"):
        gradckpt.export(nn.Embedding(4, 4), torch.randint(4, (2, 5)), path)


def test_weights_past_the_limit_are_refused(path, monkeypatch):
    monkeypatch.setattr(caffe_files, "MOST_BYTES", 1000)
    with pytest.raises(GradckptError, match="the format stops at 2 GiB"):
        gradckpt.export(nn.Linear(8, 100), X, path)


def test_without_opencv_4_it_says_what_to_install(path, monkeypatch):
    monkeypatch.delattr(cv2.dnn, "readNetFromCaffe")
    with pytest.raises(GradckptError, match=r"(?s)cannot read Caffe.*gradckpt\[caffe\]"):
        gradckpt.export(nn.ReLU(), X, path)
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(GradckptError, match=r"(?s)not installed.*gradckpt\[caffe\]"):
        gradckpt.export(nn.ReLU(), X, path)
