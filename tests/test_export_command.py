"""Exporting after training: from compiled modules, and from generated files on the command line."""

import copy
import importlib

import pytest
import torch
from test_cli_support import EXAMPLE, NET
from test_export_support import assert_matches, run_onnxruntime, run_opencv, small_net
from torch import nn

import gradckpt

pytest_plugins = ["test_cli_support"]
pytest.importorskip("cv2")

FORMATS = pytest.mark.parametrize(("name", "run"), [("net.onnx", run_onnxruntime), ("net.prototxt", run_opencv)])


def train_one_step(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    model.train()(x).square().mean().backward()
    optimiser.step()


@FORMATS
def test_a_generated_file_exports_with_the_trained_weights(workspace, name, run):
    workspace.write("model.py", NET, EXAMPLE)
    workspace.succeeds("compile", "model.py", "--arg", "depth=2", "--budget", "min")
    model, x = workspace.load(args=["depth=2"]).model, torch.randn(4, 3, 16, 16)
    checkpointed = importlib.import_module("model_ckpt").Checkpointed(model)
    train_one_step(checkpointed, x)
    torch.save(checkpointed.state_dict(), "best.pt")

    assert "--weights" in workspace.refuses("export", "model_ckpt.py", "-o", name)
    report = workspace.succeeds("export", "model_ckpt.py", "-o", name, "--weights", "best.pt").out
    assert "at batch sizes 1 and 3" in report
    assert f"Wrote     {name}" in report
    assert_matches(run(workspace.folder / name, x=x), model.eval(), x)


def test_options_reach_the_export(workspace):
    workspace.write("model.py", NET)
    options = ["export", "model.py", "--arg", "num_classes=7", "--input", "1x3x9x11", "-o"]
    assert "pass --weights" in workspace.succeeds(*options, "net.onnx").out
    assert run_onnxruntime("net.onnx", x=torch.randn(2, 3, 9, 11))[0].shape == (2, 7)
    assert "no ONNX opset 99" in workspace.refuses(*options, "net.onnx", "--opset", "99")
    assert "0 is allowed" in workspace.refuses(*options, "net.prototxt", "--tolerance", "0")
    assert "cannot tell the format" in workspace.refuses(*options, "model.py")


@FORMATS
@pytest.mark.parametrize("nested", [False, True], ids=["whole", "nested"])
def test_a_compiled_module_leaves_no_trace_in_its_export(tmp_path, name, run, nested):
    model, x = small_net(), torch.randn(4, 3, 8, 8)
    compiled = gradckpt.compile(model.train(), (x,), budget="min")
    train_one_step(compiled, x)
    wrap = (lambda module: nn.Sequential(module, nn.Tanh())) if nested else (lambda module: module)
    plain = wrap(copy.deepcopy(model))

    files = gradckpt.export(wrap(compiled), x, tmp_path / name).files
    written = [file.read_bytes() for file in files]
    assert_matches(run(files[0], input=x), plain.eval(), x)
    assert compiled.training
    train_one_step(compiled, x)
    gradckpt.export(plain, x, tmp_path / name)
    assert [file.read_bytes() for file in files] == written


def test_torchs_own_exporter_takes_a_compiled_module(tmp_path):
    model, x = small_net(), torch.randn(4, 3, 8, 8)
    compiled = gradckpt.compile(model.train(), (x,), budget="min").eval()
    torch.onnx.export(compiled, (x,), tmp_path / "net.onnx", input_names=["x"])
    assert_matches(run_onnxruntime(tmp_path / "net.onnx", x=x), model, x)
