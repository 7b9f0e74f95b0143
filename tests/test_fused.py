"""Fused kernels, on a small net. Inductor compiles each in a few seconds, so the tests share their shapes."""

import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn
from training import assert_loops_match, images, step, step_memory

import gradckpt
from gradckpt import torch_private
from gradckpt.compiler import compile_source
from gradckpt.measure.memory import peak_bytes
from gradckpt.measure.probe import Estimator, leaves
from gradckpt.ops import aten
from gradckpt.options import Options
from gradckpt.planner import Planner
from gradckpt.runtime import load_source
from gradckpt.runtime.kernel import Kernel, compile_together, kernel
from gradckpt.runtime.primitives import batch_norm_apply
from gradckpt.trace import trace_step
from gradckpt.verify import verify_file
from gradckpt.verify.fused import KernelChecker

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8 if index else 3, 8, 3, padding=1, bias=False) for index in range(5))
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(5))

    def forward(self, x):
        x = self.norms[0](self.convs[0](x)).relu()
        for conv, norm in zip(self.convs[1:], self.norms[1:]):
            x = (norm(conv(x)) + x).relu()
        return x.mean((2, 3))


def batch(device="cpu"):
    return images(4, 12).to(device, torch.float64)


@pytest.mark.parametrize("device", DEVICES)
def test_the_whole_step_matches_eager_in_float64(device):
    def loop(model):
        for _ in range(2):
            yield step(model, batch(device))

    tolerance = {"rtol": 1e-9, "atol": 1e-11}
    fast = assert_loops_match(
        lambda: Small().to(device, torch.float64),
        loop,
        lambda: ((batch(device),), {}),
        tolerance,
        kernels="fused",
        budget="70%",
    )
    assert "@kernel(fused=True" in gradckpt.runtime.module.source_of(type(fast))
    if device == "cpu":
        assert step_memory(fast, batch()) <= 0.7 * step_memory(Small().double(), batch())


def test_kernels_are_compiled_at_their_first_use_in_training(monkeypatch):
    source = compile_source(Small().double(), (batch(),), kernels="fused", budget="70%").source
    monkeypatch.setattr(sys.modules[Kernel.__module__], "_compiled", OrderedDict())
    states = []
    for wrap in (load_source(source), lambda model: model):
        torch.manual_seed(0)
        states.append(step(wrap(Small().double()), batch()))
    torch.testing.assert_close(*states, rtol=1e-9, atol=1e-11)


def test_each_kernel_is_compiled_once_and_before_any_runs(monkeypatch):
    monkeypatch.setattr(sys.modules[Kernel.__module__], "_compiled", OrderedDict())
    events, compile_with_inductor = [], torch_private.compile_with_inductor

    def noting(function, examples):
        events.append("compiled")
        run = compile_with_inductor(function, examples)
        return lambda *args: events.append("ran") or run(*args)

    monkeypatch.setattr(torch_private, "compile_with_inductor", noting)
    compilation = compile_source(Small().double(), (batch(),), kernels="fused", budget="200%")
    assert events.count("compiled") == events.index("ran") == compilation.verdict.kernels


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("into", [None, 0])
def test_fused_tiles_write_straight_to_their_slices(device, into):
    @kernel(fused=True, tiles=8, dims=[0, None], output_dims=[0, 0], orders=[[0, 1], [0, 1, 2]])
    def tiled(x, weight):
        hidden = torch.mm(x, weight)
        return hidden.relu() + x, hidden.view(-1, 4, 64).sin()

    x, weight = (torch.randn(rows, 64, dtype=torch.float64, device=device) for rows in (256, 64))
    expected, given = tiled.body(x, weight), x.clone()
    got = tiled(given, weight, into=into)
    torch.testing.assert_close(got, list(expected))
    assert (got[0] is given) == (into == 0)
    new = x.nbytes * (2 if into is None else 1)
    assert peak_bytes(lambda: tiled(given, weight, into=into), x.device) <= new + x.nbytes // 8


def norm_then_pool(x, scale, shift):
    return aten.max_pool2d_with_indices(batch_norm_apply(x, scale, shift, shift, scale).relu(), [3, 3], [2, 2], [1, 1])


