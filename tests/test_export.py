"""What `gradckpt.export` promises in both formats: the model is untouched, and only a verified file is kept."""

import copy
import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_export_support import Apply, as_if_trained, assert_matches, run_onnxruntime, run_opencv, small_net
from torch import nn

import gradckpt
from gradckpt import GradckptError
from gradckpt.exporting.verify import relative_difference

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["net.onnx", "net.prototxt"])
def path(request, tmp_path):
    if request.param == "net.prototxt":
        pytest.importorskip("cv2")
    return tmp_path / request.param


def run(exported, *inputs):
    path, feed = exported.files[0], dict(zip(exported.inputs, inputs))
    return run_onnxruntime(path, **feed) if path.suffix == ".onnx" else run_opencv(path, exported.outputs, **feed)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


def test_a_model_in_training_is_exported_in_eval_mode_and_left_as_it_was(path):
    model = nn.Sequential(small_net(), Counting()).train()
    model[0].bn.eval()
    modes, state = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())
    tensors, random_state = model.state_dict(keep_vars=True), torch.get_rng_state()

    with torch.autocast("cpu"):
        exported = gradckpt.export(model, (X,), path)

    assert [module.training for module in model.modules()] == modes
    assert all(tensors[name] is tensor for name, tensor in model.state_dict(keep_vars=True).items())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_matches(run(exported, X), model.eval(), X)


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_wrapper_for_training_is_seen_through(path, wrap):
    model = small_net()
    assert_matches(run(gradckpt.export(wrap(model), [X], path), X), model, X)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_any_precision_and_layout_is_exported_as_float32(path, dtype):
    model = small_net().to(dtype, memory_format=torch.channels_last)
    exported = gradckpt.export(model, X.to(dtype), path)
    assert model.conv.weight.dtype == dtype
    assert_matches(run(exported, X), model.float(), X)


Pair = namedtuple("Pair", ["left", "right"])


@dataclasses.dataclass
class Result:
    score: torch.Tensor
    extras: dict


class Structured(nn.Module):
    def forward(self, pair, gain, *, relu):
        mixed = (pair.left - gain * pair.right + relu).relu()
        return Result(mixed.mean(1), {"stages": [mixed, mixed], "loss": None, "seen": relu})


def test_inputs_and_outputs_are_named_after_their_places(path):
    exported = gradckpt.export(Structured(), (Pair(X, X), 3), path, kwargs={"relu": X})
    assert exported.inputs == ["pair_left", "pair_right", "relu"]
    assert exported.outputs == ["score", "extras_stages_0", "extras_stages_1", "extras_seen"]
    inputs = torch.randn(3, *X.shape)

    def flat(left, right, relu):
        result = Structured()(Pair(left, right), 3, relu=relu)
        return [result.score, *result.extras["stages"], relu]

    assert_matches(run(exported, *inputs), flat, *inputs)


def test_an_example_of_one_sample_gives_a_file_for_any_batch(path):
    model = Apply(lambda x, net: net(x.mul_(2)).squeeze(), small_net())
    example = torch.ones(1, 3, 8, 8)
    exported = gradckpt.export(model, example, path)
    assert exported.batch_sizes == [1, 3]
    assert (example == 1).all()
    assert_matches(run(exported, X), model, X)


FAILURES = {
    "literal batch": (lambda x: x.view(2, 192), r"(?s)fails in eval mode at batch size 3.*test_export.py:\d+"),
    "branch on a lone sample": (lambda x: x * (2 if x.shape[0] == 1 else 3), "At batch size 1, 'output' differs"),
    "branch on values": (lambda x: x if x.sum() > 0 else -x, r"test_export.py:\d+"),
    "dropout that stays on": (lambda x: F.dropout(x, 0.5), "random"),
    "no tensor": (lambda x: None, "returns no tensor"),
    "diverged": (lambda x: x * torch.nan, "returns NaN"),
}


@pytest.mark.parametrize(("function", "message"), FAILURES.values(), ids=FAILURES)
def test_a_failure_keeps_the_earlier_export_and_the_mode(path, function, message):
    gradckpt.export(nn.ReLU(), X, path)
    before, model = contents(path.parent), Apply(function)
    with pytest.raises(GradckptError, match=message):
        gradckpt.export(model, X, path)
    assert contents(path.parent) == before
    assert model.training


def test_an_example_of_zeros_does_not_hide_a_mismatch(path):
    model = Apply(lambda x: x * (2 if x.shape[0] == 3 else 3))
    with pytest.raises(GradckptError):
        gradckpt.export(model, torch.zeros(2, 4), path)
    assert not contents(path.parent)


def test_the_tolerance_decides_what_counts_as_a_match(path):
    model = Apply(lambda x: x * (1.001 if x.shape[0] == 1 else 1.0))
    with pytest.raises(GradckptError, match=r"differs by 1\.0e-03"):
        gradckpt.export(model, X, path)
    assert gradckpt.export(model, X, path, tolerance=1e-2).difference == pytest.approx(1e-3, rel=0.01)


def test_only_earlier_exports_are_overwritten(path):
    first, second = small_net(), as_if_trained(nn.Conv2d(3, 2, 1), X.shape)
    gradckpt.export(first, X, path)
    exported = gradckpt.export(second, X, path)
    assert_matches(run(exported, X), second, X)
    for file in exported.files:
        ours = file.read_bytes()
        file.write_bytes(b'name: "the only copy"')
        before = contents(path.parent)
        with pytest.raises(GradckptError, match="gradckpt did not generate it"):
            gradckpt.export(first, X, path)
        assert contents(path.parent) == before
        file.write_bytes(ours)


def test_paths_may_hold_spaces_and_accents(path):
    folder = path.parent / "modèles finis"
    folder.mkdir()
    exported = gradckpt.export(small_net(), X, str(folder / f"réseau v1.2{path.suffix}"))
    assert sorted(exported.files) == sorted(folder.iterdir())
    assert {file.stem for file in exported.files} == {"réseau v1.2"}


@pytest.mark.parametrize(
    ("model", "args", "name", "options", "message"),
    [
        (nn.ReLU(), X, "net.pt", {}, "cannot tell the format"),
        (nn.ReLU(), X, "net.prototxt", {"opset": 18}, "Caffe has no opsets"),
        (nn.ReLU(), X, "net.onnx", {"tolerance": float("nan")}, "tolerance"),
        (nn.ReLU(), X, "missing/net.onnx", {}, "there is no folder"),
        (nn.ReLU(), (2, 3, 8, 8), "net.onnx", {}, "no batch of samples"),
        (nn.Linear(8, 2, device="meta"), X, "net.onnx", {}, "hold no values"),
        (nn.LazyLinear(2), X, "net.onnx", {}, "hold no values"),
        (torch.relu, X, "net.onnx", {}, "takes an nn.Module"),
    ],
)
def test_a_slip_is_explained(tmp_path, model, args, name, options, message):
    with pytest.raises(GradckptError, match=message):
        gradckpt.export(model, args, tmp_path / name, **options)


@pytest.mark.parametrize(
    ("result", "expected", "difference"),
    [
        ([1, -np.inf, 4.4], [1, -np.inf, 4], 0.1),
        ([1, np.nan], [1, 2], np.inf),
        ([1, 2], [1, np.nan], np.inf),
        ([0, 0], [0, 0], 0),
        ([2e-20], [1e-20], 1),
        ([True, False], [True, True], 1),
    ],
)
def test_relative_difference(result, expected, difference):
    assert relative_difference(np.array(result), np.array(expected)) == pytest.approx(difference)