def pool_gradient(x, scale, shift):
    # Each window's centre, or the place to its right.
    gradient = x[:, :, ::2, ::2]
    indices = torch.arange(32 * 32, device=x.device).view(32, 32)[::2, ::2] + (gradient > 0)
    return aten.max_pool2d_with_indices_backward(gradient, x, [3, 3], [2, 2], [1, 1], [1, 1], False, indices)


def norm_gradient_after_a_replay(x, scale, shift):
    gradient = aten.threshold_backward(x.neg(), batch_norm_apply(x, scale.abs(), shift.neg(), shift, scale), 0)
    return aten.native_batch_norm_backward(gradient, x, scale, None, None, shift, scale, True, 1e-5, [True] * 3)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("body", [norm_then_pool, pool_gradient, norm_gradient_after_a_replay])
def test_a_fused_kernel_stores_nothing_large_but_its_results(device, body):
    x = torch.randn(4, 16, 32, 32, device=device).contiguous(memory_format=torch.channels_last)
    args = x, *torch.randn(2, 16, device=device)
    expected = leaves(body(*args))
    fused = Kernel(body, [[0, 2, 3, 1]] * len(expected), fused=True)
    torch.testing.assert_close(leaves(fused(*args)), expected, rtol=1e-4, atol=1e-4)
    assert peak_bytes(lambda: fused(*args), x.device) <= sum(result.nbytes for result in expected) + x.nbytes // 8


def test_inductor_generates_no_code_for_a_kernel_that_it_has_met(monkeypatch):
    fused, x = Kernel(lambda x: x.sin().cos(), [[0]], fused=True), torch.randn(16)
    compile_together([lambda: fused(x)])
    monkeypatch.setattr(sys.modules[Kernel.__module__], "_compiled", OrderedDict())
    monkeypatch.delattr("torch._inductor.graph.GraphLowering.codegen")
    torch.testing.assert_close(fused(x), x.sin().cos())


def test_no_kernel_has_a_pool_of_a_pool():
    """Inductor takes minutes over one."""
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(3, 1), nn.AvgPool2d(3, 1), nn.Tanh(), nn.AvgPool2d(5, 1))
    recipes = Planner(trace_step(model, (images(8, 64),), prober=Estimator), Options(kernels="fused")).problem.recipes
    assert max(sum("pool2d" in op.target.__name__ for op in recipe.members) for recipe in recipes) == 1


def test_statistics_that_are_not_buffers_stay_outside_kernels():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.InstanceNorm2d(4, track_running_stats=True))
    planner = Planner(trace_step(model, (images(),), prober=Estimator), Options(kernels="fused"))
    assert "= batch_norm_statistics(" in planner.emit(planner.plan(2**30)).partition("@kernel")[0]


def test_a_kernel_that_differs_from_its_ops_is_caught(monkeypatch):
    model = Small().double()
    source = compile_source(model, (batch(),), kernels="fused", budget="70%").source
    assert "fused kernels match" in verify_file(load_source(source), model, (batch(),))
    compiled = Kernel.compiled
    monkeypatch.setattr(
        Kernel, "compiled", lambda *args: [1.001 * t if t.is_floating_point() else t for t in compiled(*args)]
    )
    with pytest.raises(gradckpt.GradckptError, match=r"fused kernel_\d+ differs from its aten ops"):
        verify_file(load_source(source), model, (batch(),))


def test_a_sum_that_cancels_may_differ_by_its_noise_and_no_more(monkeypatch):
    """Such as the gradient of a bias before a norm."""
    torch.manual_seed(0)
    fused, x = Kernel(lambda x: (x - x.mean([0])).sum([0]), [[0]], fused=True), torch.randn(999, 16)
    assert not torch.allclose(fused(x), fused.body(x), rtol=0.01, atol=0)
    assert torch.equal(*KernelChecker()(fused, [x], ()), fused.body(x))
    monkeypatch.setattr(Kernel, "compiled", lambda *args: [fused.body(x) + 1])
    with pytest.raises(gradckpt.GradckptError, match="differs from its aten ops"):
        KernelChecker()(fused, [x], ())


def test_without_a_compiler_the_error_offers_aten_kernels(monkeypatch):
    def fail(function, examples):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(sys.modules[Kernel.__module__], "_compiled", OrderedDict())
    monkeypatch.setattr(torch_private, "compile_with_inductor", fail)
    with pytest.raises(gradckpt.GradckptError, match=r'(?s)No working C.*kernels="aten"'):
        compile_source(Small(), (images(2),), kernels="fused", budget="200%")
